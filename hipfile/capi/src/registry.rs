//! The driver's state: its use count, and the files and buffers registered with it.
//!
//! A handle is a number that is never used twice, so a stale one is an error and not a crash. The
//! lock is never held across a transfer.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::os::fd::FromRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use hipfile::RegisteredFile;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::abi::hipFileOpError_t::*;
use crate::abi::hipFileSizeTConfigParameter_t::hipFileParamPropertiesMaxDevicePinnedMemSizeKB;
use crate::abi::*;
use crate::buffer::Buffer;
use crate::failure::{Failure, INVALID, Result, counted_status, guard, require, status};
use crate::settings::Settings;
use crate::stats::{self, Call};

/// Which file a descriptor is open on. Two handles can share one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Inode {
    device: u64,
    number: u64,
}

/// A registered file.
#[derive(Clone)]
pub(crate) struct Registered {
    /// The caller's descriptor, of which `file` has a duplicate.
    fd: c_int,
    pub(crate) file: RegisteredFile,
    pub(crate) inode: Inode,
}

#[derive(Clone, Copy)]
struct RegisteredBuffer {
    len: usize,
    gpu_index: Option<usize>,
}

/// The registered buffers. Their total is kept up to date, so that no call has to add them all up.
#[derive(Default)]
pub(crate) struct Buffers {
    by_base: HashMap<usize, RegisteredBuffer>,
    total_bytes: u128,
}

impl Buffers {
    /// The length that the buffer at `base` was registered with.
    pub(crate) fn len_at(&self, base: usize) -> Option<usize> {
        self.by_base.get(&base).map(|buffer| buffer.len)
    }

    fn insert(&mut self, base: usize, buffer: RegisteredBuffer, most_kib: usize) -> Result<()> {
        let total_bytes = self.total_bytes + buffer.len as u128;
        require(total_bytes >> 10 <= most_kib as u128, hipFileGPUMemoryPinningFailed)?;
        require(self.len_at(base).is_none(), hipFileMemoryAlreadyRegistered)?;
        self.by_base.insert(base, buffer);
        self.total_bytes = total_bytes;
        Ok(())
    }

    fn remove(&mut self, base: usize) -> Option<RegisteredBuffer> {
        self.by_base.remove(&base).inspect(|buffer| self.total_bytes -= buffer.len as u128)
    }
}

pub(crate) struct State {
    pub(crate) use_count: i64,
    pub(crate) settings: Settings,
    /// Each file, by its handle.
    pub(crate) files: HashMap<usize, Registered>,
    pub(crate) buffers: Buffers,
}

static STATE: LazyLock<Result<RwLock<State>>> = LazyLock::new(|| {
    Ok(RwLock::new(State {
        use_count: 0,
        settings: Settings::new()?,
        files: HashMap::new(),
        buffers: Buffers::default(),
    }))
});

pub(crate) fn read() -> Result<RwLockReadGuard<'static, State>> {
    STATE.as_ref().map(RwLock::read).map_err(|failure| *failure)
}

pub(crate) fn write() -> Result<RwLockWriteGuard<'static, State>> {
    STATE.as_ref().map(RwLock::write).map_err(|failure| *failure)
}

/// The state, with the driver opened if it was closed.
pub(crate) fn opened() -> Result<RwLockWriteGuard<'static, State>> {
    let mut state = write()?;
    state.use_count = state.use_count.max(1);
    Ok(state)
}

pub(crate) fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Ordering::Relaxed)
}

/// Adds one to the use count. This needs no GPU.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileDriverOpen() -> hipFileError_t {
    status(|| write().map(|mut state| state.use_count += 1))
}

/// Takes one from the use count. At zero, all files and buffers are deregistered, and our own memory
/// is released.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileDriverClose() -> hipFileError_t {
    status(|| {
        let mut state = write()?;
        require(state.use_count > 0, hipFileDriverNotInitialized)?;
        state.use_count -= 1;
        if state.use_count == 0 {
            state.files.clear();
            state.buffers = Buffers::default();
            drop(state);
            crate::devices::close_all(crate::stream::is_any_registered());
        }
        Ok(())
    })
}

/// Gives the use count.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileUseCount() -> i64 {
    guard(|| Ok(read()?.use_count)).unwrap_or(0)
}

/// Registers a descriptor, with or without `O_DIRECT`. It is duplicated, and stays the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileHandleRegister(
    fh: *mut hipFileHandle_t,
    descr: *mut hipFileDescr_t,
) -> hipFileError_t {
    counted_status(Call::HandleRegister, || {
        // SAFETY: the caller passes a description or null.
        let descr = unsafe { descr.as_ref() }.filter(|_| !fh.is_null()).ok_or(INVALID)?;
        require(
            descr.r#type == hipFileFileHandleType_t::hipFileHandleTypeOpaqueFD as AnyHandleType,
            hipFileIONotSupported,
        )?;
        // SAFETY: the type says which member it is.
        let fd = unsafe { descr.handle.fd };
        // SAFETY: any number can be duplicated, or refused.
        let duplicate = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
        if duplicate < 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        // SAFETY: the duplicate is new, and ours alone.
        let duplicate = unsafe { std::fs::File::from_raw_fd(duplicate) };
        let metadata = duplicate.metadata()?;
        let inode = Inode { device: metadata.dev(), number: metadata.ino() };
        let file = RegisteredFile::from_fd(duplicate)?;

        let mut state = opened()?;
        require(state.files.values().all(|known| known.fd != fd), hipFileHandleAlreadyRegistered)?;
        let handle = new_handle();
        state.files.insert(handle, Registered { fd, file, inode });
        // SAFETY: the caller passes a writable handle.
        unsafe { fh.write(handle as hipFileHandle_t) };
        Ok(())
    })
}

/// Deregisters a file. Transfers in flight go on to their end.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileHandleDeregister(fh: hipFileHandle_t) {
    let remove = || write()?.files.remove(&(fh as usize)).map(drop).ok_or(INVALID);
    counted_status(Call::HandleDeregister, remove);
}

/// Registers a buffer, and sets up what transfers of its size need. This is optional.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileBufRegister(
    buffer_base: *const c_void,
    length: usize,
    _flags: c_int,
) -> hipFileError_t {
    counted_status(Call::BufRegister, || {
        let base = buffer_base as usize;
        let known = opened()?.buffers.len_at(base).is_some();
        require(!known, hipFileMemoryAlreadyRegistered)?;
        let buffer = Buffer::at(base, 0..length)?;
        let result = register(&buffer, length);
        stats::note_registration(buffer.gpu_index(), length, &result);
        result
    })
}

fn register(buffer: &Buffer, len: usize) -> Result<()> {
    require(len <= buffer.len, hipFileHipPointerRangeError)?;
    let mut state = write()?;
    let most_kib = state.settings.number(hipFileParamPropertiesMaxDevicePinnedMemSizeKB);
    let registered = RegisteredBuffer { len, gpu_index: buffer.gpu_index() };
    state.buffers.insert(buffer.base, registered, most_kib)?;
    drop(state);
    buffer.prepare(len);
    Ok(())
}

/// Deregisters a buffer.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileBufDeregister(buffer_base: *const c_void) -> hipFileError_t {
    counted_status(Call::BufDeregister, || {
        let mut state = write()?;
        require(state.use_count > 0, hipFileDriverClosing)?;
        let removed = state.buffers.remove(buffer_base as usize);
        drop(state);
        let buffer = removed.ok_or(Failure::Code(hipFileMemoryNotRegistered))?;
        stats::note_deregistration(buffer.gpu_index);
        Ok(())
    })
}
