//! The head of a `.hipack` file: a preamble, a safetensors header, an entry for each tile, and a checksum.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use hipfile_core::base::{crc, error, heap};
use hipfile_core::engine::Decoding;
use hipfile_core::order::{View, ViewMut};
use hipfile_core::tiles::{ALIGN, Coding, Form, TILE_BYTES};

use super::version::Version;
use crate::safetensors::Dtype;
use crate::safetensors::checksums::Stored;
use crate::safetensors::header::{self, MAX_HEADER};
use crate::safetensors::json::{self, Header};
use crate::{Error, Result};

/// As a safetensors header's length it is far past the limit, so other readers refuse the file.
pub(in crate::safetensors) const MAGIC: &[u8; 8] = b"\x89HIPACK\n";

const FORMAT_VERSION: u32 = 1;
const PREAMBLE_BYTES: usize = 40;

/// The head ends with a checksum of itself, and so does the file.
pub(in crate::safetensors) const CRC_BYTES: usize = 4;

/// An entry's first number has the size, and above that the coding and this flag.
const SIZE_BITS: u32 = 24;
const HAS_BASE: u32 = 1 << 31;

/// What a head says of a tile.
#[derive(Clone, Copy, Debug)]
pub(in crate::safetensors) struct Entry {
    pub(in crate::safetensors) form: Form,
    pub(in crate::safetensors) checksum: u32,
    /// That of the tile that it takes the place of.
    pub(in crate::safetensors) base: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::safetensors) struct StoredTile {
    pub(in crate::safetensors) offset: u64,
    pub(in crate::safetensors) form: Form,
}

/// A tensor's tiles in one file.
#[derive(Debug)]
pub(in crate::safetensors) struct TileList {
    pub(in crate::safetensors) tiles: Vec<StoredTile>,
    /// The checksums of the tensor that they change, if they are a delta's and there is one.
    pub(in crate::safetensors) base: Option<Vec<u32>>,
}

impl TileList {
    /// Those of a plain tensor at `offset`.
    pub(in crate::safetensors) fn plain(offset: u64, len: usize) -> Self {
        let tile = |start: usize| StoredTile {
            offset: offset + start as u64,
            form: Form::plain(TILE_BYTES.min(len - start)),
        };
        Self { tiles: (0..len).step_by(TILE_BYTES).map(tile).collect(), base: None }
    }

    /// Those that turn these tiles into `plain`. `stored` is bytes of the file, and where they start in it.
    pub(in crate::safetensors) fn decodings<'a>(
        &self,
        tiles: Range<usize>,
        dtype: Dtype,
        (start, stored): (u64, View<'a>),
        plain: ViewMut<'a>,
    ) -> Vec<Decoding<'a>> {
        let decoding = |(number, StoredTile { offset, form }): (usize, &StoredTile)| {
            let at = (offset - start) as usize;
            Decoding {
                coding: form.coding,
                width: dtype.elements().width,
                stored: stored.part(at..at + form.size),
                plain: plain.part(super::bytes_of(number..number + 1, plain.size())),
            }
        };
        self.tiles[tiles].iter().enumerate().map(decoding).collect()
    }

    /// Where the file has these tiles, of which there is at least one. They take no more room than
    /// their plain bytes do.
    pub(in crate::safetensors) fn extent(&self, tiles: &Range<usize>) -> Range<u64> {
        let last = self.tiles[tiles.end - 1];
        self.tiles[tiles.start].offset..last.offset + last.form.size as u64
    }
}

/// What a head says beyond its header.
pub(in crate::safetensors) struct Packing {
    /// The version that the file changes, if it is a delta.
    pub(in crate::safetensors) base: Option<Version>,
    /// The header as it is stored.
    #[cfg_attr(not(feature = "__internals"), expect(dead_code))]
    pub(in crate::safetensors) json: Vec<u8>,
    pub(in crate::safetensors) by_name: HashMap<String, Arc<TileList>>,
}

pub(in crate::safetensors) fn malformed(reason: impl Display) -> Error {
    header::malformed_as("packed file", reason)
}

/// A file's bytes up to its first tile. The entries are in the order of the header's offsets.
pub(in crate::safetensors) fn head(
    json: &[u8],
    base: Option<Version>,
    entries: &[Entry],
) -> Vec<u8> {
    let mut head = Vec::from(MAGIC);
    head.extend(FORMAT_VERSION.to_le_bytes());
    head.extend(u32::from(base.is_some()).to_le_bytes());
    head.extend((json.len() as u64).to_le_bytes());
    head.extend((entries.len() as u64).to_le_bytes());
    head.extend(base.map_or(0, |version| version.0).to_le_bytes());
    head.extend(json);
    for entry in entries {
        let flag = if entry.base.is_some() { HAS_BASE } else { 0 };
        let form = entry.form.size as u32 | (entry.form.coding as u32) << SIZE_BITS;
        head.extend((form | flag).to_le_bytes());
        head.extend(entry.checksum.to_le_bytes());
        if base.is_some() {
            head.extend(entry.base.unwrap_or(0).to_le_bytes());
        }
    }
    head.resize((head.len() + CRC_BYTES).next_multiple_of(ALIGN) - CRC_BYTES, 0);
    head.extend(crc::of(&head).to_le_bytes());
    head
}

