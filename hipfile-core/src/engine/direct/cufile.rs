//! The direct backend over NVIDIA's cuFile.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use hip_sys::cufile::{self as sys, CUfileOpError as Code};

use super::{Call, DirectIo, Setback};
use crate::base::error::{self, Direction};
use crate::base::process;
use crate::base::thread::Serial;
use crate::device::{Driver, Runtime};

/// Without this kernel module cuFile only stages, after taking half a second to start.
pub(super) fn has_kernel_module() -> bool {
    std::path::Path::new("/proc/driver/nvidia-fs").exists()
}

#[derive(Debug)]
struct Backend {
    api: &'static sys::Functions,
    driver: Arc<dyn Driver>,
}

pub(super) fn open(driver: &Arc<dyn Driver>) -> Option<Box<dyn DirectIo>> {
    /// The library's driver is opened once, and never closed.
    static OPEN: OnceLock<bool> = OnceLock::new();
    let api = sys::load().ok()?;
    // SAFETY: it has no arguments.
    let open_driver = || unsafe { api.cuFileDriverOpen() };
    let open = || matches!(super::while_current(&**driver, open_driver), Ok(Ok(())));
    OPEN.get_or_init(open).then(|| Box::new(Backend { api, driver: Arc::clone(driver) }) as _)
}

/// A file's cuFile handle. It has a descriptor of its own, because it is released after the file.
#[derive(Debug)]
pub(crate) struct Registration {
    api: &'static sys::Functions,
    handle: usize,
    fd: Option<OwnedFd>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A file's last owner can be a worker, which must not wait for the library's locks.
        static RELEASER: Serial = Serial::new("cufile");
        let (api, handle, fd) = (self.api, self.handle, self.fd.take());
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

impl Backend {
    fn register(&self, call: &Call<'_>) -> Option<Registration> {
        let (fd, mut handle) = (call.fd.try_clone_to_owned().ok()?, null_mut());
        // SAFETY: the description is plain data, and it and the output are live.
        unsafe {
            let mut description: sys::CUfileDescr_t = std::mem::zeroed();
            description.type_ = sys::CUfileFileHandleType::CU_FILE_HANDLE_TYPE_OPAQUE_FD;
            description.handle.fd = fd.as_raw_fd();
            self.api.cuFileHandleRegister(&mut handle, &mut description).ok()?;
        }
        Some(Registration { api: self.api, handle: handle as usize, fd: Some(fd) })
    }

    unsafe fn transfer_here(&self, call: Call<'_>) -> Result<usize, Setback> {
        let registration = call
            .file
            .cufile
            .get_or_init(|| self.register(&call))
            .as_ref()
            .ok_or(Setback::FileRefused)?;
        let (handle, offset) = (registration.handle as _, call.offset as _);
        // SAFETY: the handle is live, and the caller vouches for the range.
        let (name, returned) = unsafe {
            match call.direction {
                Direction::Read => (
                    "cuFileRead",
                    self.api.cuFileRead(handle, call.address as _, call.len, offset, 0),
                ),
                Direction::Write => (
                    "cuFileWrite",
                    self.api.cuFileWrite(handle, call.address as _, call.len, offset, 0),
                ),
            }
        };
        let errno = std::io::Error::last_os_error();
        let returned = returned.map_err(|_| Setback::Unsupported)?;
        match (returned, Code(returned.unsigned_abs() as u32)) {
            (0.., _) => Ok(returned as usize),
            (-1, _)
                if matches!(
                    errno.raw_os_error(),
                    Some(libc::ENODEV | libc::EREMOTEIO | libc::EOPNOTSUPP)
                ) =>
            {
                Err(Setback::FileRefused)
            }
            (-1, _) => Err(Setback::Failed(error::os(name, errno))),
            (
                _,
                Code::CU_FILE_PLATFORM_NOT_SUPPORTED
                | Code::CU_FILE_DEVICE_NOT_SUPPORTED
                | Code::CU_FILE_IO_DISABLED,
            ) => Err(Setback::Unsupported),
            (_, Code::CU_FILE_IO_NOT_SUPPORTED) => Err(Setback::FileRefused),
            (_, Code::CU_FILE_CUDA_MEMORY_TYPE_INVALID | Code::CU_FILE_CUDA_POINTER_INVALID) => {
                Err(Setback::BufferRefused)
            }
            (_, Code(code)) => Err(Setback::Failed(error::driver(
                Runtime::Cuda,
                name,
                code,
                Some("a cuFile status"),
            ))),
        }
    }
}

impl DirectIo for Backend {
    unsafe fn transfer(&self, call: Call<'_>) -> Result<usize, Setback> {
        // SAFETY: passed on from the caller.
        super::while_current(&*self.driver, || unsafe { self.transfer_here(call) })?
    }

    fn takes_file_system(&self, _device: u64) -> bool {
        // Lustre, Weka and NFS are its main uses. It says itself which files it cannot take.
        true
    }

    fn uses_streams(&self) -> bool {
        // It goes through a device buffer of its own, and copies from there.
        true
    }
}
