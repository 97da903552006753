//! The direct backend over AMD's AIS.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::sync::Arc;

use hip_sys::ais::{Ais, AisError, DeviceRange};
use hip_sys::hip::Hip;

use super::vendor::{Call, DirectError, Vendor};
use crate::base::Direction;
use crate::base::error::Error;
use crate::store::file::mounts::Mount;
use crate::store::file::{DirectFd, File};

#[derive(Debug)]
struct Amd {
    hip: &'static Hip,
    ais: Ais,
}

pub(super) fn open() -> Option<Box<dyn Vendor>> {
    let hip = Hip::load().ok()?;
    let ais = Ais::through_hip(hip).or_else(|| Ais::through_hsa(hip))?;
    Some(Box::new(Amd { hip, ais }))
}

impl Vendor for Amd {
    fn transfer(&self, call: Call<'_>, fd: &Arc<DirectFd>) -> Result<usize, DirectError> {
        // SAFETY: the type proves that the range is inside one live allocation.
        let range = unsafe { DeviceRange::new(call.bytes.address().0, call.bytes.size()) };
        let offset = call.offset as i64;
        let (name, result) = match call.direction {
            Direction::Read => ("the direct read", self.ais.read(fd.as_fd(), range, offset)),
            Direction::Write => ("the direct write", self.ais.write(fd.as_fd(), range, offset)),
        };
        result.map_err(|cause| {
            // SAFETY: it has no arguments. It clears what the caller's own checks would find.
            let _ = unsafe { self.hip.hipGetLastError() };
            match cause {
                AisError::Unsupported | AisError::Os(libc::ENOTTY) => DirectError::Unsupported,
                // No disk with a peer-to-peer route is behind the file.
                AisError::Os(libc::ENODEV | libc::EREMOTEIO) => DirectError::FileRefused,
                // The driver, or the runtime before it, has no handle for the memory.
                AisError::Os(libc::EINVAL) | AisError::Runtime(_) => DirectError::BufferRefused,
                AisError::Os(errno) => DirectError::Failed(Error::Os { call: name, errno }),
            }
        })
    }

    fn is_unannounced(&self) -> bool {
        self.ais.is_denied_by_kernel()
    }

    fn takes_file_system(&self, file: &File) -> bool {
        file.mount().is_some_and(|mount| is_supported(&mount))
    }
}

fn is_supported(mount: &Mount) -> bool {
    // Ordered is the default, which the kernel may leave unsaid.
    let mut modes = mount.options.split(',').filter_map(|option| option.strip_prefix("data="));
    mount.kind == "xfs" || (mount.kind == "ext4" && modes.all(|mode| mode == "ordered"))
}

#[test]
fn only_xfs_and_ordered_ext4_are_supported() {
    let takes = |kind: &str, options: &str| {
        is_supported(&Mount { kind: kind.into(), options: options.into() })
    };
    assert!(takes("ext4", "rw,errors=remount-ro"));
    assert!(takes("ext4", "rw,data=ordered"));
    assert!(takes("xfs", "rw,inode64"));
    assert!(!takes("ext4", "rw,data=writeback"));
    assert!(!takes("nfs4", "rw"));
}
