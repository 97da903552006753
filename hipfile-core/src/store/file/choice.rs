//! Decides whether a request goes through the page cache. Transfers and `explain` both ask here.

use std::ops::Range;

use super::residency::Residency;
use super::{FileSession, fill_cost};
use crate::base::{Direction, memory_limit};
use crate::store::{CachePolicy, Caching, Store};

/// Under this size, a request gains more from the cache and its readahead than it costs there.
const LARGE_REQUEST: u64 = 4 << 20;

/// Under this size, asking whether a range is cached costs over a tenth of reading it.
pub(super) const LARGE_RUN: u64 = 64 << 10;

/// A request is dense if it wants one in this many of the bytes that it spans, as a rank's slices do.
/// Other ranks then want the rest, so whole blocks of the file are worth fetching.
const DENSE: u64 = 16;

/// Whether to leave this many bytes in the page cache. The other half of the available memory is for
/// the program, which may be loading them into host memory, and for the files that it uses besides.
fn if_it_fits(bytes: u64) -> Caching {
    if bytes <= memory_limit::available() / 2 { Caching::Fits } else { Caching::TooLarge }
}

impl FileSession {
    pub(super) fn is_large(&self) -> bool {
        self.demand.bytes >= LARGE_REQUEST
    }

    fn is_large_and_dense(&self) -> bool {
        let span = self.demand.hull.end - self.demand.hull.start;
        self.is_large() && self.demand.bytes >= span / DENSE
    }

    /// What the policy and the way that the file was opened decide, if they leave us no choice.
    #[inline]
    fn imposed(&self) -> Option<Caching> {
        match self.demand.policy {
            CachePolicy::Use => Some(Caching::UseRequested),
            _ if self.file.refuses_direct() => Some(Caching::NoDirectDescriptor),
            CachePolicy::Bypass if self.file.opened_direct() => Some(Caching::OpenedDirect),
            CachePolicy::Bypass => Some(Caching::BypassRequested),
            CachePolicy::Auto | CachePolicy::NoReuse => None,
        }
    }

    /// The way of the request's large runs, as far as the cache does not have them.
    pub(super) fn when_cold(&self, direction: Direction) -> Caching {
        let caching = match self.imposed() {
            Some(imposed) => imposed,
            None if self.demand.policy == CachePolicy::NoReuse => Caching::NoReuse,
            None if !self.is_large() => Caching::Small,
            None if self.file.opened_direct() => Caching::OpenedDirect,
            None => *self.outlook.get_or_init(|| self.weigh_reuse(direction)),
        };
        // This can change during a request.
        let is_filling = caching == Caching::Fits && direction == Direction::Read;
        if is_filling && fill_cost::is_cpu_bound(self.file.id.device) {
            return Caching::FastStorage;
        }
        caching
    }

    /// Whether a large request's bytes are likely to be read again, and would still be cached then.
    fn weigh_reuse(&self, direction: Direction) -> Caching {
        match (direction, self.file.model_bytes()) {
            (Direction::Write, None) => Caching::LargeWrite,
            _ if self.file.is_on_fuse() => Caching::Fuse,
            (Direction::Write, Some(bytes)) => if_it_fits(bytes),
            (Direction::Read, Some(bytes)) if self.is_large_and_dense() => if_it_fits(bytes),
            (Direction::Read, _) => match self.file.current_len() {
                Ok(len) if self.demand.bytes >= len / 2 => if_it_fits(len),
                _ => Caching::Partial,
            },
        }
    }

    /// Whether the request's cold reads fetch whole blocks into the cache.
    pub(super) fn fills(&self) -> bool {
        self.is_large_and_dense()
            && self.when_cold(Direction::Read).uses_cache()
            && !self.file.is_on_fuse()
    }

    /// The way of one run.
    #[inline]
    pub(super) fn caching(&self, direction: Direction, range: Range<u64>) -> Caching {
        let is_small_request = self.demand.policy == CachePolicy::Auto && !self.is_large();
        match self.imposed() {
            Some(imposed) => imposed,
            None if is_small_request || range.end - range.start < LARGE_RUN => Caching::Small,
            None if direction == Direction::Write => self.when_cold(direction),
            None => self.of_large_read(range),
        }
    }

    /// The same for a user, who also wants to know of a descriptor that cannot be had.
    pub(crate) fn explain(&self, direction: Direction, range: Range<u64>) -> Caching {
        match self.caching(direction, range.clone()) {
            Caching::Fits if direction == Direction::Read && self.is_cached(range) => {
                Caching::Cached
            }
            caching if !caching.uses_cache() && self.file.direct().is_none() => {
                Caching::NoDirectDescriptor
            }
            caching => caching,
        }
    }

    fn of_large_read(&self, range: Range<u64>) -> Caching {
        // A probe that misses caches a small page, and its block can then be no large folio.
        if self.window().is_none() && self.fills() {
            return Caching::Fits;
        }
        match self.residency(range) {
            Residency::Cached => Caching::Cached,
            Residency::Cold => self.when_cold(Direction::Read),
            Residency::Unknown => Caching::Unknown,
        }
    }
}
