//! A worker's job: moves one piece between its files and host memory, and records what failed.
#![allow(unsafe_code)]

use super::transfer::Transfer;
use crate::disk::Stopped;
use crate::error::{Direction, Error};
use crate::plan::Extent;
use crate::request::Store;
use crate::score::Backend;
use crate::util::{racy, thread};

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
        for neighbours in extents.chunk_by(joins) {
            // SAFETY: passed on from the caller.
            *moved += unsafe { run_together(transfer, neighbours, host) };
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

/// Moves neighbours in one call. Returns the bytes moved.
unsafe fn run_together(transfer: &Transfer, extents: &[Extent], host: Host) -> usize {
    let ([first, ..], [.., last]) = (extents, extents) else { return 0 };
    let (address, direction) = (host.address(first), transfer.direction());
    let len = (last.offset - first.offset) as usize + transfer.wanted(last);
    let result = match &transfer.request.stores[first.store as usize] {
        _ if len == 0 => Ok(0),
        // SAFETY: staging memory is the caller's, and the request owns its buffers. A pinned one
        // is not lent out while a claim on it stands.
        Store::File(access) => unsafe { access.transfer(direction, first.offset, address, len) },
        Store::Pageable => {
            let pageable = first.offset as usize;
            let (to, from) = if direction == Direction::Read {
                (address, pageable)
            } else {
                (pageable, address)
            };
            // SAFETY: as above, and the submitter keeps the pageable memory until we settle.
            unsafe { racy::copy(to, from, len) };
            Ok(len)
        }
    };
    match result {
        Ok(done) if done == len => len,
        // One bad entry must not take its neighbours with it.
        // SAFETY: passed on from the caller.
        _ if extents.len() > 1 => {
            extents.chunks(1).map(|one| unsafe { run_together(transfer, one, host) }).sum()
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
