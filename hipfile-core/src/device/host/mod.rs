//! The host-memory device: real asynchronous streams over ordinary memory.
//!
//! With [`Limits::DRIVER`] it is as unforgiving as a GPU driver, so that a design that would
//! deadlock there deadlocks here.
#![allow(unsafe_code)]

mod lent;
mod module;
mod queue;

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use libloading::os::unix::Library;
use parking_lot::{Mutex, RwLock};

use self::lent::LentPages;
use self::queue::Queue;
use super::types::*;
use super::{Driver, status};
use crate::base::error::{self, Result};
use crate::base::region::Region;
use crate::base::{DeviceAddress, HostAddress, Readable, Runtime, Writable, backoff, memory_limit};

/// The limits of a GPU driver, for the host device to imitate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How many hardware queues the streams share, or `None` for one each. Sharing also brings
    /// one thread for all callbacks, a lock that a blocked enqueue holds against other enqueues,
    /// and frees that wait for every stream.
    pub shared_queues: Option<usize>,
    /// How many unfinished entries a queue takes before enqueueing blocks.
    pub depth: u64,
}

impl Limits {
    /// Only enough of a limit to bound memory.
    pub const NONE: Self = Self { shared_queues: None, depth: 1 << 16 };
    /// HIP's default number of queues, and the depth measured on CUDA.
    pub const DRIVER: Self = Self { shared_queues: Some(4), depth: 1020 };
}

#[derive(Debug)]
struct Stream {
    queue: Arc<Queue>,
    last_ticket: AtomicU64,
    capturing: AtomicBool,
    synchronizes_with_default: bool,
}

/// A stream's work so far.
struct Tail {
    queue: Arc<Queue>,
    ticket: u64,
}

impl Stream {
    fn tail(&self) -> Tail {
        Tail { queue: Arc::clone(&self.queue), ticket: self.last_ticket.load(Acquire) }
    }
}

impl Tail {
    fn wait(&self) {
        self.queue.wait_for(self.ticket);
    }

    fn has_finished(&self) -> bool {
        self.queue.has_finished(self.ticket)
    }
}

#[derive(Debug)]
struct Allocation {
    region: Region,
    id: u64,
}

/// Holds the latest record, which gets its time when the stream reaches it.
type Event = Mutex<Option<Arc<OnceLock<Instant>>>>;

/// A host device. Its handles are keys, so a stale one is an error and not a crash.
#[derive(Debug)]
pub struct Host {
    identity: Identity,
    limits: Limits,
    shared_queues: Vec<Arc<Queue>>,
    next_handle: AtomicUsize,
    streams: RwLock<HashMap<RawStream, Arc<Stream>>>,
    events: RwLock<HashMap<usize, Arc<Event>>>,
    modules: Mutex<HashMap<usize, Library>>,
    allocations: RwLock<BTreeMap<usize, Allocation>>,
    /// The end of each pinned range, by its start.
    pinned: RwLock<BTreeMap<usize, usize>>,
    lent: LentPages,
    enqueue_lock: Mutex<()>,
    callback_lock: Arc<Mutex<()>>,
}

fn stale(call: &'static str) -> error::Error {
    error::driver(Runtime::Host, call, status::INVALID_HANDLE, Some("invalid handle"))
}

fn invalid_range() -> error::Error {
    error::driver(Runtime::Host, "copy", status::INVALID_VALUE, Some("invalid range"))
}

impl Host {
    /// Makes a device of its own, which shares nothing with any other.
    pub fn new(limits: Limits) -> Self {
        let mode = if limits.shared_queues.is_some() { " with driver limits" } else { "" };
        let host = Self {
            identity: Identity {
                runtime: Runtime::Host,
                index: 0,
                name: format!("host memory{mode}"),
                quirks: Quirks {
                    releases_wait_for_streams: limits.shared_queues.is_some(),
                    // This has the tests cover the path with no GPU.
                    words_tell_sooner: true,
                    ..Quirks::default()
                },
            },
            limits,
            shared_queues: (0..limits.shared_queues.unwrap_or(0)).map(|_| Arc::default()).collect(),
            // HIP and CUDA give 1 and 2 a meaning.
            next_handle: AtomicUsize::new(16),
            streams: RwLock::default(),
            events: RwLock::default(),
            modules: Mutex::default(),
            allocations: RwLock::default(),
            pinned: RwLock::default(),
            lent: LentPages::default(),
            enqueue_lock: Mutex::default(),
            callback_lock: Arc::default(),
        };
        host.add_stream(RawStream::DEFAULT, StreamKind::default());
        host
    }

