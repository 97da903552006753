//! Small tools with no knowledge of files or GPUs.

pub(crate) mod backoff;
pub mod error;
pub(crate) mod mapping;
pub mod process;
pub(crate) mod racy;
pub mod region;
pub(crate) mod thread;

/// A stable sort that takes time in proportion to the length, and none to speak of if the items
/// are in order already.
pub(crate) fn sort_by_key<T>(items: &mut [T], key: impl Fn(&T) -> u64) {
    /// Under this length, a radix sort's tables cost more than comparing does.
    const RADIX_FROM: usize = 256;
    match items.is_sorted_by_key(&key) {
        true => {}
        false if items.len() < RADIX_FROM => items.sort_by_key(key),
        false => radsort::sort_by_key(items, key),
    }
}
