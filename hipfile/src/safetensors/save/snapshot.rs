//! Copies of a checkpoint's tensors, which stay as they are while training goes on.
//!
//! Each byte of a pool is free or in one lease. A lease ends only once nothing is queued on its
//! bytes, so its next holder waits for nothing.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use hipfile_core::base::{Use, cancel};
use hipfile_core::device::Place;
use hipfile_core::order::{self, Buffer, Record};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::budget::Reservation;
use super::free_list::FreeList;
use super::image::{Image, Piece};
use super::summing::{Copied, Summing};
use crate::view::{OwnedView, View};
use crate::{Device, Error, Event, EventFlags, Result, Stream, operand};

/// Host bytes up to this size are copied to the heap, so that a step count or a generator's state
/// needs no memory from a pool.
const SMALL: usize = 64 << 10;

/// Memory for the snapshots of [`Checkpoint::save_async`](crate::safetensors::Checkpoint::save_async).
/// Make it once, and use it for every save. Clones are the same pool, and saves may share it.
#[derive(Clone)]
pub struct SnapshotPool(Arc<Pool>);

struct Pool {
    device: Device,
    memory: Tiers<OwnedView>,
    free: Mutex<Tiers<FreeList>>,
    returned: Condvar,
    /// It is given back after the memory.
    _reservation: Reservation,
}

/// One value for each kind of memory.
#[derive(Default)]
struct Tiers<T> {
    device: T,
    pinned: T,
}

impl SnapshotPool {
    /// Allocates this much device memory and this much pinned memory. Either may be 0.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`].
    pub fn new(device: &Device, device_bytes: usize, pinned_bytes: usize) -> Result<Self> {
        let reservation = Reservation::new(pinned_bytes);
        let memory = Tiers {
            device: OwnedView::of(device.alloc_unfilled::<u8>(device_bytes)?.view()),
            pinned: OwnedView::of(operand::view(&device.alloc_pinned::<u8>(pinned_bytes)?)),
        };
        // The first save then finds the kernel ready, and sums its tensors before they move.
        device.engine.checksums.expect(device_bytes.saturating_add(pinned_bytes));
        let free = Tiers { device: FreeList::of(device_bytes), pinned: FreeList::of(pinned_bytes) };
        Ok(Self(Arc::new(Pool {
            device: device.clone(),
            memory,
            free: Mutex::new(free),
            returned: Condvar::new(),
            _reservation: reservation,
        })))
    }
}

impl fmt::Debug for SnapshotPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SnapshotPool")
            .field("device_bytes", &self.0.memory.device.view().size())
            .field("pinned_bytes", &self.0.memory.pinned.view().size())
            .finish_non_exhaustive()
    }
}

/// Counts of a checkpoint's bytes, by where they are.
#[derive(Clone, Copy, Default, PartialEq)]
struct Need {
    on_device: usize,
    on_host: usize,
}

impl Need {
    fn of(images: &[Image]) -> Self {
        let mut need = Self::default();
        for piece in images.iter().flat_map(|image| &image.pieces).filter(|piece| piece.is_live) {
            let view = piece.bytes.view();
            *need.for_place(view.place()) += view.size();
        }
        need
    }

    fn for_place(&mut self, place: Place) -> &mut usize {
        if place == Place::Host { &mut self.on_host } else { &mut self.on_device }
    }

    /// What does not fit. Host bytes can only go to pinned memory, so they have it first.
    fn beyond(self, device: usize, pinned: usize) -> Self {
        let for_device = device + pinned.saturating_sub(self.on_host);
        Self {
            on_device: self.on_device.saturating_sub(for_device),
            on_host: self.on_host.saturating_sub(pinned),
        }
    }
}

/// One save's bytes of a pool.
struct Lease {
    pool: Arc<Pool>,
    held: Tiers<FreeList>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut free = self.pool.free.lock();
        free.device.absorb(&mut self.held.device);
        free.pinned.absorb(&mut self.held.pinned);
        self.pool.returned.notify_all();
    }
}

/// A copy that makes a part of a snapshot.
struct Move {
    to: OwnedView,
    from: OwnedView,
    /// As for a [`Piece`].
    position: Option<u64>,
}

