//! The one thread that calls the driver for requests that hold no stream.
//!
//! Workers cannot: a driver call may block behind a stream that is waiting for a worker. No stream
//! ever waits for the pump.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::load_queue::LoadQueue;
use crate::base::backoff::{self, Backoff};
use crate::base::error::{Error, Result};
use crate::base::{Priority, cpus, process, thread};
use crate::device::{
    Copier, EventHandle, EventKind, Fence, Gpu, LentCopy, Loan, OpenStream, Segments, Timeline, Way,
};
use crate::order::Record;
use crate::pool::{Block, Workers};

/// The link is kept this many slots ahead, besides the copy that it is making: enough to cover a
/// late wake-up of the pump.
const AHEAD: usize = 2;

/// How many commands are taken in a row, before the copies in flight are looked at again.
const COMMANDS_IN_A_ROW: usize = 32;

/// How many waits are polled in a row, so that thousands do not slow the copies.
const WAITS_IN_A_ROW: usize = 8;

/// More are, where one would otherwise be passed over for more rounds than this.
const ROUNDS_FOR_ALL_WAITS: usize = 64;

/// One piece's copies.
pub(super) struct Load {
    pub(super) way: Way,
    pub(super) priority: Priority,
    pub(super) slot: Block,
    /// They lie in the slot, and in buffers that `done` keeps.
    pub(super) segments: Segments,
    /// Whether more of its job's loads are on their way, and nothing waits for this one alone.
    pub(super) is_followed: bool,
    /// Runs on the pump once the device has finished with the slot.
    pub(super) done: Box<dyn FnOnce(Block, Result<()>) + Send>,
}

/// One window's copies.
pub(super) struct Lend {
    pub(super) priority: Priority,
    /// It has been mapped.
    pub(super) loan: Loan,
    /// They lie in the loan, and in buffers that `done` keeps.
    pub(super) copies: Vec<LentCopy>,
    /// Asked on the pump, just before the loan is pinned.
    pub(super) is_wanted: Box<dyn Fn() -> bool + Send>,
    /// Runs on the pump once the device has finished with the loan.
    pub(super) done: Box<dyn FnOnce(LendOutcome) + Send>,
}

/// What became of a [`Lend`].
pub(super) enum LendOutcome {
    Copied {
        pinning_time: Duration,
    },
    NotWanted,
    /// The driver would not pin the pages.
    Refused,
    /// Some copy may not have been made.
    Failed,
}

type Then = Box<dyn FnOnce(Result<()>) + Send>;

/// A point in a stream's work.
pub(super) enum Awaited {
    Fence(Fence),
    Record(Arc<Record>),
}

impl Awaited {
    /// What there is to wait for before `record`: nothing if it has been reached.
    pub(super) fn before(record: &Arc<Record>) -> Result<Vec<Self>> {
        Ok(if record.is_reached()? { Vec::new() } else { vec![Self::Record(Arc::clone(record))] })
    }

    fn is_reached(&self) -> Result<bool> {
        match self {
            Self::Fence(fence) => fence.is_reached(),
            Self::Record(record) => record.is_reached(),
        }
    }
}

/// What to do once some points have been reached.
struct Wait {
    points: Vec<Awaited>,
    then: Then,
}

enum Command {
    Copy(Load),
    /// Only wakes the pump, which then empties the load queue.
    Collect,
    Lend(Lend),
    After(Wait),
    Acquire(Then),
    CheckHealth(Box<dyn FnOnce(Error) + Send>),
}

/// The handle to the thread, which ends with it.
#[derive(Debug)]
pub(super) struct Pump {
    tools: Tools,
    commands: OnceLock<Sender<Command>>,
    /// Held while the thread is started. A second one would take loads from the queue and end
    /// with them unfinished.
    starting: Mutex<()>,
}

