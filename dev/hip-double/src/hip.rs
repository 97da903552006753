//! The HIP runtime's calls.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::{Mutex, OnceLock};

use hip_sys::hip::{hipMemcpyKind, hipMemoryType, hipPointerAttribute_t};
use hipfile_core::base::error::Error;
use hipfile_core::base::{DeviceAddress, HostAddress, Priority};
use hipfile_core::device::host::{Host, Limits};
use hipfile_core::device::{
    Driver, Ends, EventKind, HostFn, Location, RawCopy, RawEvent, RawFunction, RawModule,
    RawStream, Shape, StreamKind,
};

use crate::{TAG, built_kernels, caches, copy_kernel, mappings, plays, require, storage, streams};

const INVALID_VALUE: u32 = 1;
const NOT_READY: u32 = 600;

/// A handle has its device's number, plus one, from this bit up.
pub(crate) const DEVICE_SHIFT: u32 = 48;

static DEVICES: [OnceLock<Host>; 4] = [const { OnceLock::new() }; 4];

/// The priority of each stream, by its handle.
static PRIORITIES: Mutex<BTreeMap<usize, c_int>> = Mutex::new(BTreeMap::new());

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static LAST_ERROR: Cell<u32> = const { Cell::new(0) };
    pub(crate) static INITIALISED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Code(pub(crate) u32);

impl From<Error> for Code {
    fn from(error: Error) -> Self {
        Self(match error {
            Error::Driver { code, .. } => code,
            Error::Invalid { .. } => 200,
            _ => 999,
        })
    }
}

fn device() -> &'static Host {
    DEVICES[CURRENT.get()].get_or_init(|| Host::new(Limits::DRIVER))
}

fn wrap(key: usize) -> usize {
    (CURRENT.get() + 1) << DEVICE_SHIFT | key
}

/// A real runtime lets some calls name another device's object. Ours never should.
fn key(handle: usize) -> usize {
    require(
        handle == 0 || handle >> DEVICE_SHIFT == CURRENT.get() + 1,
        "a handle is the current device's",
    );
    handle & ((1 << DEVICE_SHIFT) - 1)
}

fn stream(handle: usize) -> RawStream {
    RawStream(key(handle))
}

fn event(handle: usize) -> RawEvent {
    RawEvent(key(handle))
}

fn untag(address: usize) -> Result<usize, Code> {
    if address & TAG == 0 { Err(Code(INVALID_VALUE)) } else { Ok(address ^ TAG) }
}

/// The device that a device address is on, and the address past its allocation or mapping.
pub(crate) fn allocation(tagged: usize) -> Option<(usize, usize)> {
    let address = untag(tagged).ok()?;
    let (index, end) = DEVICES.iter().enumerate().find_map(|(index, device)| {
        match device.get()?.locate(address, 1) {
            Ok(Location::Device { end, .. }) => Some((index, end | TAG)),
            _ => None,
        }
    })?;
    match mappings::is_reserved(tagged) {
        true => mappings::mapping(tagged).map(|mapping| (index, mapping.end)),
        false => Some((index, end)),
    }
}

/// Queues work on a stream, under its lock.
fn queue<T>(handle: usize, work: impl FnOnce(RawStream) -> T) -> T {
    streams::with_stream_lock(wrap(key(handle)), || work(stream(handle)))
}

/// What a release does first: it waits for each stream while it holds that stream's lock.
fn finish_streams() -> Result<(), Code> {
    streams::check_mode()?;
    for handle in streams::of_device(wrap(0)) {
        // SAFETY: the host device checks the handle. It fails for one destroyed meanwhile.
        let _ = queue(handle, |raw| unsafe { device().synchronize_stream(raw) });
    }
    Ok(())
}

fn ready(is_ready: bool) -> Result<(), Code> {
    if is_ready { Ok(()) } else { Err(Code(NOT_READY)) }
}

/// Defines C functions that return a `hipError_t`.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::too_many_arguments)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            let call = || -> Result<(), Code> {
                // SAFETY: the caller keeps HIP's contract, which covers the host device's.
                unsafe { $body };
                Ok(())
            };
            call().err().map_or(0, |Code(code)| {
                if code != NOT_READY {
                    LAST_ERROR.set(code);
                }
                code
            })
        }
    )*};
}

