//! The one way in which a checkpoint of several files is published. docs/formats.md has the formats.
//!
//! | Module | Is about |
//! |---|---|
//! | `directory`, `local`, `prefix`, `lock` | where the files are: a folder, or a prefix on a server |
//! | `layout` | what the files are called |
//! | `record` | the one file that names all the others: an index, or a manifest |
//! | `transaction` | adding files, and committing them by replacing the record |
//! | `distributed`, `staging` | the same for ranks that cannot agree on names beforehand |
#![cfg_attr(not(feature = "__internals"), allow(dead_code, unreachable_pub, unused_imports))]

mod directory;
pub mod distributed;
mod layout;
mod local;
mod lock;
mod new_file;
mod prefix;
mod record;
mod staging;
mod transaction;

pub use self::directory::{Directory, Names, directory};
pub use self::layout::Layout;
pub(crate) use self::layout::Shard;
pub use self::new_file::NewFile;
pub(crate) use self::new_file::{marked_by, marker_for};
pub(crate) use self::record::MOST_ATTEMPTS;
pub use self::record::Record;
pub use self::transaction::Transaction;
