//! The memory that pieces wait in.

use hipfile_core::base::error::Result;
use hipfile_core::base::region::Pages;
use hipfile_core::store::supply::SUPPLIED_PIECE;

/// The memory for one piece.
pub(super) enum PieceBuffer {
    Small(Vec<u8>),
    /// It is used again, since faulting new pages in costs more than receiving their bytes.
    Full(Pages),
}

impl PieceBuffer {
    pub(super) fn is_full_for(len: usize) -> bool {
        len > SUPPLIED_PIECE / 2
    }

    /// How much memory a piece of `len` bytes takes.
    pub(super) fn cost_of(len: usize) -> usize {
        if Self::is_full_for(len) { SUPPLIED_PIECE } else { len }
    }

    /// A buffer for `len` bytes, in the `spare` pages if there are any.
    pub(super) fn new(len: usize, spare: impl FnOnce() -> Option<Pages>) -> Result<Self> {
        if !Self::is_full_for(len) {
            return Ok(Self::Small(vec![0; len]));
        }
        spare().map_or_else(|| Pages::new(SUPPLIED_PIECE), Ok).map(Self::Full)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Full(pages) => pages.as_ref(),
        }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Full(pages) => pages.as_mut(),
        }
    }
}
