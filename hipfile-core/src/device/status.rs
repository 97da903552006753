//! Names for the statuses that HIP and CUDA number alike. No other layer looks at the numbers.

use crate::base::error::{Error, Result};

pub(super) const INVALID_VALUE: u32 = 1;
pub(super) const OUT_OF_MEMORY: u32 = 2;
const INVALID_IMAGE: u32 = 200;
const NO_BINARY_FOR_GPU: u32 = 209;
const INVALID_PTX: u32 = 218;
const UNSUPPORTED_PTX_VERSION: u32 = 222;
const INVALID_SOURCE: u32 = 300;
pub(super) const INVALID_HANDLE: u32 = 400;
pub(super) const NOT_FOUND: u32 = 500;
pub(super) const NOT_READY: u32 = 600;
const NOT_SUPPORTED: u32 = 801;
pub(super) const CAPTURE_IMPLICIT: u32 = 906;

fn is_one_of(error: &Error, codes: &[u32]) -> bool {
    matches!(error, Error::Driver { code, .. } if codes.contains(code))
}

pub(super) fn is_out_of_memory(error: &Error) -> bool {
    is_one_of(error, &[OUT_OF_MEMORY])
}

/// Whether a module's image is malformed, or is not for this device.
pub(super) fn is_bad_image(error: &Error) -> bool {
    let codes =
        [INVALID_IMAGE, NO_BINARY_FOR_GPU, INVALID_PTX, UNSUPPORTED_PTX_VERSION, INVALID_SOURCE];
    is_one_of(error, &codes)
}

/// Whether the runtime has no stream memory operations for our words. HIP calls the word invalid
/// where it takes only signal memory.
pub(super) fn refuses_words(error: &Error) -> bool {
    is_one_of(error, &[NOT_SUPPORTED, INVALID_VALUE])
}

/// Turns the one status that is an answer, not a failure, into `false`.
pub(super) fn unless(answer: u32, result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if is_one_of(&error, &[answer]) => Ok(false),
        other => other.map(|()| true),
    }
}
