//! A GPU's cache, which a direct read goes around. It is stale from then until a stream passes the
//! record of an event that fences. This is only followed under the word `caches`.

use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

static IS_STALE: AtomicBool = AtomicBool::new(false);
static STALE_LAUNCHES: AtomicU32 = AtomicU32::new(0);

pub(crate) fn note_direct_read() {
    IS_STALE.store(true, SeqCst);
}

/// Runs on a stream, at an event's record.
pub(crate) extern "C" fn acquire(_: *mut c_void) {
    IS_STALE.store(false, SeqCst);
}

/// Runs on a stream, before a kernel.
pub(crate) extern "C" fn note_launch(_: *mut c_void) {
    STALE_LAUNCHES.fetch_add(IS_STALE.load(SeqCst).into(), SeqCst);
}

/// For tests: how many kernels could have read stale lines.
#[unsafe(no_mangle)]
extern "C" fn hip_double_stale_launches() -> u32 {
    STALE_LAUNCHES.load(SeqCst)
}
