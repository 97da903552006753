//! The line that a copy ends with.

use std::fmt;
use std::time::Instant;

use indicatif::HumanBytes;
use parking_lot::Mutex;

/// A count of files, and of their bytes.
#[derive(Default)]
pub(super) struct Tally(Mutex<(usize, u64)>);

impl Tally {
    pub(super) fn add(&self, len: u64) {
        let (files, bytes) = &mut *self.0.lock();
        *files += 1;
        *bytes += len;
    }
}

pub(super) struct Summary {
    began: Instant,
    pub(super) copied: Tally,
    pub(super) skipped: Tally,
    /// The files that have changed their form, as they were and as they are.
    converted: [Tally; 2],
}

impl Summary {
    pub(super) fn begin() -> Self {
        let (copied, skipped, converted) = Default::default();
        Self { began: Instant::now(), copied, skipped, converted }
    }

    pub(super) fn note_conversion(&self, old_len: u64, new_len: u64) {
        self.converted[0].add(old_len);
        self.converted[1].add(new_len);
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |files, bytes| {
            format!("{files} file{} ({})", if files == 1 { "" } else { "s" }, HumanBytes(bytes))
        };
        let (files, bytes) = *self.copied.0.lock();
        let seconds = self.began.elapsed().as_secs_f64();
        let rate = HumanBytes((bytes as f64 / seconds) as u64);
        write!(f, "copied {} in {seconds:.1} s, at {rate}/s", describe(files, bytes))?;
        if let [(files @ 1.., old), (_, new)] = self.converted.each_ref().map(|it| *it.0.lock()) {
            write!(f, "; {} became {}", describe(files, old), HumanBytes(new))?;
        }
        match *self.skipped.0.lock() {
            (0, _) => Ok(()),
            (files, bytes) => write!(f, "; skipped {} already there", describe(files, bytes)),
        }
    }
}
