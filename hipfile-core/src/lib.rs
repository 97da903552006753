//! The engine behind `hipfile`. docs/architecture.md is its map.
//!
//! Each layer imports only those listed before it:
//!
//! | Layer | Is about |
//! |---|---|
//! | [`base`] | errors, addresses, threads and the process |
//! | [`device`] | a GPU's driver, and ownership of what it hands out |
//! | [`store`] | where bytes rest |
//! | [`order`] | what must wait for what |
//! | [`plan`] | from a request, by scores, to pieces |
//! | [`pool`] | workers and pinned blocks |
//! | [`backend`] | how a piece travels |
//! | [`engine`] | who waits: the caller, nobody, or a stream |
//!
//! This crate is a part of `hipfile`, and its API may change in any release. Only what `hipfile`
//! re-exports is stable.

pub mod backend;
pub mod base;
pub mod device;
pub mod engine;
pub mod order;
pub mod plan;
pub mod pool;
pub mod store;

pub use hipfile_tiles as tiles;
