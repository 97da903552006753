//! A device's requests that no caller is blocked in, and their failures.

use std::sync::{Arc, Weak};

use crate::order::{Footprint, Ledger, Unreported};

/// Keeps an engine from ending, without a way to use it.
pub(super) type KeepAlive = Arc<dyn Send + Sync>;

#[derive(Debug)]
pub(super) struct Pending {
    pub(super) unreported: Arc<Unreported>,
    ledger: Arc<Ledger>,
    engine: Weak<dyn Send + Sync>,
}

impl Pending {
    pub(super) fn new(engine: Weak<dyn Send + Sync>) -> Self {
        Self { unreported: Arc::default(), ledger: Arc::default(), engine }
    }

    /// The claim that lists a request here.
    pub(super) fn footprint(&self) -> Footprint {
        Footprint::whole(&self.ledger)
    }

    /// Each such request keeps its engine. Whoever opens the device again then gets the same one,
    /// and can wait for the request.
    pub(super) fn keep_engine(&self) -> Option<KeepAlive> {
        self.engine.upgrade()
    }

    pub(super) fn wait_all(&self) {
        self.ledger.wait_all();
    }
}
