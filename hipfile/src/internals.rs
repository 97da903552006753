//! Doors to the engine, for this workspace's tests, tool, C library and wheel. They may change in any release.

use std::sync::Arc;

pub use hipfile_core as core;
pub use hipfile_core::base::parallel::{REMOTE_THREADS, try_map};
use hipfile_core::device::Gpu;
use hipfile_core::engine::Engine;
use hipfile_core::order::{View, ViewMut};
use hipfile_core::store::file::File;
#[cfg(feature = "remote")]
pub use hipfile_remote::{Listing, profile};

#[cfg(feature = "safetensors")]
pub use crate::checkpoint::{
    Directory, Layout, Names, NewFile, Record, Transaction, directory, distributed,
};
use crate::{Completion, Destination, Device, PointerInfo, RegisteredFile, Source, operand};
#[cfg(feature = "safetensors")]
pub use crate::{
    safetensors::catalog::{Catalog, Stored, Value},
    safetensors::chunks::{Chunk, assemble},
    safetensors::compare::are_equal,
    safetensors::delta::{check_file, describe_delta},
    safetensors::export::Export,
    safetensors::pack::rewrite::{Rewrite, is_named_packed, is_packed},
    safetensors::run::{Found, Steps},
    safetensors::save::Reservation,
    safetensors::verify::{Verdict, is_damage},
    swap::Swap,
};

/// A device over any engine.
pub fn device(engine: Arc<Engine>) -> Device {
    Device { engine }
}

/// A device's engine.
pub fn engine(device: &Device) -> &Arc<Engine> {
    &device.engine
}

/// While the result lives, the device's GPU counts as busy, and none of its memory is released unasked.
pub fn hold_releases(device: &Device) -> Box<dyn Send> {
    device.engine.gpu().hold_releases()
}

/// Whether nothing but this handle keeps the device open.
pub fn is_unused(device: &Device) -> bool {
    Arc::strong_count(&device.engine) == 1
}

/// Drops unused devices, and gives their memory a little time to be released.
pub fn close(devices: Vec<Device>) {
    let gpus: Vec<_> = devices.into_iter().map(|device| Arc::clone(device.engine.gpu())).collect();
    gpus.into_iter().for_each(Gpu::wait_for_release);
}

/// What `info` would say, had its allocation been followed for `len` bytes.
pub fn followed_for(info: PointerInfo, len: usize) -> PointerInfo {
    info.followed_for(len)
}

/// A registered file that may have an interceptor.
pub fn file(file: File) -> RegisteredFile {
    RegisteredFile::new(file)
}

/// The file behind a registered one, unless that is an object or is written in order.
pub fn local(file: &RegisteredFile) -> Option<&Arc<File>> {
    file.local()
}

/// The same request, with its count of bytes for a result. A batch's first failure fails it.
pub fn counted<T>(completion: Completion<T>) -> Completion {
    completion.counted()
}

/// A buffer's bytes, as the engine sees them.
pub fn view<'a>(buffer: &impl Source<'a>) -> View<'_> {
    operand::view(buffer).bytes
}

/// The same, to be filled.
pub fn writable<'a>(buffer: &impl Destination<'a>) -> ViewMut<'_> {
    operand::writable(buffer)
}

/// The objects under a prefix, and its folders.
#[cfg(feature = "remote")]
pub fn list_with_folders(prefix: &std::path::Path) -> crate::Result<Listing> {
    crate::remote::list_with_folders(prefix)
}

/// When an open object was stored, if its server says.
#[cfg(feature = "remote")]
pub fn object_modified(file: &RegisteredFile) -> Option<std::time::SystemTime> {
    let store: &dyn std::any::Any = &**file.remote_store()?;
    store.downcast_ref::<hipfile_remote::Object>()?.modified()
}
