//! What takes a server from the version that it holds to a feed's newest.

use std::io::ErrorKind::{NotFound, OutOfMemory};
use std::path::PathBuf;
use std::sync::Arc;

use hipfile_core::base::{cancel, error};

use super::names::{File, Listing, Route};
use crate::checkpoint::{Directory, MOST_ATTEMPTS};
use crate::safetensors::delta::check_file;
use crate::safetensors::verify::is_damage;
use crate::safetensors::{Delta, Model, OpenOptions, TensorInfo, Version, Weights};
use crate::{Device, Error, Result};

/// Deltas take at most this share of their model's size in memory, unless they are small anyway.
const SHARE_OF_MODEL: usize = 4;
const SMALL_BYTES: usize = 256 << 20;

/// A newer version of a [`Feed`](super::Feed), ready to be applied.
#[derive(Debug)]
pub struct Update {
    directory: Arc<dyn Directory>,
    device: Device,
    newest: File,
    routes: Vec<Route>,
    way: Way,
}

#[derive(Debug)]
enum Way {
    Deltas(Vec<Delta>),
    /// The version, by way of the first route that has passed.
    Whole {
        model: Model,
        route: usize,
    },
}

/// How an [`Update`] has changed some weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Applied {
    /// By deltas, with no read.
    InPlace,
    /// By loading the version whole.
    Reloaded,
}

pub(super) fn fetch(
    directory: &Arc<dyn Directory>,
    device: &Device,
    held: Option<Version>,
) -> Result<Option<Update>> {
    let mut names = directory.names()?;
    for attempt in 1.. {
        let listing = Listing::of(&names);
        let Some(newest) = listing.newest().filter(|it| Some(it.version) != held) else { break };
        let way = Way::Deltas(Vec::new());
        let (directory, device) = (Arc::clone(directory), device.clone());
        let update = Update { directory, device, newest, routes: listing.routes(), way };
        let cause = match update.choose_way(&listing, held) {
            Ok(way) => return Ok(Some(Update { way, ..update })),
            Err(cause) => cause,
        };
        // The publisher may have removed a file since it was listed, or have added a sound one.
        let before = std::mem::replace(&mut names, update.directory.names()?);
        if before == names || attempt == MOST_ATTEMPTS {
            return Err(cause);
        }
    }
    Ok(None)
}

/// Whether another way to the same version may still do.
fn spoils_only_its_way(error: &Error) -> bool {
    is_damage(error) || matches!(error.kind(), NotFound | OutOfMemory)
}

impl Update {
    fn path_of(&self, file: &File) -> Result<PathBuf> {
        self.directory.path_of(&file.to_string())
    }

    fn choose_way(&self, listing: &Listing, held: Option<Version>) -> Result<Way> {
        match held.and_then(|held| listing.deltas_from(held)).map(|files| self.read_deltas(&files))
        {
            Some(Ok(Some(deltas))) => return Ok(Way::Deltas(deltas)),
            Some(Err(cause)) if self.routes.is_empty() || !spoils_only_its_way(&cause) => {
                return Err(cause);
            }
            _ => {}
        }
        // Weights that are being served must not be overwritten from a file that turns out to be damaged.
        self.open_whole(held.is_some()).map(|(model, route)| Way::Whole { model, route })
    }

    /// Gives `None` if they are too large, and there is another way.
    fn read_deltas(&self, files: &[File]) -> Result<Option<Vec<Delta>>> {
        let (mut deltas, mut bytes) = (Vec::new(), 0);
        for file in files {
            let delta = Delta::open(self.path_of(file)?, &self.device)?;
            if (Some(delta.base()), delta.result()) != (file.base, file.version) {
                return Err(misnamed(file));
            }
            bytes += delta.bytes();
            let is_too_large = bytes > SMALL_BYTES.max(delta.plain_bytes() / SHARE_OF_MODEL);
            deltas.push(delta);
            if is_too_large && deltas.len() < files.len() && !self.routes.is_empty() {
                return Ok(None);
            }
        }
        Ok(Some(deltas))
    }

    /// Gives the model, and the index of its route.
    fn open_whole(&self, checks_first: bool) -> Result<(Model, usize)> {
        let mut first_failure = None;
        for (index, route) in self.routes.iter().enumerate() {
            match self.open_route(route, checks_first) {
                Err(cause) if spoils_only_its_way(&cause) => _ = first_failure.get_or_insert(cause),
                other => return other.map(|model| (model, index)),
            }
        }
        let reason = format!("no whole version leads to version {}", self.newest.number);
        Err(first_failure.unwrap_or_else(|| error::corrupt("feed", reason)))
    }

    fn open_route(&self, Route { whole, deltas }: &Route, checks_first: bool) -> Result<Model> {
        let whole = self.path_of(whole)?;
        let deltas: Vec<_> = deltas.iter().map(|file| self.path_of(file)).collect::<Result<_>>()?;
        let model =
            Model::open_with(&whole, &deltas.iter().fold(OpenOptions::new(), OpenOptions::delta))?;
        if model.version() != Some(self.newest.version) {
            return Err(misnamed(&self.newest));
        }
        if checks_first {
            deltas.iter().chain([&whole]).try_for_each(|path| check_file(path, &self.device))?;
        }
        Ok(model)
    }

    /// Its number in the feed.
    pub fn number(&self) -> u64 {
        self.newest.number
    }

    /// The version that it makes.
    pub fn version(&self) -> Version {
        self.newest.version
    }

    /// That version's tensor with this name.
    pub fn get(&self, name: &str) -> Option<&TensorInfo> {
        match &self.way {
            Way::Deltas(deltas) => deltas.last()?.get(name),
            Way::Whole { model, .. } => model.get(name),
        }
    }

    /// Opens that version as a model, for tensors that must be converted, or laid out in another way.
    ///
    /// # Errors
    /// Its files are damaged, or have been removed since.
    pub fn model(&self) -> Result<Model> {
        match self.way {
            Way::Whole { route, .. } => self.open_route(&self.routes[route], false),
            Way::Deltas(_) => self.open_whole(false).map(|(model, _)| model),
        }
    }

    /// Makes `weights` this version: in place if its deltas were fetched and they are their base, and
    /// otherwise by loading it. They may be only some of its tensors, or slices of them.
    ///
    /// # Errors
    /// As for [`Delta::apply`], except that a wrong base is no error. After a load has failed, the
    /// weights have no version, and must not be used until an update has succeeded.
    pub fn apply(&self, weights: &mut Weights<'_>) -> Result<Applied> {
        let deltas = match &self.way {
            Way::Whole { model, .. } => return weights.load(model).map(|()| Applied::Reloaded),
            Way::Deltas(deltas) => deltas,
        };
        // They take milliseconds, and the caller need then know of only two versions.
        let apply_all = || deltas.iter().try_for_each(|delta| delta.apply(weights));
        match cancel::during(|| false, apply_all) {
            Err(Error::WrongBase(_)) => {
                weights.load(&self.open_whole(true)?.0).map(|()| Applied::Reloaded)
            }
            applied => applied.map(|()| Applied::InPlace),
        }
    }
}

fn misnamed(file: &File) -> Error {
    error::corrupt("feed", format!("{file} has other weights than its name says"))
}
