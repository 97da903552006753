//! An AMD device, through the HIP runtime.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use hip_sys::Failure;
use hip_sys::hip::{self as sys, hipMemcpyKind, hipMemoryType};

use super::Driver;
use super::driver::{device_name, load_kernel, node_of};
use super::open::{Refusal, check_index};
use super::status::{self, unless};
use super::types::*;
use crate::base::error::{self, Error, Result};
use crate::base::numa::Node;
use crate::base::{DeviceAddress, HostAddress, Runtime};

#[derive(Debug)]
struct Hip {
    api: &'static sys::Hip,
    ordinal: i32,
    identity: Identity,
    node: Option<Arc<Node>>,
}

const QUIRKS: Quirks = Quirks {
    pins_hold_no_pages: true,
    releases_wait_for_streams: true,
    event_waits_block_queries: true,
    event_queries_end_captures: true,
    // Whether this helps on AMD has not been measured.
    words_tell_sooner: false,
    runs_gpu_code: true,
    copy_kernel_needs_test: true,
};

fn convert(api: &sys::Hip, Failure { call, code }: Failure) -> Error {
    // HIP keeps a thread's last error, where the caller's own checks would find ours. "Not ready"
    // is not kept, so clearing then would erase an error of the caller's.
    if code != status::NOT_READY {
        // SAFETY: the call has no arguments.
        let _ = unsafe { api.hipGetLastError() };
    }
    error::driver(Runtime::Hip, call, code, api.error_name(code))
}

pub(super) fn open(index: usize) -> Result<Arc<dyn Driver>, Refusal> {
    let api = sys::Hip::load().map_err(|cause| Refusal::Absent(cause.to_string()))?;
    let mut count = 0;
    // SAFETY: the output is a live integer.
    unsafe { api.hipInit(0).and_then(|()| api.hipGetDeviceCount(&mut count)) }.map_err(
        |failure| Refusal::Absent(format!("version {}, {}", api.version(), convert(api, failure))),
    )?;
    let ordinal = check_index(Runtime::Hip, index, count as usize)?;

    let mut name = [0u8; 256];
    // SAFETY: the buffer is longer than the length given.
    unsafe { api.hipDeviceGetName(name.as_mut_ptr().cast(), 255, ordinal) }
        .map_err(|failure| convert(api, failure))?;
    let identity =
        Identity { runtime: Runtime::Hip, index, name: device_name(&name), quirks: QUIRKS };
    let node = node_of(|address, len| {
        // SAFETY: the buffer is longer than the length given.
        unsafe { api.hipDeviceGetPCIBusId(address, len, ordinal) }
            .map_err(|failure| convert(api, failure))
    });
    Ok(Arc::new(Hip { api, ordinal, identity, node }))
}

/// See [`super::survey`].
pub(super) fn survey() -> Option<impl Fn(usize, usize) -> Result<(Location, usize)> + Send + Sync> {
    let api = sys::Hip::load().ok()?;
    open(0).ok()?;
    Some(move |address, len| {
        let mut ordinal = 0;
        // SAFETY: the output is a live integer.
        unsafe { api.hipGetDevice(&mut ordinal) }.map_err(|failure| convert(api, failure))?;
        let identity = Identity {
            runtime: Runtime::Hip,
            index: ordinal as usize,
            name: String::new(),
            quirks: QUIRKS,
        };
        Ok((Hip { api, ordinal, identity, node: None }.locate(address, len)?, ordinal as usize))
    })
}

impl Hip {
    /// Runs `call` with our device current, and then puts the caller's back.
    #[inline]
    fn enter(&self, call: impl FnOnce(&sys::Hip) -> Result<(), Failure>) -> Result<()> {
        let api = self.api;
        let mut previous = 0;
        let call = |api: &sys::Hip| {
            let mut mode = sys::hipStreamCaptureMode::hipStreamCaptureModeRelaxed;
            // SAFETY: the mode is a live local, which holds the thread's own after the first call.
            let mut exchange = || unsafe { api.hipThreadExchangeStreamCaptureMode(&mut mode) };
            exchange()?;
            call(api).and(exchange())
        };
        // SAFETY: the output is live, and the runtime checks device numbers.
        let switched = || unsafe {
            api.hipGetDevice(&mut previous)?;
            if previous == self.ordinal {
                return call(api);
            }
            api.hipSetDevice(self.ordinal)?;
            call(api).and(api.hipSetDevice(previous))
        };
        switched().map_err(|failure| convert(api, failure))
    }
}

