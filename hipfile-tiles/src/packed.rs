//! A packed tile. Each element is rotated left by a bit, which makes its top byte the exponent. That
//! byte is its *symbol*, and is coded. The other, *raw* bytes are stored as they are.
//!
//! The units are dealt to the *lanes* in turn, and each lane has a stream of codes. So a GPU's threads
//! each decode a lane while they write neighbouring units, and a CPU overlaps several lanes' work.

use crate::bits::{self, Writer};
use crate::huffman::{self, Decoder, Lengths, Pair};
use crate::{UNIT_BYTES, Width};

const LANES: usize = 256;

/// A tile starts with four bits for each symbol's length, and then 16 for the end of each lane.
const LENGTHS_BYTES: usize = 128;
const HEAD_BYTES: usize = LENGTHS_BYTES + 2 * LANES;

/// The plain bytes of one unit from each lane.
const ROW_BYTES: usize = LANES * UNIT_BYTES;

fn symbol_count(len: usize, width: Width) -> usize {
    len.next_multiple_of(UNIT_BYTES) / width as usize
}

fn streams_start(len: usize, width: Width) -> usize {
    HEAD_BYTES + symbol_count(len, width) * (width as usize - 1)
}

/// Each symbol takes a bit or more.
pub(crate) fn least_size(len: usize, width: Width) -> usize {
    streams_start(len, width) + symbol_count(len, width) / 8
}

/// A tile whose code has been chosen.
pub(crate) struct Plan {
    symbols_in_unit: usize,
    symbols: Vec<u8>,
    raw: Vec<u8>,
    lengths: Lengths,
    /// Where each lane's stream ends, in words from the start of the first.
    ends: [usize; LANES],
}

impl Plan {
    pub(crate) fn new(plain: &[u8], width: Width) -> Self {
        let mut symbols = vec![0; symbol_count(plain.len(), width)];
        let mut raw = vec![0; symbols.len() * (width as usize - 1)];
        split(plain, width, &mut symbols, &mut raw);
        let lengths = huffman::lengths(&count(&symbols));

        let symbols_in_unit = UNIT_BYTES / width as usize;
        let mut lane_bits = [0; LANES];
        for (number, unit) in symbols.chunks_exact(symbols_in_unit).enumerate() {
            let bits = unit.iter().map(|symbol| usize::from(lengths[usize::from(*symbol)]));
            lane_bits[number % LANES] += bits.sum::<usize>();
        }
        let mut words = 0;
        let ends = lane_bits.map(|bits: usize| {
            words += bits.div_ceil(32);
            words
        });
        Self { symbols_in_unit, symbols, raw, lengths, ends }
    }

    pub(crate) fn size(&self) -> usize {
        HEAD_BYTES + self.raw.len() + 4 * self.ends[LANES - 1]
    }

    /// Fills `stored`, which is empty. The tile must be smaller than it is plain, so that its ends fit.
    pub(crate) fn write(&self, stored: &mut Vec<u8>) {
        stored.extend(self.lengths.as_chunks().0.iter().map(|[even, odd]| even | odd << 4));
        stored.extend(self.ends.iter().flat_map(|end| (*end as u16).to_le_bytes()));
        stored.extend(&self.raw);
        let start = stored.len();
        stored.resize(self.size(), 0);
        let words = stored[start..].as_chunks_mut().0;

        let mut codes = [(0, 0); 256];
        for (symbol, length, code) in huffman::codes(&self.lengths) {
            codes[usize::from(symbol)] = (code, length);
        }
        let mut words = words.iter_mut();
        let mut emit = |word| *words.next().expect("the lanes have been measured") = word;
        for lane in 0..LANES {
            let mut writer = Writer::default();
            for unit in self.symbols.chunks_exact(self.symbols_in_unit).skip(lane).step_by(LANES) {
                for pair in unit.as_chunks::<2>().0 {
                    let [(first, shift), (second, length)] = pair.map(|it| codes[usize::from(it)]);
                    writer.put(first | second << shift, shift + length, &mut emit);
                }
            }
            writer.finish(&mut emit);
        }
    }
}

fn count(symbols: &[u8]) -> [u32; 256] {
    // Neighbours are often equal, and would wait for each other's counter.
    let mut counts = [[0; 256]; 4];
    for four in symbols.as_chunks::<4>().0 {
        for (counts, symbol) in counts.iter_mut().zip(four) {
            counts[usize::from(*symbol)] += 1;
        }
    }
    std::array::from_fn(|symbol| counts.iter().map(|counts| counts[symbol]).sum())
}

