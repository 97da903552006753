//! Stands in for the library's own copy kernel, which comes as a bundle of AMD code objects.

use std::ffi::c_void;

use hipfile_core::device::host::{Host, Limits};
use hipfile_core::device::table::Table;
use hipfile_core::device::{self, Driver, Shape};

use crate::{TAG, plays, require};

/// How an offload bundle starts.
pub(crate) const BUNDLE_MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";

/// The handle of every loaded bundle. A host device gives out no such key.
pub(crate) const MODULE: usize = 3;

type Kernel = unsafe extern "C" fn(*const Shape, *const c_void);

/// The kernel's handle.
pub(crate) fn handle() -> usize {
    run as Kernel as usize
}

fn untag(address: u64) -> u64 {
    require(address as usize & TAG != 0, "a kernel uses device addresses only");
    address ^ TAG as u64
}

/// Runs the host device's copy kernel on the same table, with host addresses in it.
unsafe extern "C" fn run(shape: *const Shape, arguments: *const c_void) {
    static HOST_KERNEL: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        Host::new(Limits::NONE).kernel(device::Kernel::Copy).unwrap().0
    });
    // SAFETY: a launch passes its shape, and an aligned copy of its arguments.
    let (rows, mut table) = unsafe { ((*shape).grid[0] as usize, *arguments.cast::<Table>()) };
    table.block = untag(table.block);
    let late: [u64; 2];
    if table.late != 0 {
        // SAFETY: whoever launched this keeps the two words.
        let [shift, end] = unsafe { *(untag(table.late) as *const [u64; 2]) };
        late = [shift, untag(end)];
        table.late = late.as_ptr() as u64;
    }
    for row in &mut table.rows[..rows] {
        row.address = untag(row.address);
        if plays("broken-copy") {
            row.len -= 1;
        }
    }
    // SAFETY: the handle of a host kernel is its address, and the table's ranges are kept by
    // whoever launched this.
    unsafe { std::mem::transmute::<usize, Kernel>(*HOST_KERNEL)(shape, (&raw const table).cast()) };
}
