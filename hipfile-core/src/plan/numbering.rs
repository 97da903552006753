//! Gives a request's stores and buffers their indexes, at a few nanoseconds an entry.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hash, Hasher};

/// Hashes by one multiplication. The keys are addresses of our own allocations, so no input can
/// choose them, and the default hasher would double the cost of a batch over many buffers.
#[derive(Debug, Default)]
struct AddressHasher(u64);

impl Hasher for AddressHasher {
    #[inline]
    fn write_usize(&mut self, word: usize) {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        self.0 = (self.0 ^ word as u64).wrapping_mul(GOLDEN_RATIO);
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_usize((*byte).into()));
    }

    /// A table is indexed by the low bits, and a product's best bits are its high ones.
    #[inline]
    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }
}

/// Numbers the distinct values of a key, which mostly repeats the one before.
#[derive(Debug)]
pub(super) struct Numbering<K> {
    last_key: Option<K>,
    last_number: u32,
    /// Boxed, and made only with a second key, so that a request of one entry is cheap to move.
    #[allow(clippy::box_collection)]
    all: Option<Box<HashMap<K, u32, BuildHasherDefault<AddressHasher>>>>,
}

impl<K: Copy + Eq + Hash> Numbering<K> {
    #[inline]
    pub(super) fn new() -> Self {
        Self { last_key: None, last_number: 0, all: None }
    }

    /// The number of `key`. If it is new, `add` gives it one.
    #[inline]
    pub(super) fn number(&mut self, key: K, add: impl FnOnce() -> usize) -> u32 {
        self.last_number = match self.last_key.replace(key) {
            None => add() as u32,
            Some(last) if last == key => self.last_number,
            Some(last) => {
                let only_the_first = || Box::new([(last, self.last_number)].into_iter().collect());
                let all = self.all.get_or_insert_with(only_the_first);
                *all.entry(key).or_insert_with(|| add() as u32)
            }
        };
        self.last_number
    }
}

#[test]
fn a_key_keeps_its_number_whatever_comes_between() {
    let mut numbering = Numbering::new();
    let mut unused = 0..;
    let keys = [70usize, 70, 80, 70, 90, 90, 80, 70];
    let numbers = keys.map(|key| numbering.number(key, || unused.next().unwrap()));
    assert_eq!(numbers, [0, 0, 1, 0, 2, 2, 1, 0]);
}
