//! What HIP 7 keeps for each stream and event beyond its work: locks, and graph captures.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::hip::{Code, DEVICE_SHIFT};
use crate::require;

const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;
const CAPTURED_EVENT: u32 = 907;

const RELAXED: u32 = 2;

#[derive(Clone, Copy, Default, PartialEq)]
enum Capture {
    #[default]
    None,
    Active,
    Invalidated,
}

#[derive(Default)]
struct Stream {
    /// Held while work is queued, and while a free waits for the stream.
    lock: Arc<Mutex<()>>,
    capture: Capture,
}

#[derive(Default)]
struct Event {
    /// Held while the event is waited for, queried or recorded.
    lock: Arc<Mutex<()>>,
    /// The stream of the latest record.
    stream: usize,
}

static STREAMS: Mutex<BTreeMap<usize, Stream>> = Mutex::new(BTreeMap::new());
static EVENTS: Mutex<BTreeMap<usize, Event>> = Mutex::new(BTreeMap::new());

thread_local!(pub(crate) static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) });

pub(crate) fn add_stream(handle: usize) {
    STREAMS.lock().unwrap().insert(handle, Stream::default());
}

pub(crate) fn remove_stream(handle: usize) {
    STREAMS.lock().unwrap().remove(&handle);
}

pub(crate) fn remove_event(handle: usize) {
    EVENTS.lock().unwrap().remove(&handle);
}

/// The streams of the device whose default stream has the handle `default`, that one included.
pub(crate) fn of_device(default: usize) -> Vec<usize> {
    let streams = STREAMS.lock().unwrap();
    let created = streams.range(default + 1..default + (1 << DEVICE_SHIFT));
    created.map(|(handle, _)| *handle).chain([default]).collect()
}

/// Runs `work` with the stream's lock held.
pub(crate) fn with_stream_lock<T>(handle: usize, work: impl FnOnce() -> T) -> T {
    let is_default = handle.trailing_zeros() >= DEVICE_SHIFT;
    let mut streams = STREAMS.lock().unwrap();
    let stream = match is_default {
        true => Some(streams.entry(handle).or_default()),
        false => streams.get_mut(&handle),
    };
    let lock = stream.map(|stream| Arc::clone(&stream.lock)).unwrap_or_default();
    drop(streams);
    let _held = lock.lock().unwrap();
    work()
}

/// Runs `work` with the event's lock held.
pub(crate) fn with_event_lock<T>(handle: usize, work: impl FnOnce() -> T) -> T {
    let lock = Arc::clone(&EVENTS.lock().unwrap().entry(handle).or_default().lock);
    let _held = lock.lock().unwrap();
    work()
}

/// `stream` is zero for the default stream.
pub(crate) fn note_record(event: usize, stream: usize) {
    EVENTS.lock().unwrap().entry(event).or_default().stream = stream;
}

/// A query of an event, or a wait for one, first reads the stream of its latest record.
pub(crate) fn check_event(event: usize) -> Result<(), Code> {
    let handle = EVENTS.lock().unwrap().get(&event).map_or(0, |event| event.stream);
    if handle == 0 {
        return Ok(());
    }
    let is_live = STREAMS.lock().unwrap().contains_key(&handle);
    require(is_live, "the stream of an event's latest record outlives each use of the event");
    check_stream(handle).map_err(|_| Code(CAPTURED_EVENT))
}

/// A query of a stream, or a wait for one, ends its own capture in any mode.
pub(crate) fn check_stream(handle: usize) -> Result<(), Code> {
    invalidate(|other| other == handle)
}

/// For a call that ends every capture, unless its thread is in the relaxed mode.
pub(crate) fn check_mode() -> Result<(), Code> {
    invalidate(|_| CAPTURE_MODE.get() != RELAXED)
}

/// Ends the captures of the streams that `is_hit` picks, and fails if there are any.
pub(crate) fn invalidate(is_hit: impl Fn(usize) -> bool) -> Result<(), Code> {
    let mut result = Ok(());
    for (handle, stream) in STREAMS.lock().unwrap().iter_mut() {
        if stream.capture == Capture::Active && is_hit(*handle) {
            stream.capture = Capture::Invalidated;
            result = Err(Code(CAPTURE_UNSUPPORTED));
        }
    }
    result
}

pub(crate) fn begin_capture(handle: usize) {
    STREAMS.lock().unwrap().entry(handle).or_default().capture = Capture::Active;
}

pub(crate) fn end_capture(handle: usize) -> Result<(), Code> {
    match std::mem::take(&mut STREAMS.lock().unwrap().entry(handle).or_default().capture) {
        Capture::Invalidated => Err(Code(CAPTURE_INVALIDATED)),
        _ => Ok(()),
    }
}
