//! What the lent backend bids for.

use super::window::{LARGEST, SMALLEST};
use super::{Lending, Lent};
use crate::backend::DirectMode;
use crate::base::{Backend, Direction, Reason, Reasons};
use crate::device::Place;
use crate::plan::{Bid, Bidder, Offered, Pick, Picker, RangeGroup, RouteMode, Terms};
use crate::store::CachePolicy;
use crate::store::file::FileSession;

const SCORE: u8 = 20;

/// By default, a request must want this much of a file. A smaller one gains a few milliseconds at
/// most, which is not worth a release.
const SMALLEST_DEMAND: u64 = 64 << 20;

impl Bidder for Lent {
    fn backend(&self) -> Backend {
        Backend::Lent
    }

    #[inline]
    fn bid<'a>(&'a self, group: RangeGroup<'a>) -> Bid<'a> {
        let terms = match self.lendable(group) {
            Ok(session) => Terms::TakesSome(Box::new(CachedParts(session))),
            Err(reason) => Terms::Refuses(reason.into()),
        };
        Bid { score: SCORE, terms }
    }
}

impl Lent {
    /// The group's file, or the first thing that rules lending out. The cheapest questions come first.
    #[inline]
    fn lendable<'a>(&self, group: RangeGroup<'a>) -> Result<&'a FileSession, Reason> {
        let require = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        let settings = &self.settings;
        require(settings.lending != Lending::Off, Reason::LendingOff)?;
        require(settings.is_proven || !self.is_automatic(), Reason::LendingOff)?;
        require(settings.direct_mode != DirectMode::Strict, Reason::Strict)?;
        require(group.place == Place::Device, Reason::NotDeviceMemory)?;
        require(group.request.direction == Direction::Read, Reason::NotLendable)?;
        let holds_no_stream = matches!(group.mode, RouteMode::Unordered | RouteMode::Explained);
        require(holds_no_stream, Reason::NotLendable)?;
        require(!group.is_by_path(), Reason::ByPath)?;
        require(!group.is_remote(), Reason::Remote)?;
        let session = group.file().ok_or(Reason::NotLendable)?;
        let smallest = if self.is_automatic() { SMALLEST_DEMAND } else { SMALLEST as u64 };
        require(session.demand.bytes >= smallest, Reason::Short)?;
        require(group.request.longest_range >= SMALLEST, Reason::Short)?;
        require(session.demand.policy != CachePolicy::Bypass, Reason::NotLendable)?;
        require(!session.file.is_block_device, Reason::NotLendable)?;
        require(session.file.takes_short_cuts(), Reason::NotLendable)?;
        // A job asks this anew for each window, and learns how fast the CPUs are as it goes.
        require(group.mode != RouteMode::Explained || !self.cpus_suffice(), Reason::CpusSuffice)?;
        self.objection().or_else(|| self.gpu.collective_hazard()).map_or(Ok(session), Err)
    }
}

/// Picks the cached parts of one file's large ranges.
struct CachedParts<'a>(&'a FileSession);

impl Picker for CachedParts<'_> {
    fn pick(&mut self, offered: &Offered) -> Pick {
        let len = offered.counted;
        if len < SMALLEST {
            return Pick { reasons: Reason::Short.into(), ..Pick::default() };
        }
        let mut pick = Pick::default();
        let step = len.div_ceil(len.div_ceil(LARGEST));
        for start in (0..len).step_by(step) {
            let part = start..len.min(start + step);
            let offset = offered.span.offset;
            if !self.0.is_cached(offset + part.start as u64..offset + part.end as u64) {
                pick.reasons |= Reasons::from(Reason::NotCached);
            } else if let Some(last) = pick.parts.last_mut().filter(|last| last.end == start) {
                last.end = part.end;
            } else {
                pick.parts.push(part);
            }
        }
        pick
    }
}
