//! Every tile comes back exactly, and no bytes make a decoder leave its tile.

use fastrand::Rng;
use hipfile_tiles::{Coding, Elements, Form, TILE_BYTES, Width, decode, encode, measure};
use proptest::prelude::*;

const WIDTHS: [Width; 3] = [Width::One, Width::Two, Width::Four];

fn floats(width: Width) -> Elements {
    Elements { width, are_floats: true }
}

/// The top bytes of floats that are spread as weights are.
fn weights(random: &mut Rng, width: Width, count: usize) -> Vec<u8> {
    let mut normal = || (0..12).map(|_| random.f32()).sum::<f32>() - 6.0;
    let top = |value: f32| value.to_le_bytes().into_iter().skip(4 - width as usize);
    (0..count).flat_map(|_| top(0.02 * normal())).collect()
}

fn round_trip(plain: &[u8], base: Option<&[u8]>, elements: Elements) -> (Form, Vec<u8>) {
    let mut stored = vec![7];
    let form = encode(plain, base, elements, &mut stored);
    assert_eq!((form, form.padded_size()), (measure(plain, base, elements), stored.len()));
    assert!(stored.drain(form.size..).all(|padding| padding == 0));
    let mut found = base.map_or_else(|| vec![0xa5; plain.len()], Vec::from);
    decode(form.coding, elements.width, &stored, &mut found);
    assert!(found == plain, "{form:?} of {elements:?} gave other bytes");
    (form, stored)
}

/// Changes about one element in `one_in`, by a step as training does or to any value.
fn changed(random: &mut Rng, base: &[u8], width: Width, one_in: usize) -> Vec<u8> {
    let mut plain = base.to_vec();
    for element in plain.chunks_mut(width as usize) {
        match random.usize(..10 * one_in) {
            0 => random.fill(element),
            1..10 => element[0] = element[0].wrapping_add(if random.bool() { 1 } else { 255 }),
            _ => {}
        }
    }
    plain
}

#[test]
fn every_bit_pattern_survives_packing() {
    // One common value makes the tile worth packing, and each other one's code as long as can be.
    let common = std::iter::repeat_n(0x3c00, 65_000);
    let shorts: Vec<u8> = (0..=u16::MAX).chain(common).flat_map(u16::to_le_bytes).collect();
    for width in WIDTHS {
        assert_eq!(round_trip(&shorts, None, floats(width)).0.coding, Coding::Packed);
    }
}

#[test]
fn every_difference_survives_as_a_change() {
    let extremes = [0x8000_0000, 0x7fff_ffff, u32::MAX];
    let differences: Vec<u32> = (1..=0xffff).chain(extremes).collect();
    for (width, some) in differences.chunks(500).flat_map(|some| WIDTHS.map(|it| (it, some))) {
        let base = vec![0; 32 * some.len()];
        let spaced = |difference: &u32| difference.to_le_bytes().into_iter().chain([0; 28]);
        let plain: Vec<u8> = some.iter().flat_map(spaced).collect();
        for (plain, base) in [(&plain, &base), (&base, &plain)] {
            assert_eq!(round_trip(plain, Some(base), floats(width)).0.coding, Coding::Changes);
        }
    }
}

#[test]
fn counts_that_would_make_long_codes_get_short_ones() {
    let fibonacci = std::iter::successors(Some((1, 1)), |(a, b)| Some((*b, a + b)));
    let runs = fibonacci.zip(0..24).flat_map(|((count, _), byte)| std::iter::repeat_n(byte, count));
    let (form, _) = round_trip(&runs.collect::<Vec<u8>>(), None, floats(Width::One));
    assert_eq!(form.coding, Coding::Packed);
}

#[test]
fn each_tile_takes_its_smallest_form() {
    let (random, bf16) = (&mut Rng::with_seed(1), floats(Width::Two));
    let form = |plain: &[u8], base, elements| round_trip(plain, base, elements).0;
    let ratio = |form: Form| TILE_BYTES as f64 / form.padded_size() as f64;
    let base = weights(random, Width::Two, TILE_BYTES / 2);
    assert!(ratio(form(&base, None, bf16)) > 1.49);
    let singles = weights(random, Width::Four, TILE_BYTES / 4);
    assert!(ratio(form(&singles, None, floats(Width::Four))) > 1.19);
    assert_eq!(form(&base, None, Elements { are_floats: false, ..bf16 }).coding, Coding::Plain);
    let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(TILE_BYTES).collect();
    assert_eq!(form(&noise, None, bf16), Form::plain(TILE_BYTES));

    assert_eq!(form(&base, Some(&base), bf16).coding, Coding::Absent);
    assert!(ratio(form(&changed(random, &base, Width::Two, 100), Some(&base), bf16)) > 100.0);
    assert_eq!(form(&base, Some(&noise), bf16).coding, Coding::Packed);
}

fn any_tile() -> impl Strategy<Value = (Width, Vec<u8>, Rng)> {
    let lens = prop_oneof![1..100usize, 1..20_000usize, TILE_BYTES - 40..=TILE_BYTES];
    (prop::sample::select(&WIDTHS), lens, any::<u64>()).prop_map(|(width, len, seed)| {
        let mut random = Rng::with_seed(seed);
        let mut plain = weights(&mut random, width, len.min(9000).div_ceil(width as usize));
        plain = plain.into_iter().cycle().take(len.next_multiple_of(width as usize)).collect();
        (width, plain, random)
    })
}

proptest! {
    #[test]
    fn a_tile_of_any_size_comes_back((width, base, mut random) in any_tile(), power in 0..14u32) {
        round_trip(&base, None, floats(width));
        round_trip(&changed(&mut random, &base, width, 1 << power), Some(&base), floats(width));
    }

    /// `PROPTEST_CASES` makes this a longer run of fuzzing.
    #[test]
    fn damaged_bytes_cannot_stop_a_decoder((width, mut base, mut random) in any_tile()) {
        let plain = changed(&mut random, &base, width, 50);
        for (form, stored) in [None, Some(&base[..])].map(|it| round_trip(&plain, it, floats(width))) {
            for coding in [Coding::Packed, Coding::Changes] {
                let mut stored = stored.clone();
                stored.truncate(random.usize(form.size * 3 / 4..=form.size) & !3);
                if !(Form { coding, size: stored.len() }).suits(plain.len(), width) {
                    continue;
                }
                for reach in [4, 640, stored.len()].repeat(random.usize(..20)) {
                    let place = random.usize(..reach.min(stored.len()));
                    stored[place] = [0, 0xff, random.u8(..)][random.usize(..3)];
                }
                let mut again = base.clone();
                decode(coding, width, &stored, &mut base);
                decode(coding, width, &stored, &mut again);
                prop_assert!(again == base);
            }
        }
    }
}
