//! The codings of one tile of a tensor, for CPUs. This is an inner crate of `hipfile`, with no stable API.
//!
//! `docs/formats.md` specifies them. The kernels in `hipfile-core/kernels` make the same choices, and
//! so write the same bytes. A decoder has no errors: damaged bytes give other values, within bounds,
//! and the tile's checksum then fails.

mod bits;
mod changes;
mod huffman;
mod packed;

/// A tile has this many plain bytes, unless it is the last of its tensor.
pub const TILE_BYTES: usize = 256 << 10;

/// A stored tile starts at a multiple of this, and is padded with zeros to the next.
pub const ALIGN: usize = 16;

/// A GPU's thread takes this many plain bytes at once. A tile's last unit is filled up with zeros.
const UNIT_BYTES: usize = 16;

/// How a tile is stored. The values are those of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    /// As it is.
    Plain = 0,
    /// With its exponents in a Huffman code.
    Packed = 1,
    /// As its differences from a base.
    Changes = 2,
    /// Not at all, since it equals its base.
    Absent = 3,
}

impl Coding {
    /// The one with this value, if there is one.
    pub fn of(value: u32) -> Option<Self> {
        [Self::Plain, Self::Packed, Self::Changes, Self::Absent].get(value as usize).copied()
    }

    /// Whether decoding changes the base's bytes, where the others replace them.
    pub fn needs_base(self) -> bool {
        matches!(self, Self::Changes | Self::Absent)
    }
}

/// The size of an element. Its value is that size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Width {
    One = 1,
    Two = 2,
    Four = 4,
}

/// What a tile holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Elements {
    /// A wider type counts as several elements, and a narrower one as bytes.
    pub width: Width,
    /// Only floats are packed.
    pub are_floats: bool,
}

/// A stored tile's coding and size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// How it is stored.
    pub coding: Coding,
    /// In bytes, without its padding.
    pub size: usize,
}

impl Form {
    /// That of `len` bytes that are stored as they are.
    pub fn plain(len: usize) -> Self {
        Self { coding: Coding::Plain, size: len }
    }

    /// The bytes from its start to that of the next tile.
    pub fn padded_size(self) -> usize {
        self.size.next_multiple_of(ALIGN)
    }

    /// Whether a tile of `len` plain bytes can have this form. A decoder takes no other.
    pub fn suits(self, len: usize, width: Width) -> bool {
        let is_coded_from =
            |least| (least..len).contains(&self.size) && self.size.is_multiple_of(4);
        let is_tile = len <= TILE_BYTES && len.is_multiple_of(width as usize);
        is_tile
            && match self.coding {
                Coding::Plain => self.size == len,
                Coding::Packed => is_coded_from(packed::least_size(len, width)),
                Coding::Changes => is_coded_from(changes::LEAST_SIZE),
                Coding::Absent => self.size == 0,
            }
    }
}

/// The form that [`encode`] would give.
pub fn measure(plain: &[u8], base: Option<&[u8]>, elements: Elements) -> Form {
    choose(plain, base, elements, None)
}

/// Replaces the content of `stored` with the smallest form of a tile, padded. A `base` is as long as `plain`.
pub fn encode(plain: &[u8], base: Option<&[u8]>, elements: Elements, stored: &mut Vec<u8>) -> Form {
    stored.clear();
    let form = choose(plain, base, elements, Some(stored));
    stored.resize(form.padded_size(), 0);
    form
}

fn choose(
    plain: &[u8],
    base: Option<&[u8]>,
    elements: Elements,
    stored: Option<&mut Vec<u8>>,
) -> Form {
    let len = plain.len();
    assert!(Form::plain(len).suits(len, elements.width), "{len} bytes are no tile");
    if base == Some(plain) {
        return Form { coding: Coding::Absent, size: 0 };
    }
    // Packing seldom halves a tile, so such changes need not be compared with it.
    let changes = base.and_then(|base| changes::encode(plain, base, elements.width));
    if let Some(changes) = changes.filter(|changes| changes.len() < len / 2) {
        stored.into_iter().for_each(|stored| stored.extend(&changes));
        return Form { coding: Coding::Changes, size: changes.len() };
    }
    let plan = elements.are_floats.then(|| packed::Plan::new(plain, elements.width));
    if let Some(plan) = plan.filter(|plan| plan.size() < len) {
        stored.into_iter().for_each(|stored| plan.write(stored));
        return Form { coding: Coding::Packed, size: plan.size() };
    }
    stored.into_iter().for_each(|stored| stored.extend(plain));
    Form::plain(len)
}

/// Makes `plain` the tile that `stored` is, without its padding. It must hold the base, if one is needed.
///
/// # Panics
/// The form does not [suit](Form::suits) the tile.
pub fn decode(coding: Coding, width: Width, stored: &[u8], plain: &mut [u8]) {
    let form = Form { coding, size: stored.len() };
    assert!(form.suits(plain.len(), width), "{form:?} is no tile of {} bytes", plain.len());
    match coding {
        Coding::Plain => plain.copy_from_slice(stored),
        Coding::Packed => packed::decode(stored, width, plain),
        Coding::Changes => changes::apply(stored, width, plain),
        Coding::Absent => {}
    }
}
