//! Where bytes rest.

pub mod file;
