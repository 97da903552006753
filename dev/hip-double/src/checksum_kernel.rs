//! Runs the source of the library's checksum kernel, in place of its AMD code objects.

use std::ffi::c_void;

use hipfile_core::device::Shape;

use crate::plays;

unsafe extern "C" {
    fn hip_double_sum_block(table: *const c_void, number: u32);
}

/// The kernel's handle.
pub(crate) fn handle() -> usize {
    run as unsafe extern "C" fn(_, _) as usize
}

unsafe extern "C" fn run(shape: *const Shape, table: *const c_void) {
    // SAFETY: a launch passes its shape.
    let blocks = unsafe { (*shape).grid[0] } - u32::from(plays("broken-checksum"));
    // SAFETY: a launch passes an aligned copy of its table, whose ranges its caller keeps.
    (0..blocks).for_each(|number| unsafe { hip_double_sum_block(table, number) });
}
