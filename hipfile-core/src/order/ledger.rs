//! Which unfinished requests use which bytes of one buffer or store.
//!
//! A search must not pass the claims that cannot conflict with it, of which there may be tens of
//! thousands. So claims are sorted by the order of their length, which bounds how far back one can
//! start, then by their bytes, and then by age.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

use super::Completion;
use super::precedence::Waiter;
use crate::base::{Priority, Use, intersect, next_serial, sort_by_key};

/// Every byte there could be.
pub(crate) const EVERYTHING: Range<u64> = 0..u64::MAX;

/// Up to this many of a footprint's ranges are claimed, and searched for, one by one. More are
/// handled as the one range that covers them, which costs less now and may cost more later.
const FEW_RANGES: usize = 64;

/// Which requests count as earlier than the one that asks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Earlier {
    /// Those with a serial under this one do.
    pub(crate) than: u64,
    /// But of those on streams, only the ones with a serial under this one.
    pub(crate) on_streams_than: u64,
}

impl Earlier {
    pub(crate) fn than(serial: u64) -> Self {
        Self { than: serial, on_streams_than: serial }
    }

    fn admits(self, request: &Completion) -> bool {
        let precedence = &request.precedence;
        let is_excused =
            precedence.waiter == Waiter::Stream && precedence.serial >= self.on_streams_than;
        !is_excused && request.outcome().is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// The claim has under two to the power of this many bytes.
    class: u32,
    start: u64,
    end: u64,
    serial: u64,
}

impl Key {
    fn new(bytes: &Range<u64>, serial: u64) -> Self {
        let class = u64::BITS - (bytes.end - bytes.start).leading_zeros();
        Self { class, start: bytes.start, end: bytes.end, serial }
    }

    /// It is below every key of `class` that starts at `start` or later.
    fn floor(class: u32, start: u64) -> Self {
        Self { class, start, end: 0, serial: 0 }
    }
}

#[derive(Debug)]
struct Claim {
    /// All of the footprint's ranges.
    ranges: Arc<[Range<u64>]>,
    completion: Arc<Completion>,
}

#[derive(Debug, Default)]
struct Claims(BTreeMap<Key, Claim>);

impl Claims {
    /// The first claim for which `test` holds, of those that reach into `bytes` and have a serial
    /// under `before`. Of claims on the very same bytes, the latest is tested first.
    fn find(
        &self,
        bytes: &Range<u64>,
        before: u64,
        test: impl Fn(&Claim) -> bool,
    ) -> Option<&Claim> {
        // Every key from this one up has been dealt with.
        let mut ceiling = Key::floor(u32::MAX, 0);
        while let Some((&key, claim)) = self.0.range(..ceiling).next_back() {
            let longest = u64::MAX >> (u64::BITS - key.class);
            ceiling = if key.start >= bytes.end {
                Key::floor(key.class, bytes.end)
            } else if key.start.saturating_add(longest) <= bytes.start {
                Key::floor(key.class, 0)
            } else if key.end <= bytes.start {
                Key::floor(key.class, key.start)
            } else if key.serial >= before {
                Key { serial: before, ..key }
            } else if test(claim) {
                return Some(claim);
            } else {
                key
            };
        }
        None
    }
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// How many footprints have claims here.
    count: AtomicUsize,
    /// Indexed by [`Use`].
    claims: Mutex<[Claims; 2]>,
}

/// All of one request's use of one ledger. The ranges are sorted, disjoint, and not empty.
#[derive(Clone, Debug)]
pub(crate) struct Footprint {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) ranges: Arc<[Range<u64>]>,
    pub(crate) kind: Use,
}

/// The ranges under which `ranges` are filed.
fn covers(ranges: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    let each = if ranges.len() <= FEW_RANGES { 1 } else { ranges.len() };
    ranges.chunks(each).map(|covered| covered[0].start..covered[covered.len() - 1].end)
}

/// Sorts ranges, and joins those that touch.
pub(crate) fn normalize(mut ranges: Vec<Range<u64>>) -> Arc<[Range<u64>]> {
    sort_by_key(&mut ranges, |range| range.start);
    ranges.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
    ranges.into()
}

impl Ledger {
    /// An unfinished, earlier request that conflicts with this use.
    fn blocker(
        &self,
        ranges: &[Range<u64>],
        kind: Use,
        earlier: Earlier,
    ) -> Option<Arc<Completion>> {
        if self.is_empty() {
            return None;
        }
        let claims = self.claims.lock();
        let conflicts =
            |claim: &Claim| earlier.admits(&claim.completion) && intersect(ranges, &claim.ranges);
        // The latest request that changes the bytes is the likeliest to be the last in the way.
        let rivals =
            [Use::Exclusive, Use::Shared].into_iter().filter(|rival| kind.conflicts_with(*rival));
        let mut searches = rivals.flat_map(|rival| covers(ranges).map(move |bytes| (rival, bytes)));
        let found = searches.find_map(|(rival, bytes)| {
            claims[rival as usize].find(&bytes, earlier.than, conflicts)
        });
        found.map(|claim| Arc::clone(&claim.completion))
    }

