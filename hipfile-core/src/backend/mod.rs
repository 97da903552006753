//! How bytes travel.

pub mod stats;
