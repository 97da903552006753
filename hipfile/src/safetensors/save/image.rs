//! What each file of a checkpoint holds. Equal contents give equal bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use hipfile_core::base::error;
use safetensors::tensor::TensorInfo;
use serde_json::json;

use crate::Result;
use crate::safetensors::Dtype;
use crate::safetensors::header::{MAX_HEADER, PREFIX};
use crate::view::OwnedView;

/// The header is padded with spaces to this, so that the data can be moved with direct I/O.
pub(super) const DATA_ALIGN: usize = 4096;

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
}

/// One file.
pub(super) struct Image {
    metadata: Arc<BTreeMap<String, String>>,
    /// In file order, as the pieces are.
    pub(super) tensors: Vec<(String, TensorInfo)>,
    pub(super) pieces: Vec<Piece>,
}

impl Contents {
    /// At least one file. None has more than `limit` bytes of tensors, unless one tensor has.
    pub(super) fn images(&self, limit: u64) -> Vec<Image> {
        let metadata = Arc::new(self.metadata.clone());
        let mut images = Vec::new();
        let mut members = Vec::new();
        let mut filled = 0;
        for (name, tensor) in &self.tensors {
            let size = tensor.bytes.view().size() as u64;
            if !members.is_empty() && filled + size > limit {
                images.push(Image::of(std::mem::take(&mut members), &metadata));
                filled = 0;
            }
            members.push((name, tensor));
            filled += size;
        }
        images.push(Image::of(members, &metadata));
        images
    }
}

impl Image {
    fn of(mut members: Vec<(&String, &Tensor)>, metadata: &Arc<BTreeMap<String, String>>) -> Self {
        // The widest types go first, which leaves every tensor aligned for its own.
        members.sort_by_key(|(_, tensor)| Reverse(tensor.dtype.bits()));
        let mut tensors = Vec::new();
        let mut pieces = Vec::new();
        let mut offset = 0;
        for (name, tensor) in members {
            let view = tensor.bytes.view();
            let end = offset + view.size();
            let shape = tensor.shape.clone();
            let info = TensorInfo { dtype: tensor.dtype.0, shape, data_offsets: (offset, end) };
            tensors.push((name.clone(), info));
            if end > offset {
                pieces.push(Piece { offset, bytes: OwnedView::of(view), is_live: tensor.is_live });
            }
            offset = end;
        }
        Self { metadata: Arc::clone(metadata), tensors, pieces }
    }

    /// The size of its tensors.
    pub(super) fn data_bytes(&self) -> u64 {
        self.tensors
            .iter()
            .map(|(_, info)| (info.data_offsets.1 - info.data_offsets.0) as u64)
            .sum()
    }

    pub(super) fn has_live_pieces(&self) -> bool {
        self.pieces.iter().any(|piece| piece.is_live)
    }

    /// The file's bytes up to its first tensor.
    pub(super) fn header(&self) -> Result<Vec<u8>> {
        // The safetensors crate would write the metadata in a new order each time.
        let metadata = (!self.metadata.is_empty())
            .then(|| format!("\"__metadata__\":{}", json!(*self.metadata)));
        let tensors =
            self.tensors.iter().map(|(name, info)| format!("{}:{}", json!(name), json!(info)));
        let members: Vec<_> = metadata.into_iter().chain(tensors).collect();
        let mut json = format!("{{{}}}", members.join(",")).into_bytes();
        let padded = (PREFIX as usize + json.len()).next_multiple_of(DATA_ALIGN) - PREFIX as usize;
        if padded as u64 > MAX_HEADER {
            let reason =
                format!("its header has {padded} bytes, past the format's limit of 100 MB");
            return Err(error::invalid("checkpoint", reason));
        }
        json.resize(padded, b' ');
        Ok([&(padded as u64).to_le_bytes()[..], &json].concat())
    }
}
