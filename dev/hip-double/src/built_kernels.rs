//! Runs the source of the library's kernels, other than the copy's, in place of their AMD code objects.

use std::ffi::{CStr, c_void};

use hipfile_core::device::Shape;

use crate::plays;

/// Defines a kernel that runs `$block` for each thread block. If it plays `$fault`, it omits the last.
macro_rules! kernel {
    ($block:ident, $fault:literal) => {{
        unsafe extern "C" {
            fn $block(table: *const c_void, number: u32);
        }
        unsafe extern "C" fn kernel(shape: *const Shape, table: *const c_void) {
            // SAFETY: a launch passes its shape.
            let blocks = unsafe { (*shape).grid[0] } - u32::from(plays($fault));
            // SAFETY: a launch passes an aligned copy of its table, whose ranges its caller keeps.
            (0..blocks).for_each(|number| unsafe { $block(table, number) });
        }
        kernel
    }};
}

/// The handle of the kernel with this name, if it is one of them.
pub(crate) fn handle(name: &CStr) -> Option<usize> {
    let kernel: unsafe extern "C" fn(_, _) = match name.to_bytes() {
        b"hipfile_checksum" => kernel!(hip_double_sum_block, "broken-checksum"),
        b"hipfile_cast" => kernel!(hip_double_cast_block, "broken-cast"),
        b"hipfile_pack" => kernel!(hip_double_pack_block, "broken-tiles"),
        b"hipfile_unpack" => kernel!(hip_double_unpack_block, "broken-tiles"),
        _ => return None,
    };
    Some(kernel as usize)
}
