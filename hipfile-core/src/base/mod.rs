//! The words and small tools that every other layer uses.

mod address;
mod backend;
pub(crate) mod backoff;
mod bytes;
pub mod cancel;
pub mod cast;
pub mod cpus;
pub mod crc;
pub mod descriptors;
mod direction;
pub mod error;
pub mod heap;
pub(crate) mod mapping;
pub mod memory_limit;
mod not_inherited;
pub mod numa;
pub mod parallel;
mod priority;
pub mod process;
mod reason;
pub mod region;
mod runtime;
pub mod signals;
pub mod thread;
pub(crate) mod trace;
pub mod url;
pub(crate) mod usage;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

pub use self::address::{DeviceAddress, HostAddress};
pub use self::backend::Backend;
pub(crate) use self::backend::ByBackend;
pub use self::bytes::{HostBytes, Readable, Writable};
pub use self::direction::{Direction, Use};
pub use self::not_inherited::NotInherited;
pub use self::priority::Priority;
pub use self::reason::Reason;
pub(crate) use self::reason::Reasons;
pub use self::runtime::Runtime;

/// A number above every one given out before. Work only ever waits for work with a lower one, so
/// waits cannot form a cycle.
pub fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A stable sort that takes time in proportion to the length, and none to speak of if the items
/// are in order already.
pub(crate) fn sort_by_key<T>(items: &mut [T], key: impl Fn(&T) -> u64) {
    /// Under this length, a radix sort's tables cost more than comparing does.
    const RADIX_FROM: usize = 256;
    if items.is_sorted_by_key(&key) {
        return;
    }
    if items.len() < RADIX_FROM {
        items.sort_by_key(key);
    } else {
        radsort::sort_by_key(items, key);
    }
}

/// Whether two lists of sorted, disjoint ranges share a byte.
pub(crate) fn intersect(a: &[Range<u64>], b: &[Range<u64>]) -> bool {
    let (few, many) = if a.len() <= b.len() { (a, b) } else { (b, a) };
    few.iter().any(|range| {
        let next = many.partition_point(|other| other.end <= range.start);
        many.get(next).is_some_and(|other| other.start < range.end)
    })
}
