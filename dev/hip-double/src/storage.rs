//! The direct storage calls: AIS through HIP and through HSA, and cuFile. All hold their caller to
//! the rules of the earliest driver.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::sync::Mutex;

use hip_sys::cufile::{CUfileDescr_t, CUfileError_t};

use crate::hip::{INITIALISED, allocation};
use crate::{TAG, caches, mappings, plays, require};

/// Calls to let through, calls to fail after those, and how.
static SCRIPT: Mutex<(u32, u32, c_int)> = Mutex::new((0, 0, 0));

/// Makes `count` transfers fail with `errno`, once `after` more have worked. An `errno` of zero is
/// a failure in the runtime, which leaves the outputs untouched.
#[unsafe(no_mangle)]
pub extern "C" fn hip_double_fail(after: u32, count: u32, errno: c_int) {
    *SCRIPT.lock().unwrap() = (after, count, errno);
}

fn scripted() -> Result<(), c_int> {
    match &mut *SCRIPT.lock().unwrap() {
        (_, 0, _) => {}
        (0, count, errno) => {
            *count -= 1;
            return Err(*errno);
        }
        (after, ..) => *after -= 1,
    }
    Ok(())
}

fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

fn set_errno(errno: c_int) {
    // SAFETY: the address is this thread's own.
    unsafe { *libc::__errno_location() = errno };
}

/// What the kernel's driver does.
fn transfer(
    writing: bool,
    fd: c_int,
    address: usize,
    mut size: usize,
    offset: i64,
) -> Result<usize, c_int> {
    thread_local!(static CUT_SHORT: Cell<bool> = const { Cell::new(false) });
    require((1..=0x7fff_f000).contains(&size), "a transfer has from 1 to 0x7ffff000 bytes");
    require(
        (address | size | offset as usize).is_multiple_of(4096),
        "a transfer is aligned to 4 KiB",
    );
    require(
        allocation(address).is_some_and(|(_, end)| address + size <= end),
        "a transfer lies in one device allocation or mapping",
    );
    // SAFETY: the call only reads the descriptor's flags.
    require(
        unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_DIRECT != 0,
        "the descriptor has O_DIRECT",
    );
    if mappings::is_reserved(address) && !plays("ais-takes-mappings") {
        return Err(libc::EINVAL);
    }
    scripted()?;
    if plays("midway") {
        size = size / 2 / 4096 * 4096;
        if CUT_SHORT.replace(size > 0) || size == 0 {
            CUT_SHORT.set(false);
            return Err(libc::EREMOTEIO);
        }
    }
    let memory = (address ^ TAG) as *mut libc::c_void;
    // SAFETY: the range is inside an allocation, which the caller keeps.
    let moved = unsafe {
        if writing {
            libc::pwrite(fd, memory, size, offset)
        } else {
            libc::pread(fd, memory, size, offset)
        }
    };
    if !writing {
        caches::note_direct_read();
    }
    match usize::try_from(moved) {
        Err(_) => Err(errno()),
        Ok(moved) if moved < size && !writing => Err(libc::EIO),
        Ok(moved) => Ok(moved),
    }
}

/// Returns `FAILURE` if it fails: HIP's and HSA's calls differ in nothing else.
unsafe extern "C" fn ais<const WRITING: bool, const FAILURE: u32>(
    handle: u64,
    address: usize,
    size: usize,
    offset: i64,
    copied: *mut u64,
    status: *mut i32,
) -> u32 {
    require(INITIALISED.get(), "a thread calls hipInit before its first transfer");
    require(handle >> 32 == 0, "the rest of the file handle is zero");
    // SAFETY: the caller passes two live outputs.
    let (copied, status) = unsafe { (&mut *copied, &mut *status) };
    require((*copied, *status, errno()) == (0, 0, 0), "the outputs and errno are zeroed first");
    if plays("stock-kernel") {
        // The ioctl's input: a buffer's handle, and the low half of an offset in it.
        (*copied, *status) = (0x1_0000_0007, (offset & 0xffff_ffff) as i32);
        set_errno(libc::ENOTTY);
        return FAILURE;
    }
    match transfer(WRITING, handle as c_int, address, size, offset) {
        Ok(moved) => *copied = moved as u64,
        Err(errno) => {
            *status = -errno;
            set_errno(errno);
            return FAILURE;
        }
    }
    0
}

/// The HIP pair is not exported, as in the real library.
pub(crate) fn find(name: &CStr) -> Option<usize> {
    match name.to_bytes() {
        b"hipAmdFileRead" => Some(ais::<false, 999> as *const () as usize),
        b"hipAmdFileWrite" => Some(ais::<true, 999> as *const () as usize),
        _ => None,
    }
}

macro_rules! both_ways {
    ($($writing:literal: $hsa:ident, $cufile:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $hsa(handle: u64, address: usize, size: usize, offset: i64, copied: *mut u64, status: *mut i32) -> u32 {
            // SAFETY: passed on from the caller.
            unsafe { ais::<$writing, 0x1000>(handle, address, size, offset, copied, status) }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $cufile(handle: *const c_int, base: usize, size: usize, offset: i64, at: usize) -> isize {
            // SAFETY: the handle is a box from registering.
            match transfer($writing, unsafe { *handle }, base + at, size, offset) {
                Ok(moved) => moved as isize,
                // cuFile's own codes start above this.
                Err(code @ 5000..) => -code as isize,
                Err(errno) => {
                    set_errno(errno);
                    -1
                }
            }
        }
    )*};
}

both_ways! {
    false: hsa_amd_ais_file_read, cuFileRead;
    true: hsa_amd_ais_file_write, cuFileWrite;
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverOpen() -> CUfileError_t {
    // SAFETY: two zeros are success.
    unsafe { std::mem::zeroed() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileHandleRegister(
    handle: *mut *mut c_int,
    description: *const CUfileDescr_t,
) -> CUfileError_t {
    // SAFETY: the caller passes a live description and output.
    unsafe {
        require((*description).type_.0 == 1, "the handle is a descriptor");
        *handle = Box::into_raw(Box::new((*description).handle.fd));
    }
    cuFileDriverOpen()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileHandleDeregister(handle: *mut c_int) {
    // SAFETY: the handle is a box from registering, and the call only reads flags.
    require(
        unsafe { libc::fcntl(*Box::from_raw(handle), libc::F_GETFL) } != -1,
        "a descriptor outlives its handle",
    );
}
