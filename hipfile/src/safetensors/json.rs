//! The JSON of a header or an index.
//!
//! No value is parsed into a tree, which can take a hundred times the size of its text. What is
//! left is bounded, and parsing starts only if there is enough memory for it.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;

use hipfile_core::base::heap;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::checksums::Stored;
use super::header::malformed;
use crate::{Error, Result};

/// An object whose values are still text. Of two members with one name, it has the last.
type Members<'a> = BTreeMap<String, &'a RawValue>;

/// What a header says.
pub(super) struct Header {
    pub(super) tensors: Metadata,
    /// By name, for the tensors that have any.
    pub(super) checksums: HashMap<String, Stored>,
    pub(super) metadata: BTreeMap<String, String>,
    pub(super) has_metadata: bool,
}

/// A tensor's entry in a header.
#[derive(Deserialize)]
#[serde(expecting = "a tensor's entry")]
struct Entry<'a> {
    dtype: safetensors::Dtype,
    shape: Vec<usize>,
    data_offsets: (usize, usize),
    #[serde(borrow, default)]
    hipfile_crc32c: Option<&'a RawValue>,
}

/// The names of the tensors that an index assigns to each shard.
pub(super) type Index = BTreeMap<String, Vec<String>>;

fn check_memory(text: &[u8]) -> Result<()> {
    /// Two bytes of a shape become a word, in a list that grows by doubling and is then copied.
    const PER_BYTE: usize = 16;
    /// A member has a place in two maps, and an allocation each for its name and its value.
    const PER_MEMBER: usize = 256;
    let members = text.iter().filter(|byte| **byte == b':').count();
    heap::check_room(text.len() * PER_BYTE + members * PER_MEMBER, "parse the file's JSON")
}

fn invalid_header(cause: impl Display) -> Error {
    malformed(format_args!("its header is not valid: {cause}"))
}

pub(super) fn header(text: &[u8]) -> Result<Header> {
    check_memory(text)?;
    let members: Members<'_> = serde_json::from_slice(text).map_err(invalid_header)?;
    let mut metadata: Option<BTreeMap<_, _>> = None;
    let mut tensors: Vec<(String, TensorInfo)> = Vec::with_capacity(members.len());
    let mut checksums = HashMap::new();
    for (name, value) in members {
        let invalid_member = |cause| invalid_header(format_args!("in {name:?}, {cause}"));
        if name == "__metadata__" {
            metadata = serde_json::from_str(value.get()).map_err(invalid_member)?;
        } else {
            let Entry { dtype, shape, data_offsets, hipfile_crc32c } =
                serde_json::from_str(value.get()).map_err(invalid_member)?;
            if let Some(field) = hipfile_crc32c {
                let bytes = data_offsets.1.saturating_sub(data_offsets.0);
                checksums.insert(name.clone(), Stored::parse(field.get(), bytes));
            }
            tensors.push((name, TensorInfo { dtype, shape, data_offsets }));
        }
    }
    tensors.sort_unstable_by_key(|(_, info)| info.data_offsets);
    let tensors = Metadata::new(None, tensors).map_err(invalid_header)?;
    let has_metadata = metadata.is_some();
    Ok(Header { tensors, checksums, has_metadata, metadata: metadata.unwrap_or_default() })
}

pub(super) fn index(text: &[u8]) -> Result<Index> {
    check_memory(text)?;
    let members: Members<'_> = serde_json::from_slice(text)
        .map_err(|cause| malformed(format!("it is not a valid index: {cause}")))?;
    let weight_map: Members<'_> = members
        .get("weight_map")
        .and_then(|value| serde_json::from_str(value.get()).ok())
        .ok_or_else(|| malformed("it is JSON, but has no \"weight_map\" as an index would"))?;
    let mut index = Index::new();
    for (tensor, value) in weight_map {
        let shard: String = serde_json::from_str(value.get()).unwrap_or_default();
        if shard.is_empty() {
            return Err(malformed(format_args!("it gives {tensor:?} no shard's name")));
        }
        index.entry(shard).or_default().push(tensor);
    }
    Ok(index)
}
