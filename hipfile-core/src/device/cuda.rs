//! A CUDA device, through its primary context, which other libraries share.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use hip_sys::Failure;
use hip_sys::cuda::{
    self as sys, CUevent_flags_enum as EventFlag, CUpointer_attribute_enum as Attribute,
};

use parking_lot::Mutex;

use super::Driver;
use super::driver::{device_name, load_kernel, node_of};
use super::open::{Refusal, check_index};
use super::status::{self, unless};
use super::types::*;
use crate::base::Priority;
use crate::base::error::{self, Error, Result};
use crate::base::numa::Node;
use crate::base::{DeviceAddress, HostAddress, Runtime};

#[derive(Debug)]
struct Cuda {
    api: &'static sys::Functions,
    /// Retained for the life of the process: releasing it would free other libraries' memory.
    context: usize,
    identity: Identity,
    node: Option<Arc<Node>>,
}

fn convert(api: &sys::Functions, Failure { call, code }: Failure) -> Error {
    error::driver(Runtime::Cuda, call, code, api.error_name(code))
}

/// A device that has been found, and has no context of ours yet.
pub(super) struct Found {
    api: &'static sys::Functions,
    device: i32,
    pub(super) name: String,
}

pub(super) fn find(index: usize) -> Result<Found, Refusal> {
    let api = sys::load().map_err(|cause| Refusal::Absent(cause.to_string()))?;
    let mut count = 0;
    // SAFETY: the output is a live integer.
    unsafe { api.cuInit(0).and_then(|()| api.cuDeviceGetCount(&mut count)) }
        .map_err(|failure| Refusal::Absent(convert(api, failure).to_string()))?;
    let ordinal = check_index(Runtime::Cuda, index, count as usize)?;

    let mut device = 0;
    let mut name = [0u8; 256];
    // SAFETY: the outputs are live, and the name's buffer is longer than the length given.
    let mut start = || unsafe {
        api.cuDeviceGet(&mut device, ordinal)?;
        api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)
    };
    start().map_err(|failure| convert(api, failure))?;
    Ok(Found { api, device, name: device_name(&name) })
}

pub(super) fn open(index: usize) -> Result<Arc<dyn Driver>, Refusal> {
    let Found { api, device, name } = find(index)?;
    let mut context = null_mut();
    // SAFETY: the output is live, and the driver has just given us the device.
    unsafe { api.cuDevicePrimaryCtxRetain(&mut context, device) }
        .map_err(|failure| convert(api, failure))?;
    // Such a GPU, as Grace Hopper's, walks the host's page tables, and registering only fills those.
    let attribute =
        sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
    let mut uses_host_page_tables = 0;
    // SAFETY: the output is a live integer.
    unsafe { api.cuDeviceGetAttribute(&mut uses_host_page_tables, attribute, device) }
        .map_err(|failure| convert(api, failure))?;
    let quirks = Quirks {
        releases_wait_for_streams: true,
        pins_hold_no_pages: uses_host_page_tables != 0,
        runs_gpu_code: true,
        words_tell_sooner: true,
        ..Quirks::default()
    };
    let identity = Identity { runtime: Runtime::Cuda, index, name, quirks };
    // SAFETY: the buffer is longer than the length given.
    let node = node_of(|address, len| unsafe { api.cuDeviceGetPCIBusId(address, len, device) });
    Ok(Arc::new(Cuda { api, context: context as usize, identity, node }))
}

fn locate(api: &sys::Functions, address: usize) -> Result<Location> {
    let mut wanted = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
    ];
    // No answer is wider than a word, and a narrower one lands in its low bytes.
    let mut answers = [0usize; 5];
    let mut outputs = answers.each_mut().map(|answer| std::ptr::from_mut(answer).cast());
    // SAFETY: there is an output for each attribute. The call needs no context.
    unsafe {
        api.cuPointerGetAttributes(5, wanted.as_mut_ptr(), outputs.as_mut_ptr(), address as u64)
    }
    .map_err(|failure| convert(api, failure))?;
    let [kind, index, start, size, managed] = answers;
    Ok(match sys::CUmemorytype_enum(kind as u32) {
        sys::CUmemorytype_enum(0) => Location::Pageable,
        sys::CUmemorytype_enum::CU_MEMORYTYPE_HOST => Location::Pinned,
        _ => Location::Device { index, end: start + size, managed: managed != 0 },
    })
}

