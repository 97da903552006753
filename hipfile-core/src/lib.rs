//! The engine behind `hipfile`: request, score, plan, run.
//!
//! This crate is a part of `hipfile`, and its API may change in any release. Only what `hipfile`
//! re-exports is stable.

pub mod config;
mod copy;
pub mod disk;
pub mod engine;
pub mod error;
pub mod event;
pub mod gpu;
pub mod memory;
pub mod module;
pub mod order;
pub mod plan;
pub mod request;
pub mod runtime;
pub mod score;
pub mod stats;
pub mod stream;
pub mod util;
