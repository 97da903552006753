//! Other libraries, timed turn about with ours. They live in one process, so that its imports and
//! its GPU context are paid for once. dev/bench/peers/peers.py is that program, and has the protocol.
//!
//! A peer that fails is reported and left out. It never ends the benchmark.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::affinity;
use super::child::{Answer, Child};
use super::runs::{Run, Runs};
use super::step::{Step, Taken};

/// A tuning stays in a race while it reaches this share of the leader's rate.
const CLOSE: f64 = 0.85;

/// No more than this many run after the first round.
const FINALISTS: usize = 3;

/// Starting the process, with its imports, may take this many times as long as a run.
const START_FACTOR: u32 = 3;

/// One library at one tuning.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Peer {
    pub(super) library: String,
    pub(super) tuning: String,
    /// It is our own C library or wheel, which should keep up with the Rust API.
    #[serde(default)]
    pub(super) own: bool,
}

impl Peer {
    pub(super) fn name(&self) -> String {
        format!("{} ({})", self.library, self.tuning)
    }
}

/// What a peer reached in a race.
pub(super) struct Standing {
    pub(super) peer: Peer,
    /// In GB/s, until a row with another unit converts it.
    pub(super) value: f64,
    pub(super) cpu_ms_per_gb: f64,
    pub(super) runs: usize,
}

impl Standing {
    /// From a single run, whose CPU time was not taken.
    pub(super) fn of_one(peer: &Peer, value: f64) -> Self {
        Self { peer: peer.clone(), value, cpu_ms_per_gb: 0.0, runs: 1 }
    }

    fn new(peer: &Peer, runs: &Runs) -> Self {
        Self {
            peer: peer.clone(),
            value: runs.rate(),
            cpu_ms_per_gb: runs.cpu_ms_per_gb(),
            runs: runs.0.len(),
        }
    }
}

/// What the peers are to do, and where.
#[derive(Clone, Serialize)]
struct Task {
    workload: &'static str,
    cpus: Vec<usize>,
    /// How many transfers one run makes, back to back.
    repeats: usize,
}

#[derive(Serialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
enum Question<'a> {
    Ready,
    Peers { task: &'a Task },
    Run { task: &'a Task, peer: &'a Peer },
    Step { step: &'a Step, peer: &'a Peer },
}

/// A run, with who made it. A first transfer has a tuning of the process's own choice.
#[derive(Deserialize)]
struct PeerRun {
    peer: Peer,
    #[serde(flatten)]
    run: Run,
}

/// How to start the peers' process.
pub(super) struct Program {
    pub(super) path: PathBuf,
    pub(super) arguments: Vec<OsString>,
    /// How long one run may take.
    pub(super) limit: Duration,
}

impl Program {
    fn start(&self) -> Result<Child> {
        Child::start(Command::new(&self.path).args(&self.arguments))
    }
}

#[derive(Default)]
struct State {
    /// There is none without `--peers`, or once it has failed to start.
    program: Option<Program>,
    child: Option<Child>,
    is_ready: bool,
    /// The libraries that have run in the present process.
    warm: BTreeSet<String>,
    /// Each library's very first transfer.
    firsts: BTreeMap<String, PeerRun>,
    /// The libraries that have hung or ended the process. Each costs one restart, and no more.
    barred: BTreeSet<String>,
    failures: Vec<String>,
}

impl State {
    fn fail(&mut self, who: &str, why: &str) {
        let failure = format!("{who} failed: {why}");
        crate::tell(&failure);
        self.failures.push(failure);
    }

    /// Starts the process if there is none, and waits for its imports.
    fn await_start(&mut self) -> Result<()> {
        let Some(program) = self.program.as_ref().filter(|_| !self.is_ready) else {
            return Ok(());
        };
        let mut child = self.child.take().map_or_else(|| program.start(), Ok)?;
        if let Answer::<()>::Error(error) =
            child.ask(&Question::Ready, START_FACTOR * program.limit)?
        {
            anyhow::bail!(error);
        }
        self.child = Some(child);
        self.is_ready = true;
        Ok(())
    }