/// Gives each live piece its place in the free memory.
struct Placer<'a> {
    memory: &'a Tiers<OwnedView>,
    free: &'a mut Tiers<FreeList>,
    held: &'a mut Tiers<FreeList>,
    /// What has yet to be placed.
    need: Need,
    /// What has yet to be left where it is. That is the first bytes, since they are written first.
    excess: Need,
    moves: Vec<Move>,
}

impl Placer<'_> {
    /// Adds to `placed` the pieces that take the place of a live one.
    fn place(&mut self, piece: &Piece, placed: &mut Vec<Piece>) -> Result<()> {
        let source = piece.bytes.view();
        let excess = self.excess.for_place(source.place());
        let mut done = source.size().min(*excess);
        *excess -= done;
        *self.need.for_place(source.place()) -= done;
        if done > 0 {
            placed.push(Piece { bytes: part(source, 0..done)?, ..*piece });
        }
        while done < source.size() {
            let offset = piece.offset + done;
            let to = self.take(source.place(), offset, source.size() - done)?;
            let len = to.view().size();
            push_copy(placed, offset, to.view())?;
            let position = piece.position.map(|first| first + done as u64);
            self.moves.push(Move { to, from: part(source, done..done + len)?, position });
            *self.need.for_place(source.place()) -= len;
            done += len;
        }
        Ok(())
    }

    /// Memory for up to `most` bytes that are in `place`, and go to `offset` of a file's data.
    fn take(&mut self, place: Place, offset: usize, most: usize) -> Result<OwnedView> {
        let device = self.free.device.size();
        let pinned = self.free.pinned.size();
        let spare = (device + pinned).saturating_sub(self.need.on_device + self.need.on_host);
        let (memory, free, held, spare) = if place != Place::Host && device > 0 {
            // Padding must leave a byte of this tier, or the piece could not start in it.
            (
                &self.memory.device,
                &mut self.free.device,
                &mut self.held.device,
                spare.min(device - 1),
            )
        } else {
            let spare = spare.min(pinned.saturating_sub(self.need.on_host));
            (&self.memory.pinned, &mut self.free.pinned, &mut self.held.pinned, spare)
        };
        // Direct I/O needs the bytes to lie in their pages as they do in the file.
        let padding = free.padding_for(offset);
        if padding <= spare {
            free.take(padding).into_iter().for_each(|unused| held.add(unused));
        }
        let is_short = || Error::Internal("a snapshot has less memory than was counted".into());
        let range = free.take(most).ok_or_else(is_short)?;
        held.add(range.clone());
        part(memory.view(), range)
    }
}

/// Adds the piece that `copy` will hold. If it goes on from the last one, in the pool and in the
/// file, the two become one, so that the page where they meet can be written with direct I/O.
fn push_copy(placed: &mut Vec<Piece>, offset: usize, copy: View<'_>) -> Result<()> {
    let leads_here = |last: &mut Piece| {
        let view = last.bytes.view();
        Arc::ptr_eq(view.buffer(), copy.buffer())
            && view.address() + view.size() == copy.address()
            && last.offset + view.size() == offset
    };
    let before = placed.pop_if(leads_here).map_or(0, |last| last.bytes.view().size());
    let whole = View { bytes: order::View::new(copy.buffer()), ..copy };
    let start = copy.address() - whole.address();
    let bytes = part(whole, start - before..start + copy.size())?;
    placed.push(Piece { offset: offset - before, bytes, is_live: false, position: None });
    Ok(())
}

fn part(view: View<'_>, bytes: Range<usize>) -> Result<OwnedView> {
    view.slice(bytes.start as u128..bytes.end as u128, 1).map(OwnedView::of)
}

impl Lease {
    /// Waits until as much fits as would in the empty pool, and moves the pieces into that memory.
    /// Gives the copies that fill it.
    fn place(&mut self, images: &mut [Image]) -> Result<Vec<Move>> {
        let Pool { memory, free, returned, .. } = &*self.pool;
        let need = Need::of(images);
        let excess = need.beyond(memory.device.view().size(), memory.pinned.view().size());
        let mut free = free.lock();
        while need.beyond(free.device.size(), free.pinned.size()) != excess {
            returned.wait_for(&mut free, cancel::PERIOD);
            MutexGuard::unlocked(&mut free, cancel::check)?;
        }
        let held = &mut self.held;
        let mut placer = Placer { memory, free: &mut free, held, need, excess, moves: Vec::new() };
        for image in images {
            for piece in std::mem::take(&mut image.pieces) {
                if piece.is_live {
                    placer.place(&piece, &mut image.pieces)?;
                } else {
                    image.pieces.push(piece);
                }
            }
        }
        Ok(placer.moves)
    }
}

