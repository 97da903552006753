//! Which runtimes have a GPU, and what to do if the kernel has one that a runtime cannot reach.

use std::fmt;
use std::path::Path;

use hipfile::{Device, Error, Runtime};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use serde::Serialize;

use super::Why;

/// What a GPU of one vendor needs, and the remedy for the lack of each.
struct Vendor {
    /// The kernel's driver makes this for its GPUs.
    node: &'static str,
    library_loads: fn() -> bool,
    if_denied: &'static str,
    if_no_library: &'static str,
    if_no_device: &'static str,
}

const AMD: Vendor = Vendor {
    node: "/dev/kfd",
    library_loads: || hip_sys::hip::Hip::load().is_ok(),
    if_denied: "join the group that owns it, usually render or video, and log in again",
    if_no_library: "install ROCm 6 or later, or set ROCM_PATH to the folder that holds its lib folder",
    if_no_device: "check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, that this user may open \
        /dev/dri/renderD*, and that this ROCm supports the GPU",
};

const NVIDIA: Vendor = Vendor {
    node: "/dev/nvidiactl",
    library_loads: || hip_sys::cuda::load().is_ok(),
    if_denied: "join the group that owns it, usually video, and log in again",
    if_no_library: "install the NVIDIA driver's libraries, or add the folder of libcuda.so.1 to \
        LD_LIBRARY_PATH",
    if_no_device: "check CUDA_VISIBLE_DEVICES, and that libcuda.so.1 has the kernel module's version",
};

impl Vendor {
    /// What keeps a runtime that has found no device from the GPU behind the node, if there is one.
    fn obstacles(&self) -> Vec<Why> {
        let node = self.node;
        let mut obstacles = Vec::new();
        if !Path::new(node).exists() {
            return obstacles;
        }
        let access = Access::READ_OK | Access::WRITE_OK;
        if let Err(errno) = accessat(CWD, node, access, AtFlags::EACCESS) {
            let reason = format!("{node} exists, but this user may not open it: {errno}");
            obstacles.push(Why { reason, remedy: self.if_denied });
        }
        if !(self.library_loads)() {
            let reason = format!("{node} exists, but no runtime for its GPU loads");
            obstacles.push(Why { reason, remedy: self.if_no_library });
        }
        if obstacles.is_empty() {
            let reason = format!("{node} exists, but the runtime finds no GPU");
            obstacles.push(Why { reason, remedy: self.if_no_device });
        }
        obstacles
    }
}

/// What one runtime has found.
#[derive(Serialize)]
pub(super) struct Found {
    runtime: String,
    devices: usize,
    problem: Option<String>,
    /// Why it has no device although the kernel seems to have one.
    pub(super) obstacles: Vec<Why>,
}

/// Counts a runtime's devices without opening any.
fn count(runtime: Runtime, vendor: Option<&Vendor>) -> Found {
    let mut found =
        Found { runtime: runtime.to_string(), devices: 0, problem: None, obstacles: Vec::new() };
    match Device::list_of(runtime) {
        Ok(devices) => found.devices = devices.len(),
        Err(Error::NoGpu { tried, .. }) => {
            found.problem = tried.split_once(": ").map(|(_, why)| why.into());
            found.obstacles = vendor.map(Vendor::obstacles).unwrap_or_default();
        }
        Err(error) => found.problem = Some(error.to_string()),
    }
    found
}

pub(super) fn survey() -> Vec<Found> {
    vec![
        count(Runtime::Hip, Some(&AMD)),
        count(Runtime::Cuda, Some(&NVIDIA)),
        count(Runtime::Host, None),
    ]
}

impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.problem {
            Some(problem) => writeln!(f, "{:<12} {problem}", self.runtime),
            None => writeln!(f, "{:<12} {} found", self.runtime, self.devices),
        }
    }
}