#[derive(Clone, Debug)]
struct Tools {
    gpu: Arc<Gpu>,
    copier: Arc<Copier>,
    /// They are woken whenever a slot comes back.
    workers: Arc<Workers>,
    load_queue: Arc<LoadQueue>,
}

impl Pump {
    pub(super) fn new(gpu: &Arc<Gpu>, copier: &Arc<Copier>, workers: &Arc<Workers>) -> Self {
        let tools = Tools {
            gpu: Arc::clone(gpu),
            copier: Arc::clone(copier),
            workers: Arc::clone(workers),
            load_queue: Arc::default(),
        };
        Self { tools, commands: OnceLock::new(), starting: Mutex::new(()) }
    }

    /// Starts the thread, unless that has been done. The other methods need it.
    pub(super) fn start(&self) -> Result<()> {
        if self.commands.get().is_some() {
            return Ok(());
        }
        let _starting = self.starting.lock();
        if self.commands.get().is_none() {
            let (sender, commands) = mpsc::channel();
            let pump = Running {
                tools: self.tools.clone(),
                tracks: Default::default(),
                spare_events: Vec::new(),
                lends: VecDeque::new(),
                waits: VecDeque::new(),
                acquiring: None,
            };
            thread::spawn("pump", move || pump.run(&commands))?;
            self.commands.get_or_init(|| sender);
        }
        Ok(())
    }

    fn send(&self, command: Command) {
        // The thread ends only with the sender.
        let _ = self.commands.get().expect("the pump has been started").send(command);
    }

    pub(super) fn copy(&self, load: Load) {
        if !(load.is_followed && cpus::are_scarce()) {
            self.send(Command::Copy(load));
        } else if self.tools.load_queue.add(load) {
            self.send(Command::Collect);
        }
    }

    pub(super) fn lend(&self, lend: Lend) {
        self.send(Command::Lend(lend));
    }

    /// Runs `then` on the pump once every point has been reached.
    pub(super) fn after(
        &self,
        points: Vec<Awaited>,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        self.send(Command::After(Wait { points, then: Box::new(then) }));
    }

    /// Runs `then` on the pump once the GPU's caches hold nothing from before this call. A direct
    /// read needs that: the disk writes to device memory behind their back.
    pub(super) fn acquire(&self, then: impl FnOnce(Result<()>) + Send + 'static) {
        self.send(Command::Acquire(Box::new(then)));
    }

    /// Runs `lost` if the device no longer runs anything.
    pub(super) fn check_health(&self, lost: impl FnOnce(Error) + Send + 'static) {
        self.send(Command::CheckHealth(Box::new(lost)));
    }
}

/// Copies that are queued together.
enum Shipment {
    /// They are in neighbouring slots.
    Loads(Vec<Load>),
    Window {
        lend: Lend,
        pinning_time: Duration,
    },
}

/// A shipment that has been queued, and the event behind it.
struct InFlight {
    event: EventHandle,
    shipment: Shipment,
}

impl InFlight {
    fn slots(&self) -> usize {
        if let Shipment::Loads(loads) = &self.shipment { loads.len() } else { 0 }
    }
}

/// One side stream. There is one for each way, and again for urgent copies.
#[derive(Default)]
struct Track {
    stream: Option<OpenStream>,
    /// Loads that wait for the link, oldest first. Waiting here and not on the stream lets
    /// neighbours join.
    held: Vec<Load>,
    in_flight: VecDeque<InFlight>,
}

impl Track {
    const COUNT: usize = 4;

    fn number_for(priority: Priority, way: Way) -> usize {
        2 * usize::from(priority == Priority::High) + usize::from(way == Way::ToHost)
    }

    fn is_busy(&self) -> bool {
        !self.in_flight.is_empty() || !self.held.is_empty()
    }

    /// Whether its copies can wait to be looked at until the next load comes.
    fn can_wait(&self) -> bool {
        let is_followed = |queued: &InFlight| match &queued.shipment {
            Shipment::Loads(loads) => loads.iter().all(|load| load.is_followed),
            Shipment::Window { .. } => false,
        };
        self.held.is_empty() && self.in_flight.iter().all(is_followed)
    }

