//! What requests share and take turns at: worker threads, and blocks of pinned memory.

mod blocks;
mod budget;
mod queue;
mod scheduler;
mod slots;

pub(crate) use self::blocks::{Block, Blocks};
pub use self::budget::MIN_PINNED_LIMIT;
pub(crate) use self::budget::{Budget, DEFAULT_PINNED_LIMIT, RING_CLASSES, WORD_LINE};
pub(crate) use self::queue::{Job, Offer};
pub(crate) use self::scheduler::{Pool, Workers};
pub(crate) use self::slots::Slots;
