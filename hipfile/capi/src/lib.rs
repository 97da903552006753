//! hipFile's C ABI over the `hipfile` crate. It takes device pointers of whichever runtime is
//! present, and host pointers too. docs/migrating.md says where it differs from AMD's library.
//!
//! # Safety
//! For each function: a pointer argument is null, or valid for what the header says of it.
#![allow(unsafe_code, non_camel_case_types, non_snake_case, clippy::missing_safety_doc)]

pub mod abi;
mod arguments;
pub mod batch;
mod buffer;
mod devices;
pub mod failure;
pub mod registry;
mod segments;
pub mod settings;
pub mod stats;
pub mod stream;
pub mod transfer;
