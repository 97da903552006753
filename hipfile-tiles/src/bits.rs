//! Streams of bits, which fill each byte from its lowest bit on.

/// The bits from `position` on, of which at least 57 count. Past the end they are zeros.
#[inline]
pub(crate) fn peek(bytes: &[u8], position: usize) -> u64 {
    #[cold]
    #[inline(never)]
    fn at_end(bytes: &[u8], start: usize) -> u64 {
        u64::from_le_bytes(padded(bytes.get(start..).unwrap_or_default()))
    }
    let start = position / 8;
    let word = match bytes.get(start..start + 8).and_then(<[u8]>::first_chunk) {
        Some(word) => u64::from_le_bytes(*word),
        None => at_end(bytes, start),
    };
    word >> (position % 8)
}

/// `bytes`, filled up with zeros.
#[inline]
pub(crate) fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut whole = [0; N];
    whole[..bytes.len()].copy_from_slice(bytes);
    whole
}

/// The little-endian number of 16 bits with this index, or zero past the end.
pub(crate) fn short(bytes: &[u8], index: usize) -> usize {
    usize::from(peek(bytes, 16 * index) as u16)
}

pub(crate) struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    /// At most 32 bits.
    pub(crate) fn take(&mut self, count: u32) -> u32 {
        let bits = peek(self.bytes, self.position) & ((1 << count) - 1);
        self.position += count as usize;
        bits as u32
    }

    /// Passes zeros and the one that ends them, and gives their count. It is `None` if no one is left.
    pub(crate) fn take_unary(&mut self) -> Option<usize> {
        let start = self.position;
        while self.position < 8 * self.bytes.len() {
            let zeros = (peek(self.bytes, self.position) as u32).trailing_zeros();
            self.position += zeros as usize;
            if zeros < u32::BITS {
                self.position += 1;
                return Some(self.position - 1 - start);
            }
        }
        None
    }
}

/// Bits that do not fill a word yet.
#[derive(Clone, Copy, Default)]
pub(crate) struct Writer {
    bits: u64,
    count: u32,
}

impl Writer {
    /// Adds at most 32 bits, and gives `emit` the word that they complete.
    #[inline]
    pub(crate) fn put(&mut self, bits: u32, count: u32, emit: impl FnOnce([u8; 4])) {
        self.bits |= u64::from(bits) << self.count;
        self.count += count;
        if self.count >= u32::BITS {
            emit((self.bits as u32).to_le_bytes());
            self.bits >>= u32::BITS;
            self.count -= u32::BITS;
        }
    }

    /// Fills the last word up with zeros.
    pub(crate) fn finish(&mut self, emit: impl FnOnce([u8; 4])) {
        self.put(0, (u32::BITS - self.count) % u32::BITS, emit);
    }
}
