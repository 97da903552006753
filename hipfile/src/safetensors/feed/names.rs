//! A feed's files. Their names say all that a reader needs to choose among them.

use std::fmt;

use crate::checkpoint::Names;
use crate::safetensors::Version;

/// Reads as `v1-00000012-VERSION.hipack`, or with `-from-VERSION` if it is a delta.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct File {
    pub(super) number: u64,
    pub(super) version: Version,
    pub(super) base: Option<Version>,
}

impl File {
    pub(super) fn named(name: &str) -> Option<Self> {
        let (number, versions) =
            name.strip_prefix("v1-")?.strip_suffix(".hipack")?.split_once('-')?;
        let (version, base) = match versions.split_once("-from-") {
            Some((version, base)) => (version, Some(base.parse().ok()?)),
            None => (versions, None),
        };
        let file = Self { number: number.parse().ok()?, version: version.parse().ok()?, base };
        (file.to_string() == name).then_some(file)
    }
}

impl fmt::Display for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let base = self.base.map(|base| format!("-from-{base}")).unwrap_or_default();
        write!(f, "v1-{:08}-{}{base}.hipack", self.number, self.version)
    }
}

/// The files that one listing has found, the oldest first.
pub(super) struct Listing(pub(super) Vec<File>);

/// A way to the newest version.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) whole: File,
    pub(super) deltas: Vec<File>,
}

impl Listing {
    pub(super) fn of(names: &Names) -> Self {
        let mut files: Vec<_> = names.iter().filter_map(|name| File::named(name)).collect();
        files.sort_by_key(|file| file.number);
        Self(files)
    }

    pub(super) fn newest(&self) -> Option<File> {
        self.0.last().copied()
    }

    pub(super) fn wholes(&self) -> impl DoubleEndedIterator<Item = &File> {
        self.0.iter().filter(|file| file.base.is_none())
    }

    /// The deltas that lead to the newest version without a gap, the oldest first.
    fn chain(&self) -> Vec<File> {
        let mut wanted = self.newest().map(|file| (file.number, file.version));
        let mut chain = Vec::new();
        for file in self.0.iter().rev() {
            if let Some(base) = file.base.filter(|_| wanted == Some((file.number, file.version))) {
                chain.push(*file);
                wanted = file.number.checked_sub(1).map(|number| (number, base));
            }
        }
        chain.reverse();
        chain
    }

    /// The fewest deltas that lead from `held` to the newest version.
    pub(super) fn deltas_from(&self, held: Version) -> Option<Vec<File>> {
        let mut chain = self.chain();
        let first = chain.iter().rposition(|delta| delta.base == Some(held))?;
        Some(chain.split_off(first))
    }

    /// The ways that start from a whole version, the shortest first.
    pub(super) fn routes(&self) -> Vec<Route> {
        let (newest, chain) = (self.newest(), self.chain());
        let route = |whole: &File| {
            let is_newest =
                newest.is_some_and(|it| (it.number, it.version) == (whole.number, whole.version));
            let follows = |it: &File| it.base == Some(whole.version) && it.number > whole.number;
            let first = if is_newest { chain.len() } else { chain.iter().rposition(follows)? };
            Some(Route { whole: *whole, deltas: chain[first..].into() })
        };
        self.wholes().rev().filter_map(route).collect()
    }
}
