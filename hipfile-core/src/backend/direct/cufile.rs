//! The direct backend over NVIDIA's cuFile.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use hip_sys::cufile::{self as sys, CUfileOpError as Code};

use super::vendor::{Call, DirectError, Vendor, while_current};
use crate::base::thread::Serial;
use crate::base::{Direction, Runtime, error, process};
use crate::device::Gpu;
use crate::store::file::{DirectFd, File};

/// A file has one registration for all devices, so it is attached under no device's number.
const ALL_DEVICES: u64 = 0;

/// Without this kernel module cuFile only stages, after taking half a second to start.
pub(super) fn has_kernel_module() -> bool {
    std::path::Path::new("/proc/driver/nvidia-fs").exists()
}

#[derive(Debug)]
struct Nvidia {
    api: &'static sys::Functions,
}

pub(super) fn open(gpu: &Gpu) -> Option<Box<dyn Vendor>> {
    /// The library's driver is opened once, and never closed.
    static IS_OPEN: OnceLock<bool> = OnceLock::new();
    let api = sys::load().ok()?;
    // SAFETY: it has no arguments.
    let open_driver = || unsafe { api.cuFileDriverOpen() };
    let is_open = IS_OPEN.get_or_init(|| matches!(while_current(gpu, open_driver), Ok(Ok(()))));
    is_open.then(|| Box::new(Nvidia { api }) as _)
}

/// A file's cuFile handle. It keeps the descriptor open, because it is released after the file.
#[derive(Debug)]
struct Registration {
    api: &'static sys::Functions,
    handle: usize,
    fd: Arc<DirectFd>,
}

impl Registration {
    fn new(api: &'static sys::Functions, fd: &Arc<DirectFd>) -> Option<Self> {
        // SAFETY: the description is plain data, for which zeros are a value.
        let mut description: sys::CUfileDescr_t = unsafe { std::mem::zeroed() };
        description.type_ = sys::CUfileFileHandleType::CU_FILE_HANDLE_TYPE_OPAQUE_FD;
        description.handle.fd = fd.as_fd().as_raw_fd();
        let mut handle = null_mut();
        // SAFETY: the description and the output are live.
        unsafe { api.cuFileHandleRegister(&mut handle, &mut description) }.ok()?;
        Some(Self { api, handle: handle as usize, fd: Arc::clone(fd) })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A file's last owner can be a worker, which must not wait for the library's locks.
        static RELEASER: Serial = Serial::new("cufile");
        let Self { api, handle, .. } = *self;
        let fd = Arc::clone(&self.fd);
        if !process::forked() {
            let _ = RELEASER.run(Box::new(move || {
                // SAFETY: the handle is ours, and its file is gone, so no transfer is using it.
                let release = || Ok(unsafe { api.cuFileHandleDeregister(handle as _) });
                let _ = process::unless_exiting(release);
                drop(fd);
            }));
        }
    }
}

impl Vendor for Nvidia {
    fn transfer(&self, call: Call<'_>, fd: &Arc<DirectFd>) -> Result<usize, DirectError> {
        let cell = call.file.attachments.get::<OnceLock<Option<Registration>>>(ALL_DEVICES);
        let registration = cell.get_or_init(|| Registration::new(self.api, fd));
        let handle = registration.as_ref().ok_or(DirectError::FileRefused)?.handle as _;
        let address = call.bytes.address().0;
        let len = call.bytes.size();
        let offset = call.offset as _;
        let api = self.api;
        // SAFETY: the handle is live, and the type proves that the range is allocated.
        let (name, returned) = unsafe {
            match call.direction {
                Direction::Read => {
                    ("cuFileRead", api.cuFileRead(handle, address as _, len, offset, 0))
                }
                Direction::Write => {
                    ("cuFileWrite", api.cuFileWrite(handle, address as _, len, offset, 0))
                }
            }
        };
        let errno = io::Error::last_os_error();
        match returned.map_err(|_| DirectError::Unsupported)? {
            count @ 0.. => Ok(count as usize),
            -1 => Err(failure_for_errno(name, errno)),
            status => Err(failure_for_status(name, Code(status.unsigned_abs() as u32))),
        }
    }

    fn takes_file_system(&self, _: &File) -> bool {
        // Lustre, Weka and NFS are its main uses. It says itself which files it cannot take.
        true
    }

    fn uses_streams(&self) -> bool {
        // It goes through a device buffer of its own, and copies from there.
        true
    }
}

fn failure_for_errno(call: &'static str, errno: io::Error) -> DirectError {
    match errno.raw_os_error() {
        Some(libc::ENODEV | libc::EREMOTEIO | libc::EOPNOTSUPP) => DirectError::FileRefused,
        _ => DirectError::Failed(error::os(call, errno)),
    }
}

fn failure_for_status(call: &'static str, status: Code) -> DirectError {
    match status {
        Code::CU_FILE_PLATFORM_NOT_SUPPORTED
        | Code::CU_FILE_DEVICE_NOT_SUPPORTED
        | Code::CU_FILE_IO_DISABLED => DirectError::Unsupported,
        Code::CU_FILE_IO_NOT_SUPPORTED => DirectError::FileRefused,
        Code::CU_FILE_CUDA_MEMORY_TYPE_INVALID | Code::CU_FILE_CUDA_POINTER_INVALID => {
            DirectError::BufferRefused
        }
        Code(code) => {
            DirectError::Failed(error::driver(Runtime::Cuda, call, code, Some("a cuFile status")))
        }
    }
}
