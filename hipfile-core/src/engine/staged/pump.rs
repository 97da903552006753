//! The one thread that calls the driver for requests that hold no stream.
//!
//! Workers cannot: a driver call may block behind a stream that is waiting for a worker. No stream
//! ever waits for the pump.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, OnceLock};

use super::slots::Slot;
use crate::base::backoff::Backoff;
use crate::base::error::{Error, Result};
use crate::base::{process, thread};
use crate::device::gpu::{EventHandle, Gpu, SideStream};
use crate::device::timeline::{Fence, Timeline};
use crate::device::{EventKind, Way};
use crate::engine::Engine;
use crate::engine::copier::{Copier, Segments};
use crate::engine::scheduler::Dispatcher;

/// One piece's copies.
pub(super) struct Load {
    pub(super) way: Way,
    pub(super) urgent: bool,
    pub(super) slot: Slot,
    pub(super) segments: Segments,
    /// Runs on the pump once the device has finished with the slot.
    pub(super) done: Box<dyn FnOnce(Slot, Result<()>) + Send>,
}

type Then = Box<dyn FnOnce(Result<()>) + Send>;

enum Command {
    Copy(Load),
    After(Vec<Fence>, Then),
    Acquire(Then),
    CheckHealth(Box<dyn FnOnce(Error) + Send>),
}

#[derive(Debug, Default)]
pub(in crate::engine) struct Pump(OnceLock<Sender<Command>>);

impl Pump {
    /// Starts the thread, unless that has been done. The other methods need it.
    pub(in crate::engine) fn start(&self, engine: &Engine) -> Result<()> {
        if self.0.get().is_none() {
            let (sender, commands) = mpsc::channel();
            let pump = Running {
                gpu: Arc::clone(&engine.gpu),
                copier: Arc::clone(&engine.copier),
                workers: engine.workers.dispatcher(),
                lanes: Default::default(),
                spare_events: Vec::new(),
                fenced: VecDeque::new(),
                acquiring: None,
                pinning: true,
            };
            thread::spawn("pump", move || pump.run(&commands))?;
            // If another caller won the race, this thread ends with its sender.
            let _ = self.0.set(sender);
        }
        Ok(())
    }

    fn send(&self, command: Command) {
        // The thread ends only with the sender.
        let _ = self.0.get().expect("the pump has been started").send(command);
    }

    pub(super) fn copy(&self, load: Load) {
        self.send(Command::Copy(load));
    }

    /// Runs `then` on the pump once every fence has been reached.
    pub(in crate::engine) fn after(
        &self,
        fences: Vec<Fence>,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        self.send(Command::After(fences, Box::new(then)));
    }

    /// Runs `then` on the pump once the GPU's caches hold nothing from before this call. A direct
    /// read needs that: the disk writes to device memory behind their back.
    pub(in crate::engine) fn acquire(&self, then: impl FnOnce(Result<()>) + Send + 'static) {
        self.send(Command::Acquire(Box::new(then)));
    }

    /// Runs `lost` if the device no longer runs anything.
    pub(in crate::engine) fn check_health(&self, lost: impl FnOnce(Error) + Send + 'static) {
        self.send(Command::CheckHealth(Box::new(lost)));
    }
}

/// One side stream.
#[derive(Default)]
struct Lane {
    stream: Option<SideStream>,
    /// Loads that wait for the link, oldest first. Waiting here and not on the stream lets
    /// neighbours join.
    held: Vec<Load>,
    in_flight: VecDeque<(EventHandle, Vec<Load>)>,
}

/// One lane for each way, and again for urgent copies.
const LANES: usize = 4;

/// The link is kept this many slots ahead, besides the copy that it is making: enough to cover a
/// late wake-up of the pump.
const AHEAD: usize = 2;

impl Lane {
    fn is_busy(&self) -> bool {
        !self.in_flight.is_empty() || !self.held.is_empty()
    }

    /// If the link wants more: the oldest held load, and those in the slots around it.
    fn next_run(&mut self) -> Option<Vec<Load>> {
        let ahead: usize = self.in_flight.iter().skip(1).map(|(_, loads)| loads.len()).sum();
        if self.held.is_empty() || ahead >= AHEAD {
            return None;
        }
        let mut run = vec![self.held.remove(0)];
        while let Some(before) =
            self.held.iter().position(|load| load.slot.is_followed_by(&run[0].slot))
        {
            run.insert(0, self.held.remove(before));
        }
        while let Some(after) =
            self.held.iter().position(|load| run[run.len() - 1].slot.is_followed_by(&load.slot))
        {
            run.push(self.held.remove(after));
        }
        Some(run)
    }
}

struct Running {
    gpu: Arc<Gpu>,
    copier: Arc<Copier>,
    workers: Dispatcher,
    lanes: [Lane; LANES],
    spare_events: Vec<EventHandle>,
    fenced: VecDeque<(Vec<Fence>, Then)>,
    /// The stream that acquires are made on.
    acquiring: Option<Arc<Timeline>>,
    /// False once pinning has failed. Slots are then copied as pageable memory, which is slower.
    pinning: bool,
}

