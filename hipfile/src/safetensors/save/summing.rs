//! Takes a checkpoint's checksums, as near to the user's tensors as they can be taken.
//!
//! A snapshot in device memory is summed on the save's thread, so training does not wait for that.
//! Bytes that the stream copies to pinned memory are summed on that stream, before they leave.

use std::sync::Arc;

use hipfile_core::device::Place;
use hipfile_core::engine::{Launches, Part};
use hipfile_core::store::Sums;

use super::image::Image;
use crate::view::OwnedView;
use crate::{Device, Priority, Result, Stream};

/// Bytes of one tensor that have yet to be summed.
struct Unsummed {
    bytes: OwnedView,
    position: u64,
    /// Whether they are the user's, on which work may be pending.
    is_live: bool,
}

/// One of a snapshot's copies, with the position of its bytes.
pub(super) struct Copied<'a> {
    pub(super) from: &'a OwnedView,
    pub(super) to: &'a OwnedView,
    pub(super) position: u64,
}

pub(super) struct Summing {
    device: Device,
    sums: Arc<Sums>,
    unsummed: Vec<Unsummed>,
    launches: Option<Launches>,
}

impl Summing {
    /// Gives `None` for images that have no checksums.
    pub(super) fn new(device: &Device, images: &[Image]) -> Option<Self> {
        let sums = Arc::clone(images[0].sums.as_ref()?);
        let views = images.iter().flat_map(|image| &image.pieces).map(|piece| piece.bytes.view());
        let on_device = views.filter(|view| view.place() == Place::Device).map(|view| view.size());
        device.engine.checksums.expect(on_device.sum());
        Some(Self { device: device.clone(), sums, unsummed: Vec::new(), launches: None })
    }

    /// Adds the pieces that are not a snapshot's copies.
    pub(super) fn add_pieces(&mut self, images: &[Image]) {
        for piece in images.iter().flat_map(|image| &image.pieces) {
            if let Some(position) = piece.position {
                let bytes = OwnedView::of(piece.bytes.view());
                self.unsummed.push(Unsummed { bytes, position, is_live: piece.is_live });
            }
        }
    }

    /// Adds a snapshot's copies, which are being queued on `stream`.
    pub(super) fn add_copies<'a>(
        &mut self,
        copies: impl Iterator<Item = Copied<'a>>,
        stream: &Stream,
    ) -> Result<()> {
        let leaves = |copy: &Copied<'_>| {
            copy.from.view().place() == Place::Device && copy.to.view().place() == Place::Host
        };
        let (leaving, mut later): (Vec<_>, Vec<_>) = copies.partition(leaves);
        let source = |it: &Copied<'a>| Part { bytes: it.from.view().bytes, position: it.position };
        let parts: Vec<_> = leaving.iter().map(source).collect();
        let checksums = &self.device.engine.checksums;
        checksums.wait_for_kernel(&parts);
        self.launches = checksums.launch(&parts, &stream.inner)?;
        if self.launches.is_none() {
            later.extend(leaving);
        }
        self.unsummed.extend(later.into_iter().map(|Copied { to, position, .. }| Unsummed {
            bytes: OwnedView::of(to.view()),
            position,
            is_live: false,
        }));
        Ok(())
    }

    /// Completes the images' checksums. Any snapshot must have been filled.
    pub(super) fn finish(self, priority: Priority) -> Result<()> {
        self.launches.into_iter().for_each(|launches| launches.collect(&self.sums));
        let mut parts = Vec::with_capacity(self.unsummed.len());
        for Unsummed { bytes, position, is_live } in &self.unsummed {
            if *is_live {
                bytes.view().wait_to_read(priority)?;
            }
            parts.push(Part { bytes: bytes.view().bytes, position: *position });
        }
        self.device.engine.checksums.add(&self.sums, &parts, priority)
    }
}
