//! A worker's job: moves one piece between its files and host memory, and records what failed.
#![allow(unsafe_code)]

use super::ordered::late::Late;
use super::transfer::Transfer;
use crate::base::error::{Direction, Error};
use crate::base::thread;
use crate::plan::pieces::Extent;
use crate::plan::request::Store;
use crate::plan::score::Backend;
use crate::store::file::{self, CachePolicy, Spare, Stopped};

/// With fewer separate reads than this, a piece is large reads, which need no deep queue.
const MANY_RUNS: usize = 8;

/// With this many, they are so small that a descriptor of the worker's own pays.
const SPARE_RUNS: usize = 64;

/// How many of a piece's reads are looked up in the page cache, to speak for all of them.
const SAMPLES: usize = 4;

/// Where a piece's bytes are in host memory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Host {
    /// In staging memory that starts at this address.
    Staged(usize),
    /// In the request's own buffers.
    InPlace,
}

impl Host {
    fn address(self, extent: &Extent) -> usize {
        match self {
            Self::Staged(base) => base + extent.staged_at as usize,
            Self::InPlace => extent.address,
        }
    }
}

/// Moves the extents that still count. This never panics, and every failure is in the tally.
///
/// # Safety
/// Staging memory is the caller's alone for now, and holds the whole piece.
pub(super) unsafe fn run(transfer: &Transfer, extents: &[Extent], host: Host) {
    let work = |moved: &mut usize| {
        transfer.begin();
        if let Some(cause) = transfer.stopped() {
            return transfer.fail_all(extents, cause);
        }
        let joins = |a: &Extent, b: &Extent| {
            (a.store, a.offset + u64::from(a.len)) == (b.store, b.offset)
                && host.address(a) + a.len as usize == host.address(b)
                && transfer.wanted(a) == a.len as usize
        };
        let mut runs: Vec<_> = extents.chunk_by(joins).collect();
        if transfer.direction() == Direction::Read && runs.len() >= MANY_RUNS {
            // SAFETY: passed on from the caller.
            *moved += unsafe { read_cold_runs(transfer, &mut runs, host) };
        }
        let spare = match runs
            .get(runs.len() / 2)
            .map(|run| &transfer.request.stores[run[0].store as usize])
        {
            Some(Store::File(access))
                if runs.len() >= SPARE_RUNS && transfer.direction() == Direction::Read =>
            {
                Some(Spare::take(&access.file))
            }
            _ => None,
        };
        for neighbours in runs {
            // SAFETY: passed on from the caller.
            *moved += unsafe { run_together(transfer, neighbours, host, spare.as_ref()) };
        }
    };
    let backend = if matches!(host, Host::InPlace) { Backend::InPlace } else { Backend::Staged };
    let measured = || {
        let _span = tracing::trace_span!(parent: &transfer.span, "piece", %backend, extents = extents.len()).entered();
        match transfer.request.stores[..] {
            [Store::Pageable] => work(&mut 0),
            _ => transfer.engine().counters.measure(backend, transfer.direction(), work),
        }
    };
    if let Err(panic) = thread::contain(measured) {
        transfer.fail_all(extents, &panic);
    }
}

/// The bytes of neighbouring extents that still count.
fn wanted(transfer: &Transfer, run: &[Extent]) -> usize {
    let ([first, ..], [.., last]) = (run, run) else { return 0 };
    (last.offset - first.offset) as usize + transfer.wanted(last)
}

/// If the disk must serve these runs, keeps many in flight, and takes those that were read off the
/// list. Cached ones are faster by `pread`. Returns the bytes read.
unsafe fn read_cold_runs(transfer: &Transfer, runs: &mut Vec<&[Extent]>, host: Host) -> usize {
    let access = |run: &[Extent]| match &transfer.request.stores[run[0].store as usize] {
        Store::File(access) if access.file.disk.allows_short_cuts() => Some(access),
        _ => None,
    };
    let is_cached = |run: &&[Extent]| {
        let range = run[0].offset..run[0].offset + u64::from(run[0].len);
        access(run)
            .is_none_or(|access| access.policy != CachePolicy::Bypass && access.is_cached(range))
    };
    let cached =
        (0..SAMPLES).map(|sample| runs[sample * runs.len() / SAMPLES]).filter(is_cached).count();
    if cached == SAMPLES {
        return 0;
    }
    let lens: Vec<_> = runs.iter().map(|run| wanted(transfer, run)).collect();
    let describe = |(run, len): (&&[Extent], &usize)| {
        Some(access(run)?.scattered(run[0].offset, host.address(&run[0]), *len, cached == 0))
    };
    let Some(mut reads) = runs.iter().zip(&lens).map(describe).collect::<Option<Vec<_>>>() else {
        return 0;
    };
    // SAFETY: as in `run_together`.
    unsafe { file::read_scattered(&mut reads) };
    let mut undone = reads.iter().map(|read| !read.done);
    runs.retain(|_| undone.next().unwrap_or(true));
    reads.iter().zip(lens).filter(|(read, _)| read.done).map(|(_, len)| len).sum()
}

/// Moves neighbours in one call. Returns the bytes moved.
unsafe fn run_together(
    transfer: &Transfer,
    extents: &[Extent],
    host: Host,
    spare: Option<&Spare<'_>>,
) -> usize {
    let first = &extents[0];
    let (address, len, direction) =
        (host.address(first), wanted(transfer, extents), transfer.direction());
    let (further, higher) = transfer.late().map_or((0, 0), Late::shift);
    let (offset, address) = (
        first.offset.wrapping_add(further),
        if matches!(host, Host::InPlace) { address.wrapping_add(higher) } else { address },
    );
    let result = match &transfer.request.stores[first.store as usize] {
        _ if len == 0 => Ok(0),
        // SAFETY: staging memory is the caller's, and the request owns its buffers. A pinned one
        // is not lent out while a claim on it stands.
        Store::File(access) => unsafe { access.transfer(spare, direction, offset, address, len) },
        Store::Pageable => {
            let pageable = first.offset as usize;
            let (to, from) = if direction == Direction::Read {
                (address, pageable)
            } else {
                (pageable, address)
            };
            // SAFETY: as above, and the submitter lends us the pageable memory until we settle.
            unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
            Ok(len)
        }
    };
    match result {
        Ok(done) if done == len => len,
        // One bad entry must not take its neighbours with it.
        _ if extents.len() > 1 => {
            // SAFETY: passed on from the caller.
            extents.chunks(1).map(|one| unsafe { run_together(transfer, one, host, spare) }).sum()
        }
        // The length was cut to the file's when the request began.
        Ok(done) => {
            transfer.fail(first, done, &Error::FileShrank);
            done
        }
        Err(Stopped { done, cause }) => {
            transfer.fail(first, done, &cause);
            done
        }
    }
}
