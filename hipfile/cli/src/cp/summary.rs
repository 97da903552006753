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
}

impl Summary {
    pub(super) fn begin() -> Self {
        Self { began: Instant::now(), copied: Tally::default(), skipped: Tally::default() }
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
        match *self.skipped.0.lock() {
            (0, _) => Ok(()),
            (files, bytes) => write!(f, "; skipped {} already there", describe(files, bytes)),
        }
    }
}
