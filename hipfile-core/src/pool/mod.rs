//! What requests share and take turns at: worker threads, and blocks of pinned memory.

mod blocks;
mod budget;
mod depth;
mod load;
mod pace;
mod queue;
mod roster;
mod scheduler;
mod slots;
mod threads;

pub(crate) use self::blocks::{Block, Blocks};
pub use self::budget::MIN_PINNED_LIMIT;
pub(crate) use self::budget::{Budget, DEFAULT_PINNED_LIMIT, RING_CLASSES, WORD_LINE};
pub(crate) use self::depth::MOST_DEPTH;
pub(crate) use self::queue::{Job, Offer};
pub(crate) use self::scheduler::{Pool, Workers};
pub(crate) use self::slots::Slots;
