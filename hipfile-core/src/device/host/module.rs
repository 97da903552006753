//! The host device's modules: shared objects, whose kernels are plain C functions.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::base::error::{self, Result};
use crate::base::{HostAddress, Readable, Writable};
use crate::device::Shape;
use crate::device::table::Table;

/// Called once for a launch, with its packed arguments. It loops over the grid itself.
pub(super) type Kernel = unsafe extern "C" fn(*const Shape, *const c_void);

/// # Safety
/// The image is whole, and its initialisers are safe to run.
pub(super) unsafe fn load(image: &[u8]) -> Result<Library> {
    let memory = memfd_create("hipfile-module", MemfdFlags::CLOEXEC);
    let mut file = File::from(memory.map_err(|cause| error::os("memfd_create", cause))?);
    file.write_all(image).map_err(|cause| error::os("write", cause))?;

    // The loader takes an equal path for the same library, and descriptor numbers come round
    // again. So each load spells the path differently, with a counter's bits as "./" and "/".
    static LOADS: AtomicU64 = AtomicU64::new(0);
    let serial = format!("{:b}", LOADS.fetch_add(1, Ordering::Relaxed));
    let detour = serial.replace('1', "./").replace('0', "/");
    let path = format!("/proc/self/fd/{detour}{}", file.as_raw_fd());
    // SAFETY: the caller vouches for the image.
    unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL) }.map_err(|cause| {
        let detail = std::error::Error::source(&cause).map(ToString::to_string).unwrap_or_default();
        let detail = detail.trim_start_matches(&path).trim_start_matches(": ");
        error::invalid("module image", format!("the host device needs a shared object ({detail})"))
    })
}

pub(super) fn kernel(library: &Library, name: &CStr) -> Option<Kernel> {
    // SAFETY: the pointer is only called by a launch, whose caller vouches for its type.
    unsafe { library.get::<Kernel>(name) }.ok().map(|symbol| *symbol)
}

/// Does what `kernels/copy.c` does on a GPU.
pub(super) unsafe extern "C" fn copy_kernel(shape: *const Shape, arguments: *const c_void) {
    // SAFETY: a launch passes its shape, and an aligned copy of its arguments.
    let (shape, table) = unsafe { (&*shape, &*arguments.cast::<Table>()) };
    // SAFETY: whoever launched this keeps the two words, and wrote them before releasing us.
    let [shift, end] =
        unsafe { (table.late as *const [usize; 2]).as_ref() }.copied().unwrap_or([0, usize::MAX]);
    for row in table.rows.iter().take(shape.grid[0] as usize) {
        let len = end.saturating_sub(row.address as usize).min(row.len as usize);
        let device = HostAddress((row.address as usize).wrapping_add(shift));
        let staged = HostAddress(table.block as usize + row.staged_at as usize);
        let (to, from) = if table.to_device != 0 { (device, staged) } else { (staged, device) };
        // SAFETY: whoever launched this keeps both ranges until it has run.
        unsafe { Writable::new(to, len).copy_from(Readable::new(from, len)) };
    }
}
