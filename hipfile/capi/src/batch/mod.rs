//! Batches. The entries of one submission are merged into a few background requests, and each is
//! reported, with a result of its own, when its request ends.

mod group;

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_uint;
use std::sync::Arc;
use std::time::Duration;

use hipfile::{BatchResults, Completion, Direction};
use libc::timespec;
use parking_lot::{Condvar, Mutex};

use self::group::{Entry, Group, Started};
use crate::abi::hipFileOpError_t::*;
use crate::abi::hipFileSizeTConfigParameter_t::hipFileParamPropertiesIOBatchsize;
use crate::abi::hipFileStatus_t::*;
use crate::abi::*;
use crate::failure::{Failure, INVALID, Result, counted_status, require, status};
use crate::registry;
use crate::stats::Call;
use crate::transfer::Range;

/// An entry that has ended.
struct Ended {
    cookie: usize,
    result: Result<usize>,
}

#[derive(Default)]
struct Entries {
    /// How many have been submitted and not reported.
    count: usize,
    /// Each unfinished group by a number of its own, with its completion once it has started.
    running: BTreeMap<usize, Option<Arc<Completion<BatchResults>>>>,
    /// Those that have ended and have not been reported.
    ended: VecDeque<Ended>,
}

/// Workers take its lock, so that is never held across a call that starts or cancels work.
struct Batch {
    capacity: usize,
    entries: Mutex<Entries>,
    some_ended: Condvar,
}

static BATCHES: Mutex<BTreeMap<usize, Arc<Batch>>> = Mutex::new(BTreeMap::new());

fn find(handle: hipFileBatchHandle_t) -> Result<Arc<Batch>> {
    BATCHES.lock().get(&(handle as usize)).cloned().ok_or(INVALID)
}

/// The result of each of a finished request's `count` entries.
fn results_of(completion: &Completion<BatchResults>, count: usize) -> Vec<Result<usize>> {
    match completion.try_wait() {
        Some(Ok(results)) => results.iter().map(|result| Ok(result?)).collect(),
        Some(Err(error)) => vec![Err(error.into()); count],
        None => vec![Err(Failure::Code(hipFileInternalError)); count],
    }
}

impl Batch {
    /// Ends a group, with one result for each of its entries.
    fn end(&self, number: usize, started: Vec<Started>, results: Vec<Result<usize>>) {
        let mut entries = self.entries.lock();
        entries.running.remove(&number);
        for (Started { cookie, meter }, result) in started.into_iter().zip(results) {
            entries.ended.push_back(Ended { cookie, result: meter.end(result) });
        }
        self.some_ended.notify_all();
    }

    /// # Safety
    /// The buffers stay valid until their entries have ended.
    unsafe fn start(self: &Arc<Self>, number: usize, group: &Group) {
        let started = group.begin();
        let count = started.len();
        // SAFETY: the entries end only when this request has.
        let completion = match unsafe { group.spawn() } {
            Ok(completion) => Arc::new(completion),
            Err(failure) => return self.end(number, started, vec![Err(failure); count]),
        };
        self.entries.lock().running.insert(number, Some(Arc::clone(&completion)));
        let batch = Arc::clone(self);
        let finished = Arc::clone(&completion);
        completion.on_finish(move || batch.end(number, started, results_of(&finished, count)));
    }

    fn cancel(&self) {
        let mut entries = self.entries.lock();
        let numbers: Vec<_> = entries.running.keys().copied().collect();
        let started: Vec<_> = entries.running.values_mut().filter_map(Option::take).collect();
        drop(entries);
        started.iter().for_each(|completion| completion.cancel());
        self.some_ended.wait_while(&mut self.entries.lock(), |entries| {
            numbers.iter().any(|number| entries.running.contains_key(number))
        });
    }
}

fn check(entry: &hipFileIOParams_t) -> Result<Entry> {
    require(entry.mode == hipFileBatchMode_t::hipFileBatch as AnyBatchMode, hipFileInvalidValue)?;
    let direction =
        *[Direction::Read, Direction::Write].get(entry.opcode as usize).ok_or(INVALID)?;
    // SAFETY: the mode says which member it is.
    let part = unsafe { entry.u.batch };
    let range =
        Range::new(entry.fh, part.devPtr_base, part.size, part.file_offset, part.devPtr_offset)?;
    Ok(Entry { direction, range, cookie: entry.cookie as usize })
}

