//! Saving tensors as a file that is whole or absent.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::marker::PhantomData;
use std::os::unix::fs::{OpenOptionsExt as _, PermissionsExt};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;
use hipfile_core::base::error;
use safetensors::tensor::{Metadata, TensorInfo};

use super::Dtype;
use super::header::{MAX_HEADER, PREFIX};
use crate::operand;
use crate::view::OwnedView;
use crate::{Device, DeviceSlice, Error, RegisteredFile, Result, Source, WriteBatch};

/// The header is padded with spaces to this, so that the data can be moved with direct I/O.
const DATA_ALIGN: usize = 4096;

#[derive(Debug)]
struct Tensor {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: OwnedView,
}

/// What a file holds, from its first byte to its last.
struct Layout<'a> {
    header: Vec<u8>,
    data: Vec<DeviceSlice<'a, u8>>,
}

/// Tensors to be saved together, from device or host memory.
#[derive(Debug)]
pub struct Checkpoint<'a> {
    device: Device,
    tensors: BTreeMap<String, Tensor>,
    metadata: HashMap<String, String>,
    /// A host buffer must not be changed between being added and being saved.
    buffers: PhantomData<&'a ()>,
}

impl<'a> Checkpoint<'a> {
    /// An empty checkpoint for `device`'s buffers.
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            tensors: BTreeMap::new(),
            metadata: HashMap::new(),
            buffers: PhantomData,
        }
    }

    /// Adds a tensor, whose bytes are in row-major order.
    ///
    /// # Errors
    /// The name is taken, or the data's size is not that of the shape and type.
    pub fn add(
        &mut self,
        name: impl Into<String>,
        dtype: Dtype,
        shape: &[usize],
        data: impl Source<'a>,
    ) -> Result<()> {
        let name = name.into();
        let view = operand::view(&data);
        if name == "__metadata__" || self.tensors.contains_key(&name) {
            return Err(error::invalid("tensor name", format!("{name:?} is taken")));
        }
        let bits = shape.iter().try_fold(dtype.bits(), |bits, side| bits.checked_mul(*side));
        if bits != view.size().checked_mul(8) {
            return Err(error::invalid(
                "tensor",
                format!("{name:?} has {} bytes, which is not {shape:?} of {dtype}", view.size()),
            ));
        }
        let tensor = Tensor { dtype, shape: shape.to_vec(), bytes: OwnedView::of(view) };
        self.tensors.insert(name, tensor);
        Ok(())
    }

    /// Sets an entry of the file's `__metadata__`.
    pub fn set_metadata(&mut self, key: impl Into<String>, value: impl Into<String>) {
        self.metadata.insert(key.into(), value.into());
    }

    fn layout(&self) -> Result<Layout<'_>> {
        // The widest types go first, which leaves every tensor aligned for its own.
        let mut order: Vec<_> = self.tensors.iter().collect();
        order.sort_by_key(|(_, tensor)| Reverse(tensor.dtype.bits()));
        let mut infos = Vec::new();
        let mut data = Vec::new();
        let mut start = 0;
        for (name, tensor) in order {
            let bytes = DeviceSlice::new(tensor.bytes.view());
            let end = start + bytes.len();
            let shape = tensor.shape.clone();
            let info = TensorInfo { dtype: tensor.dtype.0, shape, data_offsets: (start, end) };
            infos.push((name.clone(), info));
            data.push(bytes);
            start = end;
        }
        let refuse = |reason: String| error::invalid("checkpoint", reason);
        let metadata = Some(self.metadata.clone()).filter(|metadata| !metadata.is_empty());
        let header = Metadata::new(metadata, infos).map_err(|cause| refuse(cause.to_string()))?;
        let mut json = serde_json::to_vec(&header).map_err(|cause| refuse(cause.to_string()))?;
        json.resize(
            (PREFIX as usize + json.len()).next_multiple_of(DATA_ALIGN) - PREFIX as usize,
            b' ',
        );
        if json.len() as u64 > MAX_HEADER {
            return Err(refuse(format!(
                "its header has {} bytes, past the format's limit of 100 MB",
                json.len()
            )));
        }
        let header = [&(json.len() as u64).to_le_bytes()[..], &json].concat();
        Ok(Layout { header, data })
    }

    /// Writes the file, syncs it, and only then puts it in the place of whatever `path` names.
    /// After a crash, a kill or an error, the old file is whole. This waits for earlier work on the
    /// tensors, and needs room for both files. A symbolic link is itself replaced, by a file that
    /// allows no more than the link's target does.
    ///
    /// # Errors
    /// The folder cannot be written to, or the disk is full or failed.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let save = || {
            let Layout { header, data } = self.layout()?;
            if path.exists() {
                // Found now, and not after all has been written: a folder or a device in the way.
                RegisteredFile::open(path).map(drop).or_else(|error| match error.root_cause() {
                    cause @ Error::NotAFile { .. } => Err(cause.clone()),
                    _ => Ok(()),
                })?;
            }
            let mut draft =
                open_draft(path).map_err(|cause| error::os("creating a temporary file", cause))?;
            draft.write_all(&header).map_err(|cause| error::os("write", cause))?;
            let file = RegisteredFile::duplicate(draft.as_file())?;
            let mut batch = WriteBatch::new(&self.device);
            let mut offset = header.len() as u64;
            for bytes in data {
                batch.write_at(&file, bytes, offset);
                offset += bytes.len() as u64;
            }
            batch.run()?.total().map_err(|error| error.root_cause().clone())?;
            draft.commit().map_err(|cause| error::os("syncing and renaming", cause))
        };
        save().map_err(|cause| error::file("save", path, cause))
    }
}

/// Opens the file that is to take the place of `path`.
fn open_draft(path: &Path) -> io::Result<AtomicWriteFile> {
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        // Only a folder can have such a name.
        return Err(rustix::io::Errno::NOTDIR.into());
    }
    let mut options = AtomicWriteFile::options();
    if path.is_symlink() {
        // A link's own mode lets everyone write.
        options.preserve_mode(false);
        if let Ok(target) = path.metadata() {
            options.mode(target.permissions().mode() & 0o777);
        }
    }
    options.open(path)
}
