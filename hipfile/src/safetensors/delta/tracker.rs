//! A copy of the weights as they were last published.

use hipfile_core::device::Place;
use hipfile_core::engine::Decoding;

use super::{Delta, making};
use crate::safetensors::destination::OwnedDestination;
use crate::safetensors::save::{Contents, Tensor};
use crate::safetensors::{Checkpoint, rounds};
use crate::{Device, Error, Priority, Result};

/// Keeps a copy of some tensors, so as to make the [`Delta`] from each of their versions to the next.
/// The copy is allocated by the first update, and has the tensors' size.
#[derive(Debug)]
pub struct Tracker {
    device: Device,
    place: Place,
    memory: Option<OwnedDestination>,
    /// Its tensors lie in that memory.
    copy: Option<Contents>,
}

impl Tracker {
    /// One whose copy is in the device's memory.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), place: Place::Device, memory: None, copy: None }
    }

    /// One whose copy is in pinned memory. Each update then takes it across the link three times.
    pub fn pinned(device: &Device) -> Self {
        Self { place: Place::Host, ..Self::new(device) }
    }

    /// The delta from the tensors of the last update to these, after earlier work on them. The first
    /// update gives `None`. They must not change until this returns.
    ///
    /// # Errors
    /// They are another device's, or there is no memory for the copy or the delta.
    pub fn update(&mut self, tensors: &Checkpoint<'_>) -> Result<Option<Delta>> {
        let delta = self.delta_to(tensors)?;
        self.keep(tensors).map(|()| delta)
    }

    pub(in crate::safetensors) fn delta_to(
        &self,
        tensors: &Checkpoint<'_>,
    ) -> Result<Option<Delta>> {
        if tensors.device != self.device {
            return Err(Error::DeviceMismatch("tracker and checkpoint"));
        }
        let delta = |copy| making::between(&self.device, copy, &tensors.contents);
        self.copy.as_ref().map(delta).transpose()
    }

    /// Makes the copy one of `tensors`. After a failure there is none.
    pub(in crate::safetensors) fn keep(&mut self, tensors: &Checkpoint<'_>) -> Result<()> {
        self.copy = None;
        let size = |(_, tensor): &(&String, &Tensor)| tensor.bytes.view().size();
        let placed = rounds::cut(&tensors.contents.tensors, usize::MAX, size).concat();
        let len = rounds::used_bytes(&placed);
        // The old memory goes first, since the device may have no room for both.
        let memory = match self.memory.take().filter(|memory| memory.bytes().size() == len) {
            Some(memory) => memory,
            None if self.place == Place::Device => {
                OwnedDestination::of(&self.device.alloc_unfilled::<u8>(len)?)
            }
            None => OwnedDestination::of(&self.device.alloc_pinned::<u8>(len)?),
        };
        let memory = self.memory.insert(memory);

        let (mut copy, mut copies) = (Contents::default(), Vec::new());
        for ((name, Tensor { dtype, shape, bytes, .. }), place) in placed {
            bytes.view().wait_to_read(Priority::Normal)?;
            copies.extend(Decoding::copies(memory.bytes().part(place.clone()), bytes.view().bytes));
            let bytes = memory.part(place).as_source();
            copy.tensors.insert(
                name.clone(),
                Tensor { dtype: *dtype, shape: shape.clone(), bytes, is_live: false },
            );
        }
        let tiles = &self.device.engine.tiles;
        tiles.expect_decoding(len);
        tiles.wait_for_decoder(len);
        tiles.decode(&[copies], Priority::Normal)?;
        self.copy = Some(copy);
        Ok(())
    }
}
