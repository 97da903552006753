//! A store as requests see it: the store itself, and the claims on it.

use std::sync::Arc;

use super::{EVERYTHING, Ledger};
use crate::base::error::Result;
use crate::base::{Use, process};
use crate::store::Store;

/// A store, and the unfinished requests that use it.
#[derive(Debug)]
pub struct SharedStore {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) ledger: Arc<Ledger>,
}

impl SharedStore {
    /// Starts to keep the order of requests on `store`.
    pub fn new(store: Arc<dyn Store>) -> Arc<Self> {
        Arc::new(Self { store, ledger: Arc::default() })
    }

    /// Another store with the same bytes behind it, whose requests keep their order with this one's.
    pub fn alias(&self, store: Arc<dyn Store>) -> Arc<Self> {
        Arc::new(Self { store, ledger: Arc::clone(&self.ledger) })
    }

    /// Waits for the requests so far that conflict with this use of the whole store.
    pub fn wait(&self, kind: Use) -> Result<()> {
        process::check()?;
        self.ledger.wait(EVERYTHING, kind);
        Ok(())
    }
}
