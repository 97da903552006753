//! A call that a worker makes at its turn on a stream. It is a late read of no bytes, whose resolver
//! is the call, so its failure is the stream's as a read's is.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use super::Ordered;
use crate::backend::Placement;
use crate::base::error::Result;
use crate::base::{HostBytes, Priority};
use crate::engine::copies::pageable_request;
use crate::engine::{Handle, Stream};
use crate::order::{Buffer, Operand, View};

impl Ordered {
    /// Has a worker make `call` once the stream's earlier work has ended. It must not block.
    pub(in crate::engine) fn call(
        &self,
        stream: &Arc<Stream>,
        priority: Priority,
        call: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Handle> {
        const BYTE: &[u8] = &[0];
        let buffer = Buffer::copy_of(stream.gpu(), BYTE);
        // SAFETY: the buffer is our own, and no reference to it is ever made.
        let destination = unsafe { View::new(&buffer).assume_writable() };
        let source = HostBytes::Source(BYTE.into());
        let mut request = pageable_request(source, Operand::Destination(destination))?;
        request.priority = priority;
        let nothing = Placement { offset: 0, address: destination.address(), len: 0 };
        let call = Mutex::new(Some(call));
        let resolver = move || call.lock().take().map_or(Ok(()), |call| call()).map(|()| nothing);
        self.enqueue_late(request, stream, Box::new(|_| {}), Box::new(resolver))
    }
}