    /// Whether the process is there to be asked.
    fn get_ready(&mut self) -> bool {
        if let Err(error) = self.await_start() {
            self.fail("starting the peers", &crate::describe(&error));
            self.program = None;
        }
        self.is_ready
    }

    /// A failure is put down to `who`. One that loses the process leaves `is_ready` false.
    fn ask<T: DeserializeOwned>(&mut self, who: &str, question: &Question<'_>) -> Option<T> {
        let limit = self.program.as_ref()?.limit;
        match self.child.as_mut()?.ask(question, limit) {
            Ok(Answer::Ok(value)) => return Some(value),
            Ok(Answer::Error(error)) => self.fail(who, &error),
            Err(error) => {
                self.fail(who, &crate::describe(&error));
                self.child = None;
                self.is_ready = false;
                self.warm.clear();
            }
        }
        None
    }

    fn peers(&mut self, task: &Task) -> Vec<Peer> {
        if !self.get_ready() {
            return Vec::new();
        }
        let peers = self.ask("listing the peers", &Question::Peers { task });
        if !self.is_ready {
            self.program = None;
        }
        peers.unwrap_or_default()
    }

    fn ask_library<T: DeserializeOwned>(
        &mut self,
        peer: &Peer,
        who: &str,
        question: &Question<'_>,
    ) -> Option<T> {
        if self.barred.contains(&peer.library) || !self.get_ready() {
            return None;
        }
        let answer = self.ask(who, question);
        if !self.is_ready {
            self.barred.insert(peer.library.clone());
        }
        answer
    }

    fn run(&mut self, task: &Task, peer: &Peer) -> Option<PeerRun> {
        let who = format!("{} in {}", peer.name(), task.workload);
        self.ask_library(peer, &who, &Question::Run { task, peer })
    }

    /// A library's first transfer pins memory and starts threads, so no race counts it.
    fn warm_up(&mut self, peer: &Peer, cpus: &[usize]) {
        if self.warm.insert(peer.library.clone()) {
            let task = Task { workload: "first", cpus: cpus.to_vec(), repeats: 1 };
            if let Some(run) = self.run(&task, peer) {
                self.firsts.entry(peer.library.clone()).or_insert(run);
            }
        }
    }
}

/// The peers' process. Without one, every race is empty.
pub(super) struct Peers {
    state: Mutex<State>,
    all_cpus: Vec<usize>,
}

