//! A tile's canonical Huffman code for bytes.

/// No code has more bits, so a decoder's table fits in a GPU's shared memory.
pub(crate) const LONGEST: u32 = 11;

/// The bits in each symbol's code, or zero for a symbol that has none.
pub(crate) type Lengths = [u8; 256];

/// The lengths for symbols that occur this often. Rare ones count as more frequent, until none is too long.
pub(crate) fn lengths(counts: &[u32; 256]) -> Lengths {
    let mut order: Vec<usize> = (0..256).filter(|symbol| counts[*symbol] > 0).collect();
    order.sort_by_key(|symbol| counts[*symbol]);
    let mut floor = 1 + (counts.iter().sum::<u32>() >> (LONGEST + 1));
    loop {
        let depths = depths(order.iter().map(|symbol| counts[*symbol].max(floor)).collect());
        if depths.iter().all(|depth| u32::from(*depth) <= LONGEST) {
            let mut lengths = [0; 256];
            for (symbol, depth) in order.iter().zip(depths) {
                // A lone symbol still takes a bit.
                lengths[*symbol] = depth.max(1);
            }
            return lengths;
        }
        floor *= 2;
    }
}

/// The depth of each node of the tree whose leaves have these rising weights. The leaves come first.
fn depths(mut weights: Vec<u32>) -> Vec<u8> {
    let leaves = weights.len();
    let nodes = (2 * leaves).saturating_sub(1);
    let mut parents = vec![0; nodes];
    // New nodes rise in weight too, so the lightest is the next leaf or the next of those.
    let (mut leaf, mut inner) = (0, leaves);
    for node in leaves..nodes {
        weights.push(0);
        for _ in 0..2 {
            let takes_leaf = leaf < leaves && (inner == node || weights[leaf] <= weights[inner]);
            let child = if takes_leaf { &mut leaf } else { &mut inner };
            weights[node] += weights[*child];
            parents[*child] = node;
            *child += 1;
        }
    }
    let mut depths = vec![0; nodes];
    for node in (0..nodes.saturating_sub(1)).rev() {
        depths[node] = depths[parents[node]] + 1;
    }
    depths
}

/// Each symbol that has a code, with its length and its bits in the order of a stream.
pub(crate) fn codes(lengths: &Lengths) -> impl Iterator<Item = (u8, u32, u32)> {
    let with_length = move |length: u32| {
        let symbols =
            (0..=u8::MAX).filter(move |it| u32::from(lengths[usize::from(*it)]) == length);
        symbols.map(move |symbol| (symbol, length))
    };
    let mut taken = 0u32;
    (1..=LONGEST).flat_map(with_length).map(move |(symbol, length)| {
        let code = (taken << (u32::BITS - LONGEST)).reverse_bits();
        taken += 1 << (LONGEST - length);
        (symbol, length, code)
    })
}

/// The symbol that a stream's next bits start with.
#[derive(Clone, Copy, Default)]
struct Single {
    length: u8,
    symbol: u8,
}

/// The next two symbols, of which the first is the low byte, and the bits in both of their codes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pair {
    pub(crate) length: u16,
    pub(crate) symbols: u16,
}

const ENTRIES: usize = 1 << LONGEST;

/// Each table has an entry for each value of a stream's next bits.
pub(crate) struct Decoder {
    singles: [Single; ENTRIES],
    /// A pair that is longer than those bits is empty.
    pairs: [Pair; ENTRIES],
    empty_pairs: usize,
}

impl Decoder {
    pub(crate) fn new(lengths: &Lengths) -> Self {
        let (singles, pairs) = ([Single::default(); ENTRIES], [Pair::default(); ENTRIES]);
        let mut decoder = Self { singles, pairs, empty_pairs: 0 };
        for (symbol, length, code) in codes(lengths) {
            let entries = decoder.singles[code as usize..].iter_mut().step_by(1 << length);
            entries.for_each(|entry| *entry = Single { length: length as u8, symbol });
        }
        for bits in 0..ENTRIES {
            match decoder.pair(bits as u64) {
                pair if u32::from(pair.length) <= LONGEST => decoder.pairs[bits] = pair,
                _ => decoder.empty_pairs += 1,
            }
        }
        decoder
    }

    #[inline]
    pub(crate) fn pair(&self, bits: u64) -> Pair {
        let first = self.singles[bits as usize % ENTRIES];
        let second = self.singles[bits.wrapping_shr(first.length.into()) as usize % ENTRIES];
        let symbols = u16::from_le_bytes([first.symbol, second.symbol]);
        Pair { length: (first.length + second.length).into(), symbols }
    }

    /// The same, usually with one look at a table.
    #[inline]
    pub(crate) fn pair_at_once(&self, bits: u64) -> Pair {
        let pair = self.pairs[bits as usize % ENTRIES];
        if pair.length > 0 { pair } else { self.pair(bits) }
    }

    /// Whether that is faster. All values of the bits are about as likely, and a miss costs many hits.
    pub(crate) fn has_short_codes(&self) -> bool {
        self.empty_pairs < ENTRIES / 16
    }
}
