//! Batches. Each entry is a background request, and is reported as soon as it ends.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_uint;
use std::sync::Arc;
use std::time::Duration;

use hipfile_core::engine::Handle;
use hipfile_core::error::Direction;
use libc::timespec;
use parking_lot::{Condvar, Mutex};

use crate::abi::hipFileOpError_t::*;
use crate::abi::hipFileSizeTConfigParameter_t::hipFileParamPropertiesIOBatchsize;
use crate::abi::hipFileStatus_t::*;
use crate::abi::*;
use crate::failure::{Failure, INVALID, Result, guard, require, status};
use crate::registry;
use crate::transfer::Range;

#[derive(Default)]
struct Entries {
    /// Each unfinished entry by a number of its own, with its handle once it has been started.
    running: BTreeMap<usize, Option<Handle>>,
    /// The cookie and result of each that has ended and has not been reported.
    ended: VecDeque<(usize, Result<usize>)>,
}

/// Workers take its lock, so that is never held across a call to the engine.
struct Batch {
    capacity: usize,
    entries: Mutex<Entries>,
    one_ended: Condvar,
}

static BATCHES: Mutex<BTreeMap<usize, Arc<Batch>>> = Mutex::new(BTreeMap::new());

fn find(handle: hipFileBatchHandle_t) -> Result<Arc<Batch>> {
    BATCHES.lock().get(&(handle as usize)).cloned().ok_or(INVALID)
}

impl Batch {
    fn end(&self, number: usize, cookie: usize, result: Result<usize>) {
        let mut entries = self.entries.lock();
        entries.running.remove(&number);
        entries.ended.push_back((cookie, result));
        self.one_ended.notify_all();
    }

    /// # Safety
    /// The buffer stays valid until the entry has ended.
    unsafe fn start(
        self: &Arc<Self>,
        number: usize,
        (direction, range, cookie): (Direction, Range, usize),
    ) {
        let spawn = || {
            let engine = range.buffer.engine(false)?;
            // SAFETY: passed on from the caller.
            Ok(engine.spawn(unsafe { range.request(&engine, direction) }?)?)
        };
        match spawn() {
            Err(failure) => self.end(number, cookie, Err(failure)),
            Ok(handle) => {
                let (batch, completion) = (Arc::clone(self), Arc::clone(handle.completion()));
                self.entries.lock().running.insert(number, Some(handle));
                Arc::clone(&completion).then(move || {
                    batch.end(number, cookie, completion.wait().total().map_err(Into::into))
                });
            }
        }
    }

    fn cancel(&self) {
        let (numbers, handles): (Vec<_>, Vec<_>) = self
            .entries
            .lock()
            .running
            .iter_mut()
            .map(|(number, handle)| (*number, handle.take()))
            .unzip();
        handles.iter().flatten().for_each(Handle::cancel);
        self.one_ended.wait_while(&mut self.entries.lock(), |entries| {
            numbers.iter().any(|number| entries.running.contains_key(number))
        });
    }
}

fn check(entry: &hipFileIOParams_t) -> Result<(Direction, Range, usize)> {
    require(entry.mode == hipFileBatchMode_t::hipFileBatch as AnyBatchMode, hipFileInvalidValue)?;
    let direction =
        *[Direction::Read, Direction::Write].get(entry.opcode as usize).ok_or(INVALID)?;
    // SAFETY: the mode says which member it is.
    let part = unsafe { entry.u.batch };
    Ok((
        direction,
        Range::new(entry.fh, part.devPtr_base, part.size, part.file_offset, part.devPtr_offset)?,
        entry.cookie as usize,
    ))
}

fn event((cookie, result): (usize, Result<usize>)) -> hipFileIOEvents_t {
    let (status, ret) = match result {
        Ok(count) => (hipFileComplete, count as isize),
        Err(Failure::Errno(libc::ECANCELED)) => (hipFileCanceled, 0),
        Err(Failure::Errno(errno)) => (hipFileFailed, -errno as isize),
        Err(failure) => (hipFileFailed, failure.negated()),
    };
    hipFileIOEvents_t { cookie: cookie as _, status, ret: ret as usize }
}

