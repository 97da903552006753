//! Tensors that are stored as tiles, in a `.hipack` file. docs/formats.md specifies it.
//!
//! | Module | Is about |
//! |---|---|
//! | `format`, `version` | a file's head, and the name of a set of weights |
//! | `tiled` | one tensor's tiles, which any thread can read as if they were a plain file |
//! | `spans` | which tiles a slice needs, and where their bytes go |
//! | `fill`, `unpacking` | loading whole tiles into memory, and a plan's slices by way of that |
//! | `input`, `output` | measuring tensors in memory, and writing their file |
//! | `rewrite` | the same for models in files, in bounded memory |

mod fill;
pub(super) mod format;
pub(crate) mod input;
pub(super) mod output;
#[cfg(feature = "__internals")]
pub(crate) mod rewrite;
pub(super) mod spans;
pub(super) mod tiled;
pub(super) mod unpacking;
pub(super) mod version;

use std::ops::Range;

use hipfile_core::base::crc::BLOCK;
use hipfile_core::tiles::TILE_BYTES;

// A tile's checksum is that of a block.
const _: () = assert!(TILE_BYTES == BLOCK);

/// The numbers of the tiles that these bytes of a tensor touch.
pub(super) fn tiles_of(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / TILE_BYTES..bytes.end.div_ceil(TILE_BYTES)
}

/// The bytes of these tiles, in a tensor of `len` bytes.
pub(super) fn bytes_of(tiles: Range<usize>, len: usize) -> Range<usize> {
    tiles.start * TILE_BYTES..len.min(tiles.end * TILE_BYTES)
}
