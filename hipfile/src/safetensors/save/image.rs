//! What each file of a checkpoint holds. Equal contents give equal bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use hipfile_core::base::error;
use hipfile_core::store::Sums;
use safetensors::tensor::TensorInfo;
use serde_json::json;

use super::Target;
use crate::Result;
use crate::safetensors::Dtype;
use crate::safetensors::checksums::{self, FIELD};
use crate::safetensors::header::{MAX_HEADER, PREFIX};
use crate::view::OwnedView;

/// The header is padded with spaces to this, so that the data can be moved with direct I/O.
pub(super) const DATA_ALIGN: usize = 4096;

/// How a file is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::safetensors) enum Style {
    /// Its data starts at a multiple of [`DATA_ALIGN`].
    Aligned,
    /// As the `safetensors` crate would, byte for byte.
    Stock,
}

#[derive(Debug)]
pub(in crate::safetensors) struct Tensor {
    pub(in crate::safetensors) dtype: Dtype,
    pub(in crate::safetensors) shape: Vec<usize>,
    pub(in crate::safetensors) bytes: OwnedView,
    /// Whether the bytes are the user's, who may change them once the save's call has returned.
    pub(in crate::safetensors) is_live: bool,
}

/// All that a checkpoint has been given.
#[derive(Debug, Default)]
pub(in crate::safetensors) struct Contents {
    pub(in crate::safetensors) tensors: BTreeMap<String, Tensor>,
    pub(in crate::safetensors) metadata: BTreeMap<String, String>,
}

/// Bytes that are contiguous in memory and in the file.
pub(super) struct Piece {
    /// Counted from the end of the header.
    pub(super) offset: usize,
    pub(super) bytes: OwnedView,
    /// As for a [`Tensor`].
    pub(super) is_live: bool,
    /// That of its first byte among the checksums. A snapshot's copy has none: it may span tensors.
    pub(super) position: Option<u64>,
}

/// What a header says of a tensor.
#[derive(Debug)]
pub(in crate::safetensors) struct Entry {
    pub(in crate::safetensors) name: String,
    pub(in crate::safetensors) info: TensorInfo,
    /// That of its first byte among the checksums.
    pub(in crate::safetensors) position: u64,
}

impl Entry {
    pub(super) fn bytes(&self) -> usize {
        self.info.data_offsets.1 - self.info.data_offsets.0
    }
}

/// A tensor with its name and its position.
type Member<'a> = (&'a String, &'a Tensor, u64);

/// One file.
pub(super) struct Image {
    style: Style,
    metadata: Arc<BTreeMap<String, String>>,
    /// In file order, as the pieces are.
    pub(super) tensors: Vec<Entry>,
    pub(super) pieces: Vec<Piece>,
    /// Those of the whole checkpoint, if it gets checksums. They are taken after it is laid out.
    pub(super) sums: Option<Arc<Sums>>,
}

impl Contents {
    /// At least one file. None has more than the target's limit of tensors, unless one tensor has.
    pub(super) fn images(&self, target: &Target) -> Vec<Image> {
        let mut sums = Sums::default();
        let mut files = vec![Vec::new()];
        let mut filled = 0;
        for (name, tensor) in &self.tensors {
            let size = tensor.bytes.view().size();
            let is_full = filled + size as u64 > target.shard_limit();
            if is_full && files.last().is_some_and(|members| !members.is_empty()) {
                files.push(Vec::new());
                filled = 0;
            }
            files.last_mut().expect("there is a file").push((name, tensor, sums.push(size)));
            filled += size as u64;
        }
        let metadata = Arc::new(self.metadata.clone());
        let sums = target.has_checksums().then(|| Arc::new(sums));
        let image = |members| Image::of(members, target.style, &metadata, sums.clone());
        files.into_iter().map(image).collect()
    }
}

impl Image {
    fn of(
        mut members: Vec<Member<'_>>,
        style: Style,
        metadata: &Arc<BTreeMap<String, String>>,
        sums: Option<Arc<Sums>>,
    ) -> Self {
        // The widest types go first, which leaves every tensor aligned for its own.
        match style {
            Style::Aligned => members.sort_by_key(|(_, tensor, _)| Reverse(tensor.dtype.bits())),
            Style::Stock => members.sort_by_key(|(_, tensor, _)| Reverse(tensor.dtype.0)),
        }
        let mut tensors = Vec::new();
        let mut pieces = Vec::new();
        let mut offset = 0;
        for (name, tensor, position) in members {
            let view = tensor.bytes.view();
            let end = offset + view.size();
            let shape = tensor.shape.clone();
            let info = TensorInfo { dtype: tensor.dtype.0, shape, data_offsets: (offset, end) };
            tensors.push(Entry { name: name.clone(), info, position });
            if end > offset {
                let (bytes, is_live) = (OwnedView::of(view), tensor.is_live);
                pieces.push(Piece { offset, bytes, is_live, position: Some(position) });
            }
            offset = end;
        }
        Self { style, metadata: Arc::clone(metadata), tensors, pieces, sums }
    }

    /// The size of its tensors.
    pub(super) fn data_bytes(&self) -> u64 {
        self.tensors.iter().map(|entry| entry.bytes() as u64).sum()
    }

    pub(super) fn has_live_pieces(&self) -> bool {
        self.pieces.iter().any(|piece| piece.is_live)
    }

    pub(super) fn header(&self) -> Result<Vec<u8>> {
        header(self.style, &self.metadata, &self.tensors, self.sums.as_deref())
    }
}

/// A file's bytes up to its first tensor. Their count does not depend on the checksums' values.
pub(in crate::safetensors) fn header(
    style: Style,
    metadata: &BTreeMap<String, String>,
    tensors: &[Entry],
    sums: Option<&Sums>,
) -> Result<Vec<u8>> {
    // The safetensors crate would write the metadata in a new order each time.
    let metadata = (!metadata.is_empty()).then(|| format!("\"__metadata__\":{}", json!(metadata)));
    let describe = |entry: &Entry| {
        let mut fields = json!(entry.info);
        if style == Style::Stock {
            let [dtype, shape, offsets] = ["dtype", "shape", "data_offsets"].map(|it| &fields[it]);
            let name = json!(entry.name);
            return format!(
                r#"{name}:{{"dtype":{dtype},"shape":{shape},"data_offsets":{offsets}}}"#
            );
        }
        if let Some(sums) = sums {
            fields[FIELD] = checksums::encode(sums.of(entry.position, entry.bytes())).into();
        }
        format!("{}:{fields}", json!(entry.name))
    };
    let members: Vec<_> = metadata.into_iter().chain(tensors.iter().map(describe)).collect();
    let mut json = format!("{{{}}}", members.join(",")).into_bytes();
    let align = if style == Style::Stock { PREFIX as usize } else { DATA_ALIGN };
    let padded = (PREFIX as usize + json.len()).next_multiple_of(align) - PREFIX as usize;
    if padded as u64 > MAX_HEADER {
        let reason = format!("its header has {padded} bytes, past the format's limit of 100 MB");
        return Err(error::invalid("checkpoint", reason));
    }
    json.resize(padded, b' ');
    Ok([&(padded as u64).to_le_bytes()[..], &json].concat())
}
