//! A link of limited speed, which all connections share.

use std::io::{self, BufRead, Read};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// One connection has the link for at most this many bytes at a time.
const TURN_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct Link {
    /// 0 is no limit.
    bytes_per_second: AtomicU64,
    /// When it will have carried all that it has been given.
    free_at: Mutex<Option<Instant>>,
}

impl Link {
    pub(crate) fn set_rate(&self, bytes_per_second: u64) {
        self.bytes_per_second.store(bytes_per_second, Relaxed);
    }

    /// The most bytes that a connection should give it at once.
    pub(crate) fn turn_bytes(&self) -> usize {
        if self.bytes_per_second.load(Relaxed) == 0 { usize::MAX } else { TURN_BYTES }
    }

    /// Waits until it has carried so many more bytes.
    pub(crate) fn carry(&self, bytes: usize) {
        let rate = self.bytes_per_second.load(Relaxed);
        if rate == 0 {
            return;
        }
        let mut free_at = self.free_at.lock();
        let start = free_at.map_or_else(Instant::now, |time| time.max(Instant::now()));
        let end = *free_at.insert(start + Duration::from_secs_f64(bytes as f64 / rate as f64));
        drop(free_at);
        std::thread::sleep(end.saturating_duration_since(Instant::now()));
    }

    /// Reads through the link.
    pub(crate) fn slow<R: BufRead>(&self, reader: R) -> impl BufRead {
        Slowed { link: self, reader }
    }
}

struct Slowed<'a, R> {
    link: &'a Link,
    reader: R,
}

impl<R: Read> Read for Slowed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(self.link.turn_bytes());
        self.reader.read(&mut buffer[..len]).inspect(|count| self.link.carry(*count))
    }
}

impl<R: BufRead> BufRead for Slowed<'_, R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.reader.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.reader.consume(count);
    }
}
