//! The in-place backend: a store and a host buffer exchange bytes, with no device involved.

use std::sync::Arc;

use super::Carrier;
use crate::base::{Backend, Reason};
use crate::device::Place;
use crate::plan::{Bid, Bidder, RangeGroup, Terms};
use crate::pool::Workers;

const SCORE: u8 = 50;

#[derive(Debug)]
pub(crate) struct InPlace {
    pub(crate) workers: Arc<Workers>,
}

impl Bidder for InPlace {
    fn backend(&self) -> Backend {
        Backend::InPlace
    }

    fn bid<'a>(&'a self, group: RangeGroup<'a>) -> Bid<'a> {
        let terms = match group.place {
            Place::Host => Terms::TakesAll,
            Place::Device | Place::Managed => Terms::Refuses(Reason::NotHostMemory.into()),
        };
        Bid { score: SCORE, terms }
    }
}

impl Carrier for InPlace {
    fn workers(&self) -> &Arc<Workers> {
        &self.workers
    }
}
