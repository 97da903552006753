//! The difference between two versions of a model's weights.

mod apply;
mod head;
mod making;
mod tracker;
mod weights;

use std::fmt;
use std::path::Path;

use hipfile_core::base::{error, process};
use hipfile_core::device::Place;

pub(super) use self::head::{Head, base_of};
pub use self::head::{check_file, describe_delta};
pub(super) use self::making::{Summed, json_of};
pub use self::tracker::Tracker;
pub use self::weights::Weights;
use super::destination::OwnedDestination;
use super::{Checkpoint, TensorInfo, Version};
use crate::{Device, DeviceSlice, Draft, Error, Priority, Result, WriteBatch};

/// What turns one [`Version`] of some tensors into another, bit for bit. After a step of training it
/// is a hundredth of their size, or less. Whatever has changed too much is in it whole, and packed.
///
/// It lies in its device's memory, if that has room. Its file also [opens](super::OpenOptions::delta)
/// together with its base, as one model.
///
/// ```
/// use hipfile::safetensors::{Checkpoint, Delta, Dtype, Weights};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("step.hipack");
/// let gpu = hipfile::Device::auto()?;
/// let (served, trained) = (gpu.alloc_from(&[1.0f32, 2.0])?, gpu.alloc_from(&[1.0f32, 2.5])?);
/// let (mut old, mut new) = (Checkpoint::new(&gpu), Checkpoint::new(&gpu));
/// old.add("weight", Dtype::F32, &[2], &served)?;
/// new.add("weight", Dtype::F32, &[2], &trained)?;
/// Delta::between(&old, &new)?.save(&path)?;
///
/// let mut weights = Weights::new(&gpu);
/// weights.add("weight", Dtype::F32, &[2], &served)?;
/// Delta::open(&path, &gpu)?.apply(&mut weights)?;
/// assert_eq!(served.to_vec()?, [1.0, 2.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Delta {
    device: Device,
    /// All of its file. Nothing changes it any more.
    image: OwnedDestination,
    /// In the order of their names.
    tensors: Vec<TensorInfo>,
    base: Version,
    result: Version,
}

impl Delta {
    fn new(
        device: &Device,
        image: OwnedDestination,
        base: Version,
        mut tensors: Vec<TensorInfo>,
    ) -> Self {
        tensors.sort_unstable_by(|first, second| first.name().cmp(second.name()));
        let result = Version::of_stored(&tensors).expect("packed tensors have checksums");
        Self { device: device.clone(), image, tensors, base, result }
    }

    /// The delta from `old` to `new`, after earlier work on their tensors, which must not change
    /// meanwhile. It has the names and the metadata of `new`. A tensor is stored whole if `old` has
    /// none of its name, type and shape.
    ///
    /// # Errors
    /// The two are of different devices, or there is no memory for it.
    pub fn between(old: &Checkpoint<'_>, new: &Checkpoint<'_>) -> Result<Self> {
        if old.device != new.device {
            return Err(Error::DeviceMismatch("two checkpoints"));
        }
        making::between(&new.device, &old.contents, &new.contents)
    }

    /// Reads a delta's file or URL into `device`'s memory, and checks it.
    ///
    /// # Errors
    /// It is missing, damaged or no delta, or there is no memory for it.
    pub fn open(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        process::check()?;
        let path = path.as_ref();
        let Head { file, tensors, base, .. } = Head::open(path, 0)?;
        let read = || {
            // The kernels are loaded now, so that applying it need not wait for them.
            let engine = &device.engine;
            let plain_bytes = tensors.iter().map(TensorInfo::bytes).sum();
            engine.tiles.expect_decoding(plain_bytes);
            engine.checksums.expect(plain_bytes);
            let place = engine.tiles.place_for_decoding(Place::Device, plain_bytes);
            let image =
                OwnedDestination::whole(engine, engine.tiles.scratch(file.len()? as usize, place)?);
            head::read_checked(&file, device, image.bytes()).map(|()| image)
        };
        let image = read().map_err(|cause| error::file("load", path, cause))?;
        Ok(Self::new(device, image, base, tensors))
    }

    /// Writes it to a file or a URL, as [`Checkpoint::save`] does: durably, and whole or not at all.
    ///
    /// # Errors
    /// The folder cannot be written to, or the disk is full or failed.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let draft = Draft::builder().expected_len(self.bytes() as u64).open(path)?;
        let (image, mut batch) = (self.image.as_source(), WriteBatch::new(&self.device));
        batch.write_at(draft.file(), DeviceSlice::<u8>::new(image.view()), 0);
        batch.spawn()?.wait().total()?;
        draft.commit()
    }

    /// Changes `weights` in place, after earlier work on them, and gives them its result as their version.
    /// It first checks that they are its base, and afterwards that they are its result.
    ///
    /// Checksums cannot vouch for a tensor that `weights` lacks, nor for the ends of a slice. Then
    /// they must be [known](Weights::set_version) to be its base.
    ///
    /// # Errors
    /// With no byte changed: [`Error::WrongBase`], or a tensor does not fit the delta's, or two overlap.
    /// After that only the device can fail, or a forged delta. The weights then have no version.
    pub fn apply(&self, weights: &mut Weights<'_>) -> Result<()> {
        apply::apply(self, weights, Priority::Normal)
    }

    /// The version that it changes.
    pub fn base(&self) -> Version {
        self.base
    }

    /// The version that it makes.
    pub fn result(&self) -> Version {
        self.result
    }

    /// Its size, in memory and as a file.
    pub fn bytes(&self) -> usize {
        self.image.bytes().size()
    }

    /// The size of the tensors of its result.
    pub(super) fn plain_bytes(&self) -> usize {
        self.tensors.iter().map(TensorInfo::bytes).sum()
    }

    /// The tensor of its result that has this name.
    pub fn get(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.binary_search_by(|info| info.name().cmp(name)).ok().map(|at| &self.tensors[at])
    }
}

impl fmt::Debug for Delta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delta")
            .field("base", &self.base)
            .field("result", &self.result)
            .field("bytes", &self.bytes())
            .finish_non_exhaustive()
    }
}
