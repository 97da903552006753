//! Gives back to the driver what has been dropped, without ever holding up other threads.
//!
//! The last owner of a buffer can be any thread, even a worker that a stream waits for. So no
//! destructor calls the driver. It hands its [`Resource`] to the reaper, which takes two steps:
//!
//! 1. It polls until the work that uses the resource has ended.
//! 2. It releases the resource. If that makes the driver wait for every stream, it does so once the
//!    GPU is [idle](super::activity). Until then, an allocation of the same size can take it over.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, mem};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::activity::{Activity, RELEASE_TIMEOUT};
use super::gpu::collective_hazard;
use super::loan::PinnedWindow;
use crate::base::DeviceAddress;
use crate::base::backoff::Backoff;
use crate::base::region::Region;
use crate::base::{process, thread};
use crate::device::{Driver, RawEvent, RawModule, RawStream};

/// How often the reaper looks again. A resource also rests this long before it is released: a
/// program often drops a buffer just before it queues work behind our back, or allocates again.
const INTERVAL: Duration = Duration::from_millis(5);

/// The thread ends after this long with nothing to do.
const LINGER: Duration = Duration::from_millis(200);

/// Past this many resources that wait to be released, an allocating thread helps.
const MAX_BACKLOG: usize = 256;

/// Something that a driver has handed out.
pub(crate) enum Resource {
    DeviceMemory {
        address: DeviceAddress,
        len: usize,
    },
    PinnedMemory {
        region: Region,
        view: DeviceAddress,
    },
    /// Pages of a file that were lent.
    Window(PinnedWindow),
    /// Ordinary memory that a queued copy may use.
    Heap(Box<dyn Send + Sync>),
    Module {
        raw: RawModule,
        image: Vec<u8>,
    },
    Stream(RawStream),
    Event(RawEvent),
}

/// What a resource must be for an allocation to take it over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reusable {
    DeviceMemory {
        len: usize,
    },
    PinnedMemory {
        len: usize,
    },
    Module,
    /// Nothing takes one over: a direct write to the file would have made it stale.
    Window,
}

impl Resource {
    /// `None` for a resource whose release waits for nothing.
    fn shape(&self) -> Option<Reusable> {
        match self {
            Self::DeviceMemory { len, .. } => Some(Reusable::DeviceMemory { len: *len }),
            Self::PinnedMemory { region, .. } => {
                Some(Reusable::PinnedMemory { len: region.size() })
            }
            Self::Module { .. } => Some(Reusable::Module),
            Self::Window(_) => Some(Reusable::Window),
            Self::Heap(_) | Self::Stream(_) | Self::Event(_) => None,
        }
    }
}

/// A dropped resource, and the driver that it came from.
pub(super) struct Dropped {
    pub(super) driver: Arc<dyn Driver>,
    pub(super) resource: Resource,
}

impl Dropped {
    /// The work that used the resource has ended. During exit the resource is leaked instead.
    fn release(self) {
        let Self { driver, resource } = self;
        let resource = mem::ManuallyDrop::new(resource);
        // SAFETY: each handle is ours and this driver's, and nothing uses it any more.
        let _ = process::unless_exiting(|| unsafe {
            match mem::ManuallyDrop::into_inner(resource) {
                Resource::DeviceMemory { address, .. } => driver.free(address),
                Resource::PinnedMemory { region, .. } => {
                    let unpin = || driver.unpin(region.address());
                    // If the driver still held these addresses, it would take their next user's
                    // memory for these pages.
                    unpin().or_else(|_| unpin()).inspect_err(|_| mem::forget(region))
                }
                Resource::Module { raw, image } => driver.unload_module(raw).map(|()| drop(image)),
                Resource::Window(window) => window.release(&*driver),
                Resource::Heap(owner) => {
                    drop(owner);
                    Ok(())
                }
                Resource::Stream(raw) => driver.destroy_stream(raw),
                Resource::Event(raw) => driver.destroy_event(raw),
            }
        });
    }

    /// How many bytes of the host's memory it holds.
    fn host_bytes(&self) -> usize {
        match &self.resource {
            Resource::PinnedMemory { region, .. } => region.size(),
            _ => 0,
        }
    }
}

/// Says whether the work that uses a resource has ended. It must not wait for that.
pub(crate) type Condition = Box<dyn FnMut() -> bool + Send>;

