//! Borrows `cudarc`'s views for one request, so that none is freed or reused before that has ended.
//!
//! `cudarc` frees a slice in order on the stream that allocated it, its home. It orders other streams
//! by two events for each slice, which a guard waits for when it is taken and records when it drops.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ::cudarc::driver::{
    CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};
use hipfile_core::base::error;

use super::stream::{SharedStream, for_all_threads};
use crate::{Device, DeviceBuffer, Direction, Pod, Result, Runtime, Stream};

/// One of `cudarc`'s own views. Its traits would not do, as safe code can give any address by them.
pub(super) trait View {
    /// The transfer that it is for.
    fn direction(&self) -> Direction;
    fn home(&self) -> &Arc<CudaStream>;
    fn bytes(&self) -> usize;
    /// Its address, and the guard for a use on `stream`.
    fn guard<'s>(&'s mut self, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>);
}

impl<T: Pod> View for CudaViewMut<'_, T> {
    fn direction(&self) -> Direction {
        Direction::Read
    }

    fn home(&self) -> &Arc<CudaStream> {
        self.stream()
    }

    fn bytes(&self) -> usize {
        self.num_bytes()
    }

    fn guard<'s>(&'s mut self, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
        self.device_ptr_mut(stream)
    }
}

impl<T: Pod> View for CudaView<'_, T> {
    fn direction(&self) -> Direction {
        Direction::Write
    }

    fn home(&self) -> &Arc<CudaStream> {
        self.stream()
    }

    fn bytes(&self) -> usize {
        self.num_bytes()
    }

    fn guard<'s>(&'s mut self, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
        self.device_ptr(stream)
    }
}

/// The memory of a view that [`Loans`] holds.
#[derive(Clone, Copy)]
pub(super) struct Lent<'a> {
    device: &'a Device,
    address: usize,
    bytes: usize,
}

impl Lent<'_> {
    /// The same, less its first `bytes`.
    #[cfg(feature = "safetensors")]
    pub(super) fn skip(self, bytes: usize) -> Result<Self> {
        let past_end = || error::out_of_range(bytes as u128, bytes as u128, self.bytes);
        let left = self.bytes.checked_sub(bytes).ok_or_else(past_end)?;
        Ok(Self { address: self.address + bytes, bytes: left, ..self })
    }

    /// # Safety
    /// The buffer is only used by work that is queued inside [`Loans::enqueue`] of the loans that
    /// hold its view, on the stream given there. It is only filled if that view is mutable.
    pub(super) unsafe fn buffer(self) -> Result<DeviceBuffer<u8>> {
        // SAFETY: the view stays borrowed until `enqueue` has ordered its release after the work,
        // and any bytes are valid for its elements.
        unsafe { self.device.borrow_buffer(self.address as *mut u8, self.bytes) }
    }
}

/// The views of one request.
pub(super) struct Loans<'a> {
    stream: &'a SharedStream,
    views: Vec<Box<dyn View + 'a>>,
}

impl<'a> Loans<'a> {
    pub(super) fn new(stream: &'a SharedStream) -> Self {
        Self { stream, views: Vec::new() }
    }

    pub(super) fn add(&mut self, mut view: impl View + 'a) -> Result<Lent<'a>> {
        let SharedStream { ours, theirs, .. } = self.stream;
        // Two context objects for one GPU know nothing of each other's streams.
        if !Arc::ptr_eq(view.home().context(), theirs.context()) {
            let reason = "it is from another CudaContext object than the stream";
            return Err(error::invalid("slice", reason));
        }
        let (address, guard) = view.guard(theirs);
        // No use is queued yet, so there is nothing to record. The guard owns nothing.
        std::mem::forget(guard);
        let lent = Lent { device: ours.device(), address: address as usize, bytes: view.bytes() };
        self.views.push(Box::new(view));
        Ok(lent)
    }

    /// Runs `queue`, and orders each view's later uses and its release after what that has queued.
    pub(super) fn enqueue<R>(mut self, queue: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        let SharedStream { ours, theirs, relies_on_events, .. } = self.stream;
        let followers = self.followers();
        // The default stream needs no care: a home that it is not in order with is a created one,
        // which its slice keeps alive.
        let is_created = !theirs.cu_stream().is_null();
        let is_read_from_afar =
            |view: &dyn View| view.direction() == Direction::Read && view.home() != theirs;
        if is_created && self.views.iter().any(|view| is_read_from_afar(&**view)) {
            relies_on_events.store(true, Relaxed);
        }

        // Views of one slice share its events. So the guards are taken only now, and all together.
        let guards: Vec<_> = self.views.iter_mut().map(|view| view.guard(theirs)).collect();
        let queued = queue(ours);
        drop(guards);

        if let Err(cause) = followers.iter().try_for_each(|follower| follower.join(theirs)) {
            // Nothing else keeps the views for the work now. If this fails too, the context is lost.
            let _ = theirs.synchronize();
            return Err(error::driver(Runtime::Cuda, "cuStreamWaitEvent", cause.0 as u32, None));
        }
        queued
    }

    /// The other streams that must wait for the request.
    ///
    /// A slice has one event for all its readers, which the next reader records again without
    /// waiting for it. So the home of each source waits, as does the calling thread's own stream.
    fn followers(&self) -> Vec<Arc<CudaStream>> {
        let sources = self.views.iter().filter(|view| view.direction() == Direction::Write);
        let homes = sources.map(|view| for_all_threads(view.home()));
        let mut followers = Vec::new();
        for stream in homes.chain([Arc::clone(&self.stream.given)]) {
            if stream != self.stream.theirs && !followers.contains(&stream) {
                followers.push(stream);
            }
        }
        followers
    }
}

impl fmt::Debug for Loans<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loans").field("views", &self.views.len()).finish_non_exhaustive()
    }
}
