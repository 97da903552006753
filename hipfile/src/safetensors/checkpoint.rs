//! The tensors of a checkpoint, and the calls that save them.

use std::marker::PhantomData;
use std::path::Path;

use hipfile_core::base::error;

use super::delta::Summed;
use super::save::{self, Contents, Tensor};
use super::{Dtype, SnapshotPool, Target, Version};
use crate::view::OwnedView;
use crate::{Completion, Device, Result, Source, Stream, operand};

/// Tensors to be saved together, from device or host memory. Equal tensors and metadata give equal
/// files, in whatever order they were added. Each tensor gets [checksums](Target::checksums).
#[derive(Debug)]
pub struct Checkpoint<'a> {
    pub(super) device: Device,
    pub(super) contents: Contents,
    /// A host buffer must not be changed between being added and being saved.
    buffers: PhantomData<&'a ()>,
}

impl<'a> Checkpoint<'a> {
    /// An empty checkpoint for `device`'s buffers.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), contents: Contents::default(), buffers: PhantomData }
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
        let bytes = OwnedView::of(operand::view(&data));
        self.insert(name.into(), Tensor { dtype, shape: shape.to_vec(), bytes, is_live: true })
    }

    /// Adds a tensor that is a copy of plain bytes, such as a random generator's state.
    ///
    /// # Errors
    /// As for [`add`](Self::add), or the host has no memory for the copy.
    pub fn add_bytes(
        &mut self,
        name: impl Into<String>,
        dtype: Dtype,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<()> {
        let bytes = save::private_copy(&self.device, bytes)?;
        self.insert(name.into(), Tensor { dtype, shape: shape.to_vec(), bytes, is_live: false })
    }

    fn insert(&mut self, name: String, tensor: Tensor) -> Result<()> {
        if name == "__metadata__" || self.contents.tensors.contains_key(&name) {
            return Err(error::invalid("tensor name", format!("{name:?} is taken")));
        }
        tensor.dtype.check_size(&name, &tensor.shape, tensor.bytes.view().size())?;
        self.contents.tensors.insert(name, tensor);
        Ok(())
    }

    /// Sets an entry of each file's `__metadata__`.
    pub fn set_metadata(&mut self, key: impl Into<String>, value: impl Into<String>) {
        self.contents.metadata.insert(key.into(), value.into());
    }

    /// The name of its tensors as they are now, after earlier work on them. It sums them all.
    ///
    /// # Errors
    /// The driver failed.
    pub fn version(&self) -> Result<Version> {
        Ok(Summed::of(&self.device, &self.contents)?.version())
    }

    /// Writes the file, syncs it, and only then puts it in the place of whatever `path` names.
    /// After a crash, a kill or an error, the old file is whole. This waits for earlier work on the
    /// tensors, and needs disk space for both files. A symbolic link is itself replaced, by a file
    /// that allows no more than the link's target does.
    ///
    /// **The tensors must not change until this returns.** Otherwise the file mixes their old and
    /// new values, and only a load finds that it fails its checksums. To go on training, use [`save_async`](Self::save_async).
    ///
    /// # Errors
    /// The folder cannot be written to, or the disk is full or failed.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_to(&Target::file(path))
    }

    /// [Saves](Self::save) to any target, such as a folder of shards.
    ///
    /// # Errors
    /// As for [`save`](Self::save).
    pub fn save_to(&self, target: &Target) -> Result<()> {
        save::now(&self.device, &self.contents, target)
    }

    /// Saves the tensors as they are at this point of `stream`, whose later work may change them.
    /// The completion ends once the checkpoint is durable. Wait for it before the process exits.
    ///
    /// The stream copies them to the pool's device memory, and then to its pinned memory. What fits
    /// in neither is written first, and this call blocks until it has been. It also blocks while
    /// earlier saves hold memory that it needs. Tensors in host memory are copied during the call,
    /// after our own transfers that fill them: to pinned memory, or to the heap if they have at
    /// most 64 KiB. So they are free once this has returned and the stream has passed this point.
    ///
    /// This process's saves to one target land in the order that they were asked for. One that is
    /// behind a failed read on the stream fails, and leaves the old checkpoint. So does one that is
    /// [cancelled](Completion::cancel) before its last sync, whatever it is waiting for. If
    /// the completion is dropped, [`Device::synchronize`] reports a failure.
    ///
    /// ```
    /// use hipfile::safetensors::{Checkpoint, Dtype, Model, SnapshotPool, Target};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.safetensors");
    /// let gpu = hipfile::Device::auto()?;
    /// let (weight, stream) = (gpu.alloc_from(&[1u8, 2])?, gpu.stream()?);
    /// let pool = SnapshotPool::new(&gpu, 1 << 20, 0)?;
    /// let mut checkpoint = Checkpoint::new(&gpu);
    /// checkpoint.add("weight", Dtype::U8, &[2], &weight)?;
    /// let durable = checkpoint.save_async(&Target::file(&path), &pool, &stream)?;
    /// weight.fill_async(0, &stream)?;
    /// durable.wait()?;
    /// assert_eq!(Model::open(&path)?.load(&gpu)?["weight"].data().to_vec()?, [1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// The devices differ, the stream is under graph capture, or the driver failed. Failures of the
    /// disk go to the completion.
    pub fn save_async(
        &self,
        target: &Target,
        pool: &SnapshotPool,
        stream: &Stream,
    ) -> Result<Completion<()>> {
        save::from_snapshot(&self.device, &self.contents, target, pool, stream)
    }
}
