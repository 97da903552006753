//! One connection, which is driven by the task whose request it carries.
//!
//! So a chunk of a body is used on the CPU that has received it, and before the next is read. Its buffer
//! is then free again, and stays in that CPU's cache.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, future};

use bytes::{Buf, Bytes};
use hyper::Response;
use hyper::body::{Body, Frame, SizeHint};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::rt::{Read, Write};
use object_store::client::{HttpError, HttpErrorKind, HttpRequest, HttpRequestBody};
use parking_lot::Mutex;

use crate::failure::Failure;
use crate::watchdog;

/// The most bytes that one read of a socket takes, or that wait to be written to it.
const BUFFER_BYTES: usize = 128 << 10;

pub(super) trait Socket: Read + Write + Send + Unpin {}

impl<T: Read + Write + Send + Unpin> Socket for T {}

pub(super) struct Connection {
    sender: SendRequest<Outgoing>,
    /// It is `None` once the connection has ended.
    driver: Option<http1::Connection<Box<dyn Socket>, Outgoing>>,
}

impl Connection {
    pub(super) async fn over(socket: Box<dyn Socket>) -> Result<Self, Failure> {
        let handshake = http1::Builder::new().max_buf_size(BUFFER_BYTES).handshake(socket);
        let (sender, driver) = handshake.await.map_err(|cause| Failure::cut(&cause))?;
        Ok(Self { sender, driver: Some(driver) })
    }

    /// Moves what bytes it can. A failure reaches the request or the body that it concerns.
    fn drive(&mut self, context: &mut Context<'_>) {
        self.driver.take_if(|driver| Pin::new(driver).poll(context).is_ready());
    }

    /// Whether it is open, and between two requests.
    pub(super) fn is_idle(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.driver.is_some() && self.sender.is_ready()
    }

    /// `reuse` gets the connection once the answer has been read to its end.
    pub(super) async fn send(
        mut self,
        request: HttpRequest,
        reuse: impl FnOnce(Self) + Send + 'static,
    ) -> Result<Response<Incoming>, Failure> {
        let request = request.map(|rest| Outgoing { current: Bytes::new(), rest });
        let mut head = pin!(self.sender.send_request(request));
        let head = future::poll_fn(|context| {
            self.drive(context);
            head.as_mut().poll(context)
        });
        let response = head.await.map_err(|cause| Failure::cut(&cause))?;
        let is_progress = response.status().is_success();
        if is_progress {
            watchdog::note_progress();
        }
        let lease = Mutex::new(Some(Lease { connection: self, reuse: Box::new(reuse) }));
        Ok(response.map(|body| Incoming { body, lease, is_progress, has_ended: false }))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}

/// A request's body. The connection asks for each slice of it when the socket has taken the last.
struct Outgoing {
    current: Bytes,
    rest: HttpRequestBody,
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        while self.current.is_empty() {
            let Some(frame) = ready!(Pin::new(&mut self.rest).poll_frame(context)?) else {
                return Poll::Ready(None);
            };
            self.current = frame.into_data().unwrap_or_default();
        }
        watchdog::note_progress();
        let len = self.current.len().min(BUFFER_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.current.split_to(len)))))
    }

    fn is_end_stream(&self) -> bool {
        self.size_hint().exact() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.current.remaining() as u64 + self.rest.size_hint().lower())
    }
}

struct Lease {
    connection: Connection,
    reuse: Box<dyn FnOnce(Connection) + Send>,
}

/// An answer's body. Dropping it before its end closes the connection.
pub(crate) struct Incoming {
    body: hyper::body::Incoming,
    /// The mutex only makes it `Sync`, as `object_store` demands. It is `None` during the drop.
    lease: Mutex<Option<Lease>>,
    is_progress: bool,
    has_ended: bool,
}

impl Body for Incoming {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        self.lease.get_mut().iter_mut().for_each(|lease| lease.connection.drive(context));
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.has_ended = frame.is_none();
        if self.is_progress && matches!(frame, Some(Ok(_))) {
            watchdog::note_progress();
        }
        let cut = |cause| HttpError::new(HttpErrorKind::Interrupted, cause);
        Poll::Ready(frame.map(|frame| frame.map_err(cut)))
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(Lease { mut connection, reuse }) = self.lease.get_mut().take()
            && (self.has_ended || self.body.is_end_stream())
            && connection.is_idle()
        {
            reuse(connection);
        }
    }
}