    /// Makes a stream say that it is under graph capture, or no longer is.
    pub fn set_capturing(&self, stream: RawStream, capturing: bool) -> Result<()> {
        self.stream(stream).map(|stream| stream.capturing.store(capturing, Relaxed))
    }

    fn is_strict(&self) -> bool {
        !self.shared_queues.is_empty()
    }

    fn new_handle(&self) -> usize {
        self.next_handle.fetch_add(1, Relaxed)
    }

    fn add_stream(&self, handle: RawStream, kind: StreamKind) -> RawStream {
        let mut streams = self.streams.write();
        let least_shared = self.shared_queues.iter().min_by_key(|queue| Arc::strong_count(queue));
        let queue = least_shared.cloned().unwrap_or_default();
        let stream = Stream {
            queue,
            last_ticket: AtomicU64::new(0),
            capturing: false.into(),
            synchronizes_with_default: kind.synchronizes_with_default,
        };
        streams.insert(handle, Arc::new(stream));
        handle
    }

    fn stream(&self, handle: RawStream) -> Result<Arc<Stream>> {
        self.streams.read().get(&handle).cloned().ok_or_else(|| stale("stream lookup"))
    }

    fn event(&self, handle: RawEvent) -> Result<Arc<Event>> {
        self.events.read().get(&handle.0).cloned().ok_or_else(|| stale("event lookup"))
    }

    fn latest_record(&self, event: RawEvent) -> Result<Option<Arc<OnceLock<Instant>>>> {
        Ok(self.event(event)?.lock().clone())
    }

    /// The work on other streams that this one's next entry must wait for.
    fn implicit_waits(&self, handle: RawStream, stream: &Stream) -> Result<Vec<Tail>> {
        if handle == RawStream::DEFAULT {
            let streams = self.streams.read();
            let partners = streams.values().filter(|other| other.synchronizes_with_default);
            return Ok(partners.map(|other| other.tail()).collect());
        }
        match stream.synchronizes_with_default {
            true => Ok(vec![self.stream(RawStream::DEFAULT)?.tail()]),
            false => Ok(Vec::new()),
        }
    }

    /// The work that waiting for a stream waits for.
    fn tails(&self, handle: RawStream) -> Result<Vec<Tail>> {
        let stream = self.stream(handle)?;
        let mut tails = match handle {
            RawStream::DEFAULT => self.implicit_waits(handle, &stream)?,
            _ => Vec::new(),
        };
        tails.push(stream.tail());
        Ok(tails)
    }

    fn enqueue(&self, handle: RawStream, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let stream = self.stream(handle)?;
        let awaited = self.implicit_waits(handle, &stream)?;
        let entry = move || {
            awaited.iter().for_each(Tail::wait);
            work();
        };
        let _held = self.is_strict().then(|| self.enqueue_lock.lock());
        let ticket = stream.queue.push(self.limits.depth, Box::new(entry))?;
        stream.last_ticket.fetch_max(ticket, Release);
        Ok(())
    }

    fn drain_if_strict(&self) -> Result<()> {
        if self.is_strict() { self.synchronize() } else { Ok(()) }
    }

    /// Where a range of device memory really is. As a driver does, this refuses one that is not
    /// inside one allocation.
    fn on_device(&self, address: DeviceAddress, len: usize) -> Result<HostAddress> {
        match self.locate(address.0, len)? {
            Location::Device { end, .. } if address.0 + len <= end => Ok(HostAddress(address.0)),
            _ => Err(invalid_range()),
        }
    }

    /// Refuses an address that is on the device.
    fn on_host(&self, address: HostAddress) -> Result<HostAddress> {
        match self.locate(address.0, 1)? {
            Location::Device { .. } => Err(invalid_range()),
            Location::Pageable | Location::Pinned => Ok(address),
        }
    }

    fn is_pinned(&self, address: usize) -> bool {
        self.pinned.read().range(..=address).next_back().is_some_and(|(_, end)| address < *end)
    }
}

