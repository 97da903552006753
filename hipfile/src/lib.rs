//! GPU-direct storage I/O: open a file and a GPU buffer, and move bytes between them at the speed
//! of the hardware, with no tuning.
//!
//! ```
//! use hipfile::{Device, RegisteredFile};
//!
//! # let folder = tempfile::tempdir()?;
//! # let (input, output) = (folder.path().join("in"), folder.path().join("out"));
//! # std::fs::write(&input, vec![7; 1 << 20])?;
//! let gpu = Device::auto()?;
//! let buffer = gpu.alloc::<u8>(1 << 20)?;
//! let (source, target) = (RegisteredFile::open(&input)?, RegisteredFile::create(&output)?);
//!
//! source.read_exact_at(&buffer, 0)?; // blocks
//!
//! let stream = gpu.stream()?;
//! let write = target.write_at_async(buffer.slice(..4096)?, 0, &stream)?; // returns at once
//! stream.synchronize()?;
//! assert_eq!(write.wait()?, 4096);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Start with five types
//!
//! | Type | Is |
//! |---|---|
//! | [`Device`] | An AMD GPU, an NVIDIA GPU, or host memory that stands in for one |
//! | [`DeviceBuffer`] | Memory on that device. Slice it to move less |
//! | [`RegisteredFile`] | A file that reads into buffers and writes from them, at any offset |
//! | [`Stream`] | A queue of the device's work, which runs in order |
//! | [`Completion`] | A running transfer, to wait for, poll, cancel or `.await` |
//!
//! **`_async` means "in order on a stream"**, as in HIP and CUDA. With tokio or another executor,
//! you most likely want `_background`.
//!
//! | Method ends in | It starts after | It gives | For |
//! |---|---|---|---|
//! | nothing | earlier work on the same bytes | the result | simple programs |
//! | `_background` | earlier work on the same bytes | a [`Completion`] | servers, and `async` Rust |
//! | `_async` | its stream's earlier work | a [`Completion`] | pipelines with kernels |
//!
//! # When you need more
//!
//! | For | Use |
//! |---|---|
//! | Many ranges or files at once; rows by index | [`ReadBatch`], [`WriteBatch`]; [`Table`] |
//! | Replacing a file atomically | [`Draft`] |
//! | Host memory | [`PinnedBuffer`], [`HostBuffer`] |
//! | Kernels, and order between streams | [`Module`], [`Event`] |
//! | Models; URLs such as `s3://bucket/key` | The features `safetensors`; `remote` |
//!
//! [`StreamTransfer`], [`PointerInfo`], [`check_process`] and the methods headed "For bindings"
//! serve those who wrap this crate for another language. Other programs rarely need them.
//!
//! # What you can rely on
//!
//! - **Success means every byte arrived.** Only the end of a file makes a count short. An
//!   [`Error`] names the file, the range, the cause and the bytes done.
//! - **Work in flight owns what it uses.** Drop or forget anything, in any order.
//! - **A race is not undefined behaviour.** Device memory is never a Rust reference, so two streams
//!   that write the same bytes leave unspecified values there, and nothing worse.
//! - **The path is chosen for you:** directly between the disk and the GPU where the system can,
//!   and through pinned memory otherwise. [`RegisteredFile::explain`] says which, and why,
//!   [`Device::stats`] counts it, and each request is a `tracing` span.

mod backing;
mod batch;
mod buffer;
mod callback;
#[cfg(feature = "safetensors")]
mod checkpoint;
mod completion;
#[cfg(feature = "cudarc")]
pub mod cudarc;
mod device;
mod discovery;
mod draft;
mod event;
mod file;
mod foreign;
mod host;
mod host_methods;
#[cfg(feature = "__internals")]
#[doc(hidden)]
pub mod internals;
mod module;
mod named;
mod objects;
mod operand;
mod pinned;
#[cfg(feature = "remote")]
pub mod remote;
#[cfg(feature = "safetensors")]
pub mod safetensors;
mod settings;
mod stream;
mod stream_transfer;
#[cfg(all(feature = "__internals", feature = "safetensors"))]
mod swap;
mod table;
mod view;

pub use bytemuck::Pod;
pub use hipfile_core::backend::{DirectMode, Histogram, Lending, QueueStats, Stats, Totals};
pub use hipfile_core::base::crc::CheckStats;
pub use hipfile_core::base::error::{Error, Result};
pub use hipfile_core::base::{Backend, Direction, Priority, Reason, Runtime};
pub use hipfile_core::plan::{Assessment, Explanation};
pub use hipfile_core::store::{CachePolicy, Caching};

pub use self::batch::{BatchResults, ReadBatch, WriteBatch};
pub use self::buffer::{DeviceBuffer, DeviceSlice};
pub use self::completion::Completion;
pub use self::device::{Device, check_process};
pub use self::discovery::{DeviceInfo, PointerInfo};
pub use self::draft::{Draft, DraftBuilder};
pub use self::event::{Event, EventFlags, EventHandle};
pub use self::file::{Mount, RegisteredFile};
pub use self::host::{HostBuffer, HostSlice, HostSliceMut};
pub use self::module::{ByValue, Function, KernelArg, KernelArgs, Launch, Module};
pub use self::operand::{Destination, Source};
pub use self::pinned::{PinnedBuffer, PinnedSlice, PinnedSliceMut};
pub use self::settings::{DeviceBuilder, Settings};
pub use self::stream::{Stream, StreamBuilder};
pub use self::stream_transfer::{Placement, StreamTransfer};
pub use self::table::Table;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