fn split(plain: &[u8], width: Width, symbols: &mut [u8], raw: &mut [u8]) {
    match width {
        Width::One => {
            for (element, symbol) in plain.iter().zip(symbols) {
                *symbol = element.rotate_left(1);
            }
        }
        Width::Two => {
            for ((element, symbol), raw) in plain.as_chunks().0.iter().zip(symbols).zip(raw) {
                [*raw, *symbol] = u16::from_le_bytes(*element).rotate_left(1).to_le_bytes();
            }
        }
        Width::Four => {
            let raw = raw.as_chunks_mut::<3>().0;
            for ((element, symbol), raw) in plain.as_chunks().0.iter().zip(symbols).zip(raw) {
                let [rest @ .., top] = u32::from_le_bytes(*element).rotate_left(1).to_le_bytes();
                (*raw, *symbol) = (rest, top);
            }
        }
    }
}

fn join(symbols: &[u8], raw: &[u8], width: Width, plain: &mut [u8]) {
    match width {
        Width::One => {
            for (element, symbol) in plain.iter_mut().zip(symbols) {
                *element = symbol.rotate_right(1);
            }
        }
        Width::Two => {
            for ((element, symbol), raw) in plain.as_chunks_mut().0.iter_mut().zip(symbols).zip(raw)
            {
                *element =
                    (u16::from(*symbol) << 8 | u16::from(*raw)).rotate_right(1).to_le_bytes();
            }
        }
        Width::Four => {
            let parts = symbols.iter().zip(raw.as_chunks().0);
            for (element, (symbol, &[a, b, c])) in plain.as_chunks_mut().0.iter_mut().zip(parts) {
                *element = u32::from_le_bytes([a, b, c, *symbol]).rotate_right(1).to_le_bytes();
            }
        }
    }
}

pub(crate) fn decode(stored: &[u8], width: Width, plain: &mut [u8]) {
    let lengths = std::array::from_fn(|symbol| stored[symbol / 2] >> (symbol % 2 * 4) & 15);
    let decoder = Decoder::new(&lengths);
    match width {
        Width::One => decode_rows::<16>(&decoder, stored, width, plain),
        Width::Two => decode_rows::<8>(&decoder, stored, width, plain),
        Width::Four => decode_rows::<4>(&decoder, stored, width, plain),
    }
}

fn decode_rows<const SYMBOLS_IN_UNIT: usize>(
    decoder: &Decoder,
    stored: &[u8],
    width: Width,
    plain: &mut [u8],
) {
    let (raw, streams) = stored.split_at(streams_start(plain.len(), width));
    let mut positions = [0; LANES];
    for (lane, position) in positions.iter_mut().enumerate().skip(1) {
        *position = 32 * bits::short(&stored[LENGTHS_BYTES..], lane - 1);
    }
    let mut units = [[0; SYMBOLS_IN_UNIT]; LANES];
    for (number, row) in plain.chunks_mut(ROW_BYTES).enumerate() {
        let units = &mut units[..row.len().div_ceil(UNIT_BYTES)];
        if decoder.has_short_codes() {
            decode_row(streams, &mut positions, units, |bits| decoder.pair_at_once(bits));
        } else {
            decode_row(streams, &mut positions, units, |bits| decoder.pair(bits));
        }
        join(units.as_flattened(), &raw[streams_start(number * ROW_BYTES, width)..], width, row);
    }
}

fn decode_row<const SYMBOLS_IN_UNIT: usize>(
    streams: &[u8],
    positions: &mut [usize; LANES],
    units: &mut [[u8; SYMBOLS_IN_UNIT]],
    pair_of: impl Fn(u64) -> Pair,
) {
    // One look at a stream has four codes. Each lane takes those in turn, so no step waits for the last.
    for start in (0..SYMBOLS_IN_UNIT).step_by(4) {
        for (unit, position) in units.iter_mut().zip(&mut *positions) {
            let bits = bits::peek(streams, *position);
            let first = pair_of(bits);
            let second = pair_of(bits.wrapping_shr(first.length.into()));
            unit[start..start + 2].copy_from_slice(&first.symbols.to_le_bytes());
            unit[start + 2..start + 4].copy_from_slice(&second.symbols.to_le_bytes());
            *position += usize::from(first.length + second.length);
        }
    }
}
