//! Loading and saving models in the safetensors format. Needs the `safetensors` feature.
//!
//! ```
//! use hipfile::safetensors::{Checkpoint, Dtype, LoadOptions, Model};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.safetensors");
//! let gpu = hipfile::Device::auto()?;
//! let weight = gpu.alloc_from(&[1.0f32, 2.0, 3.0, 4.0])?;
//! let mut checkpoint = Checkpoint::new(&gpu);
//! checkpoint.add("weight", Dtype::F32, &[2, 2], &weight)?;
//! checkpoint.save(&path)?;
//!
//! // The second of two ranks takes the second column.
//! let options = LoadOptions::new().split(1, 2, |_| Some(1));
//! let tensors = Model::open(&path)?.load_with(&gpu, &options)?;
//! assert_eq!(tensors["weight"].shape(), [2, 1]);
//! assert_eq!(tensors["weight"].data().cast::<f32>()?.to_vec()?, [2.0, 4.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg_attr(not(feature = "__internals"), allow(dead_code, unreachable_pub, unused_imports))]
pub(crate) mod catalog;
mod check;
mod checked_read;
mod checkpoint;
mod checksums;
#[cfg_attr(not(feature = "__internals"), allow(dead_code, unreachable_pub, unused_imports))]
pub(crate) mod chunks;
#[cfg(feature = "__internals")]
pub(crate) mod compare;
mod conversions;
#[cfg_attr(not(feature = "__internals"), allow(dead_code, unreachable_pub, unused_imports))]
pub(crate) mod delta;
mod destination;
mod dtype;
#[cfg(feature = "__internals")]
pub(crate) mod export;
mod feed;
mod folder;
mod header;
mod info;
mod json;
mod load;
mod model;
mod names;
mod options;
pub(crate) mod pack;
mod parsed;
mod plan;
mod reads;
mod rounds;
#[cfg_attr(not(feature = "__internals"), allow(dead_code, unreachable_pub, unused_imports))]
pub(crate) mod run;
pub(crate) mod save;
mod schedule;
mod shard;
mod slice;
mod stream;
#[cfg_attr(not(feature = "__internals"), allow(dead_code, unreachable_pub, unused_imports))]
pub(crate) mod verify;
mod walk;

pub use self::checkpoint::Checkpoint;
pub use self::checksums::Checking;
pub use self::delta::{Delta, Tracker, Weights};
pub use self::dtype::Dtype;
pub use self::feed::{Applied, Feed, Update};
pub use self::info::TensorInfo;
pub use self::load::Tensor;
pub use self::model::{Model, OpenOptions};
pub use self::options::LoadOptions;
pub use self::pack::version::Version;
pub use self::plan::{LoadPlan, Progress};
pub use self::run::{Resumed, Run};
pub use self::save::{Rank, SnapshotPool, Target};
pub use self::slice::TensorSlice;
pub use self::stream::{StreamedTensor, TensorStream};
#[doc(hidden)]
pub use self::{reads::Group, schedule::Schedule};
