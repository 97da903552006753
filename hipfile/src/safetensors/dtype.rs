//! Element types. The `safetensors` crate's own enum stays out of our API, so that we can follow it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use hipfile_core::base::cast::Float;
use hipfile_core::base::error;
use hipfile_core::tiles::{Elements, Width};

use crate::{Error, Result};

/// A tensor's element type. Those with no constant here, such as `F4`, parse from their names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Dtype(pub(super) safetensors::Dtype);

macro_rules! constants {
    ($($name:ident)*) => {$(
        #[doc = concat!("The format's `", stringify!($name), "`.")]
        pub const $name: Self = Self(safetensors::Dtype::$name);
    )*};
}

impl Dtype {
    constants!(BOOL U8 I8 U16 I16 U32 I32 U64 I64 F8_E4M3 F8_E5M2 F16 BF16 F32 F64);

    /// The size of an element in bits, which can be under 8.
    pub fn bits(self) -> usize {
        self.0.bitsize()
    }

    /// Fails unless a tensor of this type and shape has `size` bytes.
    pub(super) fn check_size(self, name: &str, shape: &[usize], size: usize) -> Result<()> {
        let bits = shape.iter().try_fold(self.bits(), |bits, side| bits.checked_mul(*side));
        if bits != size.checked_mul(8) {
            let reason = format!("{name:?} has {size} bytes, which is not {shape:?} of {self}");
            return Err(error::invalid("tensor", reason));
        }
        Ok(())
    }

    /// How its tiles are coded.
    pub(super) fn elements(self) -> Elements {
        use safetensors::Dtype::{F8_E4M3, F8_E4M3FNUZ, F8_E5M2, F8_E5M2FNUZ, F8_E8M0};
        let width = match self.bits() {
            ..16 => Width::One,
            16 => Width::Two,
            _ => Width::Four,
        };
        let is_f8 = matches!(self.0, F8_E4M3 | F8_E4M3FNUZ | F8_E5M2 | F8_E5M2FNUZ | F8_E8M0);
        Elements { width, are_floats: is_f8 || self.as_float().is_some() }
    }

    /// The same type, if it is one that can be converted.
    pub(super) fn as_float(self) -> Option<Float> {
        match self.0 {
            safetensors::Dtype::F16 => Some(Float::F16),
            safetensors::Dtype::BF16 => Some(Float::Bf16),
            safetensors::Dtype::F32 => Some(Float::F32),
            _ => None,
        }
    }
}

impl Hash for Dtype {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(&self.0).hash(state);
    }
}

/// Its name in the format.
impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.to_string())
    }
}

impl fmt::Debug for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Dtype {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let unknown = |_| error::invalid("dtype", format!("safetensors has none named {name:?}"));
        serde_json::from_value(name.trim().to_ascii_uppercase().into()).map(Self).map_err(unknown)
    }
}
