//! Small tools with no knowledge of files or GPUs.

pub(crate) mod backoff;
pub mod process;
pub(crate) mod racy;
pub mod region;
pub(crate) mod thread;
