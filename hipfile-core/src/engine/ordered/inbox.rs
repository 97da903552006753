//! Where an ordered job's [supplied](crate::store::supply) pieces wait for their place in the ring.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::Priority;
use crate::order::Completion;
use crate::pool::Workers;
use crate::store::supply::{Consumer, Delivery};

pub(super) struct Inbox {
    completion: Arc<Completion>,
    workers: Arc<Workers>,
    /// By their pieces.
    deliveries: Mutex<HashMap<usize, Delivery>>,
}

impl Inbox {
    pub(super) fn new(completion: &Arc<Completion>, workers: &Arc<Workers>) -> Arc<Self> {
        Arc::new(Self {
            completion: Arc::clone(completion),
            workers: Arc::clone(workers),
            deliveries: Mutex::default(),
        })
    }

    pub(super) fn has(&self, piece: usize) -> bool {
        self.deliveries.lock().contains_key(&piece)
    }

    pub(super) fn take(&self, piece: usize) -> Option<Delivery> {
        self.deliveries.lock().remove(&piece)
    }
}

impl Consumer for Inbox {
    fn priority(&self) -> Priority {
        self.completion.precedence.priority()
    }

    fn deliver(self: Arc<Self>, piece: usize, delivery: Delivery) {
        self.deliveries.lock().insert(piece, delivery);
        self.workers.wake();
    }
}
