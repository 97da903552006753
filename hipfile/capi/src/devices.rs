//! The devices that calls have used. They stay open until the driver is closed, so that their
//! workers and staging memory serve the next call too.

use hipfile::{Device, DirectMode, Runtime};
use parking_lot::Mutex;

use crate::failure::Result;

/// Which device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DeviceId {
    pub(crate) runtime: Runtime,
    pub(crate) index: usize,
}

impl DeviceId {
    pub(crate) const HOST: Self = Self { runtime: Runtime::Host, index: 0 };
}

/// The driver's parameters that a device is opened with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Options {
    pub(crate) direct: DirectMode,
    /// `None` follows `HIPFILE_WORKERS`, or else the CPUs.
    pub(crate) workers: Option<usize>,
    pub(crate) pinned_limit: usize,
    pub(crate) largest_direct_call: usize,
    pub(crate) stats: bool,
    pub(crate) host_callbacks: bool,
}

struct Opened {
    id: DeviceId,
    options: Options,
    device: Device,
}

static OPENED: Mutex<Vec<Opened>> = Mutex::new(Vec::new());

/// Gives the device, and opens it again if the options have changed.
pub(crate) fn open(id: DeviceId, options: Options) -> Result<Device> {
    let mut opened = OPENED.lock();
    if let Some(known) = opened.iter().find(|known| known.id == id && known.options == options) {
        return Ok(known.device.clone());
    }
    let mut builder = Device::builder()
        .runtime(id.runtime)
        .index(id.index)
        .direct(options.direct)
        .pinned_limit(options.pinned_limit)
        .largest_direct_call(options.largest_direct_call)
        .stats(options.stats)
        .host_callbacks(options.host_callbacks);
    if let Some(workers) = options.workers {
        builder = builder.workers(workers);
    }
    let device = builder.open()?;
    opened.retain(|known| known.id != id);
    opened.push(Opened { id, options, device: device.clone() });
    Ok(device)
}

/// Lets go of every device. Transfers in flight keep theirs.
pub(crate) fn close_all() {
    OPENED.lock().clear();
}
