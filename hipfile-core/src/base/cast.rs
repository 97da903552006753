//! Conversions among the floating-point types that weights have, on a CPU.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// This many elements are converted at once, in memory that is aligned and stays in the CPU's cache.
const STEP: usize = 2048;

/// The values are those of `kernels/cast.c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Float {
    F16 = 0,
    Bf16 = 1,
    F32 = 2,
}

impl Float {
    /// The bytes in an element.
    pub fn width(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// A change of type, which rounds to the nearest value and ties to even.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Cast {
    pub from: Float,
    pub to: Float,
}

impl Cast {
    /// The size of the result for this many bytes of the source.
    pub fn converted_len(self, len: usize) -> usize {
        len / self.from.width() * self.to.width()
    }

    /// Fills `target` with the converted `source`, from the result's byte `start` on. Either end of
    /// `target` may be inside an element.
    pub(crate) fn apply(self, source: &[u8], mut start: usize, mut target: &mut [u8]) {
        let (mut wide, mut narrow) = ([0f32; STEP], [0u16; STEP]);
        while !target.is_empty() {
            let (first, skipped) = (start / self.to.width(), start % self.to.width());
            let count = STEP.min((skipped + target.len()).div_ceil(self.to.width()));
            let (wide, narrow) = (&mut wide[..count], &mut narrow[..count]);
            let elements = &source[first * self.from.width()..][..count * self.from.width()];
            widen(self.from, elements, narrow, wide);
            let converted = &bytes_as(self.to, wide, narrow)[skipped..];

            let len = converted.len().min(target.len());
            let (filled, rest) = target.split_at_mut(len);
            filled.copy_from_slice(&converted[..len]);
            (start, target) = (start + len, rest);
        }
    }
}

/// Fills `wide` with the values of `elements`, which is exact.
fn widen(from: Float, elements: &[u8], scratch: &mut [u16], wide: &mut [f32]) {
    if from == Float::F32 {
        return cast_slice_mut(wide).copy_from_slice(elements);
    }
    cast_slice_mut(scratch).copy_from_slice(elements);
    if from == Float::F16 {
        cast_slice::<_, f16>(scratch).convert_to_f32_slice(wide);
    } else {
        cast_slice::<_, bf16>(scratch).convert_to_f32_slice(wide);
    }
}

/// The bytes of `wide` in the type `to`.
fn bytes_as<'a>(to: Float, wide: &'a [f32], scratch: &'a mut [u16]) -> &'a [u8] {
    match to {
        Float::F32 => return cast_slice(wide),
        Float::F16 => cast_slice_mut::<_, f16>(scratch).convert_from_f32_slice(wide),
        Float::Bf16 => cast_slice_mut::<_, bf16>(scratch).convert_from_f32_slice(wide),
    }
    cast_slice(scratch)
}