impl Driver for Host {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn synchronize(&self) -> Result<()> {
        let tail = |stream: &Arc<Stream>| (Arc::clone(&stream.queue), stream.queue.last_ticket());
        let tails: Vec<_> = self.streams.read().values().map(tail).collect();
        tails.iter().for_each(|(queue, ticket)| queue.wait_for(*ticket));
        Ok(())
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        let total = memory_limit::of_machine() as usize;
        let used: usize =
            self.allocations.read().values().map(|allocation| allocation.region.size()).sum();
        Ok(MemoryInfo { free: total.saturating_sub(used), total })
    }

    fn alloc(&self, len: usize) -> Result<DeviceAddress> {
        let full =
            || error::driver(Runtime::Host, "mmap", status::OUT_OF_MEMORY, Some("out of memory"));
        let region = Region::new(len).map_err(|_| full())?;
        let HostAddress(address) = region.address();
        let id = self.new_handle() as u64;
        self.allocations.write().insert(address, Allocation { region, id });
        Ok(DeviceAddress(address))
    }

    unsafe fn free(&self, DeviceAddress(address): DeviceAddress) -> Result<()> {
        self.drain_if_strict()?;
        let region = self.allocations.write().remove(&address);
        region.map(drop).ok_or_else(|| stale("free"))
    }

    unsafe fn pin(&self, HostAddress(address): HostAddress, len: usize) -> Result<DeviceAddress> {
        self.pinned.write().insert(address, address + len);
        Ok(DeviceAddress(address))
    }

    unsafe fn pin_read_only(&self, address: HostAddress, len: usize) -> Result<()> {
        self.lent.add(address, len)?;
        self.pinned.write().insert(address.0, address.0 + len);
        Ok(())
    }

    unsafe fn unpin(&self, HostAddress(address): HostAddress) -> Result<()> {
        self.drain_if_strict()?;
        self.lent.remove(HostAddress(address));
        self.pinned.write().remove(&address).map(drop).ok_or_else(|| stale("unpin"))
    }

    fn locate(&self, address: usize, _len: usize) -> Result<Location> {
        let allocations = self.allocations.read();
        let end = allocations
            .range(..=address)
            .next_back()
            .map(|(start, found)| start + found.region.size());
        Ok(match end {
            Some(end) if address < end => Location::Device { index: 0, end, managed: false },
            _ if self.is_pinned(address) => Location::Pinned,
            _ => Location::Pageable,
        })
    }

    fn allocation_id(&self, DeviceAddress(address): DeviceAddress) -> Result<u64> {
        let allocations = self.allocations.read();
        let (_, found) =
            allocations.range(..=address).next_back().ok_or_else(|| stale("allocation"))?;
        Ok(found.id)
    }

    fn create_stream(&self, kind: StreamKind) -> Result<RawStream> {
        Ok(self.add_stream(RawStream(self.new_handle()), kind))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.streams.write().remove(&stream).map(drop).ok_or_else(|| stale("destroy_stream"))
    }

