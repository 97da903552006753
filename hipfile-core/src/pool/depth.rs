//! Learns how many pieces the storage can serve at once.
//!
//! Storage with room to spare answers as quickly however many pieces wait, so each quick answer adds
//! one to the depth. Once it is full, more pieces only make each wait longer, an urgent one's too,
//! so each slow answer takes one away.

use std::time::Duration;

use super::pace::blend;

/// How many pieces may wait for storage before it has shown that it can use more. With pieces of
/// 2 MiB, this keeps a local disk busy.
pub(super) const FIRST_DEPTH: usize = 16;

/// The most workers that a device uses unless it is told otherwise.
pub(crate) const MOST_DEPTH: usize = 64;

/// What has been learned since the storage was last idle.
#[derive(Debug, Default)]
pub(super) struct Depth {
    /// The average wait at no more than the first depth.
    usual_wait: Option<Duration>,
    extra: usize,
}

impl Depth {
    pub(super) fn get(&self) -> usize {
        FIRST_DEPTH + self.extra
    }

    /// Notes the wait of a piece that found `ahead` others waiting when it began.
    pub(super) fn note(&mut self, wait: Duration, ahead: usize) {
        if ahead < FIRST_DEPTH {
            self.usual_wait = Some(blend(self.usual_wait.unwrap_or(wait), wait));
        }
        self.extra = if self.usual_wait.is_some_and(|usual| wait < usual * 5 / 4) {
            (self.extra + 1).min(MOST_DEPTH - FIRST_DEPTH)
        } else {
            self.extra.saturating_sub(1)
        };
    }
}

#[test]
fn depth_grows_for_as_long_as_the_storage_keeps_up() {
    let settled = |serves_at_once: u32| {
        let mut depth = Depth::default();
        for _ in 0..500 {
            let waiting = depth.get() as u32;
            let wait = Duration::from_millis(5) * waiting.max(serves_at_once) / serves_at_once;
            depth.note(wait, depth.get() - 1);
        }
        depth.get()
    };
    assert_eq!(settled(1000), MOST_DEPTH);
    assert!((39..=40).contains(&settled(32)));
    assert!((19..=20).contains(&settled(1)));
}
