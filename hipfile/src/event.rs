//! Events.

use std::ffi::c_void;
use std::fmt;
use std::ops::BitOr;
use std::time::Duration;

use hipfile_core::base::error;
use hipfile_core::device::EventKind;
use hipfile_core::order::{self, HANDLE_BYTES, Sharing};

use crate::{Completion, Device, Result, Stream};

/// How an [`Event`] behaves. Combine flags with `|`. Their values are HIP's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EventFlags(u32);

impl EventFlags {
    /// A thread that waits for the event sleeps instead of spinning.
    pub const BLOCKING_SYNC: Self = Self(1);
    /// The event notes no times, which makes it cheaper.
    pub const DISABLE_TIMING: Self = Self(2);
    /// The event can be [exported](Event::export). This needs `DISABLE_TIMING` too.
    pub const INTERPROCESS: Self = Self(4);
    /// On HIP, a record makes earlier writes visible to the device alone.
    pub const RELEASE_TO_DEVICE: Self = Self(0x4000_0000);
    /// On HIP, a record makes earlier writes visible to the whole system.
    pub const RELEASE_TO_SYSTEM: Self = Self(0x8000_0000);

    /// Whether all of `other`'s flags are set.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for EventFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Names an [`Event`] to another process on the same machine. Send its bytes any way you like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventHandle([u8; HANDLE_BYTES]);

impl EventHandle {
    /// The bytes to send.
    pub fn to_bytes(self) -> [u8; 64] {
        self.0
    }

    /// The handle that was sent. It is checked when it is [opened](Device::open_event).
    pub fn from_bytes(bytes: [u8; 64]) -> Self {
        Self(bytes)
    }
}

/// A point in a stream's work, for threads, other streams and other processes to wait for.
///
/// ```
/// let gpu = hipfile::Device::auto()?;
/// let (first, second) = (gpu.stream()?, gpu.stream()?);
/// let (buffer, filled) = (gpu.alloc::<u8>(2)?, gpu.event()?);
/// buffer.fill_async(5, &first)?;
/// filled.record(&first)?;
/// second.wait_event(&filled)?;
/// assert_eq!(buffer.to_vec_async(&second)?.wait()?, [5, 5]);
/// # Ok::<(), hipfile::Error>(())
/// ```
pub struct Event {
    pub(crate) inner: order::Event,
    pub(crate) device: Device,
}

/// # Events
impl Device {
    /// Creates an event that notes times.
    ///
    /// # Errors
    /// The driver failed.
    pub fn event(&self) -> Result<Event> {
        self.event_with(EventFlags::default())
    }

    /// Creates an event with these flags.
    ///
    /// # Errors
    /// Both release flags are set, or `INTERPROCESS` is without `DISABLE_TIMING`.
    pub fn event_with(&self, flags: EventFlags) -> Result<Event> {
        let timed = !flags.contains(EventFlags::DISABLE_TIMING);
        let interprocess = flags.contains(EventFlags::INTERPROCESS);
        let refuse = |reason| Err(error::invalid("event flags", reason));
        let system_release = match (
            flags.contains(EventFlags::RELEASE_TO_DEVICE),
            flags.contains(EventFlags::RELEASE_TO_SYSTEM),
        ) {
            _ if interprocess && timed => return refuse("INTERPROCESS needs DISABLE_TIMING"),
            (true, true) => {
                return refuse("RELEASE_TO_DEVICE and RELEASE_TO_SYSTEM exclude each other");
            }
            (device, system) => (device || system).then_some(system),
        };
        let kind = EventKind {
            timed,
            blocking: flags.contains(EventFlags::BLOCKING_SYNC),
            system_release,
        };
        let sharing = if interprocess { Sharing::Interprocess } else { Sharing::Private };
        order::Event::new(self.engine.gpu(), kind, sharing)
            .map(|inner| Event { inner, device: self.clone() })
    }

    /// Opens an event that another process has [exported](Event::export). It follows that process's
    /// records, later ones included, and cannot be recorded here. The two processes need the same
    /// user and PID namespace, but not the same GPU.
    ///
    /// If the exporter ends before a record is reached, waits for it end with
    /// [`Error::ExporterGone`](crate::Error::ExporterGone), which a stream treats as a failed read.
    ///
    /// # Errors
    /// The handle is not one of ours, or its event no longer exists.
    pub fn open_event(&self, handle: EventHandle) -> Result<Event> {
        order::Event::import(self.engine.gpu(), &handle.0)
            .map(|inner| Event { inner, device: self.clone() })
    }
}

impl Event {
    /// Makes the event stand for the work queued on `stream` so far, in place of any earlier
    /// record. Streams that already wait for the earlier one go on waiting for that.
    ///
    /// # Errors
    /// The devices differ, the event is another process's, or the driver failed.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        self.inner.record(&stream.inner)
    }

    /// Whether the latest record has been reached. With no record, it has.
    ///
    /// # Errors
    /// The exporter is gone, or the driver failed.
    pub fn query(&self) -> Result<bool> {
        self.inner.query()
    }

    /// Waits for the latest record, if there is one. Failed transfers before it are their stream's
    /// to report.
    ///
    /// # Errors
    /// As for [`query`](Self::query).
    pub fn synchronize(&self) -> Result<()> {
        self.inner.synchronize()
    }

    /// The same without blocking: a completion for the present record, which can be awaited. It
    /// does not follow later records.
    ///
    /// ```
    /// let gpu = hipfile::Device::auto()?;
    /// let event = gpu.event()?;
    /// event.record(&gpu.stream()?)?;
    /// pollster::block_on(async { event.reached()?.await })?;
    /// # Ok::<(), hipfile::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`query`](Self::query).
    pub fn reached(&self) -> Result<Completion<()>> {
        let engine = &self.device.engine;
        let handle = engine.unordered.watch(self.inner.latest_record(engine.gpu())?)?;
        Ok(Completion::of_nothing(handle))
    }

    /// The device's time from `start` to this event, or zero if `start` came later.
    ///
    /// # Errors
    /// [`NoTiming`](crate::Error::NoTiming) if either is untimed or has never been recorded,
    /// [`NotReady`](crate::Error::NotReady) if either has not been reached, and
    /// [`DeviceMismatch`](crate::Error::DeviceMismatch).
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        self.inner.since(&start.inner)
    }

    /// A handle for another process to [open](Device::open_event) while this event lives. Up to 500
    /// of its records can be unreached at once, and recording more waits.
    ///
    /// # Errors
    /// The event was not created with [`EventFlags::INTERPROCESS`].
    pub fn export(&self) -> Result<EventHandle> {
        self.inner.export().map(EventHandle)
    }

    /// Its `hipEvent_t` or `CUevent`, to lend to another library while this event lives. Another
    /// process's event has none.
    pub fn as_raw(&self) -> Option<*mut c_void> {
        self.inner.raw().map(|raw| raw.0 as *mut c_void)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("raw", &self.as_raw()).finish()
    }
}
