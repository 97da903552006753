//! This process's saves to one target run one at a time, in the order that they were asked for.
//!
//! Each target has a queue, and one thread while that queue has saves. Two paths can name one target,
//! and finding that out asks the file system. So a save first passes through a queue of its own kind,
//! whose thread sorts it, and the caller waits for no disk.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::mpsc;

use hipfile_core::base::thread::{self, Task};
use parking_lot::Mutex;

use super::Target;
use crate::{Error, Result};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Queue {
    Unsorted,
    Target { path: PathBuf, rank: Option<usize> },
}

/// The queues that have a thread, with the tasks that it has not begun.
static QUEUES: Mutex<BTreeMap<Queue, VecDeque<Task>>> = Mutex::new(BTreeMap::new());

/// Runs `save` after the earlier ones to `target`. It is dropped if no thread can be started.
pub(super) fn submit(target: Target, save: Task) -> Result<()> {
    push(Queue::Unsorted, Box::new(move || _ = push(target.queue(), save)))
}

/// Waits for the earlier saves to `target`. Later ones wait until the result is dropped.
pub(in crate::safetensors) fn wait_for_turn(target: Target) -> Result<impl Sized> {
    let (give, turn) = mpsc::channel();
    let hold = move || {
        let (guard, dropped) = mpsc::channel::<()>();
        let _ = give.send(guard);
        let _ = dropped.recv();
    };
    submit(target, Box::new(hold))?;
    turn.recv().map_err(|_| Error::Internal("no thread could be started for the save".into()))
}

fn push(queue: Queue, task: Task) -> Result<()> {
    match QUEUES.lock().entry(queue.clone()) {
        Entry::Occupied(tasks) => tasks.into_mut().push_back(task),
        Entry::Vacant(place) => {
            thread::spawn("save", move || drain(&queue))?;
            place.insert(VecDeque::from([task]));
        }
    }
    Ok(())
}

fn drain(queue: &Queue) {
    loop {
        let mut queues = QUEUES.lock();
        let Some(task) = queues.get_mut(queue).and_then(VecDeque::pop_front) else {
            queues.remove(queue);
            return;
        };
        drop(queues);
        task();
    }
}