    /// Blocks until no earlier request conflicts with this use. Each inherits `priority` meanwhile.
    fn wait_for(&self, ranges: &[Range<u64>], kind: Use, earlier: Earlier, priority: Priority) {
        while let Some(blocker) = self.blocker(ranges, kind, earlier) {
            blocker.precedence.raise(priority);
            blocker.wait();
        }
    }

    /// Waits for the requests so far that conflict with this use, for a call with no priority.
    #[inline]
    pub(crate) fn wait(&self, range: Range<u64>, kind: Use) {
        if !self.is_empty() && !range.is_empty() {
            self.wait_for(&[range], kind, Earlier::than(next_serial()), Priority::Normal);
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.count.load(Acquire) == 0
    }

    /// Waits for every request so far, and leaves their priorities as they are.
    pub(crate) fn wait_all(&self) {
        self.wait_for(&[EVERYTHING], Use::Exclusive, Earlier::than(next_serial()), Priority::Low);
    }
}

impl Footprint {
    /// A use of every byte, which only reads them.
    pub(crate) fn whole(ledger: &Arc<Ledger>) -> Self {
        Self { ledger: Arc::clone(ledger), ranges: Arc::new([EVERYTHING]), kind: Use::Shared }
    }

    pub(crate) fn blocker(&self, earlier: Earlier) -> Option<Arc<Completion>> {
        self.ledger.blocker(&self.ranges, self.kind, earlier)
    }

    /// Blocks until it has no blocker. Each inherits `priority` meanwhile.
    pub(crate) fn wait(&self, earlier: Earlier, priority: Priority) {
        self.ledger.wait_for(&self.ranges, self.kind, earlier, priority);
    }

    pub(crate) fn claim(&self, completion: &Arc<Completion>) {
        let claims = &mut self.ledger.claims.lock()[self.kind as usize];
        for bytes in covers(&self.ranges) {
            let claim =
                Claim { ranges: Arc::clone(&self.ranges), completion: Arc::clone(completion) };
            claims.0.insert(Key::new(&bytes, completion.precedence.serial), claim);
        }
        self.ledger.count.fetch_add(1, Release);
    }

    pub(crate) fn release(&self, completion: &Completion) {
        let claims = &mut self.ledger.claims.lock()[self.kind as usize];
        for bytes in covers(&self.ranges) {
            claims.0.remove(&Key::new(&bytes, completion.precedence.serial));
        }
        self.ledger.count.fetch_sub(1, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;

    fn claim(ledger: &Arc<Ledger>, ranges: Vec<Range<u64>>, kind: Use) -> u64 {
        let completion = Completion::new(Priority::Normal, Waiter::NoStream);
        Footprint { ledger: Arc::clone(ledger), ranges: normalize(ranges), kind }
            .claim(&completion);
        completion.precedence.serial
    }

    fn ranges() -> impl Strategy<Value = Vec<Range<u64>>> {
        let few =
            prop::collection::vec((0..200u64, 1..70u64).prop_map(|(at, len)| at..at + len), 1..4);
        let many =
            (0..9u64).prop_map(|first| (0..70).map(|n| first + 3 * n..first + 3 * n + 1).collect());
        prop_oneof![3 => few, 1 => many]
    }

    fn kind() -> impl Strategy<Value = Use> {
        prop_oneof![Just(Use::Shared), Just(Use::Exclusive)]
    }

    proptest! {
        #[test]
        fn blocker_exists_exactly_when_an_earlier_claim_conflicts(
            claims in prop::collection::vec((ranges(), kind()), 0..6),
            (wanted, wanted_kind) in (ranges(), kind()),
            earlier_count in 0..7usize,
        ) {
            let ledger = Arc::<Ledger>::default();
            let mut expected = false;
            let mut before = 0;
            for (index, (ranges, kind)) in claims.into_iter().enumerate() {
                let shares_a_byte = ranges.iter().flat_map(Clone::clone)
                    .any(|byte| wanted.iter().any(|range| range.contains(&byte)));
                let serial = claim(&ledger, ranges, kind);
                if index < earlier_count {
                    before = serial + 1;
                    expected |= shares_a_byte && kind.conflicts_with(wanted_kind);
                }
            }
            let found = ledger.blocker(&normalize(wanted), wanted_kind, Earlier::than(before));
            prop_assert_eq!(found.is_some(), expected);
        }
    }

    #[test]
    fn a_search_tests_only_the_earlier_claims_on_its_own_bytes() {
        let ledger = Arc::<Ledger>::default();
        let claim = |bytes: Range<u64>| claim(&ledger, vec![bytes], Use::Exclusive);
        claim(0..1 << 30);
        let before = claim(4096..4608);
        for number in 0..5000 {
            claim(number * 512..(number + 1) * 512);
            claim(4096..4608);
        }
        let tested = Cell::new(0);
        let count = |_: &Claim| tested.replace(tested.get() + 1) == usize::MAX;
        assert!(
            ledger.claims.lock()[Use::Exclusive as usize]
                .find(&(4096..4608), before, count)
                .is_none()
        );
        assert_eq!(tested.get(), 1);
    }
}
