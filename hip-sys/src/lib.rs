//! The HIP runtime, the CUDA driver and their storage calls as function tables, loaded at run time.
//!
//! Building needs neither vendor's toolkit. Each C function is one `unsafe` method that returns a
//! `Result`; its contract is the vendor's.
//!
//! This crate is a part of `hipfile`, and its API may change in any release.

pub mod ais;
mod bindings;
pub mod cuda;
pub mod cufile;
pub mod hip;
mod loader;
mod rocm;
mod topology;

pub use loader::{Failure, LoadError};
