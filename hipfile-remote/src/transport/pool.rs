//! Connections that are between two requests.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::connection::Connection;

#[derive(Debug)]
struct Idle {
    connection: Connection,
    since: Instant,
}

#[derive(Debug, Default)]
struct State {
    /// By their servers, with the newest last.
    idle: HashMap<String, Vec<Idle>>,
    /// Whether a task is there to close them.
    is_swept: bool,
}

#[derive(Debug)]
pub(super) struct Pool {
    idle_time: Duration,
    state: Mutex<State>,
}

impl Pool {
    pub(super) fn new(idle_time: Duration) -> Self {
        Self { idle_time, state: Mutex::default() }
    }

    /// The newest connection to `server` that is still open.
    pub(super) fn take(&self, server: &str) -> Option<Connection> {
        loop {
            let Idle { mut connection, since } = self.state.lock().idle.get_mut(server)?.pop()?;
            if since.elapsed() < self.idle_time && connection.is_idle() {
                return Some(connection);
            }
        }
    }

    pub(super) fn put(self: &Arc<Self>, server: String, connection: Connection) {
        let Ok(runtime) = Handle::try_current() else { return };
        let mut state = self.state.lock();
        state.idle.entry(server).or_default().push(Idle { connection, since: Instant::now() });
        if !std::mem::replace(&mut state.is_swept, true) {
            runtime.spawn(sweep(Arc::downgrade(self), self.idle_time));
        }
    }
}

/// Closes the connections that have been idle for too long, until there are none.
async fn sweep(pool: Weak<Pool>, idle_time: Duration) {
    loop {
        tokio::time::sleep(idle_time).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut state = pool.state.lock();
        state.idle.retain(|_, connections| {
            connections.retain(|idle| idle.since.elapsed() < idle_time);
            !connections.is_empty()
        });
        if state.idle.is_empty() {
            state.is_swept = false;
            return;
        }
    }
}
