//! The devices that calls have used. They stay open until the driver is closed, so that their
//! workers and staging memory serve the next call too.
//!
//! Releasing memory waits for every stream, and blocks the calls on each. A C caller may destroy a stream
//! at any time, so we cannot ask whether one is held. Once we have been shown a stream, the GPUs therefore
//! count as busy until the driver is closed.

use std::collections::BTreeMap;

use hipfile::{Backend, Device, DirectMode, Direction, Runtime, internals};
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
    /// It keeps the GPU's memory from being released.
    hold: Option<Box<dyn Send>>,
}

/// What one GPU's devices have done.
#[derive(Clone, Copy, Default)]
pub(crate) struct History {
    pub(crate) uuid: [u8; 16],
    /// By direction, the requests in which the direct path has had a part.
    pub(crate) direct: [u64; 2],
    /// The same for staging and lending.
    pub(crate) through_host: [u64; 2],
}

impl History {
    fn with(mut self, device: &Device) -> Self {
        let stats = device.stats();
        for direction in [Direction::Read, Direction::Write] {
            let requests = |backend| stats.totals(backend, direction).operations;
            self.direct[direction as usize] += requests(Backend::Direct);
            self.through_host[direction as usize] +=
                requests(Backend::Staged) + requests(Backend::Lent);
        }
        self.uuid = internals::engine(device).gpu().driver().uuid().unwrap_or_default();
        self
    }
}

struct Devices {
    opened: Vec<Opened>,
    has_seen_stream: bool,
    /// Of the devices that have been closed, by their GPUs' indexes.
    closed: BTreeMap<usize, History>,
}

static DEVICES: Mutex<Devices> =
    Mutex::new(Devices { opened: Vec::new(), has_seen_stream: false, closed: BTreeMap::new() });

/// Gives the device with these options. One with other options stays open beside it.
pub(crate) fn open(id: DeviceId, options: Options) -> Result<Device> {
    let Devices { opened, has_seen_stream, .. } = &mut *DEVICES.lock();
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
    let hold = has_seen_stream.then(|| internals::hold_releases(&device));
    opened.push(Opened { id, options, device: device.clone(), hold });
    Ok(device)
}

/// Notes that the program has a stream of its own.
pub(crate) fn note_stream() {
    let Devices { opened, has_seen_stream, .. } = &mut *DEVICES.lock();
    *has_seen_stream = true;
    for Opened { device, hold, .. } in opened {
        hold.get_or_insert_with(|| internals::hold_releases(device));
    }
}

pub(crate) fn history_of(index: usize) -> History {
    let devices = DEVICES.lock();
    let is_the_gpus = |known: &&Opened| known.id != DeviceId::HOST && known.id.index == index;
    let past = devices.closed.get(&index).copied().unwrap_or_default();
    devices.opened.iter().filter(is_the_gpus).fold(past, |sum, known| sum.with(&known.device))
}

/// Closes the devices, and releases their memory. One that has a transfer in flight stays open, since
/// its memory would otherwise be released at a time that the program cannot know.
pub(crate) fn close_all(has_registered_stream: bool) {
    let Devices { opened, has_seen_stream, closed } = &mut *DEVICES.lock();
    *has_seen_stream = has_registered_stream;
    let mut unused = Vec::new();
    for Opened { id, device, .. } in opened.extract_if(.., |it| internals::is_unused(&it.device)) {
        if id != DeviceId::HOST {
            let history = closed.entry(id.index).or_default();
            *history = history.with(&device);
        }
        unused.push(device);
    }
    internals::close(unused);
}
