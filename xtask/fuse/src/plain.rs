//! Reads a file with threads and `pread` alone.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;

use anyhow::Result;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

#[derive(Clone, Copy)]
pub(crate) struct Reader {
    threads: usize,
    piece: usize,
    is_direct: bool,
}

impl Reader {
    /// The settings that are tried.
    pub(crate) fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for is_direct in [true, false] {
            for threads in [16, 32, 64, 128, 256] {
                all.extend([128 << 10, 1 << 20, 4 << 20].map(|piece| Self {
                    threads,
                    piece,
                    is_direct,
                }));
            }
        }
        all
    }

    /// Fills `memory`, which is aligned to a page, from the start of the file.
    pub(crate) fn read(self, path: &Path, memory: &mut [u8]) -> Result<()> {
        let flags = if self.is_direct { OFlags::DIRECT } else { OFlags::empty() };
        // Each thread has a descriptor, and so a readahead window, of its own. All are opened
        // first, because an open empties the file's cache.
        let open = |_| rustix::fs::open(path, flags, Mode::empty()).map(File::from);
        let files = (0..self.threads).map(open).collect::<Result<Vec<_>, _>>()?;
        let pieces = Mutex::new(memory.chunks_mut(self.piece).enumerate());
        let read_pieces = |file: &File| loop {
            let Some((index, piece)) = pieces.lock().next() else { return anyhow::Ok(()) };
            file.read_exact_at(piece, (index * self.piece) as u64)?;
        };
        thread::scope(|scope| {
            let threads: Vec<_> =
                files.iter().map(|file| scope.spawn(|| read_pieces(file))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("no reader panics"))
        })
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let way = if self.is_direct { "O_DIRECT" } else { "buffered" };
        write!(f, "{} threads x {} KiB, {way}", self.threads, self.piece >> 10)
    }
}