/// The length of the file that has this head and these entries.
pub(in crate::safetensors) fn file_len(head: &[u8], entries: &[Entry]) -> usize {
    head.len() + entries.iter().map(|entry| entry.form.padded_size()).sum::<usize>() + CRC_BYTES
}

/// The little-endian number in these bytes.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// Reads the head of a file of `len` bytes. The header that it gives has the tiles' checksums.
pub(in crate::safetensors) fn read(
    len: u64,
    read_exact: impl Fn(u64, usize) -> Result<Vec<u8>>,
) -> Result<(Header, Packing)> {
    let require = |needed: u128| match needed <= len.into() {
        true => Ok(()),
        false => Err(malformed(header::cut_short(len, needed))),
    };
    require(PREAMBLE_BYTES as u128)?;
    let preamble = read_exact(0, PREAMBLE_BYTES)?;
    let [version, is_delta, json_len, count, base] =
        [8..12, 12..16, 16..24, 24..32, 32..40].map(|field| number(&preamble[field]));
    if version != u64::from(FORMAT_VERSION) {
        let reason = format!("it has version {version} of its format, which needs a later hipfile");
        // This is no damage, so a run must not pass over it.
        return Err(error::invalid("packed file", reason));
    }
    if is_delta > 1 || json_len > MAX_HEADER {
        return Err(malformed("its preamble is damaged"));
    }
    let base = (is_delta == 1).then_some(Version(base));
    let entry_bytes = if base.is_some() { 12 } else { 8 };
    let entries_start = PREAMBLE_BYTES + json_len as usize;
    let entries_end = entries_start as u128 + u128::from(count) * entry_bytes as u128;
    let head_len = (entries_end + CRC_BYTES as u128).next_multiple_of(ALIGN as u128);
    require(head_len)?;

    let head = read_exact(0, head_len as usize)?;
    let (summed, checksum) = head.split_at(head.len() - CRC_BYTES);
    if number(checksum) != u64::from(crc::of(summed)) {
        return Err(malformed("its head does not match its checksum"));
    }
    let json = &head[PREAMBLE_BYTES..entries_start];
    let mut header = json::header(json)?;
    heap::check_room(count as usize * 2 * size_of::<Entry>(), "list the file's tiles")?;
    let mut entries = head[entries_start..entries_end as usize].chunks(entry_bytes).map(entry);
    let (mut by_name, mut offset) = (HashMap::new(), head_len as u64);
    for name in header.tensors.offset_keys() {
        let info = header.tensors.info(&name).expect("it has listed the name");
        let bytes = info.data_offsets.1 - info.data_offsets.0;
        let own: Option<Vec<_>> = entries.by_ref().take(bytes.div_ceil(TILE_BYTES)).collect();
        let own = own.filter(|own| are_sound(own, Dtype(info.dtype), bytes, base.is_some()));
        let own =
            own.ok_or_else(|| malformed(format!("its entries for {name:?} are not valid")))?;
        let mut tiles = Vec::with_capacity(own.len());
        for Entry { form, .. } in &own {
            tiles.push(StoredTile { offset, form: *form });
            offset += form.padded_size() as u64;
        }
        let base = own.iter().map(|entry| entry.base).collect::<Option<Vec<_>>>();
        let checksums = own.iter().map(|entry| entry.checksum).collect();
        header.checksums.insert(name.clone(), Stored::Blocks(checksums));
        by_name.insert(name, Arc::new(TileList { tiles, base: base.filter(|_| bytes > 0) }));
    }
    let needed = offset + CRC_BYTES as u64;
    require(needed.into())?;
    if needed < len || entries.next().is_some() {
        return Err(malformed(format!("it has {len} bytes, and its header accounts for less")));
    }
    Ok((header, Packing { base, json: json.into(), by_name }))
}

fn entry(bytes: &[u8]) -> Option<Entry> {
    let first = number(&bytes[..4]) as u32;
    let coding = Coding::of((first & !HAS_BASE) >> SIZE_BITS)?;
    let form = Form { coding, size: first as usize % (1 << SIZE_BITS) };
    let base = (first & HAS_BASE != 0).then(|| number(&bytes[8..]) as u32);
    Some(Entry { form, checksum: number(&bytes[4..8]) as u32, base })
}

/// Whether these can be the entries of a tensor of `bytes` bytes.
fn are_sound(entries: &[Entry], dtype: Dtype, bytes: usize, is_in_delta: bool) -> bool {
    let has_base = is_in_delta && entries.iter().any(|entry| entry.base.is_some());
    let is_sound = |(number, entry): (usize, &Entry)| {
        let len = super::bytes_of(number..number + 1, bytes).len();
        entry.form.suits(len, dtype.elements().width)
            && entry.base.is_some() == has_base
            && (has_base || !entry.form.coding.needs_base())
    };
    entries.len() == bytes.div_ceil(TILE_BYTES) && entries.iter().enumerate().all(is_sound)
}