fn event(Ended { cookie, result }: Ended) -> hipFileIOEvents_t {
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
    counted_status(Call::BatchSetUp, || {
        let capacity = max_nr as usize;
        let most = registry::read()?.settings.number(hipFileParamPropertiesIOBatchsize);
        require(!batch_idp.is_null() && (1..=most).contains(&capacity), hipFileInvalidValue)?;
        let handle = registry::new_handle();
        BATCHES.lock().insert(
            handle,
            Arc::new(Batch { capacity, entries: Mutex::default(), some_ended: Condvar::new() }),
        );
        // SAFETY: the caller passes a writable handle.
        unsafe { batch_idp.write(handle as hipFileBatchHandle_t) };
        Ok(())
    })
}

/// Starts all `nr` entries, or none. They are copied, and their buffers must outlive them.
/// The reads are merged into one request and the writes into another, so entries end in groups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileBatchIOSubmit(
    batch_idp: hipFileBatchHandle_t,
    nr: c_uint,
    iocbp: *mut hipFileIOParams_t,
    _flags: c_uint,
) -> hipFileError_t {
    counted_status(Call::BatchSubmit, || {
        let batch = find(batch_idp)?;
        require(nr > 0 && !iocbp.is_null(), hipFileInvalidValue)?;
        require(nr as usize <= batch.capacity, hipFileBatchFull)?;
        // SAFETY: the caller passes `nr` entries.
        let given = unsafe { std::slice::from_raw_parts(iocbp, nr as usize) };
        let checked = given.iter().map(check).collect::<Result<Vec<_>>>()?;
        let groups = group::merge(checked);
        let numbers: Vec<_> = groups.iter().map(|_| registry::new_handle()).collect();

        let mut entries = batch.entries.lock();
        require(entries.count + given.len() <= batch.capacity, hipFileBatchFull)?;
        entries.count += given.len();
        entries.running.extend(numbers.iter().map(|number| (*number, None)));
        drop(entries);
        for (number, group) in numbers.into_iter().zip(&groups) {
            // SAFETY: the caller keeps the buffers.
            unsafe { batch.start(number, group) };
        }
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
        let batch = find(batch_idp)?;
        // SAFETY: the caller passes a writable count, or null.
        let nr = unsafe { nr.as_mut() }.ok_or(INVALID)?;
        // SAFETY: the caller passes a time, or null.
        let timeout = unsafe { timeout.as_ref() };
        let is_time =
            |time: &timespec| time.tv_sec >= 0 && (0..1_000_000_000).contains(&time.tv_nsec);
        require(
            !iocbp.is_null() && *nr > 0 && min_nr <= *nr && timeout.is_none_or(is_time),
            hipFileInvalidValue,
        )?;
        let timeout = timeout
            .map_or(Duration::MAX, |time| Duration::new(time.tv_sec as u64, time.tv_nsec as u32));

        let mut entries = batch.entries.lock();
        batch.some_ended.wait_while_for(
            &mut entries,
            |entries| entries.ended.len() < min_nr as usize && !entries.running.is_empty(),
            timeout,
        );
        let count = entries.ended.len().min(*nr as usize);
        for (index, ended) in entries.ended.drain(..count).enumerate() {
            // SAFETY: the caller passes an array of `*nr` events.
            unsafe { iocbp.add(index).write(event(ended)) };
        }
        entries.count -= count;
        *nr = count as c_uint;
        Ok(())
    })
}

/// Stops each entry at its next piece, and waits until none is running. A canceled entry may have
/// moved some of its bytes.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileBatchIOCancel(batch_idp: hipFileBatchHandle_t) -> hipFileError_t {
    counted_status(Call::BatchCancel, || find(batch_idp).map(|batch| batch.cancel()))
}

/// Cancels a batch, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileBatchIODestroy(batch_idp: hipFileBatchHandle_t) {
    counted_status(Call::BatchDestroy, || {
        let batch = BATCHES.lock().remove(&(batch_idp as usize));
        batch.map(|batch| batch.cancel()).ok_or(INVALID)
    });
}
