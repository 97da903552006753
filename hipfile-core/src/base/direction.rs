//! Which way bytes move, and what that does to each end.

use std::fmt;

/// Which way bytes move, as the file sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From a file to a buffer.
    Read,
    /// From a buffer to a file.
    Write,
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Read { "read" } else { "write" })
    }
}

/// Whether bytes are only read, or changed. Two uses conflict unless both only read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// The bytes are read.
    Shared,
    /// The bytes are changed.
    Exclusive,
}

impl Use {
    /// How a transfer uses its buffer.
    pub(crate) fn of_buffer(direction: Direction) -> Self {
        match direction {
            Direction::Read => Self::Exclusive,
            Direction::Write => Self::Shared,
        }
    }

    /// How a transfer uses its store.
    pub(crate) fn of_store(direction: Direction) -> Self {
        match direction {
            Direction::Read => Self::Shared,
            Direction::Write => Self::Exclusive,
        }
    }

    pub(crate) fn conflicts_with(self, other: Self) -> bool {
        self == Self::Exclusive || other == Self::Exclusive
    }
}
