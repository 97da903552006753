//! Which unfinished requests use which bytes of one buffer or store.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

use super::Completion;
use crate::base::{Use, next_serial, sort_by_key};

/// Every byte there could be.
pub(crate) const EVERYTHING: Range<u64> = 0..u64::MAX;

#[derive(Debug)]
struct Claim {
    ranges: Arc<[Range<u64>]>,
    completion: Arc<Completion>,
}

/// Claims by their first byte and serial.
#[derive(Debug, Default)]
struct Claims {
    by_start: BTreeMap<(u64, u64), Claim>,
    /// No claim spans more, which bounds how far back a search must look.
    longest: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    count: AtomicUsize,
    /// Indexed by [`Use`].
    claims: Mutex<[Claims; 2]>,
}

/// All of one request's use of one ledger. The ranges are sorted, disjoint, and not empty.
#[derive(Debug)]
pub(crate) struct Footprint {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) ranges: Arc<[Range<u64>]>,
    pub(crate) kind: Use,
}

fn hull(ranges: &[Range<u64>]) -> Range<u64> {
    ranges.first().map_or(0, |first| first.start)..ranges.last().map_or(0, |last| last.end)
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

fn intersect(a: &[Range<u64>], b: &[Range<u64>]) -> bool {
    let (few, many) = if a.len() <= b.len() { (a, b) } else { (b, a) };
    few.iter().any(|range| {
        let next = many.partition_point(|other| other.end <= range.start);
        many.get(next).is_some_and(|other| other.start < range.end)
    })
}

impl Ledger {
    /// An unfinished request with a serial under `before` that conflicts with this use.
    pub(crate) fn blocker(
        &self,
        ranges: &[Range<u64>],
        kind: Use,
        before: u64,
    ) -> Option<Arc<Completion>> {
        let span = hull(ranges);
        if self.count.load(Acquire) == 0 || span.is_empty() {
            return None;
        }
        let claims = self.claims.lock();
        let rivals =
            if kind == Use::Shared { &claims[Use::Exclusive as usize..] } else { &claims[..] };
        rivals
            .iter()
            .flat_map(|rivals| {
                // From the back: the latest rival is the likeliest to be the last one.
                rivals
                    .by_start
                    .range((span.start.saturating_sub(rivals.longest), 0)..(span.end, 0))
                    .rev()
            })
            .find(|((_, serial), claim)| {
                *serial < before
                    && claim.completion.outcome().is_none()
                    && intersect(ranges, &claim.ranges)
            })
            .map(|(_, claim)| Arc::clone(&claim.completion))
    }

    /// Waits for the requests so far that conflict with this use.
    #[inline]
    pub(crate) fn wait(&self, range: Range<u64>, kind: Use) {
        if self.count.load(Acquire) > 0 {
            let ranges = [range];
            let now = next_serial();
            while let Some(blocker) = self.blocker(&ranges, kind, now) {
                blocker.wait();
            }
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.count.load(Acquire) == 0
    }

    pub(crate) fn wait_all(&self) {
        self.wait(EVERYTHING, Use::Exclusive);
    }
}

impl Footprint {
    /// A use that only a wait for the whole ledger waits for.
    pub(crate) fn whole(ledger: &Arc<Ledger>) -> Self {
        Self { ledger: Arc::clone(ledger), ranges: Arc::new([EVERYTHING]), kind: Use::Shared }
    }

    /// The one range that covers all of them.
    pub(crate) fn hull(&self) -> Range<u64> {
        hull(&self.ranges)
    }

    pub(crate) fn blocker(&self, before: u64) -> Option<Arc<Completion>> {
        self.ledger.blocker(&self.ranges, self.kind, before)
    }

    pub(crate) fn claim(&self, serial: u64, completion: &Arc<Completion>) {
        let span = hull(&self.ranges);
        let claim = Claim { ranges: Arc::clone(&self.ranges), completion: Arc::clone(completion) };
        let claims = &mut self.ledger.claims.lock()[self.kind as usize];
        claims.longest = claims.longest.max(span.end - span.start);
        claims.by_start.insert((span.start, serial), claim);
        self.ledger.count.fetch_add(1, Release);
    }

    pub(crate) fn release(&self, serial: u64) {
        let claims = &mut self.ledger.claims.lock()[self.kind as usize];
        if claims.by_start.remove(&(hull(&self.ranges).start, serial)).is_some() {
            self.ledger.count.fetch_sub(1, Release);
        }
        if claims.by_start.is_empty() {
            *claims = Claims::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn ranges() -> impl Strategy<Value = Vec<Range<u64>>> {
        prop::collection::vec((0..200u64, 1..30u64).prop_map(|(at, len)| at..at + len), 1..4)
    }

    fn kind() -> impl Strategy<Value = Use> {
        prop_oneof![Just(Use::Shared), Just(Use::Exclusive)]
    }

    proptest! {
        #[test]
        fn blocker_exists_exactly_when_an_earlier_claim_conflicts(
            claims in prop::collection::vec((ranges(), kind()), 0..6),
            (wanted, wanted_kind) in (ranges(), kind()),
            before in 0..7u64,
        ) {
            let ledger = Arc::<Ledger>::default();
            let mut expected = false;
            for (serial, (ranges, kind)) in (0..).zip(claims) {
                let shares_a_byte = ranges.iter().flat_map(Clone::clone)
                    .any(|byte| wanted.iter().any(|range| range.contains(&byte)));
                expected |= serial < before && shares_a_byte && [kind, wanted_kind].contains(&Use::Exclusive);
                Footprint { ledger: ledger.clone(), ranges: normalize(ranges), kind }.claim(serial, &Arc::default());
            }
            prop_assert_eq!(ledger.blocker(&normalize(wanted), wanted_kind, before).is_some(), expected);
        }
    }
}
