//! The name of a set of weights.

use std::fmt;
use std::str::FromStr;

use hipfile_core::base::error;
use twox_hash::XxHash64;

use crate::safetensors::{Checking, Dtype, TensorInfo};
use crate::{Error, Result};

/// Names a set of tensors by their names, types, shapes and checksums. How they are stored does not
/// count, and nor does metadata. As text it is 16 hexadecimal digits.
///
/// It tells weights apart that differ by accident or by training. It is no defence against forgery.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Version(pub(super) u64);

/// What a version takes from one tensor.
pub(in crate::safetensors) struct Described<'a> {
    pub(in crate::safetensors) name: &'a str,
    pub(in crate::safetensors) dtype: Dtype,
    pub(in crate::safetensors) shape: &'a [usize],
    pub(in crate::safetensors) checksums: &'a [u32],
}

impl<'a> Described<'a> {
    pub(in crate::safetensors) fn of(info: &'a TensorInfo, checksums: &'a [u32]) -> Self {
        Self { name: info.name(), dtype: info.dtype(), shape: info.shape(), checksums }
    }
}

impl Version {
    pub(in crate::safetensors) fn of(mut tensors: Vec<Described<'_>>) -> Self {
        tensors.sort_unstable_by_key(|tensor| tensor.name);
        let mut bytes = Vec::new();
        for Described { name, dtype, shape, checksums } in tensors {
            for text in [name, &dtype.to_string()] {
                bytes.extend((text.len() as u64).to_le_bytes());
                bytes.extend(text.bytes());
            }
            bytes.extend((shape.len() as u64).to_le_bytes());
            bytes.extend(shape.iter().flat_map(|side| (*side as u64).to_le_bytes()));
            bytes.extend(checksums.iter().flat_map(|checksum| checksum.to_le_bytes()));
        }
        Self(XxHash64::oneshot(0, &bytes))
    }

    /// That of tensors in files, if they all have checksums.
    pub(in crate::safetensors) fn of_stored(tensors: &[TensorInfo]) -> Option<Self> {
        let describe = |info| Some(Described::of(info, info.checksums(Checking::Auto).ok()??));
        tensors.iter().map(describe).collect::<Option<_>>().map(Self::of)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Version({self})")
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = text.trim();
        let number = u64::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 16);
        let refusal =
            || error::invalid("version", format!("{text:?} is not 16 hexadecimal digits"));
        number.map(Self).ok_or_else(refusal)
    }
}
