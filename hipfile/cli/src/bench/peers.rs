//! Other libraries, which take turns with ours. They live in one process, so that its imports and
//! its GPU context are paid for once. dev/bench/peers/peers.py is that program, and has the protocol.
//!
//! A peer that fails is reported and left out. It never ends the benchmark.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::subprocess::Step;
use crate::harness::{Baseline, Child, Lost, Run, allowed_cpus, median_of};

/// A tuning stays in a race while it reaches this share of the leader's rate.
const CLOSE: f64 = 0.85;

/// No more than this many run after the first round.
const FINALISTS: usize = 3;

/// Starting the process, with its imports, may take this many times as long as a run.
const START_FACTOR: u32 = 3;

/// One library at one tuning.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Peer {
    library: String,
    tuning: String,
    /// It is our own C library or wheel.
    #[serde(default)]
    pub(super) own: bool,
}

impl Peer {
    fn name(&self) -> String {
        format!("{} ({})", self.library, self.tuning)
    }

    /// Its figure from a single run.
    pub(super) fn single(&self, value: f64) -> Baseline {
        let (library, is_own) = (Some(self.library.clone()), self.own);
        Baseline { name: self.name(), value, cpu_ms_per_gb: None, library, runs: Some(1), is_own }
    }

    fn medians(&self, runs: &[Run]) -> Baseline {
        let cpu_ms_per_gb = Some(median_of(runs, Run::cpu_ms_per_gb));
        let rate = median_of(runs, Run::rate);
        Baseline { cpu_ms_per_gb, runs: Some(runs.len()), ..self.single(rate) }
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

#[derive(Default)]
struct Process {
    /// There is none without `--peers`, or once it has failed to start.
    command: Option<Command>,
    /// How long one run may take.
    timeout: Duration,
    child: Option<Child>,
    /// The libraries that have run in the present child.
    warm: BTreeSet<String>,
    /// Each library's very first transfer.
    firsts: BTreeMap<String, PeerRun>,
    /// The libraries that have hung or ended the process. Each costs one restart, and no more.
    barred: BTreeSet<String>,
    failures: Vec<String>,
}

impl Process {
    fn fail(&mut self, who: &str, error: &anyhow::Error) {
        let failure = format!("{who} failed: {}", crate::describe(error));
        crate::tell(&failure);
        self.failures.push(failure);
    }

    fn spawn(&mut self) -> Option<Result<Child>> {
        Some(Child::start(self.command.as_mut()?, &Question::Ready))
    }

    /// Waits for a new child's imports, which would take CPUs from a measurement.
    fn await_imports(&mut self, child: Result<Child>) {
        let timeout = START_FACTOR * self.timeout;
        match child.and_then(|mut child| child.receive(timeout).map(|()| child)) {
            Ok(child) => self.child = Some(child),
            Err(error) => {
                self.fail("starting the peers", &error);
                self.command = None;
            }
        }
    }

    fn restart_if_lost(&mut self) {
        if self.child.is_none()
            && let Some(child) = self.spawn()
        {
            self.warm.clear();
            self.await_imports(child);
        }
    }

    /// A failure is put down to `who`. One that loses the child leaves none.
    fn ask<T: DeserializeOwned>(&mut self, who: &str, question: &Question<'_>) -> Option<T> {
        self.restart_if_lost();
        let child = self.child.as_mut()?;
        let answer = child.send(question).and_then(|()| child.receive(self.timeout));
        if let Err(error) = &answer {
            self.fail(who, error);
            self.child.take_if(|_| error.is::<Lost>());
        }
        answer.ok()
    }

    fn ask_peer<T: DeserializeOwned>(
        &mut self,
        peer: &Peer,
        workload: &str,
        question: &Question<'_>,
    ) -> Option<T> {
        if self.barred.contains(&peer.library) {
            return None;
        }
        let answer = self.ask(&format!("{} in {workload}", peer.name()), question);
        if self.child.is_none() {
            self.barred.insert(peer.library.clone());
        }
        answer
    }

    fn run(&mut self, task: &Task, peer: &Peer) -> Option<PeerRun> {
        self.ask_peer(peer, task.workload, &Question::Run { task, peer })
    }

    /// A library's first transfer pins memory and starts threads, so no race counts it.
    fn warm_up(&mut self, peer: &Peer, cpus: &[usize]) {
        self.restart_if_lost();
        if self.warm.insert(peer.library.clone()) {
            let task = Task { workload: "first", cpus: cpus.to_vec(), repeats: 1 };
            if let Some(run) = self.run(&task, peer) {
                self.firsts.entry(peer.library.clone()).or_insert(run);
            }
        }
    }
}

/// Without a program to run them, every race is empty.
pub(super) struct Peers {
    process: Mutex<Process>,
    all_cpus: Vec<usize>,
}

impl Peers {
    /// Starts their process, and calls `meanwhile` while that makes its imports.
    pub(super) fn start<T>(
        command: Option<Command>,
        timeout: Duration,
        meanwhile: impl FnOnce() -> Result<T>,
    ) -> Result<(Self, T)> {
        let mut process = Process { command, timeout, ..Process::default() };
        let child = process.spawn().transpose()?;
        let value = meanwhile()?;
        if let Some(child) = child {
            process.await_imports(Ok(child));
        }
        Ok((Self { process: Mutex::new(process), all_cpus: allowed_cpus()? }, value))
    }

    pub(super) fn failures(&self) -> Vec<String> {
        self.process.lock().failures.clone()
    }

    /// Those that run a workload on these CPUs.
    pub(super) fn of(&self, workload: &'static str, cpus: &[usize]) -> Vec<Peer> {
        let task = &Task { workload, cpus: cpus.to_vec(), repeats: 1 };
        let mut process = self.process.lock();
        let peers = process.ask("listing the peers", &Question::Peers { task });
        if process.child.is_none() {
            process.command = None;
        }
        peers.unwrap_or_default()
    }

    /// Has a library take a step in new processes. If it fails, that has been reported.
    pub(super) fn take(&self, peer: &Peer, step: &Step) -> Option<Vec<Run>> {
        self.process.lock().ask_peer(peer, "life", &Question::Step { step, peer })
    }

    /// A race on every CPU. The input should be cached when it is made.
    pub(super) fn race(&self, workload: &'static str) -> Race<'_> {
        self.race_on(workload, &self.all_cpus)
    }

    pub(super) fn race_on(&self, workload: &'static str, cpus: &[usize]) -> Race<'_> {
        let peers = self.of(workload, cpus);
        for peer in &peers {
            self.process.lock().warm_up(peer, &self.all_cpus);
        }
        Race::new(self, Task { workload, cpus: cpus.to_vec(), repeats: 1 }, peers)
    }
}

struct Entrant {
    peer: Peer,
    runs: Vec<Run>,
    is_running: bool,
}

impl Entrant {
    fn rate(&self) -> f64 {
        median_of(&self.runs, Run::rate)
    }
}

/// The peers' turns at one workload. All have the first, and then only those near the lead.
pub(super) struct Race<'a> {
    peers: &'a Peers,
    task: Task,
    /// After a round, each has a run, and the fastest comes first.
    entrants: Vec<Entrant>,
}

impl<'a> Race<'a> {
    fn new(peers: &'a Peers, task: Task, entrants: impl IntoIterator<Item = Peer>) -> Self {
        let enter = |peer| Entrant { peer, runs: Vec::new(), is_running: true };
        Self { peers, task, entrants: entrants.into_iter().map(enter).collect() }
    }

    /// A new race of this one's two leaders, with `repeats` transfers in each run.
    pub(super) fn rematch(self, repeats: usize) -> Self {
        let leaders = self.entrants.into_iter().filter(|entrant| entrant.is_running).take(2);
        Self::new(self.peers, Task { repeats, ..self.task }, leaders.map(|entrant| entrant.peer))
    }

    pub(super) fn cpu_count(&self) -> usize {
        self.task.cpus.len()
    }

    pub(super) fn round(&mut self) {
        let mut process = self.peers.process.lock();
        for entrant in self.entrants.iter_mut().filter(|entrant| entrant.is_running) {
            process.warm_up(&entrant.peer, &self.peers.all_cpus);
            let run = process.run(&self.task, &entrant.peer);
            entrant.is_running = run.is_some();
            entrant.runs.extend(run.map(|answer| answer.run));
        }
        // A restart belongs in no round of ours.
        process.restart_if_lost();
        self.entrants.retain(|entrant| !entrant.runs.is_empty());
        self.entrants.sort_by(|a, b| b.rate().total_cmp(&a.rate()));

        let mut lead = 0.0f64;
        let rivals = self.entrants.iter_mut().filter(|entrant| !entrant.peer.own);
        for (place, entrant) in rivals.enumerate() {
            lead = lead.max(entrant.rate());
            entrant.is_running &= place < FINALISTS && entrant.rate() >= CLOSE * lead;
        }
    }

    /// Each library at its best tuning and at its default, the fastest first.
    pub(super) fn standings(&self) -> Vec<Baseline> {
        let mut seen = BTreeSet::new();
        let entrants = self.entrants.iter().filter(|entrant| !entrant.runs.is_empty());
        entrants
            .filter(|Entrant { peer, .. }| seen.insert(&peer.library) || peer.tuning == "default")
            .map(|entrant| entrant.peer.medians(&entrant.runs))
            .collect()
    }

    /// The first transfer of each other library in this race, the fastest first.
    pub(super) fn firsts(&self) -> Vec<Baseline> {
        let is_rival = |library: &String| {
            self.entrants.iter().any(|Entrant { peer, .. }| peer.library == *library && !peer.own)
        };
        let process = self.peers.process.lock();
        let firsts = process.firsts.values().filter(|first| is_rival(&first.peer.library));
        let mut firsts: Vec<_> = firsts.map(|first| first.peer.single(first.run.rate())).collect();
        firsts.sort_by(|a, b| b.value.total_cmp(&a.value));
        firsts
    }
}
