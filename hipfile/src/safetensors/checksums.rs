//! A tensor's checksums as its header has them, and the choice of which bytes to check.

use std::fmt::Write;
use std::str::FromStr;
use std::sync::Arc;

use hipfile_core::base::crc::BLOCK;
use hipfile_core::base::error;

use crate::{Error, Result};

/// The field of a tensor's entry. docs/formats.md specifies it.
pub(super) const FIELD: &str = "hipfile_crc32c";

/// The field's value starts with its version.
const VERSION: &str = "1:";

/// The hexadecimal digits of one checksum.
const DIGITS: usize = 8;

/// Which of a load's bytes are compared with the checksums that they were saved with.
///
/// A tensor has one for each block of 256 KiB. Bytes are checked where they land, so that covers the
/// disk, the network, the link and the memory on the way. A block that does not match is read once
/// more, and then fails the load with [`Error::Checksum`]. A tensor with no checksums is not checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Checking {
    /// Each block that the load reads whole. That is all of a whole tensor, all but the ends of a
    /// range of rows, and usually none of a range of columns.
    #[default]
    Auto,
    /// Every byte. Each block that is wanted only in part is also read whole, to host memory.
    All,
    /// None, as for rescuing what is left of a damaged file.
    Off,
}

/// From `auto`, `all` or `off`.
impl FromStr for Checking {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::Auto),
            "all" => Ok(Self::All),
            "off" => Ok(Self::Off),
            _ => Err(error::invalid("check", format!("{text:?} is not auto, all or off"))),
        }
    }
}

/// What a tensor's entry says of its checksums.
#[derive(Clone, Debug)]
pub(super) enum Stored {
    Absent,
    Blocks(Arc<[u32]>),
    /// It fails only a load that checks, so that the tensor can still be rescued.
    Damaged,
}

impl Stored {
    /// From the field's JSON, for a tensor of `bytes` bytes.
    pub(super) fn parse(json: &str, bytes: usize) -> Self {
        let parse = || {
            let text: String = serde_json::from_str(json).ok()?;
            let digits = text.strip_prefix(VERSION)?.as_bytes();
            let add_digit =
                |crc: u32, digit: &u8| Some(crc << 4 | char::from(*digit).to_digit(16)?);
            let blocks = digits.chunks(DIGITS).map(|crc| crc.iter().try_fold(0, add_digit));
            let has_each_block = digits.len() == bytes.div_ceil(BLOCK) * DIGITS;
            blocks.collect::<Option<_>>().filter(|_| has_each_block)
        };
        parse().map_or(Self::Damaged, Self::Blocks)
    }
}

/// The field's value.
pub(super) fn encode(blocks: impl Iterator<Item = u32>) -> String {
    let mut text = String::from(VERSION);
    blocks.for_each(|crc| _ = write!(text, "{crc:08x}"));
    text
}
