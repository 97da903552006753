//! The one router. Each backend bids, and each byte goes to the highest score that will take it.
//!
//! A bid is for a whole [`RangeGroup`], so that a million ranges cost one bid and not a million.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

use super::{Entry, Request, Span};
use crate::base::error::Result;
use crate::base::{Backend, ByBackend, Reasons, sort_by_key};
use crate::device::Place;
use crate::store::file::FileSession;

/// Why a request is being routed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RouteMode {
    /// It is to run, and no stream waits for it.
    Unordered,
    /// A stream will wait for it, so a backend that fails has nothing to fall back on.
    Ordered,
    /// The same, and its offsets and size are only known at its turn.
    Late,
    /// A user asks how it would run, and wants every reason.
    Explained,
}

/// All of a request's ranges that pair one store with one kind of memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RangeGroup<'a> {
    pub(crate) request: &'a Request,
    pub(crate) mode: RouteMode,
    /// An index of the request's stores.
    pub(crate) store: u32,
    /// The store's length, or `u64::MAX` if that is no limit or is not known.
    pub(crate) store_len: u64,
    pub(crate) place: Place,
}

impl<'a> RangeGroup<'a> {
    /// The request's session with the store, if that is a file.
    #[inline]
    pub(crate) fn file(&self) -> Option<&'a FileSession> {
        self.request.stores[self.store as usize].session().as_file()
    }

    /// Whether the store is a file that has not been opened yet.
    #[inline]
    pub(crate) fn is_by_path(&self) -> bool {
        self.request.stores[self.store as usize].store().is_by_path()
    }

    /// Whether the store is on a server.
    #[inline]
    pub(crate) fn is_remote(&self) -> bool {
        self.request.stores[self.store as usize].store().is_remote()
    }
}

/// A backend, as the router sees it.
pub(crate) trait Bidder {
    fn backend(&self) -> Backend;

    fn bid<'a>(&'a self, group: RangeGroup<'a>) -> Bid<'a>;
}

pub(crate) struct Bid<'a> {
    /// Higher is better.
    pub(crate) score: u8,
    pub(crate) terms: Terms<'a>,
}

/// Which of a group's bytes a backend will carry.
pub(crate) enum Terms<'a> {
    Refuses(Reasons),
    TakesAll,
    TakesSome(Box<dyn Picker + 'a>),
}

/// Decides range by range.
pub(crate) trait Picker {
    fn pick(&mut self, offered: &Offered) -> Pick;
}

/// Bytes that no better bid has taken.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offered {
    /// The range as it was asked for.
    pub(crate) span: Span,
    /// How many of its first bytes still count. The rest are past the end of the store.
    pub(crate) counted: usize,
    /// Why each of the better bids left it.
    pub(crate) declined: ByBackend<Reasons>,
}

impl Offered {
    /// The bytes in `part`, which counts from the span's start, unless none of them counts.
    fn part(&self, part: Range<usize>) -> Option<Self> {
        let counted = self.counted.min(part.end).saturating_sub(part.start);
        (counted > 0).then(|| Self { span: self.span.part(part), counted, ..*self })
    }
}

/// What a picker takes of a span.
#[derive(Debug, Default)]
pub(crate) struct Pick {
    /// In order, counted from the span's start. Each becomes a span of its own.
    pub(crate) parts: Vec<Range<usize>>,
    /// Why it leaves the rest.
    pub(crate) reasons: Reasons,
}

/// An entry with bytes that no backend would take. None of it is carried.
#[derive(Debug)]
pub(crate) struct Unrouted {
    pub(crate) entry: usize,
    pub(crate) declined: ByBackend<Reasons>,
}

/// Who carries what.
#[derive(Debug, Default)]
pub(crate) struct Routes {
    pub(super) spans: ByBackend<SmallVec<[Span; 1]>>,
    /// Why each backend left bytes to others.
    pub(crate) declined: ByBackend<Reasons>,
    pub(crate) unrouted: Vec<Unrouted>,
}

impl Routes {
    /// The backends that have something to do, with their spans.
    #[inline]
    pub(crate) fn parts(&self) -> impl Iterator<Item = (Backend, &[Span])> {
        let all = Backend::ALL.into_iter().map(|backend| (backend, &self.spans[backend][..]));
        all.filter(|(_, spans)| !spans.is_empty())
    }

