//! Serves one connection: its requests in turn, at the server's pace, with the faults of the wire.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustls::{ServerConnection, StreamOwned};

use crate::log::Answering;
use crate::objects::Content;
use crate::response::{Body, Response};
use crate::{Fault, Request, Shared, s3};

/// A body is sent in steps of at most this size: smooth enough to pass for a network, and few
/// enough to cost little CPU.
const STEP_BYTES: u64 = 256 << 10;
/// A slow body takes smaller steps, so that it is not mistaken for a stall.
const MIN_STEPS_PER_SECOND: u64 = 100;

const BLANKS_PER_SECOND: u64 = 1000;

#[derive(Clone, Copy, Default)]
pub(crate) struct Pace {
    pub(crate) latency: Duration,
    /// 0 is no limit.
    pub(crate) bytes_per_second: u64,
}

impl Pace {
    fn time_for(self, bytes: u64) -> Duration {
        match self.bytes_per_second {
            0 => Duration::ZERO,
            rate => Duration::from_secs_f64(bytes as f64 / rate as f64),
        }
    }

    fn step_bytes(self) -> u64 {
        match self.bytes_per_second {
            0 => STEP_BYTES,
            rate => (rate / MIN_STEPS_PER_SECOND).clamp(1, STEP_BYTES),
        }
    }
}

/// A connection, plain or encrypted.
pub(crate) trait Wire: Read + Write {
    fn send(&mut self, content: &Content, range: Range<u64>) -> io::Result<()> {
        self.write_all(&content.read(range)?)
    }
}

impl Wire for StreamOwned<ServerConnection, &TcpStream> {}

impl Wire for &TcpStream {
    fn send(&mut self, content: &Content, range: Range<u64>) -> io::Result<()> {
        let Content::File { file, .. } = content else {
            return self.write_all(&content.read(range)?);
        };
        let mut offset = range.start;
        while offset < range.end {
            let len = (range.end - offset) as usize;
            if rustix::fs::sendfile(*self, file, Some(&mut offset), len)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

/// Answers requests until the connection ends, which is an error unless the client announced it.
pub(crate) fn serve(wire: impl Wire, shared: &Shared) -> io::Result<()> {
    let mut reader = BufReader::new(wire);
    loop {
        let mut request = Request::read_head(&mut reader)?;
        let arrived = Instant::now();
        if request.header("expect").is_some() {
            reader.get_mut().write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        let body = request.read_body(&mut shared.link.slow(&mut reader))?;
        let answering = shared.log.arrive(&mut request);
        let faults = shared.faults.lock().clone();
        let fault = faults.and_then(|faults| faults(&request));
        let pace = *shared.pace.lock();
        shared.stop.wait_until(arrived + pace.time_for(body.len() as u64) + pace.latency)?;

        let response = respond(shared, &request, body, fault.as_ref())?;
        let len = if request.method == "HEAD" { 0 } else { response.body.len() };
        let sender = Sender { wire: reader.get_mut(), shared, pace, response, len };
        sender.send(fault.as_ref(), answering)?;
        if request.header("connection").is_some_and(|value| value.eq_ignore_ascii_case("close")) {
            return Ok(());
        }
    }
}

fn respond(
    shared: &Shared,
    request: &Request,
    body: Vec<u8>,
    fault: Option<&Fault>,
) -> io::Result<Response> {
    match fault {
        Some(Fault::Status { status, code }) => return Ok(Response::error(*status, code, request)),
        Some(Fault::Redirect(url)) => return Ok(Response::empty(307).header("Location", url)),
        Some(Fault::Answer { status, headers, body }) => {
            let response = Response::new(*status, Body::Text(body.clone()));
            return Ok(headers.iter().fold(response, |all, (name, value)| all.header(name, value)));
        }
        Some(Fault::CutAfter(0)) => return Err(io::ErrorKind::ConnectionAborted.into()),
        Some(Fault::StallAfter { bytes: 0, time }) => shared.stop.wait(*time)?,
        _ => {}
    }
    let mut response = s3::answer(&mut shared.objects.lock(), request, body, fault);
    if let (Some(Fault::Blanks(time)), Body::Text(text)) = (fault, &mut response.body) {
        let count = time.as_secs_f64() * BLANKS_PER_SECOND as f64;
        text.insert_str(text.find('\n').unwrap_or(0), &" ".repeat(count as usize));
    }
    Ok(response)
}

/// One response on its way out.
struct Sender<'a, W> {
    wire: &'a mut W,
    shared: &'a Shared,
    pace: Pace,
    response: Response,
    /// How much of the body is due, which for HEAD is none.
    len: u64,
}

impl<W: Wire> Sender<'_, W> {
    fn send(mut self, fault: Option<&Fault>, answering: Answering<'_>) -> io::Result<()> {
        let len = self.len;
        // The count ends just before the last write, after which the client may ask again.
        let mut answering = (len > 0).then_some(answering);
        self.wire.write_all(self.response.head().as_bytes())?;
        match fault {
            Some(&Fault::CutAfter(bytes)) => {
                self.send_paced(0..len.min(bytes as u64), &mut answering)?;
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            Some(&Fault::StallAfter { bytes, time }) if (1..len).contains(&(bytes as u64)) => {
                self.send_paced(0..bytes as u64, &mut answering)?;
                self.shared.stop.wait(time)?;
                self.send_paced(bytes as u64..len, &mut answering)?;
            }
            Some(&Fault::Trickle { bytes_per_second }) => {
                self.pace.bytes_per_second = bytes_per_second;
                self.send_paced(0..len, &mut answering)?;
            }
            Some(Fault::Blanks(_)) => {
                self.pace.bytes_per_second = BLANKS_PER_SECOND;
                self.send_paced(0..len, &mut answering)?;
            }
            _ => self.send_paced(0..len, &mut answering)?,
        }
        self.wire.flush()
    }

    /// Each step's deadline counts from the start, so that late wake-ups do not add up.
    fn send_paced(
        &mut self,
        part: Range<u64>,
        answering: &mut Option<Answering<'_>>,
    ) -> io::Result<()> {
        let began = Instant::now();
        let mut offset = part.start;
        while offset < part.end {
            let step = self.pace.step_bytes().min(self.shared.link.turn_bytes() as u64);
            let end = part.end.min(offset + step);
            self.shared.link.carry((end - offset) as usize);
            let deadline = began + self.pace.time_for(end - part.start);
            // A plain sleep takes no lock that hundreds of connections share, and a step is short.
            std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
            if end == self.len {
                *answering = None;
            }
            self.send_step(offset..end)?;
            offset = end;
        }
        Ok(())
    }

    fn send_step(&mut self, Range { start, end }: Range<u64>) -> io::Result<()> {
        match &self.response.body {
            Body::Text(text) => self.wire.write_all(&text.as_bytes()[start as usize..end as usize]),
            Body::Object { object, range } => {
                self.shared.log.count_sent(end - start);
                self.wire.send(&object.content, range.start + start..range.start + end)
            }
            Body::Inverted { object, range } => {
                self.shared.log.count_sent(end - start);
                let bytes = object.content.read(range.start + start..range.start + end)?;
                self.wire.write_all(&bytes.iter().map(|byte| !byte).collect::<Vec<_>>())
            }
        }
    }
}