/// See [`super::survey`].
pub(super) fn survey() -> Option<impl Fn(usize, usize) -> Result<(Location, usize)> + Send + Sync> {
    let api = sys::load().ok()?;
    // SAFETY: zero is the only valid argument.
    unsafe { api.cuInit(0) }.ok()?;
    Some(move |address, _len| {
        let mut current = 0;
        // SAFETY: the output is a live integer. With no context, it stays 0.
        let _ = unsafe { api.cuCtxGetDevice(&mut current) };
        Ok((locate(api, address)?, current as usize))
    })
}

impl Cuda {
    /// Runs `call` with our context current, and then puts the caller's back.
    #[inline]
    fn enter(&self, call: impl FnOnce(&sys::Functions) -> Result<(), Failure>) -> Result<()> {
        let api = self.api;
        let ours = self.context as sys::CUcontext;
        let mut theirs = null_mut();
        let call = |api: &sys::Functions| {
            let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the mode is a live local, which holds the thread's own after the first call.
            let mut exchange = || unsafe { api.cuThreadExchangeStreamCaptureMode(&mut mode) };
            exchange()?;
            call(api).and(exchange())
        };
        // SAFETY: the output is live, our context is never released, and the other was current.
        let result = unsafe {
            match api.cuCtxGetCurrent(&mut theirs) {
                Ok(()) if theirs == ours => call(api),
                got => got.and_then(|()| api.cuCtxSetCurrent(ours)).and_then(|()| {
                    let result = call(api);
                    result.and(api.cuCtxSetCurrent(theirs))
                }),
            }
        };
        result.map_err(|failure| convert(api, failure))
    }
}

/// Calls a driver function in our context.
macro_rules! call {
    ($cuda:ident.$function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: outputs are live locals, and the trait's contract covers handles and addresses.
        $cuda.enter(|api| unsafe { api.$function($($argument),*) })
    };
}

impl Cuda {
    /// The stream that memory is freed on. Like the context, it lasts as long as the process.
    fn freeing_stream(&self) -> Option<RawStream> {
        static STREAMS: Mutex<BTreeMap<usize, Option<RawStream>>> = Mutex::new(BTreeMap::new());
        let kind = StreamKind { priority: Priority::High, ..StreamKind::default() };
        *STREAMS.lock().entry(self.context).or_insert_with(|| self.create_stream(kind).ok())
    }
}

impl Driver for Cuda {
    fn node(&self) -> Option<&Arc<Node>> {
        self.node.as_ref()
    }

    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn uuid(&self) -> Option<[u8; 16]> {
        let (mut device, mut uuid) = (0, sys::CUuuid { bytes: [0; 16] });
        call!(self.cuDeviceGet(&mut device, self.identity.index as i32)).ok()?;
        call!(self.cuDeviceGetUuid_v2(&mut uuid, device)).ok()?;
        Some(bytemuck::cast(uuid.bytes))
    }