/// An entry in the first step.
struct InUse {
    serial: u64,
    has_ended: Condition,
    dropped: Option<Dropped>,
}

/// An entry in the second step.
struct Unused {
    dropped: Dropped,
    since: Instant,
}

/// Entries of one driver and one shape are neighbours in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    driver: usize,
    shape: Reusable,
    serial: u64,
}

fn address_of(driver: &Arc<dyn Driver>) -> usize {
    Arc::as_ptr(driver).addr()
}

#[derive(Default)]
struct State {
    in_use: Vec<InUse>,
    unused: BTreeMap<Key, Unused>,
    /// The pinned bytes in `unused`.
    host_bytes: usize,
    next_serial: u64,
    has_thread: bool,
}

impl State {
    fn serial(&mut self) -> u64 {
        self.next_serial += 1;
        self.next_serial
    }

    fn add_unused(&mut self, shape: Reusable, dropped: Dropped) {
        let key = Key { driver: address_of(&dropped.driver), shape, serial: self.serial() };
        self.host_bytes += dropped.host_bytes();
        self.unused.insert(key, Unused { dropped, since: Instant::now() });
    }

    fn remove_unused(&mut self, key: Key) -> Option<Dropped> {
        let Unused { dropped, .. } = self.unused.remove(&key)?;
        self.host_bytes -= dropped.host_bytes();
        Some(dropped)
    }

    fn is_empty(&self) -> bool {
        self.in_use.is_empty() && self.unused.is_empty()
    }
}

/// One physical GPU's reaper. Its thread runs only while it has work.
#[derive(Default)]
pub(super) struct Reaper {
    pub(super) activity: Arc<Activity>,
    /// Whether the driver waits for every stream when it releases memory.
    releases_wait: bool,
    state: Mutex<State>,
    added: Condvar,
    /// Held by whoever has taken `in_use` out to poll it.
    polling: Mutex<()>,
    /// Held by whoever has taken an entry out of `unused` to release it.
    releasing: Mutex<()>,
}

impl Reaper {
    pub(super) fn new(releases_wait: bool) -> Arc<Self> {
        Arc::new(Self { releases_wait, ..Self::default() })
    }

    /// Releases `dropped`, if there is one, once `has_ended` says so or at once if there is none.
    pub(super) fn add(self: &Arc<Self>, dropped: Option<Dropped>, has_ended: Option<Condition>) {
        let shape = dropped.as_ref().and_then(|dropped| dropped.resource.shape());
        let mut state = self.state.lock();
        // While it has work, the thread looks again by itself.
        if state.is_empty() {
            self.added.notify_one();
        }
        match (dropped, shape, has_ended) {
            (Some(dropped), Some(shape), None) => state.add_unused(shape, dropped),
            (dropped, _, has_ended) => {
                let serial = state.serial();
                let has_ended = has_ended.unwrap_or_else(|| Box::new(|| true));
                state.in_use.push(InUse { serial, has_ended, dropped });
            }
        }
        if !state.has_thread {
            let reaper = Arc::clone(self);
            // With no thread to be had, the next drop tries again.
            state.has_thread = thread::spawn("reaper", move || reaper.run()).is_ok();
        }
    }

    /// Takes over an unused resource of `driver` that has this shape.
    pub(super) fn reuse(&self, driver: &Arc<dyn Driver>, shape: Reusable) -> Option<Resource> {
        let key = |serial| Key { driver: address_of(driver), shape, serial };
        let mut state = self.state.lock();
        let (found, _) = state.unused.range(key(0)..=key(u64::MAX)).next()?;
        let found = *found;
        state.remove_unused(found).map(|dropped| dropped.resource)
    }

    /// Whether no memory that work has finished with is still to be released.
    pub(super) fn has_released_all(&self) -> bool {
        self.releasing.try_lock().is_some_and(|_turn| self.state.lock().unused.is_empty())
    }

    /// The bytes of pinned memory that wait to be released.
    pub(super) fn host_bytes(&self) -> usize {
        self.state.lock().host_bytes
    }

    /// Keeps a thread that allocates and drops in a loop from outrunning the reaper.
    pub(super) fn help(&self) {
        while self.state.lock().unused.len() > MAX_BACKLOG {
            let Some(_turn) = self.releasing.try_lock_for(RELEASE_TIMEOUT) else { return };
            let Some(key) = self.state.lock().unused.keys().next().copied() else { return };
            if !self.release_if_idle(key) {
                return;
            }
        }
    }

