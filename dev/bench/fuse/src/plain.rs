//! Reads a file with threads and `pread` alone.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;

use anyhow::Result;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

/// Enough for each thread of any reader that copies to have a piece of its own.
pub(crate) const SCRATCH: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Way {
    Buffered,
    Direct,
    /// With `O_DIRECT` into the thread's own memory, and from there by a copy. A read to the host
    /// runtime's device makes that copy too, where a GPU would fetch the bytes itself.
    DirectAndCopy,
}

#[derive(Clone, Copy)]
pub(crate) struct Reader {
    threads: usize,
    piece: usize,
    way: Way,
}

impl Reader {
    /// The settings that are tried for these ways.
    pub(crate) fn all(ways: &[Way]) -> Vec<Self> {
        let mut all = Vec::new();
        for &way in ways {
            for threads in [16, 32, 64, 128, 256] {
                all.extend([128 << 10, 1 << 20, 4 << 20].map(|piece| Self { threads, piece, way }));
            }
        }
        all.retain(|reader| {
            reader.way != Way::DirectAndCopy || reader.threads * reader.piece <= SCRATCH
        });
        all
    }

    /// Fills `memory` from the start of the file. It and `scratch` are aligned to a page.
    pub(crate) fn read(self, path: &Path, memory: &mut [u8], scratch: &mut [u8]) -> Result<()> {
        let flags = if self.way == Way::Buffered { OFlags::empty() } else { OFlags::DIRECT };
        // Each thread has a descriptor, and so a readahead window, of its own. All are opened
        // first, because an open empties the file's cache.
        let open = |_| rustix::fs::open(path, flags, Mode::empty()).map(File::from);
        let files = (0..self.threads).map(open).collect::<Result<Vec<_>, _>>()?;
        let pieces = Mutex::new(memory.chunks_mut(self.piece).enumerate());
        let read_pieces = &|file: &File, own: &mut [u8]| loop {
            let Some((index, piece)) = pieces.lock().next() else { return anyhow::Ok(()) };
            let offset = (index * self.piece) as u64;
            if self.way == Way::DirectAndCopy {
                let own = &mut own[..piece.len()];
                file.read_exact_at(own, offset)?;
                piece.copy_from_slice(own);
            } else {
                file.read_exact_at(piece, offset)?;
            }
        };
        thread::scope(|scope| {
            let shares = files.iter().zip(scratch.chunks_mut(SCRATCH / self.threads));
            let threads: Vec<_> =
                shares.map(|(file, own)| scope.spawn(move || read_pieces(file, own))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("no reader panics"))
        })
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let way = match self.way {
            Way::Buffered => "buffered",
            Way::Direct => "O_DIRECT",
            Way::DirectAndCopy => "O_DIRECT and a copy",
        };
        write!(f, "{} threads x {} KiB, {way}", self.threads, self.piece >> 10)
    }
}
