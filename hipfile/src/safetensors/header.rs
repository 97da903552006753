//! Reads a file's header, and says what is wrong with a file that is not what it claims.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use hipfile_core::base::error;
use safetensors::tensor::Metadata;

use crate::{Error, RegisteredFile, Result};

/// The format's limit on a header. An index is held to it too.
pub(super) const MAX_HEADER: u64 = 100_000_000;

/// The header's length comes first, in this many bytes.
pub(super) const PREFIX: u64 = 8;

pub(super) enum Content {
    Tensors { header: Metadata, data_start: u64 },
    Index(serde_json::Value),
}

pub(super) fn malformed(reason: impl Into<String>) -> Error {
    error::corrupt("safetensors file", reason)
}

/// What people get in a model's place.
fn impostor(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [] => "it is empty",
        _ if start.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; run `git lfs pull` to fetch the file itself"
        }
        [b'<', ..] => "it is an HTML or XML page, probably a download's error message",
        [b'P', b'K', 3, 4, ..] => "it is a zip archive, such as a PyTorch checkpoint",
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file",
        _ => return None,
    })
}

pub(super) fn read(file: &RegisteredFile) -> Result<Content> {
    let plain =
        File::from(file.as_fd().try_clone_to_owned().map_err(|cause| error::os("dup", cause))?);
    let bytes = |offset: u64, len: u64| {
        let mut bytes = vec![0; len as usize];
        plain.read_exact_at(&mut bytes, offset).map(|()| bytes).map_err(|cause| {
            match cause.kind() {
                std::io::ErrorKind::UnexpectedEof => Error::FileShrank,
                _ => error::os("pread", cause),
            }
        })
    };
    let len = file.len()?;
    let start = bytes(0, len.min(256))?;
    let claimed = start.first_chunk().map(|prefix| u64::from_le_bytes(*prefix));
    let cut_short = |needed: u128| {
        malformed(format!(
            "it is cut short: it has {len} bytes and needs {needed}; download it again"
        ))
    };

    // No text starts with eight bytes that are a small number.
    let Some(header_len) = claimed.filter(|claimed| *claimed <= MAX_HEADER) else {
        let text_start = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start).trim_ascii_start();
        let is_binary = start.iter().take(PREFIX as usize).any(|byte| *byte == 0);
        return match (text_start.first(), impostor(text_start), claimed) {
            (Some(b'{'), ..) if !is_binary && len <= MAX_HEADER => {
                let skipped = (start.len() - text_start.len()) as u64;
                let index = serde_json::from_slice(&bytes(skipped, len - skipped)?);
                index
                    .map(Content::Index)
                    .map_err(|cause| malformed(format!("it is not a valid index: {cause}")))
            }
            (_, Some(what), _)
                if !is_binary || start.starts_with(b"PK") || start.starts_with(b"GGUF") =>
            {
                Err(malformed(what))
            }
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
    let header: Metadata = serde_json::from_slice(&bytes(PREFIX, header_len)?)
        .map_err(|cause| malformed(format!("its header is not valid: {cause}")))?;
    match u128::from(data_start) + header.data_len() as u128 {
        needed if needed > len.into() => Err(cut_short(needed)),
        needed if needed < len.into() => {
            Err(malformed(format!("it has {len} bytes, and its header accounts for only {needed}")))
        }
        _ => Ok(Content::Tensors { header, data_start }),
    }
}
