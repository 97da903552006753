//! Accepts connections, and ends them all when the server stops.

use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::{Shared, connection};

/// A client opens hundreds of connections at once, and one that overflows the backlog waits a second.
const BACKLOG: i32 = 4096;
/// Accepting fails while the process has no descriptor left, and trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// Tells waiting threads that the server has stopped.
#[derive(Default)]
pub(crate) struct Stop {
    stopped: Mutex<bool>,
    changed: Condvar,
}

impl Stop {
    /// Waits for `time`, and fails as soon as the server has stopped.
    pub(crate) fn wait(&self, time: Duration) -> io::Result<()> {
        let mut stopped = self.stopped.lock();
        self.changed.wait_while_for(&mut stopped, |stopped| !*stopped, time);
        if *stopped { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }

    pub(crate) fn wait_until(&self, deadline: Instant) -> io::Result<()> {
        match deadline.checked_duration_since(Instant::now()) {
            Some(time) => self.wait(time),
            None => Ok(()),
        }
    }

    fn signal(&self) {
        *self.stopped.lock() = true;
        self.changed.notify_all();
    }
}

pub(crate) struct Listener {
    shared: Arc<Shared>,
    socket: Arc<TcpListener>,
    address: SocketAddr,
    acceptor: Option<JoinHandle<()>>,
}

impl Listener {
    pub(crate) fn start(shared: &Arc<Shared>, tls: Option<Arc<ServerConfig>>) -> io::Result<Self> {
        let socket = Arc::new(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
        rustix::net::listen(&socket, BACKLOG)?;
        let address = socket.local_addr()?;
        let acceptor = thread::Builder::new().name("server".into()).spawn({
            let shared = shared.clone();
            let socket = socket.clone();
            move || accept(&socket, &shared, tls)
        })?;
        Ok(Self { shared: shared.clone(), socket, address, acceptor: Some(acceptor) })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.stop.signal();
        // Shutting the socket down wakes the acceptor. The connections' threads are not joined,
        // since one may be held in a test's gate.
        let woken = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both).is_ok();
        if woken && let Some(acceptor) = self.acceptor.take() {
            let _ = acceptor.join();
        }
    }
}

fn accept(listener: &TcpListener, shared: &Arc<Shared>, tls: Option<Arc<ServerConfig>>) {
    let mut open: Vec<Weak<TcpStream>> = Vec::new();
    loop {
        let socket = match listener.accept() {
            Ok((socket, _)) => Arc::new(socket),
            Err(_) if shared.stop.wait(ACCEPT_PAUSE).is_ok() => continue,
            Err(_) => break,
        };
        open.retain(|socket| socket.strong_count() > 0);
        open.push(Arc::downgrade(&socket));
        let shared = shared.clone();
        let tls = tls.clone();
        // Whatever fails from here on closes the connection, which is how the client learns of it.
        let _ = thread::Builder::new()
            .name("connection".into())
            .spawn(move || serve(&socket, &shared, tls));
    }
    for socket in open.iter().filter_map(Weak::upgrade) {
        let _ = socket.shutdown(Shutdown::Both);
    }
}

fn serve(socket: &TcpStream, shared: &Shared, tls: Option<Arc<ServerConfig>>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    match tls {
        Some(config) => {
            let session = ServerConnection::new(config).map_err(io::Error::other)?;
            connection::serve(StreamOwned::new(session, socket), shared)
        }
        None => connection::serve(socket, shared),
    }
}
