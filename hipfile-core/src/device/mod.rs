//! A GPU's driver, and ownership of what it hands out: memory, streams, events and modules.

mod activity;
mod copier;
mod cuda;
mod driver;
mod event;
mod gpu;
mod hip;
pub mod host;
mod image;
mod kernel_test;
mod loan;
mod marks;
mod memory;
mod module;
mod open;
mod reaper;
mod staging;
mod status;
mod stream;
pub mod table;
mod timeline;
mod types;

pub(crate) use self::activity::Busy;
pub(crate) use self::copier::{Copier, Segment, Segments};
pub use self::driver::Driver;
pub use self::event::EventHandle;
pub use self::gpu::Gpu;
pub(crate) use self::memory::DeviceBytes;
pub use self::memory::{Memory, Place};
pub use self::module::{Function, MAX_ARGUMENT_BYTES, Module};
pub use self::open::*;
pub(crate) use self::staging::{Staging, Word};
pub(crate) use self::stream::{LiveStream, SideStreams};
pub use self::stream::{OpenStream, Tenure};
pub(crate) use self::timeline::{Fence, Timeline};
pub use self::types::*;
