//! The HIP runtime and the CUDA driver as function tables, loaded at run time.
//!
//! Building needs neither vendor's toolkit. Each C function is one `unsafe` method that returns a
//! `Result`; its contract is the vendor's.
//!
//! This crate is a part of `hipfile`, and its API may change in any release.

mod bindings;
pub mod cuda;
pub mod hip;
mod loader;

pub use loader::{Failure, LoadError};
