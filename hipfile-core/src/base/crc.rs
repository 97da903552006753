//! CRC-32C, and the arithmetic that joins the CRCs of parts.
//!
//! The CRC of some bytes is the XOR of each part's CRC, [shifted] by the count of bytes that
//! follow it. So parts can be summed anywhere, and in any order. A value stands for a polynomial whose
//! constant term is the highest bit.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A tensor has one checksum for each block of this many bytes. The stored format fixes it.
pub const BLOCK: usize = 256 << 10;

/// Castagnoli's polynomial, less its highest term.
pub(crate) const POLYNOMIAL: u32 = 0x82f6_3b78;

/// The polynomial 1.
pub(crate) const ONE: u32 = 1 << 31;

/// Multiplying by entry `n` shifts a CRC by two to the power of `n` bytes.
const SHIFTS: [u32; 64] = {
    let mut shifts = [ONE >> 8; 64];
    let mut index = 1;
    while index < shifts.len() {
        shifts[index] = multiply(shifts[index - 1], shifts[index - 1]);
        index += 1;
    }
    shifts
};

const fn multiply(mut value: u32, mut factor: u32) -> u32 {
    let mut product = 0;
    while factor != 0 {
        product ^= value * (factor >> 31);
        value = (value >> 1) ^ (POLYNOMIAL * (value & 1));
        factor <<= 1;
    }
    product
}

/// The CRC-32C of `bytes`.
pub fn of(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC-32C of `len` zeros.
pub fn of_zeros(len: u64) -> u32 {
    !shifted(!0, len)
}

/// What a part with this CRC adds to the CRC of a whole, in which `following` bytes come after it.
pub fn shifted(mut crc: u32, mut following: u64) -> u32 {
    while following != 0 {
        crc = multiply(crc, SHIFTS[following.trailing_zeros() as usize]);
        following &= following - 1;
    }
    crc
}

/// How a device's reads have fared against their checksums.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CheckStats {
    /// The bytes that have matched.
    pub bytes: u64,
    /// The blocks that did not match, and were read once more. Those that are not among the failures
    /// matched then, which points at faulty memory, or a faulty link or network.
    pub rereads: u64,
    /// The blocks, and the files by path, that have failed a read.
    pub failures: u64,
}

/// The counters behind [`CheckStats`].
#[derive(Debug, Default)]
pub struct CheckCounters {
    bytes: AtomicU64,
    rereads: AtomicU64,
    failures: AtomicU64,
}

impl CheckCounters {
    /// Counts bytes that have matched.
    pub fn note_match(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    /// Counts a block that is read once more.
    pub fn note_reread(&self) {
        self.rereads.fetch_add(1, Relaxed);
    }

    /// Counts a mismatch that fails a read.
    pub fn note_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    pub(crate) fn snapshot(&self) -> CheckStats {
        CheckStats {
            bytes: self.bytes.load(Relaxed),
            rereads: self.rereads.load(Relaxed),
            failures: self.failures.load(Relaxed),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn it_is_the_standard_crc() {
        assert_eq!(of(b"123456789"), 0xe306_9283);
        assert_eq!((of_zeros(0), of_zeros(32)), (0, 0x8a91_36aa));
        assert_eq!(of_zeros(3_000_001), of(&vec![0; 3_000_001]));
    }

    proptest! {
        #[test]
        fn two_parts_join(first: Vec<u8>, second: Vec<u8>) {
            let joined = shifted(of(&first), second.len() as u64) ^ of(&second);
            prop_assert_eq!(joined, of(&[first, second].concat()));
        }
    }
}