    fn has_sibling_in_use(&self) -> bool {
        let api = self.api;
        let is_in_use = |ordinal| {
            let (mut device, mut flags, mut is_active) = (0, 0, 0);
            // SAFETY: the outputs are live integers. On failure they stay 0.
            let _ = unsafe {
                api.cuDeviceGet(&mut device, ordinal).and_then(|()| {
                    api.cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active)
                })
            };
            is_active != 0
        };
        let mut count = 0;
        // SAFETY: the output is a live integer. On failure it stays 0.
        let _ = unsafe { api.cuDeviceGetCount(&mut count) };
        (0..count).filter(|ordinal| *ordinal as usize != self.identity.index).any(is_in_use)
    }

    fn adopt_thread(&self) {
        // SAFETY: our context is never released. On failure, each call sets it instead.
        let _ = unsafe { self.api.cuCtxSetCurrent(self.context as _) };
    }

    fn synchronize(&self) -> Result<()> {
        call!(self.cuCtxSynchronize())
    }

    fn while_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.enter(|_| {
            work();
            Ok(())
        })
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        let mut info = MemoryInfo::default();
        call!(self.cuMemGetInfo_v2(&mut info.free, &mut info.total)).map(|()| info)
    }

    fn alloc(&self, len: usize) -> Result<DeviceAddress> {
        let mut address = 0;
        call!(self.cuMemAlloc_v2(&mut address, len)).map(|()| DeviceAddress(address as usize))
    }

    unsafe fn free(&self, DeviceAddress(address): DeviceAddress) -> Result<()> {
        // `cuMemFree` waits for running kernels, and other threads' launches wait with it. That
        // could happen whenever a stream that we cannot see is busy. A free on a stream does not.
        match self.freeing_stream() {
            Some(stream) if call!(self.cuMemFreeAsync(address as u64, stream.0 as _)).is_ok() => {
                // The memory is given back when the stream is next waited for.
                call!(self.cuStreamSynchronize(stream.0 as _))
            }
            _ => call!(self.cuMemFree_v2(address as u64)),
        }
    }

    unsafe fn pin(&self, HostAddress(address): HostAddress, len: usize) -> Result<DeviceAddress> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        call!(self.cuMemHostRegister_v2(address as _, len, flags))?;
        let mut view = 0;
        call!(self.cuMemHostGetDevicePointer_v2(&mut view, address as _, 0))
            .inspect_err(|_| _ = call!(self.cuMemHostUnregister(address as _)))?;
        Ok(DeviceAddress(view as usize))
    }

    unsafe fn pin_read_only(&self, HostAddress(address): HostAddress, len: usize) -> Result<()> {
        call!(self.cuMemHostRegister_v2(address as _, len, sys::CU_MEMHOSTREGISTER_READ_ONLY))
    }

    unsafe fn unpin(&self, HostAddress(address): HostAddress) -> Result<()> {
        call!(self.cuMemHostUnregister(address as _))
    }

    fn locate(&self, address: usize, _len: usize) -> Result<Location> {
        // CUDA gives the whole reserved range of an allocation that has several mappings.
        locate(self.api, address)
    }

    fn allocation_id(&self, DeviceAddress(address): DeviceAddress) -> Result<u64> {
        let mut wanted = Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID;
        let mut id = 0u64;
        let mut output = (&raw mut id).cast();
        call!(self.cuPointerGetAttributes(1, &mut wanted, &mut output, address as u64)).map(|()| id)
    }

    fn create_stream(&self, kind: StreamKind) -> Result<RawStream> {
        let mut range = PriorityRange::default();
        call!(self.cuCtxGetStreamPriorityRange(&mut range.least, &mut range.greatest))?;
        let flags = match kind.synchronizes_with_default {
            true => sys::CUstream_flags_enum::CU_STREAM_DEFAULT,
            false => sys::CUstream_flags_enum::CU_STREAM_NON_BLOCKING,
        };
        let mut stream = null_mut();
        call!(self.cuStreamCreateWithPriority(&mut stream, flags.0, range.number(kind.priority)))?;
        Ok(RawStream(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        call!(self.cuStreamDestroy_v2(stream.0 as _))
    }

    unsafe fn owns_stream(&self, stream: RawStream) -> Result<bool> {
        let mut context = null_mut();
        call!(self.cuStreamGetCtx(stream.0 as _, &mut context))?;
        Ok(context as usize == self.context)
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        call!(self.cuStreamSynchronize(stream.0 as _))
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool> {
        unless(status::NOT_READY, call!(self.cuStreamQuery(stream.0 as _)))
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        let asked = call!(self.cuStreamIsCapturing(stream.0 as _, &mut status));
        Ok(!unless(status::CAPTURE_IMPLICIT, asked)? || status != none)
    }

    unsafe fn copy(&self, stream: RawStream, copy: RawCopy) -> Result<()> {
        let RawCopy { ends, len } = copy;
        let stream = stream.0 as _;
        match ends {
            Ends::ToDevice { to, from } => {
                call!(self.cuMemcpyHtoDAsync_v2(to.0 as _, from.0 as _, len, stream))
            }
            Ends::ToHost { to, from } => {
                call!(self.cuMemcpyDtoHAsync_v2(to.0 as _, from.0 as _, len, stream))
            }
            Ends::OnDevice { to, from } => {
                call!(self.cuMemcpyDtoDAsync_v2(to.0 as _, from.0 as _, len, stream))
            }
        }
    }

    unsafe fn fill(
        &self,
        stream: RawStream,
        DeviceAddress(address): DeviceAddress,
        pattern: [u8; 4],
        len: usize,
    ) -> Result<()> {
        let address = address as u64;
        let word = u32::from_ne_bytes(pattern);
        let stream = stream.0 as _;
        match single_byte(pattern) {
            Some(byte) => call!(self.cuMemsetD8Async(address, byte, len, stream)),
            None => call!(self.cuMemsetD32Async(address, word, len / 4, stream)),
        }
    }

    unsafe fn wait_word(&self, stream: RawStream, word: DeviceAddress, value: u64) -> Result<()> {
        let at_least = sys::CUstreamWaitValue_flags_enum::CU_STREAM_WAIT_VALUE_GEQ.0;
        call!(self.cuStreamWaitValue64_v2(stream.0 as _, word.0 as u64, value, at_least))
    }

    unsafe fn write_word(&self, stream: RawStream, word: DeviceAddress, value: u64) -> Result<()> {
        call!(self.cuStreamWriteValue64_v2(stream.0 as _, word.0 as u64, value, 0))
    }

    unsafe fn call_host(
        &self,
        stream: RawStream,
        function: HostFn,
        data: *mut c_void,
    ) -> Result<()> {
        call!(self.cuLaunchHostFunc(stream.0 as _, Some(function), data))
    }

    fn create_event(&self, kind: EventKind) -> Result<RawEvent> {
        // CUDA has no release scopes: each record releases to the system.
        let flags = u32::from(!kind.timed) * EventFlag::CU_EVENT_DISABLE_TIMING.0
            + u32::from(kind.blocking) * EventFlag::CU_EVENT_BLOCKING_SYNC.0;
        let mut event = null_mut();
        call!(self.cuEventCreate(&mut event, flags)).map(|()| RawEvent(event as usize))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call!(self.cuEventDestroy_v2(event.0 as _))
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        call!(self.cuEventRecord(event.0 as _, stream.0 as _))
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(self.cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        unless(status::NOT_READY, call!(self.cuEventQuery(event.0 as _)))
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        call!(self.cuEventSynchronize(event.0 as _))
    }

    unsafe fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Result<f32> {
        let mut ms = 0.0;
        call!(self.cuEventElapsedTime(&mut ms, start.0 as _, end.0 as _)).map(|()| ms)
    }

    fn kernel(&self, kernel: Kernel) -> Option<RawFunction> {
        let ptx = match kernel {
            Kernel::Copy => concat!(include_str!("../../kernels/copy.ptx"), "\0"),
            Kernel::Checksum => concat!(include_str!("../../kernels/checksum.ptx"), "\0"),
            Kernel::Cast => concat!(include_str!("../../kernels/cast.ptx"), "\0"),
            Kernel::Pack => concat!(include_str!("../../kernels/pack.ptx"), "\0"),
            Kernel::Unpack => concat!(include_str!("../../kernels/unpack.ptx"), "\0"),
        };
        load_kernel(self, kernel, ptx.as_bytes())
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<RawModule> {
        let mut module = null_mut();
        call!(self.cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
        Ok(RawModule(module as usize))
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        call!(self.cuModuleUnload(module.0 as _))
    }

    unsafe fn function(&self, module: RawModule, name: &CStr) -> Result<Option<RawFunction>> {
        let mut function = null_mut();
        let asked = call!(self.cuModuleGetFunction(&mut function, module.0 as _, name.as_ptr()));
        Ok(unless(status::NOT_FOUND, asked)?.then_some(RawFunction(function as usize)))
    }

    unsafe fn launch(
        &self,
        stream: RawStream,
        function: RawFunction,
        shape: Shape,
        arguments: &[u8],
    ) -> Result<()> {
        let Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes } = shape;
        let size = arguments.len();
        // CU_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END are casts, which bindgen skips.
        let mut extra = [1, arguments.as_ptr() as usize, 2, &raw const size as usize, 0];
        let extra = if size == 0 { null_mut() } else { extra.as_mut_ptr().cast() };
        let function = function.0 as _;
        let stream = stream.0 as _;
        call!(self.cuLaunchKernel(
            function,
            gx,
            gy,
            gz,
            bx,
            by,
            bz,
            shared_bytes,
            stream,
            null_mut(),
            extra
        ))
    }
}
