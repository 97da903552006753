//! The two pinned words of a stream that has unfinished jobs, and the entries that act on them.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::protocol::{Flow, Protocol};
use crate::base::backoff;
use crate::base::error::{Error, Result};
use crate::device::gpu::{Gpu, Staging};
use crate::device::{RawStream, code};
use crate::engine::budget::WORDS_BYTES;

/// Each word has a cache line of its own: the device writes one, and the CPU the other.
const LINE: usize = 64;

/// A word in pinned memory that a stream can write, or wait on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Word {
    address: usize,
    /// Where the device sees it.
    view: usize,
}

impl Word {
    /// # Safety
    /// The word is aligned, and stays mapped while the result is used.
    unsafe fn atomic<'a>(self) -> &'a AtomicU64 {
        // SAFETY: passed on from the caller, and the CPU only ever accesses it atomically.
        unsafe { AtomicU64::from_ptr(self.address as *mut u64) }
    }
}

/// Queues stores to words and waits on them: as stream memory operations, or where the runtime
/// refuses those, as host callbacks. The two can be mixed.
#[derive(Debug)]
pub(super) struct Signals {
    use_callbacks: AtomicBool,
}

impl Signals {
    pub(super) fn new(use_callbacks: bool) -> Self {
        Self { use_callbacks: use_callbacks.into() }
    }

    pub(super) fn use_callbacks(&self) -> bool {
        self.use_callbacks.load(Relaxed)
    }

    /// # Safety
    /// The stream is live, and the word stays pinned until the stream has run this entry.
    pub(super) unsafe fn store(
        &self,
        gpu: &Gpu,
        stream: RawStream,
        word: Word,
        value: u64,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            self.enqueue(
                gpu,
                stream,
                || gpu.driver().write_word(stream, word.view, value),
                move || word.atomic().store(value, Release),
            )
        }
    }

    /// # Safety
    /// As for [`store`](Self::store).
    pub(super) unsafe fn wait(
        &self,
        gpu: &Gpu,
        stream: RawStream,
        word: Word,
        value: u64,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            self.enqueue(
                gpu,
                stream,
                || gpu.driver().wait_word(stream, word.view, value),
                move || backoff::poll(|| word.atomic().load(Acquire) >= value),
            )
        }
    }

    unsafe fn enqueue(
        &self,
        gpu: &Gpu,
        stream: RawStream,
        native: impl FnOnce() -> Result<()>,
        callback: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        if !self.use_callbacks() {
            match native() {
                // HIP gives the second where it takes only signal memory.
                Err(Error::Driver { code: code::NOT_SUPPORTED | code::INVALID_VALUE, .. }) => {
                    self.use_callbacks.store(true, Relaxed)
                }
                other => return other,
            }
        }
        // SAFETY: passed on from the caller.
        unsafe { gpu.call_host(stream, callback) }
    }
}

/// The pinned block that lanes take their words from.
#[derive(Debug)]
pub(super) struct Words {
    staging: Staging,
    free: Mutex<Vec<usize>>,
}

impl Words {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Result<Arc<Self>> {
        let free = Mutex::new((0..WORDS_BYTES).step_by(2 * LINE).collect());
        Ok(Arc::new(Self { staging: Staging::pinned(gpu, WORDS_BYTES, 1)?, free }))
    }

    /// A new lane, unless every pair of words is taken.
    pub(super) fn lane(self: &Arc<Self>) -> Option<Arc<Lane>> {
        let (view, offset) = (self.staging.view()?, self.free.lock().pop()?);
        let word = |offset| Word { address: self.staging.address() + offset, view: view + offset };
        let (reached, released) = (word(offset), word(offset + LINE));
        let lane = Lane {
            words: Arc::clone(self),
            offset,
            reached,
            released,
            floor: 0.into(),
            planned: Mutex::default(),
        };
        for word in [reached, released] {
            lane.atomic(word).store(0, Release);
        }
        Some(Arc::new(lane))
    }
}

/// Each job keeps its lane until the stream has run the job's last entry.
#[derive(Debug)]
pub(crate) struct Lane {
    words: Arc<Words>,
    offset: usize,
    pub(super) reached: Word,
    pub(super) released: Word,
    /// Stands in for signals that a failed stream will never give.
    floor: AtomicU64,
    /// The values of both words once every job so far has ended.
    planned: Mutex<(u64, u64)>,
}

impl Lane {
    fn atomic(&self, word: Word) -> &AtomicU64 {
        // SAFETY: all of our words are inside the block that `self` keeps.
        unsafe { word.atomic() }
    }

    /// Gives the next job its values.
    pub(super) fn plan(&self, flow: Flow, chunks: usize, slots: usize) -> Protocol {
        let mut planned = self.planned.lock();
        let protocol =
            Protocol { flow, chunks, slots, reached_before: planned.0, released_before: planned.1 };
        *planned = (protocol.end(), protocol.released(chunks));
        protocol
    }

    /// The two words after `released`, which the copy kernel reads for a late request.
    fn late_words(&self) -> [Word; 2] {
        [8, 16].map(|after| Word {
            address: self.released.address + after,
            view: self.released.view + after,
        })
    }

    pub(super) fn late_view(&self) -> usize {
        self.late_words()[0].view
    }

    pub(super) fn set_late(&self, shift: usize, end: usize) {
        for (word, value) in self.late_words().into_iter().zip([shift, end]) {
            self.atomic(word).store(value as u64, Release);
        }
    }

    pub(super) fn reached(&self) -> u64 {
        self.atomic(self.reached).load(Acquire).max(self.floor.load(Acquire))
    }

    pub(super) fn release(&self, value: u64) {
        self.atomic(self.released).fetch_max(value, AcqRel);
    }

    /// Acts as if the stream had reached `value`. It must have no entry left before that.
    pub(super) fn skip_to(&self, value: u64) {
        self.floor.fetch_max(value, AcqRel);
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.words.free.lock().push(self.offset);
    }
}
