//! How a checkpoint reaches the disk.
//!
//! It is laid out as images of its files. An asynchronous save then moves their pieces into a
//! snapshot. The save waits in the queue of its target, its checksums are completed, and a writer puts
//! each image in a draft.

mod budget;
mod free_list;
mod image;
mod packing;
mod queue;
mod rank;
mod snapshot;
mod summing;
mod target;
mod writer;

use std::sync::mpsc;
use std::time::Duration;

use hipfile_core::base::{cancel, error, process};

#[cfg(feature = "__internals")]
pub use self::budget::Reservation;
pub(super) use self::image::{Contents, Entry, Style, Tensor, header};
pub(super) use self::queue::wait_for_turn;
pub use self::rank::Rank;
use self::snapshot::Snapshot;
pub use self::snapshot::SnapshotPool;
pub(super) use self::snapshot::private_copy;
use self::summing::Summing;
pub use self::target::Target;
use self::writer::Writer;
use crate::{Completion, Device, Result, Stream};

/// Saves from the tensors themselves, on this thread.
pub(super) fn now(device: &Device, contents: &Contents, target: &Target) -> Result<()> {
    let save = || {
        process::check()?;
        let images = contents.images(target);
        packing::expect(device, target, &images);
        let summing = Summing::new(device, &images);
        let _turn = queue::wait_for_turn(target.absolute()?)?;
        if let Some(mut summing) = summing {
            summing.add_pieces(&images);
            summing.finish(target.priority)?;
        }
        target.write(&images, Writer::new(device))
    };
    save().map_err(|cause| error::file("save", target.path(), cause))
}

/// Takes a snapshot on `stream`, and queues a save of that.
pub(super) fn from_snapshot(
    device: &Device,
    contents: &Contents,
    target: &Target,
    pool: &SnapshotPool,
    stream: &Stream,
) -> Result<Completion<()>> {
    let start = || {
        process::check()?;
        // The working directory may change before the thread opens anything.
        let target = target.absolute()?;
        let mut images = contents.images(&target);
        packing::expect(device, &target, &images);
        let mut summing = Summing::new(device, &images);
        let snapshot = Snapshot::take(device, &mut images, pool, stream, summing.as_mut())?;
        summing.iter_mut().for_each(|summing| summing.add_pieces(&images));
        let has_live_pieces = images.iter().any(image::Image::has_live_pieces);
        let (caller, release) = mpsc::channel();
        let owner = device.clone();
        let own_target = target.clone();
        let save = move || {
            let written = snapshot.wait().and_then(|event| {
                cancel::check()?;
                summing.map_or(Ok(()), |summing| summing.finish(own_target.priority))?;
                own_target.write(&images, Writer::new(&owner).of_snapshot(event, &images, caller))
            });
            written.map_err(|cause| error::file("save", own_target.path(), cause))
        };
        // Only now, since a queued save must not wait for memory that a later one may hold.
        let (handle, task) = device.engine.unordered.defer(save)?;
        queue::submit(target, task)?;
        // Nothing is ever sent. The writer hangs up once it needs the tensors no more.
        if has_live_pieces && cancel::receive(&release, Duration::ZERO).is_err() {
            handle.cancel();
            let _ = release.recv();
        }
        Ok(Completion::of_nothing(handle))
    };
    start().map_err(|cause| error::file("save", target.path(), cause))
}
