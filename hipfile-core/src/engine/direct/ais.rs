//! The direct backend over AMD's AIS.
#![allow(unsafe_code)]

use std::sync::Arc;

use hip_sys::ais::{Ais, AisError, DeviceRange};
use hip_sys::hip::Hip;

use super::{Call, DirectIo, Setback, mounts};
use crate::base::error::{Direction, Error};
use crate::device::Driver;

#[derive(Debug)]
struct Backend {
    hip: &'static Hip,
    ais: Ais,
    driver: Arc<dyn Driver>,
}

pub(super) fn open(driver: &Arc<dyn Driver>) -> Option<Box<dyn DirectIo>> {
    let hip = Hip::load().ok()?;
    let ais = Ais::through_hip(hip).or_else(|| Ais::through_hsa(hip))?;
    Some(Box::new(Backend { hip, ais, driver: Arc::clone(driver) }))
}

impl DirectIo for Backend {
    unsafe fn transfer(
        &self,
        Call { direction, fd, offset, address, len, .. }: Call<'_>,
    ) -> Result<usize, Setback> {
        // SAFETY: passed on from the caller.
        let range = unsafe { DeviceRange::new(address, len) };
        let (call, transfer): (_, fn(&_, _, _, _) -> _) = match direction {
            Direction::Read => ("the direct read", Ais::read),
            Direction::Write => ("the direct write", Ais::write),
        };
        let result =
            super::while_current(&*self.driver, || transfer(&self.ais, fd, range, offset as i64))?;
        result.map_err(|cause| {
            // SAFETY: it has no arguments. It clears what the caller's own checks would find.
            let _ = unsafe { self.hip.hipGetLastError() };
            match cause {
                AisError::Unsupported | AisError::Os(libc::ENOTTY) => Setback::Unsupported,
                // No disk with a peer-to-peer route is behind the file.
                AisError::Os(libc::ENODEV | libc::EREMOTEIO) => Setback::FileRefused,
                // The driver, or the runtime before it, has no handle for the memory.
                AisError::Os(libc::EINVAL) | AisError::Runtime(_) => Setback::BufferRefused,
                AisError::Os(errno) => Setback::Failed(Error::Os { call, errno }),
            }
        })
    }

    fn is_denied_by_kernel(&self) -> bool {
        self.ais.is_denied_by_kernel()
    }

    fn takes_file_system(&self, device: u64) -> bool {
        mounts::describe(device).is_some_and(mounts::is_supported)
    }
}
