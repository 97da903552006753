//! A tile as its changes to a base: the gaps between the elements that differ, in a Rice code, and the
//! differences of their bit patterns, in Elias's gamma code.
//!
//! It is cut into *segments* that decode alone, one for each of a GPU's threads.

use crate::bits::{self, Reader, Writer};
use crate::{UNIT_BYTES, Width};

/// Each costs about 32 bits, and so a bit for each change.
const CHANGES_IN_SEGMENT: usize = 32;
const MOST_SEGMENTS: usize = 256;

/// The Rice code's width, the count of segments, one end, and one word of changes.
pub(crate) const LEAST_SIZE: usize = 12;

/// The numbers of 16 bits that come before the segments' ends.
const FIELDS: usize = 2;

struct Change {
    /// Among the tile's elements.
    index: usize,
    difference: i32,
}

fn streams_start(segments: usize) -> usize {
    (2 * (FIELDS + segments)).next_multiple_of(4)
}

fn elements_in_segment(len: usize, width: Width, segments: usize) -> usize {
    len.div_ceil(UNIT_BYTES).div_ceil(segments) * UNIT_BYTES / width as usize
}

fn find(plain: &[u8], base: &[u8], width: Width) -> Vec<Change> {
    let bits = 8 * width as u32;
    let mut changes = Vec::new();
    let mut compare = |number: usize, new: [u8; 8], old: [u8; 8]| {
        let (new, old) = (u64::from_le_bytes(new), u64::from_le_bytes(old));
        let mut differing = new ^ old;
        while differing != 0 {
            let shift = differing.trailing_zeros() & !(bits - 1);
            differing &= !(u64::MAX >> (u64::BITS - bits) << shift);
            let difference = (new >> shift).wrapping_sub(old >> shift) as i32;
            changes.push(Change {
                index: (64 * number + shift as usize) / bits as usize,
                difference: difference << (32 - bits) >> (32 - bits),
            });
        }
    };
    let ((new, new_rest), (old, old_rest)) = (plain.as_chunks(), base.as_chunks());
    for (number, (new, old)) in new.iter().zip(old).enumerate() {
        compare(number, *new, *old);
    }
    compare(new.len(), bits::padded(new_rest), bits::padded(old_rest));
    changes
}

struct Output {
    bytes: Vec<u8>,
    writer: Writer,
}

impl Output {
    /// Adds the lowest `count` bits.
    fn put(&mut self, bits: u32, count: u32) {
        let bits = u64::from(bits) & ((1 << count) - 1);
        self.writer.put(bits as u32, count, |word| self.bytes.extend(word));
    }

    fn put_unary(&mut self, zeros: u32) {
        (0..zeros / 32).for_each(|_| self.put(0, 32));
        self.put(1 << (zeros % 32), zeros % 32 + 1);
    }

    fn set_field(&mut self, index: usize, value: usize) {
        self.bytes[2 * index..][..2].copy_from_slice(&(value as u16).to_le_bytes());
    }
}

/// The two must differ. It gives `None` if most elements do. The ends fit only if the result is
/// smaller than a tile.
pub(crate) fn encode(plain: &[u8], base: &[u8], width: Width) -> Option<Vec<u8>> {
    let (changes, elements) = (find(plain, base, width), plain.len() / width as usize);
    if changes.len() > elements / 2 {
        return None;
    }
    let rice = (elements / changes.len()).ilog2();
    let segments = (changes.len() / CHANGES_IN_SEGMENT).clamp(1, MOST_SEGMENTS);
    let span = elements_in_segment(plain.len(), width, segments);
    let mut output = Output { bytes: vec![0; streams_start(segments)], writer: Writer::default() };
    output.set_field(0, rice as usize);
    output.set_field(1, segments);

    let mut changes = changes.into_iter().peekable();
    for segment in 0..segments {
        let (mut next, end) = (segment * span, (segment + 1) * span);
        while let Some(Change { index, difference }) = changes.next_if(|it| it.index < end) {
            let (gap, magnitude) = ((index - next) as u32, difference.unsigned_abs());
            output.put_unary(gap >> rice);
            output.put(gap, rice);
            output.put_unary(magnitude.ilog2());
            output.put(magnitude, magnitude.ilog2());
            output.put(u32::from(difference < 0), 1);
            next = index + 1;
        }
        output.writer.finish(|word| output.bytes.extend(word));
        output.set_field(FIELDS + segment, (output.bytes.len() - streams_start(segments)) / 4);
    }
    Some(output.bytes)
}

pub(crate) fn apply(stored: &[u8], width: Width, plain: &mut [u8]) {
    let rice = bits::short(stored, 0) as u32 % 32;
    let segments = bits::short(stored, 1).clamp(1, MOST_SEGMENTS);
    let streams = stored.get(streams_start(segments)..).unwrap_or_default();
    let span = elements_in_segment(plain.len(), width, segments);
    let mut start = 0;
    for (segment, plain) in plain.chunks_mut(span * width as usize).enumerate() {
        let end = 4 * bits::short(stored, FIELDS + segment);
        let mut reader = Reader::new(streams.get(start..end).unwrap_or_default());
        let mut elements = plain.chunks_exact_mut(width as usize);
        while let Some((gap, difference)) = next_change(&mut reader, rice)
            && let Some(element) = elements.nth(gap)
        {
            let changed = u32::from_le_bytes(bits::padded(element)).wrapping_add(difference);
            element.copy_from_slice(&changed.to_le_bytes()[..width as usize]);
        }
        start = end;
    }
}

/// The next gap and difference. Only zeros follow the last.
fn next_change(reader: &mut Reader<'_>, rice: u32) -> Option<(usize, u32)> {
    let gap = reader.take_unary()? << rice | reader.take(rice) as usize;
    let exponent = reader.take_unary()? as u32 % 32;
    let magnitude = 1 << exponent | reader.take(exponent);
    let is_negative = reader.take(1) == 1;
    Some((gap, if is_negative { magnitude.wrapping_neg() } else { magnitude }))
}
