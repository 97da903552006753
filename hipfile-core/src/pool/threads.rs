//! A pool's threads: its workers, and the overseer of a pool whose size follows its pieces.
//!
//! The overseer adds a worker whenever all are busy, so that no caller waits for a thread to start.
//! It also finds pieces that were expected to use a CPU and have stalled, as on a server that hangs.
//! They would otherwise keep every other piece from the CPUs.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use parking_lot::Mutex;

use super::pace::Timing;
use super::roster::{Assignment, Roster, Sizing, change};
use crate::base::backoff::Backoff;
use crate::base::error::Result;
use crate::base::numa::Affinity;
use crate::base::{thread, usage};

/// A piece that is asleep after this long has stalled. One from the page cache takes a tenth of it.
const STALL: Duration = Duration::from_millis(5);

/// Starts the threads that the devices usually need. It fails if there is no worker at all.
pub(super) fn start(shared: &Arc<Mutex<Roster>>, roster: &mut Roster) -> Result<()> {
    while roster.lacks_usual_threads() {
        match add_worker(shared, roster) {
            Ok(()) => {}
            Err(cause) if roster.thread_count() == 0 => return Err(cause),
            Err(_) => break,
        }
    }
    if roster.sizing != Sizing::Fixed && roster.overseer.is_none() {
        let shared = Arc::clone(shared);
        match thread::spawn("depth", move || oversee(&shared)) {
            Ok(overseer) => roster.overseer = Some(overseer),
            // With nobody to find stalled pieces, none may be held back for them.
            Err(_) => roster.sizing = Sizing::Fixed,
        }
    }
    if roster.sizing == Sizing::Fixed {
        roster.stop_growing();
    }
    Ok(())
}

fn add_worker(shared: &Arc<Mutex<Roster>>, roster: &mut Roster) -> Result<()> {
    let (sender, inbox) = mpsc::channel();
    let shared = Arc::clone(shared);
    let number = roster.thread_count();
    thread::spawn(roster.name, move || serve(&shared, number, inbox))?;
    roster.add_worker(sender);
    Ok(())
}

/// A worker's whole life.
fn serve(shared: &Mutex<Roster>, number: usize, mut inbox: Receiver<Assignment>) {
    let mut roster = shared.lock();
    roster.identify(number, rustix::thread::gettid());
    let is_timed = roster.sizing != Sizing::Fixed;
    drop(roster);
    let mut affinity = Affinity::default();
    while let Some(Assignment { task, node }) = receive(&inbox) {
        affinity.move_to(node.as_deref());
        let run = || _ = thread::contain(task);
        let timing = if is_timed {
            Some(Timing::of(run))
        } else {
            run();
            None
        };
        // A new channel each time: dropping the only sender is what ends an idle worker.
        let (sender, receiver) = mpsc::channel();
        inbox = receiver;
        change(shared, |roster| {
            roster.end(number, timing);
            roster.rest(number, sender);
        });
    }
}

/// Waits for work, at first without sleeping: the next piece often comes sooner than a wake-up.
fn receive(inbox: &Receiver<Assignment>) -> Option<Assignment> {
    let backoff = Backoff::new();
    loop {
        match inbox.try_recv() {
            Err(TryRecvError::Empty) if backoff.sleep_time().is_none() => std::thread::yield_now(),
            Err(_) => return inbox.recv().ok(),
            Ok(assignment) => return Some(assignment),
        }
    }
}

/// The overseer's whole life.
fn oversee(shared: &Arc<Mutex<Roster>>) {
    loop {
        let mut stalled = shared.lock().overdue(STALL);
        // A thread that is only in line for a CPU, or throttled by its cgroup, has not stalled.
        stalled.retain(|piece| !usage::is_runnable(piece.thread));
        change(shared, |roster| {
            stalled.into_iter().for_each(|piece| roster.note_stall(piece));
            if roster.wants_another_thread() && add_worker(shared, roster).is_err() {
                roster.stop_growing();
            }
        });
        let mut roster = shared.lock();
        if roster.is_closed {
            return;
        }
        let is_watching = roster.lacks_a_cpu;
        roster.is_watched = is_watching;
        drop(roster);
        if is_watching {
            std::thread::park_timeout(STALL);
        } else {
            std::thread::park();
        }
    }
}