    /// Routes the bytes of an entry, which has this index, up to its `limit`.
    #[inline]
    fn assign_entry(&mut self, bids: &mut [Ranked<'_>], index: usize, entry: &Entry, limit: usize) {
        let assigned = entry.rows(index, limit).try_for_each(|span| {
            let counted = span.len.min(entry.address + limit - span.address);
            self.assign(bids, Offered { span, counted, declined: ByBackend::default() })
        });
        if let Err(declined) = assigned {
            self.refuse(index, declined);
        }
    }

    /// Gives `offered` to the best of `bids`, and what that leaves to the next best. If some of it
    /// finds no taker, returns why.
    #[inline]
    pub(super) fn assign(
        &mut self,
        bids: &mut [Ranked<'_>],
        mut offered: Offered,
    ) -> Result<(), ByBackend<Reasons>> {
        for rank in 0..bids.len() {
            let (better, worse) = bids.split_at_mut(rank + 1);
            let Ranked { backend, bid } = &mut better[rank];
            match &mut bid.terms {
                Terms::Refuses(reasons) => self.note_declined(*backend, *reasons, &mut offered),
                Terms::TakesAll => {
                    self.add(*backend, &offered);
                    return Ok(());
                }
                Terms::TakesSome(picker) => {
                    let pick = picker.pick(&offered);
                    if !pick.parts.is_empty() || offered.counted == 0 {
                        return self.assign_around(*backend, pick, worse, offered);
                    }
                    // All of it is left, as each small range of a batch is.
                    self.note_declined(*backend, pick.reasons, &mut offered);
                }
            }
        }
        Err(offered.declined)
    }

    /// Gives `backend` what it picked, and offers the gaps to the `worse` bids.
    fn assign_around(
        &mut self,
        backend: Backend,
        pick: Pick,
        worse: &mut [Ranked<'_>],
        mut offered: Offered,
    ) -> Result<(), ByBackend<Reasons>> {
        self.note_declined(backend, pick.reasons, &mut offered);
        let end = offered.span.len;
        let mut gap_start = 0;
        for part in pick.parts.into_iter().chain(std::iter::once(end..end)) {
            if let Some(gap) = offered.part(gap_start..part.start) {
                self.assign(worse, gap)?;
            }
            gap_start = part.end;
            if let Some(taken) = offered.part(part) {
                self.add(backend, &taken);
            }
        }
        Ok(())
    }

    #[inline]
    fn note_declined(&mut self, backend: Backend, reasons: Reasons, offered: &mut Offered) {
        self.declined[backend] |= reasons;
        offered.declined[backend] |= reasons;
    }

    #[inline]
    fn add(&mut self, backend: Backend, offered: &Offered) {
        if offered.counted > 0 {
            self.spans[backend].push(Span { len: offered.counted, ..offered.span });
        }
    }

    /// Makes room for `count` more entries that go the way of those so far. Growing by doubling
    /// would take up to twice the memory.
    fn expect_more(&mut self, count: usize) {
        for spans in self.spans.0.iter_mut().filter(|spans| !spans.is_empty()) {
            spans.reserve_exact(count);
        }
    }

    /// Forgets every route, and keeps the room that the spans took.
    fn clear(&mut self) {
        self.spans.0.iter_mut().for_each(SmallVec::clear);
        self.declined = ByBackend::default();
        self.unrouted.clear();
    }

    /// Takes back the spans of the entry that was assigned last.
    pub(super) fn refuse(&mut self, entry: usize, declined: ByBackend<Reasons>) {
        for spans in &mut self.spans.0 {
            let kept = spans.partition_point(|span| (span.entry as usize) < entry);
            spans.truncate(kept);
        }
        self.unrouted.push(Unrouted { entry, declined });
    }

    /// In the stores' order, neighbours merge and a disk seeks least.
    fn sort(&mut self) {
        for spans in &mut self.spans.0 {
            if !spans.is_sorted_by_key(|span| (span.store, span.offset)) {
                sort_by_key(spans, |span| span.offset);
                sort_by_key(spans, |span| span.store.into());
            }
        }
    }
}

/// A bid, and whose it is.
pub(super) struct Ranked<'a> {
    pub(super) backend: Backend,
    pub(super) bid: Bid<'a>,
}

/// The bids for one group, the best first.
pub(super) type Ranking<'a> = SmallVec<[Ranked<'a>; Backend::ALL.len()]>;

/// The bids for each of a request's groups, which are asked for when an entry first needs them.
struct Rankings<'r, 'a, B: ?Sized> {
    router: &'r Router<'a, B>,
    by_store: Vec<[Option<Ranking<'a>>; Place::COUNT]>,
}

impl<'r, 'a, B: Bidder + ?Sized> Rankings<'r, 'a, B> {
    fn new(router: &'r Router<'a, B>) -> Self {
        let by_store = router.request.stores.iter().map(|_| Default::default()).collect();
        Self { router, by_store }
    }

