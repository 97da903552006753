//! Object storage and HTTP as a store for `hipfile`. docs/architecture.md is its map.
//!
//! | Module | Is about |
//! |---|---|
//! | `location`, `settings` | what a URL names, and the keys for it |
//! | `client` | one attempt at one request |
//! | `failure`, `retry` | what went wrong, and whether to try again |
//! | `origin`, `concurrency` | one bucket or host, and how many requests it is sent at once |
//! | `network` | the threads that all of this runs on |
//! | `object`, `read` | reading |
//! | `upload`, `stamp`, `listing` | writing, listing and deleting |
//!
//! This crate is a part of `hipfile`, and its API may change in any release. Only what `hipfile`
//! re-exports is stable.

mod client;
mod concurrency;
mod failure;
mod listing;
mod location;
mod network;
mod object;
mod origin;
mod read;
mod retry;
mod settings;
mod stamp;
mod upload;

pub use object_store;

pub use self::listing::{Depth, Listed, list, remove};
pub use self::location::{join, sibling};
pub use self::object::Object;
pub use self::settings::Bucket;
pub use self::stamp::{Stamp, create_new};
pub use self::upload::Upload;