    unsafe fn owns_stream(&self, stream: RawStream) -> Result<bool> {
        Ok(self.stream(stream).is_ok())
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        self.tails(stream).map(|tails| tails.iter().for_each(Tail::wait))
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool> {
        self.tails(stream).map(|tails| tails.iter().all(Tail::has_finished))
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        self.stream(stream).map(|stream| stream.capturing.load(Relaxed))
    }

    unsafe fn copy(&self, stream: RawStream, copy: RawCopy) -> Result<()> {
        let RawCopy { ends, len } = copy;
        let (to, from) = match ends {
            Ends::ToDevice { to, from } => {
                (self.on_device(to, len)?, self.lent.resolve(self.on_host(from)?))
            }
            Ends::ToHost { to, from } => (self.on_host(to)?, self.on_device(from, len)?),
            Ends::OnDevice { to, from } => (self.on_device(to, len)?, self.on_device(from, len)?),
        };
        // SAFETY: the caller keeps both ranges mapped until the entry has run.
        let (to, from) = unsafe { (Writable::new(to, len), Readable::new(from, len)) };
        self.enqueue(stream, move || to.copy_from(from))?;
        let pageable = match ends {
            Ends::ToDevice { from: host, .. } | Ends::ToHost { to: host, .. } => {
                !self.is_pinned(host.0)
            }
            Ends::OnDevice { .. } => false,
        };
        // SAFETY: the handle was just used.
        if pageable { unsafe { self.synchronize_stream(stream) } } else { Ok(()) }
    }

    unsafe fn fill(
        &self,
        stream: RawStream,
        DeviceAddress(address): DeviceAddress,
        pattern: [u8; 4],
        len: usize,
    ) -> Result<()> {
        self.on_device(DeviceAddress(address), len)?;
        // SAFETY: the caller keeps the range mapped until the entry has run.
        let bytes = unsafe { Writable::new(HostAddress(address), len) };
        self.enqueue(stream, move || bytes.fill(pattern))
    }

    unsafe fn wait_word(&self, stream: RawStream, word: DeviceAddress, value: u64) -> Result<()> {
        // SAFETY: the word is aligned, stays mapped, and is only ever accessed atomically.
        let word = unsafe { AtomicU64::from_ptr(word.0 as *mut u64) };
        self.enqueue(stream, move || backoff::poll(|| word.load(Acquire) >= value))
    }

    unsafe fn write_word(&self, stream: RawStream, word: DeviceAddress, value: u64) -> Result<()> {
        // SAFETY: as in `wait_word`.
        let word = unsafe { AtomicU64::from_ptr(word.0 as *mut u64) };
        self.enqueue(stream, move || word.store(value, Release))
    }

    unsafe fn call_host(
        &self,
        stream: RawStream,
        function: HostFn,
        data: *mut c_void,
    ) -> Result<()> {
        let one_at_a_time = self.is_strict().then(|| Arc::clone(&self.callback_lock));
        let data = data as usize;
        self.enqueue(stream, move || {
            let _held = one_at_a_time.as_ref().map(|lock| lock.lock());
            // SAFETY: the caller vouches for the function and its data.
            unsafe { function(data as *mut c_void) }
        })
    }

    fn create_event(&self, _kind: EventKind) -> Result<RawEvent> {
        let handle = self.new_handle();
        self.events.write().insert(handle, Arc::default());
        Ok(RawEvent(handle))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.events.write().remove(&event.0).map(drop).ok_or_else(|| stale("destroy_event"))
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let event = self.event(event)?;
        let record = Arc::new(OnceLock::new());
        let queued = Arc::clone(&record);
        self.enqueue(stream, move || _ = queued.set(Instant::now()))?;
        *event.lock() = Some(record);
        Ok(())
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let Some(record) = self.latest_record(event)? else { return Ok(()) };
        self.enqueue(stream, move || _ = record.wait())
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        Ok(self.latest_record(event)?.is_none_or(|record| record.get().is_some()))
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        self.latest_record(event).map(|record| _ = record.as_deref().map(OnceLock::wait))
    }

    unsafe fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Result<f32> {
        let time = |event| {
            let record = self.latest_record(event)?.ok_or_else(|| stale("elapsed"))?;
            let early =
                || error::driver(Runtime::Host, "elapsed", status::NOT_READY, Some("not ready"));
            record.get().copied().ok_or_else(early)
        };
        let (start, end) = (time(start)?, time(end)?);
        Ok(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    }

    fn kernel(&self, kernel: Kernel) -> Option<RawFunction> {
        let copy = RawFunction(module::copy_kernel as module::Kernel as usize);
        (kernel == Kernel::Copy).then_some(copy)
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<RawModule> {
        // SAFETY: the caller vouches for the image.
        let library = unsafe { module::load(image) }?;
        let handle = self.new_handle();
        self.modules.lock().insert(handle, library);
        Ok(RawModule(handle))
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        self.modules.lock().remove(&module.0).map(drop).ok_or_else(|| stale("unload_module"))
    }

    unsafe fn function(&self, module: RawModule, name: &CStr) -> Result<Option<RawFunction>> {
        let modules = self.modules.lock();
        let library = modules.get(&module.0).ok_or_else(|| stale("function"))?;
        Ok(module::kernel(library, name).map(|kernel| RawFunction(kernel as usize)))
    }

    unsafe fn launch(
        &self,
        stream: RawStream,
        function: RawFunction,
        shape: Shape,
        arguments: &[u8],
    ) -> Result<()> {
        // Wide words give the copy the alignment of any C struct.
        let mut packed = vec![0u128; arguments.len().div_ceil(16)];
        bytemuck::cast_slice_mut(&mut packed)[..arguments.len()].copy_from_slice(arguments);
        // SAFETY: the handle is a kernel's address, from `function`.
        let kernel = unsafe { std::mem::transmute::<usize, module::Kernel>(function.0) };
        // SAFETY: the caller vouches for the kernel and its arguments, and keeps its module.
        self.enqueue(stream, move || unsafe { kernel(&shape, packed.as_ptr().cast()) })
    }
}
