//! A folder of versions, which one trainer adds to and any number of servers follow.

mod names;
mod update;

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::{Use, error};

use self::names::{File, Listing};
pub use self::update::{Applied, Update};
use super::{Checkpoint, Delta, Tracker, Version};
use crate::checkpoint::{Directory, Names, directory, marked_by, marker_for};
use crate::{Device, Result};

/// The versions of a model's weights, in a folder or under a prefix. Each is a [`Delta`] from the one
/// before, and now and then one is also there whole, and packed.
///
/// ```
/// use hipfile::safetensors::{Checkpoint, Dtype, Feed, Tracker, Weights};
///
/// # let folder = tempfile::tempdir()?;
/// let (gpu, feed) = (hipfile::Device::auto()?, Feed::new(&folder)?);
/// let (trained, served) = (gpu.alloc::<f32>(1000)?, gpu.alloc::<f32>(1000)?);
/// let (mut tracker, mut checkpoint) = (Tracker::new(&gpu), Checkpoint::new(&gpu));
/// checkpoint.add("weight", Dtype::F32, &[1000], &trained)?;
/// let mut weights = Weights::new(&gpu);
/// weights.add("weight", Dtype::F32, &[1000], &served)?;
///
/// for step in 0..3 {
///     trained.slice(step..step + 1)?.fill(0.5)?;
///     feed.publish(&mut tracker, &checkpoint)?;
///
///     // A server does this in a process of its own, and pauses only to apply the update.
///     if let Some(update) = feed.fetch(&gpu, weights.version())? {
///         update.apply(&mut weights)?;
///     }
///     assert_eq!(served.to_vec()?, trained.to_vec()?);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Feed {
    directory: Arc<dyn Directory>,
    whole_every: NonZero<u64>,
    keep: NonZero<usize>,
}

impl Feed {
    /// The feed in a folder, or under a prefix. The first version makes the folder.
    ///
    /// # Errors
    /// The path is relative, and the working directory is gone.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self> {
        /// So many deltas of a hundredth are half of a whole version.
        const WHOLE_EVERY: NonZero<u64> = NonZero::new(50).unwrap();
        /// The older one serves whoever has just begun to read it, and stands in if the newer is damaged.
        const KEEP: NonZero<usize> = NonZero::new(2).unwrap();
        Ok(Self { directory: directory(folder.as_ref())?, whole_every: WHOLE_EVERY, keep: KEEP })
    }

    /// Publishes one version in `count` whole too. The default is 50.
    ///
    /// # Errors
    /// The count is 0.
    pub fn whole_every(self, count: u64) -> Result<Self> {
        let refusal = || error::invalid("whole_every", "it must be at least 1");
        Ok(Self { whole_every: NonZero::new(count).ok_or_else(refusal)?, ..self })
    }

    /// Keeps the newest `count` whole versions, and the deltas since the oldest of those. The default is 2.
    ///
    /// # Errors
    /// The count is 0.
    pub fn keep(self, count: usize) -> Result<Self> {
        let refusal = || error::invalid("keep", "a feed must keep at least one whole version");
        Ok(Self { keep: NonZero::new(count).ok_or_else(refusal)?, ..self })
    }

    /// Makes `tensors` the newest version, durably, and gives its number. They count from 0. If the
    /// newest is these very weights, nothing is added. The tensors must not change until this returns.
    ///
    /// The version is whole, with no delta, unless `tracker` has the one before. Only one process at a
    /// time may publish to a prefix. Nothing is deleted but older versions, and drafts that a kill left.
    ///
    /// # Errors
    /// As for [`Tracker::update`] and [`Checkpoint::save`]. Followers then find this version, or the last.
    pub fn publish(&self, tracker: &mut Tracker, tensors: &Checkpoint<'_>) -> Result<u64> {
        let mut publish = || {
            let delta = tracker.delta_to(tensors)?;
            let number = self.add(tensors, delta)?;
            tracker.keep(tensors).map(|()| number)
        };
        publish().map_err(|cause| error::file("publish to", self.directory.path(), cause))
    }

    fn add(&self, tensors: &Checkpoint<'_>, delta: Option<Delta>) -> Result<u64> {
        let version =
            delta.as_ref().map_or_else(|| tensors.version(), |delta| Ok(delta.result()))?;
        let lock = self.directory.lock(Use::Exclusive)?;
        let names = self.directory.names()?;
        let is_marker = |name: &&String| marked_by(name).and_then(File::named).is_some();
        self.directory.remove(&names.iter().filter(is_marker).cloned().collect())?;
        let mut listing = Listing::of(&names);
        let newest = listing.newest();
        if let Some(newest) = newest.filter(|newest| newest.version == version) {
            return Ok(newest.number);
        }

        let exhausted = || error::invalid("feed", "a file in it has the highest number there is");
        let number = newest.map_or(Some(0), |it| it.number.checked_add(1)).ok_or_else(exhausted)?;
        let delta = delta.filter(|delta| newest.is_some_and(|it| it.version == delta.base()));
        let is_recent =
            |route: &names::Route| route.deltas.len() as u64 + 1 < self.whole_every.get();
        let is_whole_due = delta.is_none() || !listing.routes().first().is_some_and(is_recent);
        let mut write = |base, save: &dyn Fn(&Path) -> Result<()>| {
            let file = File { number, version, base };
            // It names the draft, for the next publisher to remove if this one is killed.
            let marker: Names = lock.iter().map(|_| marker_for(&file.to_string())).collect();
            marker.iter().try_for_each(|name| self.directory.create_if_absent(name).map(drop))?;
            let saved = save(&self.directory.path_of(&file.to_string())?);
            listing.0.push(file);
            saved.and(self.directory.remove(&marker))
        };
        // The delta goes first, since servers are waiting for it.
        delta.iter().try_for_each(|delta| write(Some(delta.base()), &|path| delta.save(path)))?;
        if is_whole_due {
            write(None, &|path| tensors.save(path))?;
            self.prune(&listing)?;
        }
        Ok(number)
    }

    fn prune(&self, listing: &Listing) -> Result<()> {
        let Some(oldest) = listing.wholes().nth_back(self.keep.get() - 1) else { return Ok(()) };
        let outdated = listing.0.iter().filter(|file| file.number < oldest.number);
        self.directory.remove(&outdated.map(File::to_string).collect())
    }

    /// Fetches and checks what leads from the version that is `held` to the newest, and changes nothing.
    /// It gives `None` if that is the newest, or the feed has none yet.
    ///
    /// Deltas are read into `device`'s memory. If they do not reach back that far, are damaged, or are
    /// over a quarter of the model, the update is a whole version and the deltas since. Those stay in
    /// their files. If a version is held, they are read once now, to check them and to cache them.
    ///
    /// # Errors
    /// The feed cannot be read, or each way to its newest version is damaged.
    pub fn fetch(&self, device: &Device, held: Option<Version>) -> Result<Option<Update>> {
        let fetch = || update::fetch(&self.directory, device, held);
        fetch().map_err(|cause| error::file("follow", self.directory.path(), cause))
    }
}
