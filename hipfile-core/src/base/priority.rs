//! Who goes first.

use std::cmp::Ordering;

/// Who goes first when requests compete for workers and staging memory. `High` is the greatest.
///
/// A request is served in pieces of at most 2 MiB, so one of higher priority overtakes at the next
/// piece. Requests of equal priority share the workers evenly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Goes first, and has workers and staging memory kept free for it. For a second afterwards,
    /// `Normal` work gets three quarters of the workers and `Low` work half, to leave CPUs free.
    High,
    /// The default.
    #[default]
    Normal,
    /// Runs only on workers that nothing else wants, unless more urgent work waits for it.
    Low,
}

impl Priority {
    /// The highest is first, and each one's index is its number.
    pub(crate) const ALL: [Self; 3] = [Self::High, Self::Normal, Self::Low];
}

impl Ord for Priority {
    fn cmp(&self, other: &Self) -> Ordering {
        (*other as u8).cmp(&(*self as u8))
    }
}

impl PartialOrd for Priority {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