impl Peers {
    /// Starts `program`, and does not wait for it.
    pub(super) fn start(program: Option<Program>) -> Result<Self> {
        let child = program.as_ref().map(Program::start).transpose()?;
        let state = Mutex::new(State { program, child, ..State::default() });
        Ok(Self { state, all_cpus: affinity::allowed()? })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the process's imports, which would take CPUs from a measurement.
    pub(super) fn await_start(&self) {
        self.state().get_ready();
    }

    pub(super) fn failures(&self) -> Vec<String> {
        self.state().failures.clone()
    }

    /// The libraries that run a workload on these CPUs.
    pub(super) fn of(&self, workload: &'static str, cpus: &[usize]) -> Vec<Peer> {
        self.state().peers(&Task { workload, cpus: cpus.to_vec(), repeats: 1 })
    }

    /// Has a library take a step in new processes. If it fails, that has been reported.
    pub(super) fn take(&self, peer: &Peer, step: &Step) -> Option<Vec<Taken>> {
        let who = format!("{} in life", peer.name());
        self.state().ask_library(peer, &who, &Question::Step { step, peer })
    }

    /// A race on every CPU. The input should be cached when it is made.
    pub(super) fn race(&self, workload: &'static str) -> Race<'_> {
        self.race_on(workload, &self.all_cpus)
    }

    pub(super) fn race_on(&self, workload: &'static str, cpus: &[usize]) -> Race<'_> {
        let task = Task { workload, cpus: cpus.to_vec(), repeats: 1 };
        let mut state = self.state();
        let peers = state.peers(&task);
        for peer in &peers {
            state.warm_up(peer, &self.all_cpus);
        }
        Race::new(self, task, peers)
    }
}

struct Entrant {
    peer: Peer,
    runs: Runs,
    is_running: bool,
}

/// The peers' turns at one workload. All have the first, and then only those near the lead.
pub(super) struct Race<'a> {
    peers: &'a Peers,
    task: Task,
    /// After a round, each has a run, and the fastest comes first.
    entrants: Vec<Entrant>,
    /// The peers run in one of every so many rounds.
    stride: usize,
    rounds: usize,
}

impl<'a> Race<'a> {
    fn new(peers: &'a Peers, task: Task, entrants: Vec<Peer>) -> Self {
        let enter = |peer| Entrant { peer, runs: Runs::default(), is_running: true };
        let entrants = entrants.into_iter().map(enter).collect();
        Self { peers, task, entrants, stride: 1, rounds: 0 }
    }

    /// Gives the peers a turn in only one of every `stride` rounds.
    pub(super) fn every(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// A new race of this one's two leaders, with `repeats` transfers in each run.
    pub(super) fn rematch(self, repeats: usize) -> Self {
        let leaders = self.entrants.into_iter().filter(|entrant| entrant.is_running).take(2);
        let leaders = leaders.map(|entrant| entrant.peer).collect();
        Self::new(self.peers, Task { repeats, ..self.task }, leaders)
    }

    pub(super) fn cpu_count(&self) -> usize {
        self.task.cpus.len()
    }

    pub(super) fn round(&mut self) {
        self.rounds += 1;
        if !(self.rounds - 1).is_multiple_of(self.stride) {
            return;
        }
        let mut state = self.peers.state();
        for entrant in self.entrants.iter_mut().filter(|entrant| entrant.is_running) {
            state.warm_up(&entrant.peer, &self.peers.all_cpus);
            let run = state.run(&self.task, &entrant.peer);
            entrant.is_running = run.is_some();
            entrant.runs.0.extend(run.map(|answer| answer.run));
        }
        // A restart belongs in no round of ours.
        state.get_ready();
        self.entrants.retain(|entrant| !entrant.runs.0.is_empty());
        self.entrants.sort_by(|a, b| b.runs.rate().total_cmp(&a.runs.rate()));

        let mut lead = 0.0f64;
        let rivals = self.entrants.iter_mut().filter(|entrant| !entrant.peer.own);
        for (place, entrant) in rivals.enumerate() {
            lead = lead.max(entrant.runs.rate());
            entrant.is_running &= place < FINALISTS && entrant.runs.rate() >= CLOSE * lead;
        }
    }

    /// Each library at its best tuning and at its default, the fastest first.
    pub(super) fn standings(&self) -> Vec<Standing> {
        let mut seen = BTreeSet::new();
        let entrants = self.entrants.iter().filter(|entrant| !entrant.runs.0.is_empty());
        entrants
            .filter(|Entrant { peer, .. }| seen.insert(&peer.library) || peer.tuning == "default")
            .map(|entrant| Standing::new(&entrant.peer, &entrant.runs))
            .collect()
    }

    /// The first transfer of each other library in this race, the fastest first.
    pub(super) fn firsts(&self) -> Vec<Standing> {
        let is_rival = |library: &String| {
            self.entrants.iter().any(|Entrant { peer, .. }| peer.library == *library && !peer.own)
        };
        let state = self.peers.state();
        let firsts = state.firsts.values().filter(|first| is_rival(&first.peer.library));
        let mut standings: Vec<_> =
            firsts.map(|PeerRun { peer, run }| Standing::new(peer, &Runs(vec![*run]))).collect();
        standings.sort_by(|a, b| b.value.total_cmp(&a.value));
        standings
    }
}