impl Running {
    fn run(mut self, commands: &Receiver<Command>) {
        let _ = process::unless_exiting(|| {
            self.gpu.driver().adopt_thread();
            Ok(())
        });
        let mut backoff = Backoff::new();
        loop {
            let busy = !self.fenced.is_empty() || self.lanes.iter().any(Lane::is_busy);
            let command = match (commands.try_recv(), backoff.sleep_time()) {
                (Err(TryRecvError::Empty), None) => {
                    std::thread::yield_now();
                    Err(RecvTimeoutError::Timeout)
                }
                (Err(TryRecvError::Empty), Some(time)) if busy => commands.recv_timeout(time),
                (Err(_), _) => commands.recv().map_err(Into::into),
                (Ok(command), _) => Ok(command),
            };
            let mut progressed = command.is_ok();
            match command {
                Ok(command) => [command]
                    .into_iter()
                    .chain(commands.try_iter().take(32))
                    .for_each(|command| self.obey(command)),
                Err(RecvTimeoutError::Timeout) => {}
                // Pending work keeps the engine, and so the sender, alive.
                Err(RecvTimeoutError::Disconnected) => return,
            }
            progressed |= (0..LANES).fold(false, |any, lane| any | self.advance(lane));
            progressed |= self.collect_fences();
            if progressed {
                backoff = Backoff::new();
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Copy(load) if load.segments.is_empty() => self.finish(vec![load], &Ok(())),
            Command::Copy(load) => {
                let lane = 2 * usize::from(load.urgent) + usize::from(load.way == Way::ToHost);
                self.lanes[lane].held.push(load);
            }
            Command::After(fences, then) if fences.is_empty() => {
                _ = thread::contain(|| then(Ok(())))
            }
            Command::After(fences, then) => self.fenced.push_back((fences, then)),
            Command::Acquire(then) => match process::unless_exiting(|| self.acquire()) {
                Ok(fence) => self.fenced.push_back((vec![fence], then)),
                Err(cause) => _ = thread::contain(|| then(Err(cause))),
            },
            Command::CheckHealth(lost) => {
                // A lost device fails every call. One failure alone might pass.
                let check = || {
                    process::unless_exiting(|| {
                        EventHandle::create(&self.gpu, EventKind::default())?.is_reached()
                    })
                };
                if let Err(cause @ Error::Driver { .. }) = check().or_else(|_| check()) {
                    lost(cause);
                }
            }
        }
    }

    /// A fence's event is a default one, whose record is a system-scope acquire.
    fn acquire(&mut self) -> Result<Fence> {
        match &mut self.acquiring {
            Some(timeline) => timeline.fence(),
            none => none.insert(Timeline::new(&self.gpu, &SideStream::new(&self.gpu)?.0)).fence(),
        }
    }

    /// Queues the copies of loads in neighbouring slots, and an event behind them.
    fn enqueue(&mut self, lane: usize, run: &mut [Load]) -> Result<EventHandle> {
        let stream = match &mut self.lanes[lane].stream {
            Some(stream) => stream.0.raw,
            none => none.insert(SideStream::new(&self.gpu)?).0.raw,
        };
        let segments = Segments::join(run.iter_mut().map(|load| mem::take(&mut load.segments)));
        let mut slab = run[0].slot.slab();
        self.pinning = self.pinning && slab.pin().is_ok();
        let event = self
            .spare_events
            .pop()
            .map_or_else(|| EventHandle::create(&self.gpu, EventKind::default()), Ok)?;
        // SAFETY: the stream and event are ours. Each load keeps its slot and its request, which
        // keeps the buffers, until the event is reached or the stream has been waited for.
        unsafe {
            self.copier.enqueue(stream, run[0].way, &slab, &segments, None)?;
            self.gpu.driver().record_event(event.raw, stream)?;
        }
        Ok(event)
    }

    /// Fails loads, once whatever they had queued has ended.
    fn abandon(&self, lane: usize, run: Vec<Load>, cause: Error) {
        if let Some(stream) = &self.lanes[lane].stream {
            let _ = process::unless_exiting(|| stream.run(|_| Ok(())));
        }
        self.finish(run, &Err(cause));
    }

    fn finish(&self, run: Vec<Load>, result: &Result<()>) {
        for Load { slot, done, .. } in run {
            let _ = thread::contain(|| done(slot, result.clone()));
        }
        self.workers.dispatch();
    }

    /// Keeps a lane's stream fed, and ends its oldest copy if that has been made.
    fn advance(&mut self, lane: usize) -> bool {
        let reached = self.lanes[lane]
            .in_flight
            .front()
            .map(|(event, _)| process::unless_exiting(|| event.is_reached()));
        let ended =
            self.lanes[lane].in_flight.pop_front_if(|_| !matches!(reached, Some(Ok(false))));
        // The link comes first: waking workers takes a while.
        while let Some(mut run) = self.lanes[lane].next_run() {
            match process::unless_exiting(|| self.enqueue(lane, &mut run)) {
                Ok(event) => self.lanes[lane].in_flight.push_back((event, run)),
                Err(cause) => self.abandon(lane, run, cause),
            }
        }
        let Some((event, run)) = ended else { return false };
        self.spare_events.push(event);
        match reached {
            Some(Err(cause)) => self.abandon(lane, run, cause),
            _ => self.finish(run, &Ok(())),
        }
        true
    }

    /// Polls a few of the waits, in rotation, so that thousands of them do not slow the copies.
    fn collect_fences(&mut self) -> bool {
        let mut any = false;
        for _ in 0..self.fenced.len().min(8) {
            let Some((mut fences, then)) = self.fenced.pop_front() else { break };
            let reached = process::unless_exiting(|| {
                while fences.last().map_or(Ok(false), Fence::is_reached)? {
                    fences.pop();
                }
                Ok(fences.is_empty())
            });
            match reached {
                Ok(false) => self.fenced.push_back((fences, then)),
                ended => {
                    any = true;
                    let _ = thread::contain(|| then(ended.map(drop)));
                }
            }
        }
        any
    }
}
