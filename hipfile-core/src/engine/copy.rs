//! Copies and fills that involve no file. With no stream they block, after the work that we know
//! is pending on their buffers.
#![allow(unsafe_code)]

use std::sync::{Arc, mpsc};

use crate::base::error::{self, Direction, Error, Result};
use crate::device::memory::{Place, Use, View};
use crate::device::{Driver, Location, RawCopy, RawStream, Way};
use crate::engine::{Handle, Hook};
use crate::order::stream::Stream;
use crate::plan::request::Request;

/// A driver copies pageable memory on one thread. Past this size, our workers are faster.
const LARGE_PAGEABLE: usize = 1 << 20;

/// An element up to this size is built on the device byte by byte, which never waits.
const SMALL_ELEMENT: usize = 16;

fn check_sizes(to: usize, from: usize) -> Result<()> {
    if to == from {
        return Ok(());
    }
    Err(error::invalid("copy", format!("the source has {from} bytes and the destination {to}")))
}

/// Runs what `enqueue` queues, on `stream` or else at once. It uses `views` as stated, which stay
/// allocated for as long as it runs.
#[inline]
fn submit(
    views: &[(View<'_>, Use)],
    stream: Option<&Stream>,
    enqueue: impl FnOnce(&dyn Driver, RawStream) -> Result<()>,
) -> Result<()> {
    let first = views[0].0;
    let (engine, empty) = (first.engine(), first.size() == 0);
    let driver = engine.gpu().driver();
    match stream {
        Some(stream) => {
            stream.check_device(engine.gpu(), "stream and buffer")?;
            if empty {
                return Ok(());
            }
            let _queueing = engine.gpu().queueing();
            // Marked even on failure: some of it may have been queued.
            let queued = enqueue(driver, stream.raw());
            views.iter().for_each(|(view, kind)| view.mark(stream, *kind));
            queued
        }
        None if empty => Ok(()),
        None => {
            views.iter().try_for_each(|(view, kind)| view.wait(*kind))?;
            engine.side_stream()?.run(|raw| enqueue(driver, raw))
        }
    }
}

impl View<'_> {
    /// Copies `from` here. At least one of the two is device memory.
    #[inline]
    pub fn copy_from(self, from: View<'_>, stream: Option<&Stream>) -> Result<()> {
        check_sizes(self.size(), from.size())?;
        if !Arc::ptr_eq(self.engine(), from.engine()) {
            return Err(Error::DeviceMismatch("source and destination"));
        }
        let way = match (self.memory().place(), from.memory().place()) {
            (Place::Host, _) => Way::ToHost,
            (_, Place::Host) => Way::ToDevice,
            _ if self.address().abs_diff(from.address()) < self.size() => {
                return Err(error::invalid("copy", "the source and the destination overlap"));
            }
            _ => Way::OnDevice,
        };
        let copy = RawCopy { way, to: self.address(), from: from.address(), len: self.size() };
        // SAFETY: both ranges are inside buffers, which `submit` keeps.
        submit(&[(self, Use::Exclusive), (from, Use::Shared)], stream, |driver, raw| unsafe {
            driver.copy(raw, copy)
        })
    }

    /// Repeats `element` over these bytes of device memory, which are a whole number of them.
    pub fn fill(self, element: &[u8], stream: Option<&Stream>) -> Result<()> {
        let (address, len, size) = (self.address(), self.size(), element.len());
        let pattern = std::array::from_fn(|index| element[index % size]);
        let repeats = |period: usize| {
            size.is_multiple_of(period)
                && element.chunks(period).all(|part| *part == element[..period])
        };
        let native =
            repeats(1) || ((repeats(2) || repeats(4)) && (address | len).is_multiple_of(4));
        // SAFETY: each range is inside this buffer, which `submit` keeps, or is a new `Vec`, which
        // is pageable and so has been read when the copy returns.
        submit(&[(self, Use::Exclusive)], stream, |driver, raw| unsafe {
            if native {
                return driver.fill(raw, address, pattern, len);
            }
            if size <= SMALL_ELEMENT {
                (address..)
                    .zip(element)
                    .try_for_each(|(at, byte)| driver.fill(raw, at, [*byte; 4], 1))?;
            } else {
                let pageable = element.to_vec();
                driver.copy(
                    raw,
                    RawCopy {
                        way: Way::ToDevice,
                        to: address,
                        from: pageable.as_ptr() as usize,
                        len: size,
                    },
                )?;
            }
            let mut filled = size;
            while filled < len {
                let more = filled.min(len - filled);
                driver.copy(
                    raw,
                    RawCopy { way: Way::OnDevice, to: address + filled, from: address, len: more },
                )?;
                filled += more;
            }
            Ok(())
        })
    }

    /// Copies `bytes` to this device memory. They have all been read when this returns.
    pub fn upload(self, bytes: &[u8], stream: Option<&Stream>) -> Result<()> {
        check_sizes(self.size(), bytes.len())?;
        crate::base::process::check()?;
        let (engine, from) = (self.engine(), bytes.as_ptr() as usize);
        // Were the bytes pinned, a driver would read them after we had returned.
        let read_at_once = || {
            Ok::<_, Error>(
                stream.is_none() || engine.gpu().driver().locate(from, 1)? == Location::Pageable,
            )
        };
        if bytes.is_empty() || (bytes.len() <= LARGE_PAGEABLE && read_at_once()?) {
            let copy = RawCopy { way: Way::ToDevice, to: self.address(), from, len: bytes.len() };
            // SAFETY: `submit` keeps the buffer, and the bytes are read before it returns.
            return submit(&[(self, Use::Exclusive)], stream, |driver, raw| unsafe {
                driver.copy(raw, copy)
            });
        }
        let request = Request::pageable(Direction::Read, from, self);
        let Some(stream) = stream else { return engine.run(request)?.total().map(drop) };
        // The hook is called or dropped only once no worker will read the bytes again.
        let (sender, staged) = mpsc::channel();
        let queued = engine.enqueue(
            request,
            stream,
            Some(Box::new(move |outcome| _ = sender.send(outcome.total()))),
        );
        let staged = staged.recv();
        queued.and(staged.unwrap_or(Ok(0))).map(drop)
    }

    /// Copies this device memory to `bytes`, and blocks until that is done.
    pub fn download(self, bytes: &mut [u8]) -> Result<()> {
        check_sizes(bytes.len(), self.size())?;
        let to = bytes.as_mut_ptr() as usize;
        if bytes.len() > LARGE_PAGEABLE {
            return self
                .engine()
                .run(Request::pageable(Direction::Write, to, self))?
                .total()
                .map(drop);
        }
        let copy = RawCopy { way: Way::ToHost, to, from: self.address(), len: bytes.len() };
        // SAFETY: with no stream, `submit` waits for the copy.
        submit(&[(self, Use::Shared)], None, |driver, raw| unsafe { driver.copy(raw, copy) })
    }

    /// Queues a copy of this device memory to `address`.
    ///
    /// # Safety
    /// As many bytes are writable there, and are left alone until `keeper` is called or dropped.
    pub unsafe fn download_async(
        self,
        address: usize,
        keeper: Hook,
        stream: &Stream,
    ) -> Result<Handle> {
        self.engine().enqueue(
            Request::pageable(Direction::Write, address, self),
            stream,
            Some(keeper),
        )
    }
}