    /// Releases all the memory that has been dropped so far, whether or not the GPU is idle.
    /// `is_stalled` runs if the work on some of it does not end soon.
    pub(super) fn flush(&self, mut is_stalled: impl FnMut()) {
        let now = self.state.lock().serial();
        let is_memory = |dropped: &Dropped| dropped.resource.shape().is_some();
        let is_awaited =
            |entry: &InUse| entry.serial < now && entry.dropped.as_ref().is_some_and(is_memory);
        let backoff = Backoff::new();
        while process::check().is_ok() {
            let turn = self.polling.lock();
            self.poll();
            if !self.state.lock().in_use.iter().any(is_awaited) {
                break;
            }
            drop(turn);
            if backoff.stalled_for() > INTERVAL {
                is_stalled();
            }
            backoff.pause();
        }
        let _turn = self.releasing.lock();
        let keys: Vec<_> = self.state.lock().unused.keys().copied().collect();
        keys.into_iter().for_each(|key| self.release(key));
    }

    fn run(&self) {
        let mut state = self.state.lock();
        while process::check().is_ok() {
            if state.is_empty() {
                self.added.wait_for(&mut state, LINGER);
            }
            if state.is_empty() {
                state.has_thread = false;
                return;
            }
            MutexGuard::unlocked(&mut state, || {
                let turn = self.polling.lock();
                self.poll();
                drop(turn);
                self.release_rested();
                std::thread::sleep(INTERVAL);
            });
        }
        // The process is exiting, and the device may still be using what is left.
        mem::forget(mem::take(&mut *state));
    }

    /// Takes the first step. The caller holds `polling`.
    fn poll(&self) {
        let mut entries = mem::take(&mut self.state.lock().in_use);
        let has_ended = |entry: &mut InUse| {
            process::unless_exiting(|| Ok((entry.has_ended)())).unwrap_or(false)
        };
        let ended: Vec<_> = entries.extract_if(.., has_ended).collect();
        self.state.lock().in_use.append(&mut entries);
        for dropped in ended.into_iter().filter_map(|entry| entry.dropped) {
            match dropped.resource.shape() {
                Some(shape) => self.state.lock().add_unused(shape, dropped),
                None => dropped.release(),
            }
        }
    }

    /// Takes the second step, for as long as the GPU is idle.
    fn release_rested(&self) {
        let has_rested =
            |unused: &Unused| !self.releases_wait || unused.since.elapsed() >= INTERVAL;
        let state = self.state.lock();
        let rested = state.unused.iter().filter(|(_, unused)| has_rested(unused));
        let keys: Vec<_> = rested.map(|(key, _)| *key).collect();
        drop(state);
        for key in keys {
            let _turn = self.releasing.lock();
            if self.is_due(key) && !self.release_if_idle(key) {
                return;
            }
        }
    }

    /// Whether to release an entry as soon as the GPU is idle.
    fn is_due(&self, key: Key) -> bool {
        let state = self.state.lock();
        let Some(Unused { dropped, .. }) = state.unused.get(&key) else { return false };
        let Resource::Window(window) = &dropped.resource else { return true };
        let driver = window.is_due().then(|| Arc::clone(&dropped.driver));
        drop(state);
        // A window that was lent before the process began to run collectives is kept until the
        // program asks for its release.
        let is_safe = |driver: Arc<dyn Driver>| {
            process::unless_exiting(|| Ok(collective_hazard(&*driver).is_none())).unwrap_or(false)
        };
        driver.is_some_and(is_safe)
    }

    /// The caller holds `releasing`. Returns false if the GPU is busy.
    fn release_if_idle(&self, key: Key) -> bool {
        if !self.releases_wait {
            self.release(key);
            return true;
        }
        process::unless_exiting(|| Ok(self.activity.if_idle(|| self.release(key)))).unwrap_or(false)
    }

    /// Releases an entry, unless an allocation has taken it over.
    fn release(&self, key: Key) {
        let dropped = self.state.lock().remove_unused(key);
        if let Some(dropped) = dropped {
            dropped.release();
        }
    }
}

impl fmt::Debug for Reaper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reaper").finish_non_exhaustive()
    }
}
