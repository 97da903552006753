//! Reads a file's header, and says what is wrong with a file that is not what it claims.

use std::fmt::{self, Display, Write};

use hipfile_core::base::error;

use super::json::{self, Header, Index};
use super::pack::format::{self, MAGIC, Packing};
use crate::{Error, Result};

/// The format's limit on a header. An index is held to it too.
pub(super) const MAX_HEADER: u64 = 100_000_000;

/// The header's length comes first, in this many bytes.
pub(super) const PREFIX: u64 = 8;

/// About the most bytes of a reason that an error shows. A name in a file can have millions.
const LONGEST_REASON: usize = 2000;

pub(super) enum Content {
    Tensors { header: Header, data_start: u64 },
    Packed { header: Header, packing: Packing },
    Index(Index),
}

/// Text that may quote a file. Whatever a terminal or a log would act on is escaped, and writing
/// fails once it is full.
#[derive(Default)]
struct Excerpt(String);

impl Write for Excerpt {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for letter in text.chars() {
            match letter {
                _ if self.0.len() >= LONGEST_REASON => return Err(fmt::Error),
                '"' | '\'' | '\\' => self.0.push(letter),
                _ => self.0.extend(letter.escape_debug()),
            }
        }
        Ok(())
    }
}

/// The error for a file's content, which `reason` may quote.
pub(super) fn malformed(reason: impl Display) -> Error {
    malformed_as("safetensors file", reason)
}

/// The same for any kind of file.
pub(super) fn malformed_as(kind: &'static str, reason: impl Display) -> Error {
    let mut excerpt = Excerpt::default();
    if write!(excerpt, "{reason}").is_err() {
        excerpt.0.push_str("...");
    }
    error::corrupt(kind, excerpt.0)
}

pub(super) fn cut_short(len: u64, needed: u128) -> String {
    format!("it is cut short: it has {len} bytes and needs {needed}; download it again")
}

/// The binary formats that people get in a model's place.
fn binary_impostor(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [b'P', b'K', 3, 4, ..] => "it is a zip archive, such as a PyTorch checkpoint or an .npz",
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "it is a NumPy .npy file",
        // A pickle starts with its protocol's number and then an opcode, and no opcode is zero.
        [0x80, 2..=5, 1..=255, ..] => "it is a Python pickle, such as an old PyTorch checkpoint",
        [0xff, 0xfe, 1..=127, 0, 1..=127, 0, ..] => {
            "it is text in UTF-16, and an index must be UTF-8"
        }
        _ => return None,
    })
}

/// The texts that people get in a model's place.
fn text_impostor(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [] => "it is empty",
        _ if start.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; run `git lfs pull` to fetch the file itself"
        }
        [b'<', ..] => "it is an HTML or XML page, probably a download's error message",
        _ => return None,
    })
}

/// Whether the first bytes of a file are those of a text.
fn is_text(start: &[u8]) -> bool {
    let is_plain = |letter: char| !letter.is_control() || letter.is_ascii_whitespace();
    // The last character may have been cut in two.
    start.utf8_chunks().next().is_some_and(|chunk| {
        start.len() - chunk.valid().len() < 4 && chunk.valid().chars().all(is_plain)
    })
}

/// Reads a file of `len` bytes through `read_exact`, which is given an offset and a length.
pub(super) fn read(
    len: u64,
    read_exact: impl Fn(u64, usize) -> Result<Vec<u8>>,
) -> Result<Content> {
    let bytes = |offset: u64, len: u64| read_exact(offset, len as usize);
    let start = bytes(0, len.min(256))?;
    if start.starts_with(MAGIC) {
        let (header, packing) = format::read(len, read_exact)?;
        return Ok(Content::Packed { header, packing });
    }
    let claimed = start.first_chunk().map(|prefix| u64::from_le_bytes(*prefix));
    let cut_short = |needed| malformed(cut_short(len, needed));

    // No text starts with eight bytes that are a small number.
    let Some(header_len) = claimed.filter(|claimed| *claimed <= MAX_HEADER) else {
        let text_start = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start).trim_ascii_start();
        let is_binary = start.iter().take(PREFIX as usize).any(|byte| *byte == 0);
        let impostor = binary_impostor(&start).or(text_impostor(text_start).filter(|_| !is_binary));
        // The first two bytes of a header's length can be letters by chance.
        let is_text = len > 2 && !is_binary && is_text(&start);
        return match (text_start.first(), impostor, claimed) {
            (Some(b'{'), ..) if !is_binary && len <= MAX_HEADER => {
                let skipped = (start.len() - text_start.len()) as u64;
                json::index(&bytes(skipped, len - skipped)?).map(Content::Index)
            }
            (_, Some(what), _) => Err(malformed(what)),
            (Some(b'{'), ..) if is_text => Err(malformed(format!(
                "it is JSON of {len} bytes, past the limit of 100 MB on an index"
            ))),
            _ if is_text => Err(malformed("it is text, and neither a model nor an index")),
            (.., Some(claimed)) => Err(malformed(format!(
                "its header claims {claimed} bytes, past the format's limit of 100 MB"
            ))),
            (.., None) => Err(cut_short(PREFIX.into())),
        };
    };
    let data_start = PREFIX + header_len;
    if len < data_start {
        return Err(cut_short(data_start.into()));
    }
    let header = json::header(&bytes(PREFIX, header_len)?)?;
    match u128::from(data_start) + header.tensors.data_len() as u128 {
        needed if needed > len.into() => Err(cut_short(needed)),
        needed if needed < len.into() => {
            Err(malformed(format!("it has {len} bytes, and its header accounts for only {needed}")))
        }
        _ => Ok(Content::Tensors { header, data_start }),
    }
}