    /// The oldest held load and those in the slots around it, unless the link is `lead` slots ahead.
    fn next_loads(&mut self, lead: usize) -> Option<Vec<Load>> {
        let ahead: usize = self.in_flight.iter().skip(1).map(InFlight::slots).sum();
        if self.held.is_empty() || ahead >= lead {
            return None;
        }
        let mut loads = vec![self.held.remove(0)];
        while let Some(before) =
            self.held.iter().position(|load| load.slot.is_followed_by(&loads[0].slot))
        {
            loads.insert(0, self.held.remove(before));
        }
        while let Some(after) =
            self.held.iter().position(|load| loads[loads.len() - 1].slot.is_followed_by(&load.slot))
        {
            loads.push(self.held.remove(after));
        }
        Some(loads)
    }
}

/// The thread's own state.
struct Running {
    tools: Tools,
    tracks: [Track; Track::COUNT],
    spare_events: Vec<EventHandle>,
    /// Those that have not been pinned yet.
    lends: VecDeque<Lend>,
    waits: VecDeque<Wait>,
    /// Of the stream that acquires are made on.
    acquiring: Option<Arc<Timeline>>,
}

impl Running {
    fn run(mut self, commands: &Receiver<Command>) {
        let _ = process::unless_exiting(|| {
            self.tools.gpu.driver().adopt_thread();
            Ok(())
        });
        let mut backoff = Backoff::new();
        loop {
            let mut has_progressed = false;
            match self.receive(commands, &backoff) {
                Ok(first) => {
                    self.obey(first);
                    commands
                        .try_iter()
                        .take(COMMANDS_IN_A_ROW)
                        .for_each(|command| self.obey(command));
                    has_progressed = true;
                }
                Err(RecvTimeoutError::Timeout) => {}
                // Pending work keeps the sender alive.
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let left = self.tools.load_queue.take();
            has_progressed |= !left.is_empty();
            left.into_iter().for_each(|load| self.obey(Command::Copy(load)));
            for track in 0..Track::COUNT {
                while self.advance(track) {
                    has_progressed = true;
                }
            }
            has_progressed |= self.poll_waits();
            has_progressed |= self.pin_next();
            if has_progressed {
                backoff = Backoff::new();
            }
        }
    }

    /// Waits for a command, but with work in flight only until it is time to poll that again.
    fn receive(
        &self,
        commands: &Receiver<Command>,
        backoff: &Backoff,
    ) -> Result<Command, RecvTimeoutError> {
        let is_busy = !self.waits.is_empty() || self.tracks.iter().any(Track::is_busy);
        // Where CPUs are scarce, each wake-up takes one from a worker.
        let can_wait = || {
            cpus::are_scarce() && self.waits.is_empty() && self.tracks.iter().all(Track::can_wait)
        };
        let sleep_time = if can_wait() { Some(backoff::LONGEST) } else { backoff.sleep_time() };
        match (commands.try_recv(), sleep_time) {
            (Ok(command), _) => Ok(command),
            _ if !self.lends.is_empty() => Err(RecvTimeoutError::Timeout),
            (Err(TryRecvError::Empty), None) => {
                std::thread::yield_now();
                Err(RecvTimeoutError::Timeout)
            }
            (Err(TryRecvError::Empty), Some(time)) if is_busy => commands.recv_timeout(time),
            _ if !self.tools.load_queue.unwatch_if_empty() => Err(RecvTimeoutError::Timeout),
            (Err(_), _) => commands.recv().map_err(Into::into),
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Copy(load) if load.segments.is_empty() => {
                self.finish(Shipment::Loads(vec![load]), &Ok(()))
            }
            Command::Copy(load) => {
                self.tracks[Track::number_for(load.priority, load.way)].held.push(load)
            }
            Command::Collect => {}
            Command::Lend(lend) => self.lends.push_back(lend),
            Command::After(wait) => self.waits.push_back(wait),
            Command::Acquire(then) => match process::unless_exiting(|| self.acquire()) {
                Ok(fence) => {
                    self.waits.push_back(Wait { points: vec![Awaited::Fence(fence)], then })
                }
                Err(cause) => _ = thread::contain(|| then(Err(cause))),
            },
            Command::CheckHealth(lost) => {
                // A lost device fails every call. One failure alone might pass.
                if let Err(cause @ Error::Driver { .. }) = self.ping().or_else(|_| self.ping()) {
                    lost(cause);
                }
            }
        }
    }

    fn new_event(&self) -> Result<EventHandle> {
        EventHandle::create(&self.tools.gpu, EventKind::default())
    }

    fn ping(&self) -> Result<bool> {
        process::unless_exiting(|| self.new_event()?.is_reached())
    }

    /// A fence's event is a default one, whose record is a system-scope acquire.
    fn acquire(&mut self) -> Result<Fence> {
        match &mut self.acquiring {
            Some(timeline) => timeline.fence(),
            none => {
                none.insert(Timeline::new(&OpenStream::for_own_copies(&self.tools.gpu)?)).fence()
            }
        }
    }

    /// Queues a shipment's copies, and an event behind them.
    fn enqueue(&mut self, track: usize, shipment: &mut Shipment) -> Result<EventHandle> {
        let event = self.spare_events.pop().map_or_else(|| self.new_event(), Ok)?;
        let stream = match &mut self.tracks[track].stream {
            Some(stream) => stream,
            none => none.insert(OpenStream::for_own_copies(&self.tools.gpu)?),
        };
        let stream = stream.live();
        match shipment {
            Shipment::Loads(loads) => {
                let segments =
                    Segments::join(loads.iter_mut().map(|load| mem::take(&mut load.segments)));
                let Load { way, slot, .. } = &loads[0];
                slot.pin_if_possible();
                // SAFETY: each load keeps its slot and its buffers until the event is reached or
                // the stream has been waited for.
                unsafe { self.tools.copier.enqueue(stream, *way, slot.slab(), &segments) }?;
            }
            Shipment::Window { lend, .. } => {
                for copy in &lend.copies {
                    // SAFETY: the same holds of the loan and its buffers.
                    unsafe { lend.loan.enqueue(stream, *copy) }?;
                }
            }
        }
        event.record(stream)?;
        Ok(event)
    }

    /// Puts a shipment on a track's stream, or fails it.
    fn ship(&mut self, track: usize, mut shipment: Shipment) {
        match process::unless_exiting(|| self.enqueue(track, &mut shipment)) {
            Ok(event) => self.tracks[track].in_flight.push_back(InFlight { event, shipment }),
            Err(cause) => self.abandon(track, shipment, cause),
        }
    }

    /// Ships a track's held loads, until the link is `lead` slots ahead.
    fn feed(&mut self, track: usize, lead: usize) {
        while let Some(loads) = self.tracks[track].next_loads(lead) {
            self.ship(track, Shipment::Loads(loads));
        }
    }

    /// Fails a shipment, once whatever it had queued has ended.
    fn abandon(&self, track: usize, shipment: Shipment, cause: Error) {
        if let Some(stream) = &self.tracks[track].stream {
            let _ = process::unless_exiting(|| stream.run(|_| Ok(())));
        }
        self.finish(shipment, &Err(cause));
    }

    fn finish(&self, shipment: Shipment, result: &Result<()>) {
        match shipment {
            Shipment::Loads(loads) => {
                for Load { slot, done, .. } in loads {
                    let _ = thread::contain(|| done(slot, result.clone()));
                }
                self.tools.workers.wake();
            }
            Shipment::Window { lend, pinning_time } if result.is_ok() => {
                self.end_lend(lend, LendOutcome::Copied { pinning_time });
            }
            Shipment::Window { lend, .. } => self.end_lend(lend, LendOutcome::Failed),
        }
    }

    fn end_lend(&self, lend: Lend, lending: LendOutcome) {
        let Lend { loan, is_wanted, done, .. } = lend;
        // The request may end with `done`, and must not be seen to end before its loan has.
        drop((loan, is_wanted));
        let _ = thread::contain(|| done(lending));
        self.tools.workers.wake();
    }

    /// Pins and ships the oldest window, and says whether there was one.
    fn pin_next(&mut self) -> bool {
        let Some(mut lend) = self.lends.pop_front() else { return false };
        if !(lend.is_wanted)() {
            self.end_lend(lend, LendOutcome::NotWanted);
            return true;
        }
        // No copy can be queued while the driver pins, so the link first gets all that there is.
        (0..Track::COUNT).for_each(|track| self.feed(track, usize::MAX));
        let start = Instant::now();
        match process::unless_exiting(|| lend.loan.pin()) {
            Ok(()) => {
                let track = Track::number_for(lend.priority, Way::ToDevice);
                self.ship(track, Shipment::Window { lend, pinning_time: start.elapsed() });
            }
            Err(_) => self.end_lend(lend, LendOutcome::Refused),
        }
        true
    }

    /// Keeps a track's stream fed, and ends its oldest copy if that has been made.
    fn advance(&mut self, track: usize) -> bool {
        let in_flight = &mut self.tracks[track].in_flight;
        let reached =
            in_flight.front().map(|oldest| process::unless_exiting(|| oldest.event.is_reached()));
        let ended = in_flight.pop_front_if(|_| !matches!(reached, Some(Ok(false))));
        // The link comes first: waking workers takes a while.
        // A load that is held back would cost another wake-up, and few CPUs never outrun the link.
        self.feed(track, if cpus::are_scarce() { usize::MAX } else { AHEAD });
        let Some(InFlight { event, shipment }) = ended else { return false };
        self.spare_events.push(event);
        match reached {
            Some(Err(cause)) => self.abandon(track, shipment, cause),
            _ => self.finish(shipment, &Ok(())),
        }
        true
    }

    /// Polls a few of the waits, in rotation, and says whether any has ended.
    fn poll_waits(&mut self) -> bool {
        let mut any_ended = false;
        let share = (self.waits.len() / ROUNDS_FOR_ALL_WAITS).max(WAITS_IN_A_ROW);
        for _ in 0..self.waits.len().min(share) {
            let Some(mut wait) = self.waits.pop_front() else { break };
            let reached = process::unless_exiting(|| {
                while wait.points.last().map_or(Ok(false), Awaited::is_reached)? {
                    wait.points.pop();
                }
                Ok(wait.points.is_empty())
            });
            if matches!(reached, Ok(false)) {
                self.waits.push_back(wait);
            } else {
                any_ended = true;
                let _ = thread::contain(|| (wait.then)(reached.map(drop)));
            }
        }
        any_ended
    }
}

#[test]
fn requests_that_race_to_start_the_pump_start_one_thread() {
    use std::sync::Barrier;

    use super::{Config, Engine};
    use crate::base::Runtime;

    const RACERS: usize = 8;
    let config = Config { runtime: Some(Runtime::Host), ..Config::default() };
    for _ in 0..50 {
        let engine = Engine::open(&config).unwrap();
        let pump = &engine.common.pump;
        let barrier = Barrier::new(RACERS);
        std::thread::scope(|scope| {
            for _ in 0..RACERS {
                scope.spawn(|| {
                    barrier.wait();
                    pump.start().unwrap();
                    // The handle has the queue, and so has each thread that could take from it.
                    assert_eq!(Arc::strong_count(&pump.tools.load_queue), 2);
                });
            }
        });
    }
}
