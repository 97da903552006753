//! The plain data that crosses the [`Driver`](super::Driver) trait.

use std::ffi::c_void;

use crate::base::{DeviceAddress, HostAddress, Priority, Runtime};

/// Which device a driver drives.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Its runtime.
    pub runtime: Runtime,
    /// Its index there.
    pub index: usize,
    /// Its product name.
    pub name: String,
    /// What its runtime does that the engine must work around.
    pub quirks: Quirks,
}

/// Behaviour in which runtimes differ.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    /// Releasing memory waits for every stream, and other threads cannot queue work meanwhile.
    pub releases_wait_for_streams: bool,
    /// A thread that waits for an event keeps others from querying or recording it.
    pub event_waits_block_queries: bool,
    /// Querying an event ends a graph capture of the stream that it was last recorded on.
    pub event_queries_end_captures: bool,
    /// It loads PTX or AMD's code objects, and so can have the checksum kernel.
    pub runs_gpu_code: bool,
    /// The copy kernel is machine code for many cards, so each must try it before it is trusted.
    pub copy_kernel_needs_test: bool,
    /// Pinning holds no pages, so a file that is cut short under a copy faults the GPU.
    pub pins_hold_no_pages: bool,
    /// A small copy is seen to have ended sooner by polling a word behind it than by the driver.
    pub words_tell_sooner: bool,
}

/// How a stream behaves.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamKind {
    /// Its priority among the device's streams.
    pub priority: Priority,
    /// Its work and the default stream's wait for each other.
    pub synchronizes_with_default: bool,
}

/// The range of a device's stream priorities. Lower numbers go first.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PriorityRange {
    pub(super) least: i32,
    pub(super) greatest: i32,
}

impl PriorityRange {
    pub(super) fn number(self, priority: Priority) -> i32 {
        match priority {
            Priority::High => self.greatest,
            Priority::Normal => 0,
            Priority::Low => self.least,
        }
    }
}

/// A runtime's stream handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(pub usize);

impl RawStream {
    /// The device's default stream.
    pub const DEFAULT: Self = Self(0);
    /// The default stream's explicit name.
    pub const LEGACY: Self = Self(1);
    /// Names a different stream on each thread.
    pub const PER_THREAD: Self = Self(2);
}

/// A runtime's event handle.
#[derive(Clone, Copy, Debug)]
pub struct RawEvent(pub usize);

/// A runtime's module handle.
#[derive(Clone, Copy, Debug)]
pub struct RawModule(pub usize);

/// A runtime's kernel handle.
#[derive(Clone, Copy, Debug)]
pub struct RawFunction(pub usize);

/// One of the library's own kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// It copies many small ranges.
    Copy,
    /// It takes the CRCs of blocks.
    Checksum,
    /// It converts floats to another type.
    Cast,
    /// It measures and encodes tiles.
    Pack,
    /// It decodes tiles.
    Unpack,
}

/// A function that a stream calls.
pub type HostFn = unsafe extern "C" fn(*mut c_void);

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryInfo {
    /// What is not allocated.
    pub free: usize,
    /// All of it.
    pub total: usize,
}

/// Which way bytes cross the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    ToDevice,
    ToHost,
}

impl Way {
    /// The ends of a copy that goes this way.
    pub(crate) fn between(self, host: HostAddress, device: DeviceAddress) -> Ends {
        match self {
            Self::ToDevice => Ends::ToDevice { to: device, from: host },
            Self::ToHost => Ends::ToHost { to: host, from: device },
        }
    }
}

/// A copy's destination and source.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Ends {
    ToDevice { to: DeviceAddress, from: HostAddress },
    ToHost { to: HostAddress, from: DeviceAddress },
    OnDevice { to: DeviceAddress, from: DeviceAddress },
}

/// One copy between two addresses.
#[derive(Clone, Copy, Debug)]
pub struct RawCopy {
    /// Where it goes and where it comes from.
    pub ends: Ends,
    /// How many bytes.
    pub len: usize,
}

/// What an address points into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// Memory that the runtime does not know.
    Pageable,
    /// Pinned host memory.
    Pinned,
    /// An allocation on a device.
    Device {
        /// The device's index.
        index: usize,
        /// The address past the allocation's last byte, or at least past the bytes asked about.
        end: usize,
        /// Whether its pages migrate to the host.
        managed: bool,
    },
}

/// How an event behaves.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventKind {
    /// It notes the time of each record.
    pub timed: bool,
    /// A thread that waits for it sleeps instead of spinning.
    pub blocking: bool,
    /// HIP's release scope, if not the default: whether a record fences for the whole system.
    pub system_release: Option<bool>,
}

/// A launch's geometry. A host kernel gets a pointer to this.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Shape {
    /// Blocks in each dimension.
    pub grid: [u32; 3],
    /// Threads of a block in each dimension.
    pub block: [u32; 3],
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
}

/// The byte that a fill pattern repeats, if it is only one.
pub(super) fn single_byte(pattern: [u8; 4]) -> Option<u8> {
    (pattern == [pattern[0]; 4]).then_some(pattern[0])
}
