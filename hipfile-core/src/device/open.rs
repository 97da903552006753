//! Finds a runtime that has a GPU, and opens one of its devices.

use std::sync::Arc;

use super::{Driver, Location, cuda, hip, host};
use crate::base::error::{Error, Result};
use crate::base::{Runtime, process};

/// Why a runtime gave no device.
pub(super) enum Refusal {
    /// It is not installed or sees no GPU, so the next one is worth trying.
    Absent(String),
    Failed(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) fn check_index(runtime: Runtime, index: usize, count: usize) -> Result<i32, Refusal> {
    match count {
        0 => Err(Refusal::Absent("it has no device".into())),
        _ if index >= count => Err(Error::NoSuchDevice { runtime, index, count }.into()),
        _ => Ok(index as i32),
    }
}

/// Opens the device with this index. With no runtime named, that is a GPU.
pub fn open(
    only: Option<Runtime>,
    index: usize,
    host_limits: host::Limits,
) -> Result<Arc<dyn Driver>> {
    process::check()?;
    let mut tried = Vec::new();
    for runtime in only.map_or(vec![Runtime::Hip, Runtime::Cuda], |named| vec![named]) {
        let opened = match runtime {
            Runtime::Hip => hip::open(index),
            Runtime::Cuda => cuda::open(index),
            Runtime::Host => {
                check_index(runtime, index, 1).map(|_| Arc::new(host::Host::new(host_limits)) as _)
            }
        };
        match opened {
            Ok(driver) => {
                process::watch(runtime);
                return Ok(driver);
            }
            Err(Refusal::Absent(reason)) => tried.push(format!("{runtime}: {reason}")),
            Err(Refusal::Failed(error)) => return Err(error),
        }
    }
    Err(Error::NoGpu { tried: tried.join("; ") })
}

/// The names of a runtime's devices, by index. No context is opened.
pub fn device_names(runtime: Runtime) -> Result<Vec<String>> {
    process::check()?;
    let name = |index| match runtime {
        Runtime::Hip => hip::open(index).map(|driver| driver.identity().name.clone()),
        Runtime::Cuda => cuda::find(index).map(|found| found.name),
        Runtime::Host => check_index(runtime, index, 1)
            .map(|_| host::Host::new(host::Limits::NONE).identity().name.clone()),
    };
    let mut names = Vec::new();
    loop {
        match name(names.len()) {
            Ok(name) => names.push(name),
            Err(Refusal::Failed(Error::NoSuchDevice { .. })) => return Ok(names),
            Err(Refusal::Failed(error)) => return Err(error),
            Err(Refusal::Absent(reason)) => {
                return Err(Error::NoGpu { tried: format!("{runtime}: {reason}") });
            }
        }
    }
}

/// Says where an address is, as [`Driver::locate`] does with a length, and which device is the
/// calling thread's current one.
pub type Survey = Box<dyn Fn(usize, usize) -> Result<(Location, usize)> + Send + Sync>;

/// The runtime that has a GPU, and a way to ask it about addresses that opens none of its devices.
pub fn survey(only: Option<Runtime>) -> Option<(Runtime, Survey)> {
    let allowed = |runtime| only.is_none_or(|only| only == runtime).then_some(runtime);
    let hip = || Some((allowed(Runtime::Hip)?, Box::new(hip::survey()?) as Survey));
    hip().or_else(|| Some((allowed(Runtime::Cuda)?, Box::new(cuda::survey()?) as Survey)))
}