/// Calls a runtime function on our device.
macro_rules! call {
    ($hip:ident.$function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: outputs are live locals, and the trait's contract covers handles and addresses.
        $hip.enter(|api| unsafe { api.$function($($argument),*) })
    };
}

impl Hip {
    /// What the runtime knows of the one mapping that `address` is in.
    fn mapping(&self, address: usize) -> Result<Location> {
        // SAFETY: the struct holds only integers and pointers.
        let mut found: sys::hipPointerAttribute_t = unsafe { std::mem::zeroed() };
        call!(self.hipPointerGetAttributes(&mut found, address as _))?;
        match found.type_ {
            hipMemoryType::hipMemoryTypeUnregistered => Ok(Location::Pageable),
            hipMemoryType::hipMemoryTypeHost => Ok(Location::Pinned),
            kind => {
                let (mut start, mut size) = (null_mut(), 0);
                call!(self.hipMemGetAddressRange(&mut start, &mut size, address as _))?;
                // The runtime's own memory, such as its queues, comes with a size that wraps round.
                let Some(end) = (start as usize).checked_add(size) else {
                    return Ok(Location::Pageable);
                };
                Ok(Location::Device {
                    index: found.device as usize,
                    end,
                    managed: found.isManaged != 0 || kind != hipMemoryType::hipMemoryTypeDevice,
                })
            }
        }
    }

    /// Whether `address` was mapped with `hipMemMap`, and device `index` may use it. Only such
    /// mappings continue each other. Two plain allocations that are neighbours do not.
    fn is_virtual(&self, address: usize, index: usize) -> bool {
        let location = sys::hipMemLocation {
            type_: sys::hipMemLocationType::hipMemLocationTypeDevice,
            id: index as i32,
        };
        let mut access = 0;
        call!(self.hipMemGetAccess(&mut access, &location, address as _)).is_ok() && access != 0
    }
}

impl Driver for Hip {
    fn node(&self) -> Option<&Arc<Node>> {
        self.node.as_ref()
    }

    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn uuid(&self) -> Option<[u8; 16]> {
        let mut uuid = sys::hipUUID { bytes: [0; 16] };
        call!(self.hipDeviceGetUuid(&mut uuid, self.ordinal)).ok()?;
        Some(bytemuck::cast(uuid.bytes))
    }

    fn adopt_thread(&self) {
        // SAFETY: the runtime checks device numbers. On failure, each call sets it instead.
        let _ = unsafe { self.api.hipSetDevice(self.ordinal) };
    }

    fn synchronize(&self) -> Result<()> {
        call!(self.hipDeviceSynchronize())
    }

