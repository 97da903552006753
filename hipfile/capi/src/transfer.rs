//! From a pointer and a handle to a request, and the blocking calls.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use hipfile_core::config::Config;
use hipfile_core::disk::{CachePolicy, File};
use hipfile_core::engine::Engine;
use hipfile_core::error::Direction;
use hipfile_core::memory::{Memory, Place, View};
use hipfile_core::request::{Item, Priority, Request};
use hipfile_core::runtime::{self, Location, Runtime, Survey};
use libc::ssize_t;
use parking_lot::Mutex;

use crate::abi::hipFileBoolConfigParameter_t::*;
use crate::abi::hipFileOpError_t::*;
use crate::abi::hipFileSizeTConfigParameter_t::hipFileParamPollthresholdSizeKB;
use crate::abi::*;
use crate::failure::{Failure, INVALID, Result, guard, require};
use crate::registry::{self, Inode, Registered};

/// The engine of each device that has been used, with the settings that it was opened with.
static ENGINES: Mutex<Vec<(Config, Arc<Engine>)>> = Mutex::new(Vec::new());

pub(crate) fn release_engines() {
    ENGINES.lock().clear();
}

/// The memory from a base pointer on.
#[derive(Clone)]
pub(crate) struct Buffer {
    pub(crate) base: usize,
    /// As registered, or else to the end of the allocation, as far as that has been followed.
    pub(crate) len: usize,
    pub(crate) place: Place,
    /// The GPU that has the memory, or for host memory the caller's current one.
    gpu: Option<(Runtime, usize)>,
    config: Config,
}

impl Buffer {
    /// An allocation that is made of several mappings is followed for `reach` bytes.
    pub(crate) fn at(base: usize, reach: usize) -> Result<Self> {
        static GPU: OnceLock<Option<(Runtime, Survey)>> = OnceLock::new();
        require(base != 0, hipFileInvalidValue)?;
        let (config, registered, takes_host) = {
            let state = registry::read()?;
            (
                state.settings.config()?,
                state.buffers.get(&base).copied(),
                state.settings.flag(hipFileParamPropertiesAllowSystemMemory),
            )
        };
        let gpu = GPU.get_or_init(|| runtime::survey(config.runtime)).as_ref();
        let found = gpu
            .map(|(runtime, survey)| {
                survey(base, reach).map(|(location, current)| (*runtime, location, current))
            })
            .transpose()?;
        let (place, end, gpu) = match found {
            Some((runtime, Location::Device { index, end, managed }, _)) => {
                (if managed { Place::Managed } else { Place::Device }, end, Some((runtime, index)))
            }
            _ => (
                Place::Host,
                isize::MAX as usize,
                found.map(|(runtime, _, current)| (runtime, current)),
            ),
        };
        require(place != Place::Host || takes_host, hipFileHipMemoryTypeInvalid)?;
        let room = end.saturating_sub(base);
        Ok(Self { base, len: registered.map_or(room, |len| len.min(room)), place, gpu, config })
    }

    pub(crate) fn has_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// The runtime and index of the device whose engine serves it. Host memory needs a GPU's engine
    /// only to be ordered on one of its streams.
    pub(crate) fn device(&self, on_stream: bool) -> (Runtime, usize) {
        self.gpu.filter(|_| on_stream || self.place != Place::Host).unwrap_or((Runtime::Host, 0))
    }

    /// The engine of that [`device`](Self::device).
    pub(crate) fn engine(&self, on_stream: bool) -> Result<Arc<Engine>> {
        let (runtime, index) = self.device(on_stream);
        let config = Config { runtime: Some(runtime), index, ..self.config.clone() };
        let mut engines = ENGINES.lock();
        if let Some((_, engine)) = engines.iter().find(|(known, _)| *known == config) {
            return Ok(Arc::clone(engine));
        }
        let engine = Engine::shared(&config)?;
        engines.retain(|(known, _)| (known.runtime, known.index) != (config.runtime, index));
        engines.push((config, Arc::clone(&engine)));
        Ok(engine)
    }

    /// Sets up staging for transfers of `len` bytes. If that fails, a transfer will say why.
    pub(crate) fn prepare(&self, len: usize) {
        if let (Place::Device | Place::Managed, Ok(engine)) = (self.place, self.engine(false)) {
            // SAFETY: only the size is looked at.
            let memory = unsafe { Memory::borrowed(engine.gpu(), self.base, len, self.place) };
            let _ = engine.prepare(View::new(&engine, &memory));
            engine.load_copy_kernel();
        }
    }

    /// The address of `size` bytes at `offset`, if they are inside.
    pub(crate) fn address(&self, offset: hoff_t, size: usize) -> Result<usize> {
        let offset = usize::try_from(offset).map_err(|_| Failure::Errno(libc::EINVAL))?;
        if offset < self.len && size <= self.len - offset {
            Ok(self.base + offset)
        } else {
            Err(INVALID)
        }
    }
}

