//! How a checkpoint reaches the disk.
//!
//! It is laid out as images of its files. An asynchronous save then moves their pieces into a
//! snapshot. The save waits in the queue of its target, and a writer puts each image in a draft.

mod folder;
mod image;
mod output;
mod prefix;
mod queue;
mod rank;
mod room;
mod snapshot;
mod target;
mod writer;

use std::sync::atomic::AtomicBool;
use std::sync::mpsc;

use hipfile_core::base::{error, process};

pub(super) use self::image::{Contents, Tensor};
use self::queue::Ticket;
pub use self::rank::Rank;
use self::snapshot::Snapshot;
pub use self::snapshot::SnapshotPool;
pub(super) use self::snapshot::private_copy;
pub use self::target::Target;
use self::writer::Writer;
use crate::{Completion, Device, Result, Stream};

/// Saves from the tensors themselves, on this thread.
pub(super) fn now(device: &Device, contents: &Contents, target: &Target) -> Result<()> {
    let save = || {
        process::check()?;
        let images = contents.images(target.shard_limit());
        let ticket = Ticket::take();
        ticket.wait(target.identity());
        let is_cancelled = AtomicBool::new(false);
        target.write(&images, Writer::new(device, &is_cancelled))
    };
    save().map_err(|cause| error::file("save", target.path(), cause))
}

/// Takes a snapshot on `stream`, and saves that on a thread of its own.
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
        let mut images = contents.images(target.shard_limit());
        let snapshot = Snapshot::take(device, &mut images, pool, stream)?;
        let has_live_pieces = images.iter().any(image::Image::has_live_pieces);
        let (caller, release) = mpsc::channel();
        // A save that has a ticket must not wait for room, which a later one may hold.
        let ticket = Ticket::take();
        let owner = device.clone();
        let save = move |is_cancelled: &AtomicBool| {
            ticket.wait(target.identity());
            let written = snapshot.wait().and_then(|event| {
                let writer = Writer::new(&owner, is_cancelled);
                target.write(&images, writer.of_snapshot(event, &images, caller))
            });
            written.map_err(|cause| error::file("save", target.path(), cause))
        };
        let handle = device.engine.unordered.call_on_thread("save", save)?;
        if has_live_pieces {
            // Nothing is ever sent. The writer hangs up once it needs the tensors no more.
            let _ = release.recv();
        }
        Ok(Completion::of_nothing(handle))
    };
    start().map_err(|cause| error::file("save", target.path(), cause))
}