    fn while_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.enter(|_| {
            work();
            Ok(())
        })
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        let mut info = MemoryInfo::default();
        call!(self.hipMemGetInfo(&mut info.free, &mut info.total)).map(|()| info)
    }

    fn alloc(&self, len: usize) -> Result<DeviceAddress> {
        let mut pointer = null_mut();
        call!(self.hipMalloc(&mut pointer, len)).map(|()| DeviceAddress(pointer as usize))
    }

    unsafe fn free(&self, DeviceAddress(address): DeviceAddress) -> Result<()> {
        call!(self.hipFree(address as _))
    }

    unsafe fn pin(&self, HostAddress(address): HostAddress, len: usize) -> Result<DeviceAddress> {
        let host = address as *mut c_void;
        let flags = sys::hipHostRegisterPortable | sys::hipHostRegisterMapped;
        call!(self.hipHostRegister(host, len, flags))?;
        let mut view = null_mut();
        call!(self.hipHostGetDevicePointer(&mut view, host, 0))
            .inspect_err(|_| _ = call!(self.hipHostUnregister(host)))
            .map(|()| DeviceAddress(view as usize))
    }

    unsafe fn pin_read_only(&self, HostAddress(address): HostAddress, len: usize) -> Result<()> {
        call!(self.hipHostRegister(address as _, len, sys::hipHostRegisterReadOnly))
    }

    unsafe fn unpin(&self, HostAddress(address): HostAddress) -> Result<()> {
        call!(self.hipHostUnregister(address as _))
    }

    fn locate(&self, address: usize, len: usize) -> Result<Location> {
        let first = self.mapping(address)?;
        let Location::Device { index, mut end, managed: false } = first else { return Ok(first) };
        // PyTorch's expandable segments are many mappings side by side, and HIP gives one at a time.
        let mut last = address;
        while end - address < len
            && let Location::Device { index: next_index, end: next_end, managed: false } =
                self.mapping(end)?
            && next_index == index
            && next_end > end
            && self.is_virtual(last, index)
            && self.is_virtual(end, index)
        {
            last = end;
            end = next_end;
        }
        Ok(Location::Device { index, end, managed: false })
    }

    fn allocation_id(&self, DeviceAddress(address): DeviceAddress) -> Result<u64> {
        // The runtime writes 32 bits or 64, by its version.
        let mut id = 0u64;
        let wanted = sys::hipPointer_attribute::HIP_POINTER_ATTRIBUTE_BUFFER_ID;
        call!(self.hipPointerGetAttribute((&raw mut id).cast(), wanted, address as _)).map(|()| id)
    }

    fn create_stream(&self, kind: StreamKind) -> Result<RawStream> {
        let mut range = PriorityRange::default();
        call!(self.hipDeviceGetStreamPriorityRange(&mut range.least, &mut range.greatest))?;
        let flags = if kind.synchronizes_with_default { 0 } else { sys::hipStreamNonBlocking };
        let mut stream = null_mut();
        call!(self.hipStreamCreateWithPriority(&mut stream, flags, range.number(kind.priority)))
            .map(|()| RawStream(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        call!(self.hipStreamDestroy(stream.0 as _))
    }

    unsafe fn owns_stream(&self, stream: RawStream) -> Result<bool> {
        let mut ordinal = -1;
        call!(self.hipStreamGetDevice(stream.0 as _, &mut ordinal))
            .map(|()| ordinal == self.ordinal)
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        call!(self.hipStreamSynchronize(stream.0 as _))
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool> {
        unless(status::NOT_READY, call!(self.hipStreamQuery(stream.0 as _)))
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let none = sys::hipStreamCaptureStatus::hipStreamCaptureStatusNone;
        let mut status = none;
        let asked = call!(self.hipStreamIsCapturing(stream.0 as _, &mut status));
        Ok(!unless(status::CAPTURE_IMPLICIT, asked)? || status != none)
    }

    unsafe fn copy(&self, stream: RawStream, copy: RawCopy) -> Result<()> {
        let (to, from, kind) = match copy.ends {
            Ends::ToDevice { to, from } => (to.0, from.0, hipMemcpyKind::hipMemcpyHostToDevice),
            Ends::ToHost { to, from } => (to.0, from.0, hipMemcpyKind::hipMemcpyDeviceToHost),
            Ends::OnDevice { to, from } => (to.0, from.0, hipMemcpyKind::hipMemcpyDeviceToDevice),
        };
        call!(self.hipMemcpyAsync(to as _, from as _, copy.len, kind, stream.0 as _))
    }

    unsafe fn fill(
        &self,
        stream: RawStream,
        DeviceAddress(address): DeviceAddress,
        pattern: [u8; 4],
        len: usize,
    ) -> Result<()> {
        let word = i32::from_ne_bytes(pattern);
        let stream = stream.0 as _;
        match single_byte(pattern) {
            Some(byte) => call!(self.hipMemsetAsync(address as _, byte.into(), len, stream)),
            None => call!(self.hipMemsetD32Async(address as _, word, len / 4, stream)),
        }
    }

    unsafe fn wait_word(&self, stream: RawStream, word: DeviceAddress, value: u64) -> Result<()> {
        let at_least = sys::hipStreamWaitValueGte;
        // The mask is applied to the word before the comparison.
        call!(self.hipStreamWaitValue64(stream.0 as _, word.0 as _, value, at_least, u64::MAX))
    }

    unsafe fn write_word(&self, stream: RawStream, word: DeviceAddress, value: u64) -> Result<()> {
        call!(self.hipStreamWriteValue64(stream.0 as _, word.0 as _, value, 0))
    }

    unsafe fn call_host(
        &self,
        stream: RawStream,
        function: HostFn,
        data: *mut c_void,
    ) -> Result<()> {
        call!(self.hipLaunchHostFunc(stream.0 as _, Some(function), data))
    }

    fn create_event(&self, kind: EventKind) -> Result<RawEvent> {
        let mut flags = match kind.system_release {
            None => 0,
            Some(false) => sys::hipEventReleaseToDevice,
            Some(true) => sys::hipEventReleaseToSystem,
        };
        flags |= u32::from(!kind.timed) * sys::hipEventDisableTiming;
        flags |= u32::from(kind.blocking) * sys::hipEventBlockingSync;
        let mut event = null_mut();
        call!(self.hipEventCreateWithFlags(&mut event, flags)).map(|()| RawEvent(event as usize))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call!(self.hipEventDestroy(event.0 as _))
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        call!(self.hipEventRecord(event.0 as _, stream.0 as _))
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(self.hipStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        unless(status::NOT_READY, call!(self.hipEventQuery(event.0 as _)))
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        call!(self.hipEventSynchronize(event.0 as _))
    }

    unsafe fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Result<f32> {
        let mut ms = 0.0;
        call!(self.hipEventElapsedTime(&mut ms, start.0 as _, end.0 as _)).map(|()| ms)
    }

    fn kernel(&self, kernel: Kernel) -> Option<RawFunction> {
        // The runtime picks the code object for its GPU, and refuses if there is none. It would keep
        // open the file that an image is mapped from, so it is given a copy.
        macro_rules! copy_of {
            ($file:literal) => {{
                static COPY: OnceLock<Vec<u8>> = OnceLock::new();
                COPY.get_or_init(|| include_bytes!(concat!("../../kernels/", $file)).into())
            }};
        }
        let bundle = match kernel {
            Kernel::Copy => copy_of!("copy.hipfb"),
            Kernel::Checksum => copy_of!("checksum.hipfb"),
            Kernel::Cast => copy_of!("cast.hipfb"),
            Kernel::Pack => copy_of!("pack.hipfb"),
            Kernel::Unpack => copy_of!("unpack.hipfb"),
        };
        load_kernel(self, kernel, bundle)
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<RawModule> {
        let mut module = null_mut();
        call!(self.hipModuleLoadData(&mut module, image.as_ptr().cast()))
            .map(|()| RawModule(module as usize))
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        call!(self.hipModuleUnload(module.0 as _))
    }

    unsafe fn function(&self, module: RawModule, name: &CStr) -> Result<Option<RawFunction>> {
        let mut kernel = null_mut();
        let asked = call!(self.hipModuleGetFunction(&mut kernel, module.0 as _, name.as_ptr()));
        Ok(unless(status::NOT_FOUND, asked)?.then_some(RawFunction(kernel as usize)))
    }

    unsafe fn launch(
        &self,
        stream: RawStream,
        function: RawFunction,
        shape: Shape,
        arguments: &[u8],
    ) -> Result<()> {
        let Shape { grid, block, shared_bytes } = shape;
        let size = arguments.len();
        // HIP_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END, in the one order it accepts.
        let mut extra = [1, arguments.as_ptr() as usize, 2, &raw const size as usize, 3];
        call!(self.hipModuleLaunchKernel(
            function.0 as _,
            grid[0],
            grid[1],
            grid[2],
            block[0],
            block[1],
            block[2],
            shared_bytes,
            stream.0 as _,
            null_mut(),
            extra.as_mut_ptr().cast(),
        ))
    }
}
