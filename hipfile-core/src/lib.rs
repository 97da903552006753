//! The engine behind `hipfile`: request, score, plan, run.
//!
//! This crate is a part of `hipfile`, and its API may change in any release. Only what `hipfile`
//! re-exports is stable.

pub mod backend;
pub mod base;
pub mod device;
pub mod engine;
pub mod order;
pub mod plan;
pub mod store;
