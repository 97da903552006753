//! Runs the source of the library's checksum and cast kernels, in place of their AMD code objects.

use std::ffi::{CStr, c_void};

use hipfile_core::device::Shape;

use crate::plays;

unsafe extern "C" {
    fn hip_double_sum_block(table: *const c_void, number: u32);
    fn hip_double_cast_block(table: *const c_void, number: u32);
}

/// The handle of the kernel with this name, if it is one of them.
pub(crate) fn handle(name: &CStr) -> Option<usize> {
    let kernel: unsafe extern "C" fn(_, _) = match name.to_bytes() {
        b"hipfile_checksum" => checksum,
        b"hipfile_cast" => cast,
        _ => return None,
    };
    Some(kernel as usize)
}

unsafe extern "C" fn checksum(shape: *const Shape, table: *const c_void) {
    // SAFETY: a launch passes its shape.
    let blocks = unsafe { (*shape).grid[0] } - u32::from(plays("broken-checksum"));
    // SAFETY: a launch passes an aligned copy of its table, whose ranges its caller keeps.
    (0..blocks).for_each(|number| unsafe { hip_double_sum_block(table, number) });
}

unsafe extern "C" fn cast(shape: *const Shape, table: *const c_void) {
    // SAFETY: a launch passes its shape.
    let blocks = unsafe { (*shape).grid[0] } - u32::from(plays("broken-cast"));
    // SAFETY: a launch passes an aligned copy of its table, whose ranges its caller keeps.
    (0..blocks).for_each(|number| unsafe { hip_double_cast_block(table, number) });
}
