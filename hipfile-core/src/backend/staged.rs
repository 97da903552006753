//! The staged backend: workers move bytes between a store and our pinned blocks, and the link
//! moves them between those and the device. Who queues the link's copies is the engine's affair.

use std::sync::Arc;

use super::{Carrier, DirectMode};
use crate::base::{Backend, Reason};
use crate::device::Place;
use crate::plan::{Bid, Bidder, Offered, Pick, Picker, RangeGroup, Terms};
use crate::pool::Workers;

const SCORE: u8 = 10;

#[derive(Debug)]
pub(crate) struct Staged {
    pub(crate) workers: Arc<Workers>,
    pub(crate) direct_mode: DirectMode,
}

impl Bidder for Staged {
    fn backend(&self) -> Backend {
        Backend::Staged
    }

    fn bid<'a>(&'a self, group: RangeGroup<'a>) -> Bid<'a> {
        let is_strict = self.direct_mode == DirectMode::Strict;
        let terms = if group.place == Place::Host {
            Terms::Refuses(Reason::HostMemory.into())
        } else if is_strict && (group.is_by_path() || group.is_remote()) {
            Terms::Refuses(Reason::Strict.into())
        } else if is_strict && group.file().is_some() {
            Terms::TakesSome(Box::new(OnlyTheEnd))
        } else {
            Terms::TakesAll
        };
        Bid { score: SCORE, terms }
    }
}

/// No direct call can read a file's last, partial block, so that is all that strict mode lets us stage.
struct OnlyTheEnd;

impl Picker for OnlyTheEnd {
    fn pick(&mut self, offered: &Offered) -> Pick {
        if offered.declined[Backend::Direct] == Reason::PastEnd.into() {
            Pick { parts: std::iter::once(0..offered.span.len).collect(), ..Pick::default() }
        } else {
            Pick { reasons: Reason::Strict.into(), ..Pick::default() }
        }
    }
}

impl Carrier for Staged {
    fn workers(&self) -> &Arc<Workers> {
        &self.workers
    }

    fn needs_staging(&self) -> bool {
        true
    }
}
