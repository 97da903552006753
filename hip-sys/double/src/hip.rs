//! The HIP runtime's calls.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use hip_sys::hip::{hipMemcpyKind, hipMemoryType, hipPointerAttribute_t};
use hipfile_core::error::Error;
use hipfile_core::runtime::host::{Host, Limits};
use hipfile_core::runtime::{
    Driver, EventKind, HostFn, Location, RawCopy, RawEvent, RawFunction, RawModule, RawStream,
    Shape, Way,
};

use crate::{TAG, copy_kernel, plays, require, storage};

const INVALID_VALUE: u32 = 1;
const NOT_READY: u32 = 600;

/// A handle has its device's number, plus one, from this bit up.
const DEVICE_SHIFT: u32 = 48;

static DEVICES: [OnceLock<Host>; 4] = [const { OnceLock::new() }; 4];

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static LAST_ERROR: Cell<u32> = const { Cell::new(0) };
    pub(crate) static INITIALISED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Code(u32);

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

/// The device that a device address is on, and the address past its allocation.
pub(crate) fn allocation(address: usize) -> Option<(usize, usize)> {
    let address = untag(address).ok()?;
    DEVICES.iter().enumerate().find_map(|(index, device)| match device.get()?.locate(address) {
        Ok(Location::Device { end, .. }) => Some((index, end | TAG)),
        _ => None,
    })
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
                LAST_ERROR.set(code);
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
    fn hipDeviceGetAttribute(value: *mut c_int, _attribute: c_uint, _index: c_int) { *value = 0 }
    fn hipDeviceGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) { (*least, *greatest) = (1, -1) }
    fn hipDeviceSynchronize() { device().synchronize()? }
    fn hipThreadExchangeStreamCaptureMode(mode: *mut c_uint) { *mode = 0 }
    fn hipGetProcAddress(name: *const c_char, function: *mut usize, _version: c_int, _flags: u64, _status: *mut c_uint) {
        *function = storage::find(CStr::from_ptr(name)).filter(|_| !plays("no-hip-ais")).ok_or(Code(INVALID_VALUE))?
    }

    fn hipMemGetInfo(free: *mut usize, total: *mut usize) { (*free, *total) = device().memory_info()? }
    fn hipMalloc(address: *mut usize, len: usize) { *address = device().alloc(len)? | TAG }
    fn hipFree(address: usize) { if address != 0 { device().free(untag(address)?)? } }
    fn hipHostMalloc(address: *mut *mut c_void, len: usize, _flags: c_uint) { libc::posix_memalign(address, 4096, len) }
    fn hipHostFree(address: *mut c_void) { libc::free(address) }
    fn hipHostRegister(address: usize, len: usize, _flags: c_uint) { device().pin(address, len)? }
    fn hipHostUnregister(address: usize) { device().unpin(address)? }
    fn hipHostGetDevicePointer(view: *mut usize, address: usize, _flags: c_uint) { *view = address | TAG }
    fn hipPointerGetAttributes(attributes: *mut hipPointerAttribute_t, address: usize) {
        let is_pinned = || DEVICES.iter().flat_map(OnceLock::get).any(|device| matches!(device.locate(address), Ok(Location::Pinned)));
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
    fn hipMemcpyAsync(to: usize, from: usize, len: usize, kind: hipMemcpyKind, on: usize) {
        let way = match (to & TAG != 0, from & TAG != 0, kind) {
            (true, false, hipMemcpyKind::hipMemcpyHostToDevice | hipMemcpyKind::hipMemcpyDefault) => Way::ToDevice,
            (false, true, hipMemcpyKind::hipMemcpyDeviceToHost | hipMemcpyKind::hipMemcpyDefault) => Way::ToHost,
            (true, true, hipMemcpyKind::hipMemcpyDeviceToDevice | hipMemcpyKind::hipMemcpyDefault) => Way::OnDevice,
            _ => return Err(Code(21)),
        };
        device().copy(stream(on), RawCopy { way, to: to & !TAG, from: from & !TAG, len })?
    }
    fn hipMemcpy(to: usize, from: usize, len: usize, kind: hipMemcpyKind) {
        match hipMemcpyAsync(to, from, len, kind, 0) {
            0 => device().synchronize_stream(RawStream::DEFAULT)?,
            code => return Err(Code(code)),
        }
    }
    fn hipMemsetAsync(address: usize, byte: c_int, len: usize, on: usize) { device().fill(stream(on), untag(address)?, [byte as u8; 4], len)? }
    fn hipMemsetD32Async(address: usize, word: c_int, count: usize, on: usize) {
        require(address.is_multiple_of(4), "a 32-bit fill is aligned");
        device().fill(stream(on), untag(address)?, word.to_ne_bytes(), 4 * count)?
    }

    fn hipStreamCreateWithPriority(created: *mut usize, _flags: c_uint, priority: c_int) { *created = wrap(device().create_stream(priority < 0)?.0) }
    fn hipStreamDestroy(handle: usize) { device().destroy_stream(stream(handle))? }
    fn hipStreamGetDevice(handle: usize, index: *mut c_int) { *index = (handle >> DEVICE_SHIFT).checked_sub(1).unwrap_or(CURRENT.get()) as c_int }
    fn hipStreamSynchronize(handle: usize) { device().synchronize_stream(stream(handle))? }
    fn hipStreamQuery(handle: usize) { ready(device().query_stream(stream(handle))?)? }
    fn hipStreamBeginCapture(handle: usize, _mode: c_uint) { device().set_capturing(stream(handle), true)? }
    fn hipStreamEndCapture(handle: usize, _graph: *mut usize) { device().set_capturing(stream(handle), false)? }
    fn hipStreamIsCapturing(handle: usize, status: *mut c_uint) { *status = device().is_capturing(stream(handle))?.into() }
    fn hipStreamWaitEvent(handle: usize, awaited: usize, _flags: c_uint) { device().wait_event(stream(handle), event(awaited))? }
    fn hipStreamWaitValue64(handle: usize, word: usize, value: u64, flags: c_uint, mask: u64) {
        require((flags, mask) == (0, u64::MAX), "a wait compares the whole word, for at least a value");
        device().wait_word(stream(handle), untag(if plays("no-wait-value") { 0 } else { word })?, value)?
    }
    fn hipStreamWriteValue64(handle: usize, word: usize, value: u64, _flags: c_uint) { device().write_word(stream(handle), untag(word)?, value)? }
    fn hipLaunchHostFunc(handle: usize, function: HostFn, data: *mut c_void) { device().call_host(stream(handle), function, data)? }

    fn hipEventCreateWithFlags(created: *mut usize, flags: c_uint) {
        if flags & 0x1fff_fff8 != 0 || (flags >> 29).count_ones() > 1 {
            return Err(Code(INVALID_VALUE));
        }
        *created = wrap(device().create_event(EventKind::default())?.0)
    }
    fn hipEventDestroy(handle: usize) { device().destroy_event(event(handle))? }
    fn hipEventRecord(handle: usize, on: usize) { device().record_event(event(handle), stream(on))? }
    fn hipEventQuery(handle: usize) { ready(device().query_event(event(handle))?)? }
    fn hipEventSynchronize(handle: usize) { device().synchronize_event(event(handle))? }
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
        *function = device().function(RawModule(key(module)), CStr::from_ptr(name))?.ok_or(Code(500))?.0
    }
    fn hipModuleLaunchKernel(function: usize, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared_bytes: u32, on: usize, parameters: usize, extra: *const [usize; 5]) {
        let (0, Some(&[1, arguments, 2, size, 3])) = (parameters, extra.as_ref()) else { return Err(Code(INVALID_VALUE)) };
        let arguments = std::slice::from_raw_parts(arguments as *const u8, *(size as *const usize));
        device().launch(stream(on), RawFunction(function), Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes }, arguments)?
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
