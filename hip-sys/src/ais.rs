//! AMD Infinity Storage: transfers between a file and device memory, made by the kernel's GPU
//! driver. HIP and HSA each have a pair of calls for it, with the same arguments.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;

use crate::bindings::Status;
use crate::bindings::hsa::{self, hsa_amd_ais_file_handle_t as FileHandle};
use crate::hip::{Hip, hipError_t};
use crate::{Failure, loader};

/// The most bytes in one call. Early drivers fail past it.
pub const MAX_CALL: usize = 0x7fff_f000;

/// No header declares the HIP pair.
type HipCall =
    unsafe extern "C" fn(FileHandle, *mut c_void, u64, i64, *mut u64, *mut i32) -> hipError_t;

#[derive(Debug)]
enum Calls {
    Hip { read: HipCall, write: HipCall },
    Hsa(hsa::Functions),
}

/// One of the two pairs of calls.
#[derive(Debug)]
pub struct Ais {
    hip: &'static Hip,
    calls: Calls,
}

/// A range of device memory that a transfer may use.
#[derive(Clone, Copy, Debug)]
pub struct DeviceRange {
    address: usize,
    len: usize,
}

impl DeviceRange {
    /// # Safety
    /// The range is device memory that the caller may read and change while the result is used.
    pub unsafe fn new(address: usize, len: usize) -> Self {
        Self { address, len }
    }
}

/// Why a transfer failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AisError {
    /// The runtime has the calls, and the kernel's driver does not.
    #[error("the kernel's GPU driver has no AIS")]
    Unsupported,
    /// The kernel's driver gave this error number.
    #[error("the transfer failed with errno {0}")]
    Os(i32),
    /// The runtime refused before the kernel was asked.
    #[error(transparent)]
    Runtime(Failure),
}

/// What a call left behind.
struct Raw {
    result: Result<(), Failure>,
    errno: i32,
    copied: u64,
    status: i32,
}

impl Raw {
    /// The ioctl's input and output share their memory. A kernel that has no such ioctl leaves input
    /// in both outputs, so `status` counts only if it agrees with `errno`.
    fn decode(self) -> Result<usize, AisError> {
        let Self { result, errno, copied, status } = self;
        let has_status = errno != 0 && status == -errno;
        match result {
            Ok(()) if status == 0 => Ok(copied as usize),
            Ok(()) => Err(AisError::Os(status.saturating_abs())),
            Err(_) if errno == libc::ENOTTY => Err(AisError::Unsupported),
            Err(_) if has_status => Err(AisError::Os(errno)),
            // Kernels from before late 2025 answer an unknown ioctl with this.
            Err(_) if errno == libc::EINVAL => Err(AisError::Unsupported),
            Err(failure) => Err(AisError::Runtime(failure)),
        }
    }
}

impl Ais {
    /// HIP's pair, which only `hipGetProcAddress` finds, and only from ROCm 7.2 on.
    pub fn through_hip(hip: &'static Hip) -> Option<Self> {
        // Before version 7, the lookup itself may load a second runtime.
        if hip.version().parts().0 < 7 {
            return None;
        }
        let find = |name: &CStr| {
            // With no device, the call fails and leaves this as it is.
            let mut address = null_mut();
            // SAFETY: the name and the output are live. An address is a function of that type.
            unsafe {
                let found = hip.hipGetProcAddress(
                    name.as_ptr(),
                    &mut address,
                    hip.version().0,
                    0,
                    null_mut(),
                );
                found.inspect_err(|_| _ = hip.hipGetLastError()).ok()?;
                std::mem::transmute::<*mut c_void, Option<HipCall>>(address)
            }
        };
        Some(Self {
            hip,
            calls: Calls::Hip { read: find(c"hipAmdFileRead")?, write: find(c"hipAmdFileWrite")? },
        })
    }

    /// The pair of the HSA runtime, which HIP has loaded and started. Any other copy would not
    /// have been started, so none is loaded.
    pub fn through_hsa(hip: &'static Hip) -> Option<Self> {
        let functions = hsa::Functions::resolve(loader::loaded("libhsa-runtime64.so")?);
        functions.missing().is_empty().then_some(Self { hip, calls: Calls::Hsa(functions) })
    }

    /// Whether the kernel's driver announces these transfers on no GPU. Drivers had them before they
    /// announced them, so only a transfer can tell that they are missing.
    pub fn is_denied_by_kernel(&self) -> bool {
        crate::topology::denies_ais()
    }

