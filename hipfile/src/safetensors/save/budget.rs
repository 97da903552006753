//! The host memory that snapshots may take when the user has given no size.
#![cfg_attr(not(feature = "__internals"), allow(dead_code, unreachable_pub))]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hipfile_core::base::{error, memory_limit};

use crate::Result;

/// The bytes of all reservations.
static RESERVED: AtomicU64 = AtomicU64::new(0);

/// Pinned memory for snapshots, which counts against the budget until this is dropped.
#[derive(Debug)]
pub struct Reservation(u64);

impl Reservation {
    /// Counts `bytes`, whether or not the budget has them.
    pub fn new(bytes: usize) -> Self {
        RESERVED.fetch_add(bytes as u64, Relaxed);
        Self(bytes as u64)
    }

    /// How much more may be pinned. All snapshots together get this rank's share of a quarter of the
    /// memory that is available to the process.
    pub fn budget() -> usize {
        unreserved(memory_limit::available(), RESERVED.load(Relaxed), local_ranks()) as usize
    }

    /// Refuses a snapshot in ordinary memory that would have the process killed.
    pub fn check_unpinned(bytes: usize) -> Result<()> {
        let share = memory_limit::available() / local_ranks();
        // A tenth is left for what the program allocates while the save runs.
        if bytes as u64 <= share - share / 10 {
            return Ok(());
        }
        let reason = format!(
            "only {share} are available for a snapshot; wait for earlier saves, or save without one"
        );
        Err(error::out_of_memory("host", bytes as u128, reason))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Relaxed);
    }
}

/// How many ranks share this machine's memory, as `torchrun` says.
fn local_ranks() -> u64 {
    let ranks = std::env::var("LOCAL_WORLD_SIZE").ok().and_then(|text| text.parse().ok());
    ranks.unwrap_or(1).max(1)
}

/// What has been reserved is missing from `available`, and counts towards the whole.
fn unreserved(available: u64, reserved: u64, ranks: u64) -> u64 {
    ((available + reserved) / 4 / ranks).saturating_sub(reserved)
}

#[test]
fn snapshots_together_take_a_quarter_of_the_memory() {
    assert_eq!(unreserved(800, 0, 1), 200);
    assert_eq!(unreserved(650, 150, 1), 50);
    assert_eq!(unreserved(600, 200, 1), 0);
    assert_eq!(unreserved(800, 0, 8), 25);
}