    #[inline]
    fn of(&mut self, entry: &Entry) -> &mut Ranking<'a> {
        let ranking = &mut self.by_store[entry.store as usize][entry.place as usize];
        ranking.get_or_insert_with(|| self.router.rank(entry.store, entry.place))
    }
}

/// Routes one request.
pub(crate) struct Router<'a, B: ?Sized> {
    pub(crate) bidders: &'a [Box<B>],
    pub(crate) request: &'a Request,
    pub(crate) mode: RouteMode,
    /// The length of each store, as in [`RangeGroup::store_len`].
    pub(crate) store_len: &'a dyn Fn(u32) -> u64,
}

impl<'a, B: Bidder + ?Sized> Router<'a, B> {
    #[inline]
    pub(super) fn rank(&self, store: u32, place: Place) -> Ranking<'a> {
        let Self { request, mode, .. } = *self;
        let group = RangeGroup { request, mode, store, store_len: (self.store_len)(store), place };
        let mut ranking = Ranking::new();
        for bidder in self.bidders {
            ranking.push(Ranked { backend: bidder.backend(), bid: bidder.bid(group) });
        }
        ranking.sort_by_key(|ranked| Reverse(ranked.bid.score));
        ranking
    }

    /// Routes each entry's bytes up to its `limit`.
    #[inline]
    pub(crate) fn route(&self, limit: impl Fn(usize) -> usize) -> Routes {
        let mut routes = Routes::default();
        // A small call cannot spare the time to set up a table.
        if let [only] = &self.request.entries[..] {
            routes.assign_entry(&mut self.rank(only.store, only.place), 0, only, limit(0));
            return routes;
        }
        let mut rankings = Rankings::new(self);
        for (count, (index, entry)) in self.request.live().enumerate() {
            if count == 1 {
                routes.expect_more(self.request.entries.len());
            }
            routes.assign_entry(rankings.of(entry), index, entry, limit(index));
        }
        routes.sort();
        routes
    }

    /// The same, but gives `start` the routes of each stretch as soon as they are known. Each group is
    /// still bid for only once.
    pub(crate) fn route_by_stretches(
        &self,
        limit: impl Fn(usize) -> usize,
        mut start: impl FnMut(&Routes) -> Result<()>,
    ) -> Result<()> {
        /// This many entries fit in a CPU's nearest cache.
        const FETCHED_TOGETHER: usize = 256;
        let mut rankings = Rankings::new(self);
        let mut routes = Routes::default();
        let mut fetched = Vec::with_capacity(FETCHED_TOGETHER);
        for stretch in self.request.stretches() {
            routes.clear();
            for indexes in stretch.chunks(FETCHED_TOGETHER) {
                // The entries are far apart. In a loop that does nothing else, a CPU waits for
                // many of them at once.
                fetched.clear();
                fetched.extend(indexes.iter().map(|index| self.request.entries[*index as usize]));
                for (index, entry) in indexes.iter().map(|index| *index as usize).zip(&fetched) {
                    routes.assign_entry(rankings.of(entry), index, entry, limit(index));
                }
            }
            routes.sort();
            start(&routes)?;
        }
        Ok(())
    }

    /// Routes a span that `backend` had won and has handed back.
    pub(crate) fn reroute(&self, span: Span, backend: Backend, reasons: Reasons) -> Routes {
        let index = span.entry as usize;
        let mut ranking = self.rank(span.store, self.request.entries[index].place);
        for ranked in ranking.iter_mut().filter(|ranked| ranked.backend == backend) {
            ranked.bid.terms = Terms::Refuses(reasons);
        }
        let mut routes = Routes::default();
        let offered = Offered { span, counted: span.len, declined: ByBackend::default() };
        if let Err(declined) = routes.assign(&mut ranking, offered) {
            routes.refuse(index, declined);
        }
        routes
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::base::{Direction, Priority, Reason};
    use crate::device::host::{Host, Limits};
    use crate::device::{Gpu, Memory};
    use crate::order::{Buffer, Operand, SharedStore, View};
    use crate::plan::{Item, explain};
    use crate::store::CachePolicy;
    use crate::store::file::File;

    /// Bids a fixed score, for all of a range or only for a part of it.
    struct Fixed {
        backend: Backend,
        score: u8,
        only: Option<Range<usize>>,
    }

    impl Picker for Range<usize> {
        fn pick(&mut self, _: &Offered) -> Pick {
            Pick { parts: vec![self.clone()], reasons: Reason::PartialBlock.into() }
        }
    }

    impl Bidder for Fixed {
        fn backend(&self) -> Backend {
            self.backend
        }

        fn bid<'a>(&'a self, _: RangeGroup<'a>) -> Bid<'a> {
            let terms =
                self.only.clone().map_or(Terms::TakesAll, |part| Terms::TakesSome(Box::new(part)));
            Bid { score: self.score, terms }
        }
    }

    fn memory_file() -> Arc<SharedStore> {
        let file = rustix::fs::memfd_create("route", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        SharedStore::new(Arc::new(File::from_fd(file).unwrap()))
    }

    fn write_of<'a>(buffer: &'a Arc<Buffer>, store: &'a Arc<SharedStore>, offset: u64) -> Item<'a> {
        let operand = Operand::Source(View::new(buffer));
        Item { store, policy: CachePolicy::Auto, offset, operand, rows: None, exact: false }
    }

    /// The bytes that each backend gets of a write of 100. The explanation must say the same.
    fn shares(bidders: Vec<Fixed>) -> [usize; Backend::ALL.len()] {
        let gpu = Gpu::new(Arc::new(Host::new(Limits::NONE)));
        let buffer = Buffer::new(Memory::device(&gpu, 100).unwrap());
        let request =
            Request::single(write_of(&buffer, &memory_file(), 0), Priority::Normal).unwrap();
        assert_eq!(request.direction, Direction::Write);

        let bidders: Vec<_> = bidders.into_iter().map(Box::new).collect();
        let router = Router {
            bidders: &bidders,
            request: &request,
            mode: RouteMode::Unordered,
            store_len: &|_| u64::MAX,
        };
        let routes = router.route(|_| 100);
        let shares = Backend::ALL.map(|backend| crate::plan::total_len(&routes.spans[backend]));
        let explanation = explain(&bidders, &request).unwrap();
        assert_eq!(Backend::ALL.map(|backend| explanation.of(backend).bytes), shares);
        assert_eq!(routes.unrouted.is_empty(), shares != [0; Backend::ALL.len()]);
        shares
    }

    #[test]
    fn stretches_come_one_at_a_time_and_add_up_to_the_whole_route() {
        const ENTRIES: usize = 5 * 8192;
        let gpu = Gpu::new(Arc::new(Host::new(Limits::NONE)));
        let buffer = Buffer::new(Memory::device(&gpu, 100).unwrap());
        let stores = [(); 3].map(|()| memory_file());
        let mut request = Request::new(&gpu, Direction::Write);
        for index in 0..ENTRIES {
            // Most of the offsets are crowded near the start.
            let offset = ((index * 7919 % ENTRIES) as u64).pow(4);
            request.push(write_of(&buffer, &stores[index % 3], offset));
        }
        assert!(request.suits_stretches());

        let bidders = [bid(Backend::Direct, 9, Some(10..40)), bid(Backend::Staged, 1, None)];
        let router = Router {
            bidders: &bidders.map(Box::new),
            request: &request,
            mode: RouteMode::Unordered,
            store_len: &|_| u64::MAX,
        };
        let mut stretches = Vec::new();
        let start = |routes: &Routes| {
            stretches.push(routes.spans[Backend::Direct].to_vec());
            Ok(())
        };
        router.route_by_stretches(|_| 100, start).unwrap();
        assert_eq!(stretches.len(), 5);
        assert!(stretches.iter().all(|spans| (6000..11_000).contains(&spans.len())));
        assert!(stretches.concat() == router.route(|_| 100).spans[Backend::Direct][..]);
    }

    fn bid(backend: Backend, score: u8, only: Option<Range<usize>>) -> Fixed {
        Fixed { backend, score, only }
    }

    #[test]
    fn the_highest_score_wins_whatever_the_order_of_the_bidders() {
        for winner in Backend::ALL {
            let score = |backend| if backend == winner { 9 } else { 1 };
            let bidders = Backend::ALL.map(|backend| bid(backend, score(backend), None));
            let expected = Backend::ALL.map(|backend| if backend == winner { 100 } else { 0 });
            assert_eq!(shares(bidders.into()), expected);
        }
    }

    #[test]
    fn what_the_best_leaves_goes_to_the_next_best() {
        let bidders = vec![
            bid(Backend::Direct, 1, None),
            bid(Backend::InPlace, 5, None),
            bid(Backend::Staged, 9, Some(10..40)),
        ];
        assert_eq!(shares(bidders), [0, 70, 0, 30]);
    }

    #[test]
    fn an_entry_with_bytes_that_nobody_takes_is_not_carried_at_all() {
        assert_eq!(shares(vec![bid(Backend::Direct, 9, Some(0..99))]), [0; Backend::ALL.len()]);
    }
}