    /// Reads from an `O_DIRECT` descriptor into `range`, up to [`MAX_CALL`] bytes of it, and up to
    /// the end of its first mapping. Early drivers want everything aligned to 4 KiB, and answer a read past the end with `EIO`.
    ///
    /// # Errors
    /// See [`AisError`].
    pub fn read(
        &self,
        fd: BorrowedFd<'_>,
        range: DeviceRange,
        offset: i64,
    ) -> Result<usize, AisError> {
        self.transfer(false, fd, range, offset)
    }

    /// Writes `range`, as [`read`](Self::read) reads.
    ///
    /// # Errors
    /// See [`AisError`].
    pub fn write(
        &self,
        fd: BorrowedFd<'_>,
        range: DeviceRange,
        offset: i64,
    ) -> Result<usize, AisError> {
        self.transfer(true, fd, range, offset)
    }

    /// Starts the runtime on the calling thread, once. Early ones crash if a transfer is a thread's
    /// first call.
    fn start_thread(&self) -> Result<(), Failure> {
        thread_local!(static STARTED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
        if !STARTED.get() {
            // SAFETY: zero is the only valid argument.
            unsafe { self.hip.hipInit(0) }?;
            STARTED.set(true);
        }
        Ok(())
    }

    /// The bytes from `address` to the end of its mapping. No call may go past that.
    fn room_in_mapping(&self, address: usize) -> Result<usize, Failure> {
        let mut start = null_mut();
        let mut size = 0;
        // SAFETY: the outputs are live, and the runtime checks the address.
        unsafe { self.hip.hipMemGetAddressRange(&mut start, &mut size, address as _) }?;
        Ok((start as usize + size).saturating_sub(address))
    }

    fn transfer(
        &self,
        writing: bool,
        fd: BorrowedFd<'_>,
        range: DeviceRange,
        offset: i64,
    ) -> Result<usize, AisError> {
        // HIP takes a size of zero, and HSA refuses it.
        if range.len == 0 {
            return Ok(0);
        }
        self.start_thread().map_err(AisError::Runtime)?;
        let room = self.room_in_mapping(range.address).map_err(AisError::Runtime)?;
        let memory = range.address as *mut c_void;
        let size = range.len.min(room).min(MAX_CALL) as u64;
        let (mut copied, mut status) = (0, 0);
        // SAFETY: the handle is a union of plain data, the outputs are live, and whoever made the
        // range vouches for it. The address of errno is this thread's own.
        let (result, errno) = unsafe {
            let mut handle: FileHandle = std::mem::zeroed();
            handle.__bindgen_anon_1.fd = fd.as_raw_fd();
            *libc::__errno_location() = 0;
            let result = match (&self.calls, writing) {
                (Calls::Hip { read, .. }, false) => {
                    read(handle, memory, size, offset, &mut copied, &mut status)
                        .check("hipAmdFileRead")
                }
                (Calls::Hip { write, .. }, true) => {
                    write(handle, memory, size, offset, &mut copied, &mut status)
                        .check("hipAmdFileWrite")
                }
                (Calls::Hsa(hsa), false) => hsa.hsa_amd_ais_file_read(
                    handle,
                    memory,
                    size,
                    offset,
                    &mut copied,
                    &mut status,
                ),
                (Calls::Hsa(hsa), true) => hsa.hsa_amd_ais_file_write(
                    handle,
                    memory,
                    size,
                    offset,
                    &mut copied,
                    &mut status,
                ),
            };
            (result, *libc::__errno_location())
        };
        Raw { result, errno, copied, status }.decode()
    }
}

#[test]
fn outputs_are_decoded_in_the_order_that_sees_through_garbage() {
    let failure = Failure { call: "hipAmdFileRead", code: 999 };
    let decode = |result, errno, status| Raw { result, errno, copied: 4096, status }.decode();
    for garbage in [0, -libc::EIO, 0x1234_5000] {
        assert_eq!(decode(Err(failure), libc::ENOTTY, garbage), Err(AisError::Unsupported));
    }
    assert_eq!(decode(Err(failure), libc::ENODEV, -libc::ENODEV), Err(AisError::Os(libc::ENODEV)));
    for leftover in [0, 8192, -4096] {
        assert_eq!(decode(Err(failure), libc::EINVAL, leftover), Err(AisError::Unsupported));
        assert_eq!(decode(Err(failure), 0, leftover), Err(AisError::Runtime(failure)));
    }
    assert_eq!(decode(Err(failure), libc::EINVAL, -libc::EINVAL), Err(AisError::Os(libc::EINVAL)));
    assert_eq!(decode(Ok(()), 0, i32::MIN), Err(AisError::Os(i32::MAX)));
    assert_eq!(decode(Err(failure), 0, 0), Err(AisError::Runtime(failure)));
    assert_eq!(decode(Ok(()), libc::ENOTTY, 0), Ok(4096));
}