/// Makes a batch that holds up to `max_nr` unreported entries: at most 128, unless
/// `hipFileParamPropertiesIOBatchsize` has been raised.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileBatchIOSetUp(
    batch_idp: *mut hipFileBatchHandle_t,
    max_nr: c_uint,
) -> hipFileError_t {
    status(|| {
        let (capacity, most) =
            (max_nr as usize, registry::read()?.settings.number(hipFileParamPropertiesIOBatchsize));
        require(!batch_idp.is_null() && (1..=most).contains(&capacity), hipFileInvalidValue)?;
        let handle = registry::new_handle();
        BATCHES.lock().insert(
            handle,
            Arc::new(Batch { capacity, entries: Mutex::default(), one_ended: Condvar::new() }),
        );
        // SAFETY: the caller passes a writable handle.
        unsafe { batch_idp.write(handle as hipFileBatchHandle_t) };
        Ok(())
    })
}

/// Starts all `nr` entries, or none. They are copied, and their buffers must outlive them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileBatchIOSubmit(
    batch_idp: hipFileBatchHandle_t,
    nr: c_uint,
    iocbp: *mut hipFileIOParams_t,
    _flags: c_uint,
) -> hipFileError_t {
    status(|| {
        let batch = find(batch_idp)?;
        require(nr > 0 && !iocbp.is_null(), hipFileInvalidValue)?;
        require(nr as usize <= batch.capacity, hipFileBatchFull)?;
        // SAFETY: the caller passes `nr` entries.
        let given = unsafe { std::slice::from_raw_parts(iocbp, nr as usize) };
        let checked = given
            .iter()
            .map(|entry| Ok((registry::new_handle(), check(entry)?)))
            .collect::<Result<Vec<_>>>()?;

        let mut entries = batch.entries.lock();
        require(
            entries.running.len() + entries.ended.len() + checked.len() <= batch.capacity,
            hipFileBatchFull,
        )?;
        entries.running.extend(checked.iter().map(|(number, _)| (*number, None)));
        drop(entries);
        // SAFETY: the caller keeps the buffers.
        checked.into_iter().for_each(|(number, entry)| unsafe { batch.start(number, entry) });
        Ok(())
    })
}

/// Waits until `min_nr` entries have ended, or all that there are, or `timeout` has passed; null
/// is no limit. Then reports up to `*nr` of them, once each, and sets `*nr` to their count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileBatchIOGetStatus(
    batch_idp: hipFileBatchHandle_t,
    min_nr: c_uint,
    nr: *mut c_uint,
    iocbp: *mut hipFileIOEvents_t,
    timeout: *mut timespec,
) -> hipFileError_t {
    status(|| {
        // SAFETY: the caller passes a count and a time, or null.
        let (batch, nr, timeout) =
            unsafe { (find(batch_idp)?, nr.as_mut().ok_or(INVALID)?, timeout.as_ref()) };
        let is_time =
            |time: &timespec| time.tv_sec >= 0 && (0..1_000_000_000).contains(&time.tv_nsec);
        require(
            !iocbp.is_null() && *nr > 0 && min_nr <= *nr && timeout.is_none_or(is_time),
            hipFileInvalidValue,
        )?;
        let timeout = timeout
            .map_or(Duration::MAX, |time| Duration::new(time.tv_sec as u64, time.tv_nsec as u32));

        let mut entries = batch.entries.lock();
        batch.one_ended.wait_while_for(
            &mut entries,
            |entries| entries.ended.len() < min_nr as usize && !entries.running.is_empty(),
            timeout,
        );
        let count = entries.ended.len().min(*nr as usize);
        for (index, ended) in entries.ended.drain(..count).enumerate() {
            // SAFETY: the caller passes room for `*nr` events.
            unsafe { iocbp.add(index).write(event(ended)) };
        }
        *nr = count as c_uint;
        Ok(())
    })
}

/// Stops each entry at its next piece, and waits until none is running. A canceled entry may have
/// moved some of its bytes.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileBatchIOCancel(batch_idp: hipFileBatchHandle_t) -> hipFileError_t {
    status(|| find(batch_idp).map(|batch| batch.cancel()))
}

/// Cancels a batch, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileBatchIODestroy(batch_idp: hipFileBatchHandle_t) {
    let _ = guard(|| {
        let batch = BATCHES.lock().remove(&(batch_idp as usize));
        batch.map(|batch| batch.cancel()).ok_or(INVALID)
    });
}