/// A snapshot that its stream may still be filling.
pub(super) struct Snapshot {
    /// Stands for the snapshot's last copy.
    event: Event,
    /// The event's record, with the failed reads that had not been reported when it was made.
    record: Record,
    _lease: Lease,
}

impl Snapshot {
    /// Replaces the live pieces of `images` with copies, as far as `pool` has room. `summing` is
    /// given the copies in the pool.
    pub(super) fn take(
        device: &Device,
        images: &mut [Image],
        pool: &SnapshotPool,
        stream: &Stream,
        summing: Option<&mut Summing>,
    ) -> Result<Self> {
        if pool.0.device != *device {
            return Err(Error::DeviceMismatch("snapshot pool and checkpoint"));
        }
        if stream.device != *device {
            return Err(Error::DeviceMismatch("stream and checkpoint"));
        }
        stream.inner.refuse_capture()?;
        let event = device.event_with(EventFlags::DISABLE_TIMING)?;
        for piece in images.iter_mut().flat_map(|image| &mut image.pieces) {
            let view = piece.bytes.view();
            if piece.is_live && view.place() == Place::Host && view.size() <= SMALL {
                let copy = private_copy(device, &vec![0; view.size()])?;
                let (to, from) = (OwnedView::of(copy.view()), OwnedView::of(view));
                Move { to, from, position: piece.position }.make_now()?;
                piece.bytes = copy;
                piece.is_live = false;
            }
        }

        let mut lease = Lease { pool: Arc::clone(&pool.0), held: Tiers::default() };
        let moves = lease.place(images)?;
        // The stream's copies come first, so that they run while this thread makes the others.
        let (by_host, by_stream): (Vec<_>, Vec<_>) =
            moves.into_iter().partition(|copy| copy.from.view().place() == Place::Host);
        let start = || {
            if let Some(summing) = summing {
                let copies = by_stream.iter().chain(&by_host).filter_map(Move::copied);
                summing.add_copies(copies, stream)?;
            }
            by_stream.iter().try_for_each(|copy| copy.queue(stream))?;
            event.record(stream)?;
            by_host.iter().try_for_each(Move::make_now)?;
            event.inner.latest_record(device.engine.gpu())
        };
        // Copies that did get queued must end before the lease does.
        let record = start().inspect_err(|_| _ = stream.inner.wait_for_driver())?;
        Ok(Self { event, record, _lease: lease })
    }

    /// Waits until it is filled, and gives the event that says so. Fails behind a failed read.
    pub(super) fn wait(&self) -> Result<&Event> {
        self.record.wait_to_write().map(|()| &self.event)
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

impl Move {
    fn copied(&self) -> Option<Copied<'_>> {
        Some(Copied { from: &self.from, to: &self.to, position: self.position? })
    }

    fn destination(&self) -> order::ViewMut<'_> {
        // SAFETY: the bytes are in our lease or are a private copy, and no reference to either is made.
        unsafe { self.to.view().bytes.assume_writable() }
    }

    fn queue(&self, stream: &Stream) -> Result<()> {
        let copies = &self.to.view().engine.copies;
        copies.copy(self.destination(), self.from.view().bytes, Some(&stream.inner))
    }

    /// For two ends in host memory. Another thread may be filling the source, so it is never a slice.
    fn make_now(&self) -> Result<()> {
        let from = self.from.view();
        from.wait(Use::Shared)?;
        self.destination().copy_on_host(from.bytes);
        Ok(())
    }
}

/// A copy of `bytes` in ordinary memory that nobody else can reach.
pub(in crate::safetensors) fn private_copy(device: &Device, bytes: &[u8]) -> Result<OwnedView> {
    let engine = &device.engine;
    if bytes.len() <= SMALL {
        let buffer = Buffer::copy_of(engine.gpu(), bytes);
        return Ok(OwnedView::of(View { engine, bytes: order::View::new(&buffer) }));
    }
    let mut buffer = device.alloc_host(bytes.len())?;
    buffer.as_mut_slice()?.copy_from_slice(bytes);
    Ok(OwnedView::of(operand::view(&buffer)))
}
