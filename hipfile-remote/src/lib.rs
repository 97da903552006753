//! Object storage and HTTP as a store for `hipfile`. docs/architecture.md is its map.
//!
//! | Module | Is about |
//! |---|---|
//! | `location`, `settings`, `profile` | what a URL names, and the keys for it |
//! | `transport` | HTTP, and the connections that carry it |
//! | `client`, `watchdog` | one attempt at one request, and when it has stalled |
//! | `failure`, `retry`, `renewal` | what went wrong, and whether to try again |
//! | `origin`, `health`, `concurrency`, `latency` | one bucket or host, and what has been learned about it |
//! | `network` | the threads that all of this runs on |
//! | `object`, `read` | reading |
//! | `upload`, `stamp`, `listing` | writing, listing and deleting |
//!
//! This crate is a part of `hipfile`, and its API may change in any release. Only what `hipfile`
//! re-exports is stable.

mod client;
mod concurrency;
mod failure;
mod health;
mod latency;
mod listing;
mod location;
mod network;
mod object;
mod origin;
pub mod profile;
mod read;
mod renewal;
mod retry;
mod settings;
mod stamp;
mod transport;
mod upload;
mod watchdog;

pub use object_store;

pub use self::listing::{Depth, Listed, Listing, list, remove};
pub use self::location::{join, sibling};
pub use self::object::Object;
pub use self::settings::Bucket;
pub use self::stamp::{Stamp, create_new};
pub use self::upload::Upload;
