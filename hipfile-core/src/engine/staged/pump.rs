//! The one thread that calls the driver for requests that hold no stream.
//!
//! Workers cannot: a driver call may block behind a stream that is waiting for a worker. No stream
//! ever waits for the pump.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, OnceLock};

use super::slots::Slot;
use crate::engine::Engine;
use crate::engine::copier::{Copier, Segments};
use crate::engine::scheduler::Dispatcher;
use crate::error::{Error, Result};
use crate::gpu::{Gpu, OwnedEvent, SideStream};
use crate::order::marks::Fence;
use crate::runtime::{EventKind, Way};
use crate::util::backoff::Backoff;
use crate::util::{process, thread};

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

    /// Runs `lost` if the device no longer runs anything.
    pub(in crate::engine) fn check_health(&self, lost: impl FnOnce(Error) + Send + 'static) {
        self.send(Command::CheckHealth(Box::new(lost)));
    }
}

#[derive(Default)]
struct Lane {
    stream: Option<SideStream>,
    in_flight: VecDeque<(OwnedEvent, Load)>,
}

/// One lane for urgent copies, and two for each way: the second fills the link while the first
/// goes from one copy to the next.
const LANES: usize = 5;

struct Running {
    gpu: Arc<Gpu>,
    copier: Arc<Copier>,
    workers: Dispatcher,
    lanes: [Lane; LANES],
    spare_events: Vec<OwnedEvent>,
    fenced: VecDeque<(Vec<Fence>, Then)>,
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
            let busy =
                !self.fenced.is_empty() || self.lanes.iter().any(|lane| !lane.in_flight.is_empty());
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
                Ok(command) => self.obey(command),
                Err(RecvTimeoutError::Timeout) => {}
                // Pending work keeps the engine, and so the sender, alive.
                Err(RecvTimeoutError::Disconnected) => return,
            }
            progressed |= self.collect_copies() | self.collect_fences();
            if progressed {
                backoff = Backoff::new();
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Copy(load) if load.segments.is_empty() => self.finish(load, Ok(())),
            Command::Copy(mut load) => {
                let first = if load.way == Way::ToDevice { 1 } else { 3 };
                let shorter = first
                    + usize::from(
                        self.lanes[first].in_flight.len() > self.lanes[first + 1].in_flight.len(),
                    );
                let lane = if load.urgent { 0 } else { shorter };
                match process::unless_exiting(|| self.enqueue(lane, &mut load)) {
                    Ok(event) => self.lanes[lane].in_flight.push_back((event, load)),
                    Err(cause) => self.abandon(lane, load, cause),
                }
            }
            Command::After(fences, then) if fences.is_empty() => {
                _ = thread::contain(|| then(Ok(())))
            }
            Command::After(fences, then) => self.fenced.push_back((fences, then)),
            Command::CheckHealth(lost) => {
                // A lost device fails every call. One failure alone might pass.
                let check = || {
                    process::unless_exiting(|| {
                        OwnedEvent::new(&self.gpu, EventKind::default())?.is_reached()
                    })
                };
                if let Err(cause @ Error::Driver { .. }) = check().or_else(|_| check()) {
                    lost(cause);
                }
            }
        }
    }

    fn enqueue(&mut self, lane: usize, load: &mut Load) -> Result<OwnedEvent> {
        let stream = match &mut self.lanes[lane].stream {
            Some(stream) => stream.raw,
            none => none.insert(SideStream::new(&self.gpu)?).raw,
        };
        let staging = load.slot.staging();
        self.pinning = self.pinning && staging.pin().is_ok();
        let event = self
            .spare_events
            .pop()
            .map_or_else(|| OwnedEvent::new(&self.gpu, EventKind::default()), Ok)?;
        // SAFETY: the stream and event are ours. The load keeps its slot and its request, which
        // keeps the buffers, until the event is reached or the stream has been waited for.
        unsafe {
            self.copier.enqueue(stream, load.way, staging, &load.segments)?;
            self.gpu.driver().record_event(event.raw, stream)?;
        }
        Ok(event)
    }

    /// Fails a load, once whatever it had queued has ended.
    fn abandon(&self, lane: usize, load: Load, cause: Error) {
        if let Some(stream) = &self.lanes[lane].stream {
            let _ = process::unless_exiting(|| stream.run(|_| Ok(())));
        }
        self.finish(load, Err(cause));
    }

    fn finish(&self, Load { slot, done, .. }: Load, result: Result<()>) {
        let _ = thread::contain(|| done(slot, result));
        self.workers.dispatch();
    }

    fn collect_copies(&mut self) -> bool {
        let mut any = false;
        for lane in 0..LANES {
            while let Some((event, _)) = self.lanes[lane].in_flight.front() {
                let reached = process::unless_exiting(|| event.is_reached());
                let ended =
                    self.lanes[lane].in_flight.pop_front_if(|_| !matches!(reached, Ok(false)));
                let Some((event, load)) = ended else { break };
                any = true;
                self.spare_events.push(event);
                match reached {
                    Ok(_) => self.finish(load, Ok(())),
                    Err(cause) => self.abandon(lane, load, cause),
                }
            }
        }
        any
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