/// One checked range of a file and a buffer.
pub(crate) struct Range {
    file: Arc<File>,
    pub(crate) inode: Inode,
    policy: CachePolicy,
    pub(crate) buffer: Buffer,
    pub(crate) offset: u64,
    pub(crate) address: usize,
    pub(crate) size: usize,
}

impl Range {
    pub(crate) fn new(
        fh: hipFileHandle_t,
        base: *const c_void,
        size: usize,
        file_offset: hoff_t,
        buffer_offset: hoff_t,
    ) -> Result<Self> {
        let state = registry::read()?;
        if state.use_count == 0 {
            return Err(Failure::Errno(libc::EINVAL));
        }
        let Registered { file, inode, .. } = state
            .files
            .get(&(fh as usize))
            .cloned()
            .ok_or(Failure::Code(hipFileHandleNotRegistered))?;
        let bypass = file.opened_direct() || state.settings.flag(hipFileParamForceOdirectMode);
        drop(state);
        let reach = usize::try_from(buffer_offset).unwrap_or(0).saturating_add(size.max(1));
        let buffer = Buffer::at(base as usize, reach)?;
        let policy = if bypass { CachePolicy::Bypass } else { CachePolicy::Auto };
        let offset = u64::try_from(file_offset).map_err(|_| Failure::Errno(libc::EINVAL))?;
        Ok(Self {
            address: buffer.address(buffer_offset, size)?,
            file,
            inode,
            policy,
            buffer,
            offset,
            size,
        })
    }

    /// # Safety
    /// The buffer stays valid until whatever `then` starts has ended.
    unsafe fn with_item<T>(
        &self,
        engine: &Arc<Engine>,
        then: impl FnOnce(Item<'_>) -> hipfile_core::error::Result<T>,
    ) -> Result<T> {
        // SAFETY: the runtime has said where the memory is, and the caller keeps it.
        let memory =
            unsafe { Memory::borrowed(engine.gpu(), self.address, self.size, self.buffer.place) };
        Ok(then(self.item(View::new(engine, &memory)))?)
    }

    /// The range as the engine takes it. `view` is of its bytes in the buffer.
    pub(crate) fn item<'a>(&'a self, view: View<'a>) -> Item<'a> {
        Item {
            file: &self.file,
            policy: self.policy,
            offset: self.offset,
            view,
            rows: None,
            exact: false,
        }
    }

    /// # Safety
    /// The buffer stays valid until the request has ended.
    pub(crate) unsafe fn request(
        &self,
        engine: &Arc<Engine>,
        direction: Direction,
    ) -> Result<Request> {
        // SAFETY: passed on from the caller.
        unsafe { self.with_item(engine, |item| Request::single(direction, item, Priority::Normal)) }
    }

    /// # Safety
    /// The buffer stays valid during the call.
    pub(crate) unsafe fn run(&self, direction: Direction) -> Result<usize> {
        let polls = registry::read().map(|state| {
            state.settings.flag(hipFileParamPropertiesUsePollMode)
                && self.size >> 10 <= state.settings.number(hipFileParamPollthresholdSizeKB)
        })?;
        let engine = self.buffer.engine(false)?;
        let run = |item: Item<'_>| {
            if !polls {
                return engine.run_one(direction, item, Priority::Normal);
            }
            let handle = engine.spawn(Request::single(direction, item, Priority::High)?)?;
            while handle.completion().outcome().is_none() {
                std::thread::yield_now();
            }
            handle.completion().wait().total()
        };
        // SAFETY: passed on from the caller, and `run` waits.
        unsafe { self.with_item(&engine, run) }
    }
}

fn blocking(direction: Direction, range: impl FnOnce() -> Result<Range>) -> ssize_t {
    // SAFETY: the C caller keeps its buffer during its call.
    match guard(|| unsafe { range()?.run(direction) }) {
        Ok(count) => count as ssize_t,
        Err(failure) => {
            if let Failure::Errno(errno) = failure {
                // SAFETY: the address is this thread's own.
                unsafe { *libc::__errno_location() = errno };
            }
            failure.negated()
        }
    }
}

/// Reads into device or host memory. Returns the bytes read, which are fewer only at the end of
/// the file; or -1 with `errno` set; or a negated `hipFileOpError_t`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileRead(
    fh: hipFileHandle_t,
    buffer_base: *mut c_void,
    size: usize,
    file_offset: hoff_t,
    buffer_offset: hoff_t,
) -> ssize_t {
    blocking(Direction::Read, || Range::new(fh, buffer_base, size, file_offset, buffer_offset))
}

/// Writes from device or host memory. Returns `size`, or an error as `hipFileRead` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileWrite(
    fh: hipFileHandle_t,
    buffer_base: *const c_void,
    size: usize,
    file_offset: hoff_t,
    buffer_offset: hoff_t,
) -> ssize_t {
    blocking(Direction::Write, || Range::new(fh, buffer_base, size, file_offset, buffer_offset))
}
