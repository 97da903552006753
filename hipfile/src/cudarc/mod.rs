//! Reading straight into `cudarc`'s slices and views, and writing from them, with no `unsafe`.
//! Needs the `cudarc` feature.
//!
//! ```no_run
//! let context = cudarc::driver::CudaContext::new(0)?;
//! let theirs = context.default_stream();
//! let mut weights = theirs.alloc_zeros::<f32>(1024)?;
//!
//! let stream = hipfile::cudarc::SharedStream::new(&theirs)?;
//! let file = hipfile::RegisteredFile::open("weights.bin")?;
//! stream.read_exact_at(&file, &mut weights, 0)?;
//! // Kernels that are launched on `theirs` from here on see the file's bytes.
//! stream.synchronize()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod batch;
mod loans;
#[cfg(feature = "safetensors")]
mod plan;
mod stream;

pub use self::batch::{SharedReadBatch, SharedWriteBatch};
#[cfg(feature = "safetensors")]
pub use self::plan::SharedLoadPlan;
pub use self::stream::SharedStream;