calls! {
    fn hipInit(flags: c_uint) {
        require(flags == 0, "hipInit takes zero");
        INITIALISED.set(true)
    }
    fn hipRuntimeGetVersion(version: *mut c_int) { *version = if plays("rocm5") { 50_731_921 } else { 70_226_015 } }
    fn hipDriverGetVersion(version: *mut c_int) { hipRuntimeGetVersion(version) }
    fn hipGetDeviceCount(count: *mut c_int) { *count = DEVICES.len() as c_int }
    fn hipGetDevice(index: *mut c_int) { *index = CURRENT.get() as c_int }
    fn hipSetDevice(index: c_int) {
        DEVICES.get(index as usize).ok_or(Code(101))?;
        CURRENT.set(index as usize)
    }
    fn hipDeviceGetName(name: *mut c_char, len: c_int, _index: c_int) { libc::strncpy(name, c"HIP test double".as_ptr(), len as usize) }
    fn hipDeviceGetPCIBusId(id: *mut c_char, len: c_int, _index: c_int) { libc::strncpy(id, c"0000:00:00.0".as_ptr(), len as usize) }
    fn hipDeviceGetUuid(uuid: *mut [u8; 16], index: c_int) { *uuid = [index as u8 + 1; 16] }
    fn hipDeviceGetAttribute(value: *mut c_int, _attribute: c_uint, _index: c_int) { *value = 0 }
    fn hipDeviceGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) { (*least, *greatest) = (1, -1) }
    fn hipDeviceSynchronize() {
        streams::invalidate(|_| true)?;
        device().synchronize()?
    }
    fn hipThreadExchangeStreamCaptureMode(mode: *mut c_uint) { *mode = streams::CAPTURE_MODE.replace(*mode) }
    fn hipGetProcAddress(name: *const c_char, function: *mut usize, _version: c_int, _flags: u64, _status: *mut c_uint) {
        *function = storage::find(CStr::from_ptr(name)).filter(|_| !plays("no-hip-ais")).ok_or(Code(INVALID_VALUE))?
    }

    fn hipMemGetInfo(free: *mut usize, total: *mut usize) {
        let memory = device().memory_info()?;
        *free = memory.free;
        *total = memory.total
    }
    fn hipMalloc(address: *mut usize, len: usize) {
        streams::check_mode()?;
        *address = device().alloc(len)?.0 | TAG
    }
    fn hipFree(address: usize) {
        if address != 0 {
            finish_streams()?;
            device().free(DeviceAddress(untag(address)?))?
        }
    }
    fn hipHostMalloc(address: *mut *mut c_void, len: usize, _flags: c_uint) { libc::posix_memalign(address, 4096, len) }
    fn hipHostFree(address: *mut c_void) { libc::free(address) }
    fn hipHostRegister(address: usize, len: usize, flags: c_uint) {
        streams::check_mode()?;
        if flags & hip_sys::hip::hipHostRegisterReadOnly == 0 {
            device().pin(HostAddress(address), len)?;
        } else {
            device().pin_read_only(HostAddress(address), len)?;
        }
    }
    fn hipHostUnregister(address: usize) {
        finish_streams()?;
        device().unpin(HostAddress(address))?
    }
    fn hipHostGetDevicePointer(view: *mut usize, address: usize, _flags: c_uint) { *view = address | TAG }
    fn hipPointerGetAttributes(attributes: *mut hipPointerAttribute_t, address: usize) {
        mappings::note_query();
        let is_pinned = || DEVICES.iter().flat_map(OnceLock::get).any(|device| matches!(device.locate(address, 1), Ok(Location::Pinned)));
        let (type_, device) = match allocation(address) {
            _ if address == 0 => return Err(Code(INVALID_VALUE)),
            Some((index, _)) => (hipMemoryType::hipMemoryTypeDevice, index as c_int),
            None if is_pinned() => (hipMemoryType::hipMemoryTypeHost, 0),
            None => (hipMemoryType::hipMemoryTypeUnregistered, -2),
        };
        *attributes = hipPointerAttribute_t { type_, device, ..std::mem::zeroed() }
    }
    fn hipMemGetAddressRange(start: *mut usize, size: *mut usize, address: usize) {
        (*start, *size) = (address, allocation(address).ok_or(Code(500))?.1 - address)
    }
    fn hipPointerGetAttribute(id: *mut u32, attribute: c_uint, address: usize) {
        require(attribute == 7, "only a buffer's number is asked for");
        let (index, _) = allocation(address).ok_or(Code(INVALID_VALUE))?;
        let on = DEVICES[index].get().ok_or(Code(INVALID_VALUE))?;
        *id = (on.allocation_id(DeviceAddress(untag(address)?))? as usize * DEVICES.len() + index) as u32
    }

    fn hipMemAddressReserve(address: *mut usize, len: usize) {
        *address = device().alloc(len)?.0 | TAG;
        mappings::reserve(*address, len)
    }
    fn hipMemCreate(handle: *mut usize) { *handle = 1 }
    fn hipMemMap(address: usize, len: usize) { mappings::map(address, len) }
    fn hipMemSetAccess(address: usize) { mappings::mapping(address).ok_or(Code(INVALID_VALUE))? }
    fn hipMemGetAccess(access: *mut u64, _location: usize, address: usize) {
        *access = mappings::mapping(address).map(|_| 3).ok_or(Code(INVALID_VALUE))?
    }
    fn hipMallocAsync(address: *mut usize, len: usize) {
        hipMemAddressReserve(address, len);
        mappings::map(*address, len)
    }

    fn hipMemcpyAsync(to: usize, from: usize, len: usize, kind: hipMemcpyKind, on: usize) {
        let device_to = DeviceAddress(to & !TAG);
        let device_from = DeviceAddress(from & !TAG);
        let ends = match (to & TAG != 0, from & TAG != 0, kind) {
            (true, false, hipMemcpyKind::hipMemcpyHostToDevice | hipMemcpyKind::hipMemcpyDefault) => {
                Ends::ToDevice { to: device_to, from: HostAddress(from) }
            }
            (false, true, hipMemcpyKind::hipMemcpyDeviceToHost | hipMemcpyKind::hipMemcpyDefault) => {
                Ends::ToHost { to: HostAddress(to), from: device_from }
            }
            (true, true, hipMemcpyKind::hipMemcpyDeviceToDevice | hipMemcpyKind::hipMemcpyDefault) => {
                Ends::OnDevice { to: device_to, from: device_from }
            }
            _ => return Err(Code(21)),
        };
        queue(on, |on| device().copy(on, RawCopy { ends, len }))?
    }
    fn hipMemcpy(to: usize, from: usize, len: usize, kind: hipMemcpyKind) {
        match hipMemcpyAsync(to, from, len, kind, 0) {
            0 => device().synchronize_stream(RawStream::DEFAULT)?,
            code => return Err(Code(code)),
        }
    }
    fn hipMemsetAsync(address: usize, byte: c_int, len: usize, on: usize) {
        let address = untag(address)?;
        queue(on, |on| device().fill(on, DeviceAddress(address), [byte as u8; 4], len))?
    }
    fn hipMemsetD32Async(address: usize, word: c_int, count: usize, on: usize) {
        require(address.is_multiple_of(4), "a 32-bit fill is aligned");
        let address = untag(address)?;
        queue(on, |on| device().fill(on, DeviceAddress(address), word.to_ne_bytes(), 4 * count))?
    }

    fn hipStreamCreateWithPriority(created: *mut usize, flags: c_uint, priority: c_int) {
        let kind = StreamKind { priority: Priority::Normal, synchronizes_with_default: flags == 0 };
        *created = wrap(device().create_stream(kind)?.0);
        streams::add_stream(*created);
        PRIORITIES.lock().unwrap().insert(*created, priority)
    }
    fn hipStreamGetPriority(handle: usize, priority: *mut c_int) { *priority = PRIORITIES.lock().unwrap()[&handle] }
    fn hipStreamDestroy(handle: usize) {
        streams::remove_stream(handle);
        PRIORITIES.lock().unwrap().remove(&handle);
        device().destroy_stream(stream(handle))?
    }
    fn hipStreamGetDevice(handle: usize, index: *mut c_int) { *index = (handle >> DEVICE_SHIFT).checked_sub(1).unwrap_or(CURRENT.get()) as c_int }
    fn hipStreamSynchronize(handle: usize) {
        streams::check_stream(handle).and_then(|()| streams::check_mode())?;
        device().synchronize_stream(stream(handle))?
    }
    fn hipStreamQuery(handle: usize) {
        streams::check_stream(handle).and_then(|()| streams::check_mode())?;
        ready(device().query_stream(stream(handle))?)?
    }
    fn hipStreamBeginCapture(handle: usize, _mode: c_uint) {
        device().set_capturing(stream(handle), true)?;
        streams::begin_capture(handle)
    }
    fn hipStreamEndCapture(handle: usize, _graph: *mut usize) {
        device().set_capturing(stream(handle), false)?;
        streams::end_capture(handle)?
    }
    fn hipStreamIsCapturing(handle: usize, status: *mut c_uint) { *status = device().is_capturing(stream(handle))?.into() }
    fn hipStreamWaitEvent(handle: usize, awaited: usize, _flags: c_uint) {
        streams::with_event_lock(awaited, || ());
        queue(handle, |on| device().wait_event(on, event(awaited)))?
    }
    fn hipStreamWaitValue64(handle: usize, word: usize, value: u64, flags: c_uint, mask: u64) {
        require((flags, mask) == (0, u64::MAX), "a wait compares the whole word, for at least a value");
        let word = untag(if plays("no-wait-value") { 0 } else { word })?;
        queue(handle, |on| device().wait_word(on, DeviceAddress(word), value))?
    }
    fn hipStreamWriteValue64(handle: usize, word: usize, value: u64, _flags: c_uint) {
        let word = untag(word)?;
        queue(handle, |on| device().write_word(on, DeviceAddress(word), value))?
    }
    fn hipLaunchHostFunc(handle: usize, function: HostFn, data: *mut c_void) { queue(handle, |on| device().call_host(on, function, data))? }

    fn hipEventCreateWithFlags(created: *mut usize, flags: c_uint) {
        if flags & 0x1fff_fff8 != 0 || (flags >> 29).count_ones() > 1 {
            return Err(Code(INVALID_VALUE));
        }
        *created = wrap(device().create_event(EventKind::default())?.0)
    }
    fn hipEventDestroy(handle: usize) {
        streams::remove_event(handle);
        device().destroy_event(event(handle))?
    }
    fn hipEventRecord(handle: usize, on: usize) {
        streams::with_event_lock(handle, || streams::note_record(handle, on));
        if plays("caches") {
            device().call_host(stream(on), caches::acquire, std::ptr::null_mut())?;
        }
        queue(on, |on| device().record_event(event(handle), on))?
    }
    fn hipEventQuery(handle: usize) {
        streams::check_event(handle)?;
        ready(streams::with_event_lock(handle, || device().query_event(event(handle)))?)?
    }
    fn hipEventSynchronize(handle: usize) {
        streams::check_event(handle).and_then(|()| streams::check_mode())?;
        streams::with_event_lock(handle, || device().synchronize_event(event(handle)))?
    }
    fn hipEventElapsedTime(ms: *mut f32, start: usize, end: usize) { *ms = device().elapsed_ms(event(start), event(end))? }

    fn hipModuleLoadData(module: *mut usize, image: *const u8) {
        if libc::strncmp(image.cast(), copy_kernel::BUNDLE_MAGIC.as_ptr().cast(), copy_kernel::BUNDLE_MAGIC.len()) == 0 {
            *module = wrap(copy_kernel::MODULE);
            return if plays("unknown-gpu") { Err(Code(209)) } else { Ok(()) };
        }
        // As a real runtime does, it trusts the ELF header for the length: the section table is last.
        let field = |at: usize| usize::from(image.add(at).cast::<u16>().read_unaligned());
        if std::slice::from_raw_parts(image, 4) != b"\x7fELF" {
            return Err(Code(200));
        }
        let len = image.add(0x28).cast::<usize>().read_unaligned() + field(0x3a) * field(0x3c);
        *module = wrap(device().load_module(std::slice::from_raw_parts(image, len))?.0)
    }
    fn hipModuleUnload(module: usize) { device().unload_module(RawModule(key(module)))? }
    fn hipModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        if key(module) == copy_kernel::MODULE && CStr::from_ptr(name) == c"hipfile_copy" {
            *function = copy_kernel::handle();
            return Ok(());
        }
        if key(module) == copy_kernel::MODULE && let Some(handle) = built_kernels::handle(CStr::from_ptr(name)) {
            *function = handle;
            return Ok(());
        }
        *function = device().function(RawModule(key(module)), CStr::from_ptr(name))?.ok_or(Code(500))?.0
    }
    fn hipModuleLaunchKernel(function: usize, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared_bytes: u32, on: usize, parameters: usize, extra: *const [usize; 5]) {
        let (0, Some(&[1, arguments, 2, size, 3])) = (parameters, extra.as_ref()) else { return Err(Code(INVALID_VALUE)) };
        let arguments = std::slice::from_raw_parts(arguments as *const u8, *(size as *const usize));
        let shape = Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes };
        if plays("caches") {
            device().call_host(stream(on), caches::note_launch, std::ptr::null_mut())?;
        }
        queue(on, |on| device().launch(on, RawFunction(function), shape, arguments))?
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> u32 {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn hipPeekAtLastError() -> u32 {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: u32) -> *const c_char {
    match code {
        0 => c"hipSuccess",
        INVALID_VALUE => c"hipErrorInvalidValue",
        2 => c"hipErrorOutOfMemory",
        200 => c"hipErrorInvalidImage",
        _ => c"hipErrorUnknown",
    }
    .as_ptr()
}

/// For tests: a bit for each device that anything has been created on.
#[unsafe(no_mangle)]
extern "C" fn hip_double_devices_used() -> u32 {
    DEVICES.iter().rev().fold(0, |bits, device| bits << 1 | u32::from(device.get().is_some()))
}
