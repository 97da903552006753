//! Writes a `.hipack` file from its start to its end, as an upload demands.
//!
//! Tiles are encoded into a ring of slots. Each full slot is written while the next is filled.

use hipfile_core::device::Place;
use hipfile_core::engine::Decoding;
use hipfile_core::order::ViewMut;
use hipfile_core::tiles::TILE_BYTES;

use super::format::Entry;
use super::input::{self, Input};
use crate::safetensors::destination::OwnedDestination;
use crate::safetensors::rounds::Started;
use crate::{Device, DeviceSlice, Priority, RegisteredFile, Result, WriteBatch};

/// Each write but the last has exactly this size, so that all can be direct. What a slot's last tile
/// has beyond it goes to the start of the next.
const WRITE_BYTES: usize = 64 << 20;

/// Two writes keep a disk busy while one of them ends.
const SLOTS: usize = 3;

pub(in crate::safetensors) struct Output<'a> {
    device: &'a Device,
    priority: Priority,
    file: &'a RegisteredFile,
    writes: Started,
    /// The first is being filled.
    slots: Vec<OwnedDestination>,
    filled: usize,
    /// Where that slot goes in the file, and the checksum of the bytes before it.
    offset: u64,
    checksum: u32,
}

impl<'a> Output<'a> {
    /// Begins a file of `len` bytes, with slots in `place`.
    pub(in crate::safetensors) fn new(
        device: &'a Device,
        priority: Priority,
        file: &'a RegisteredFile,
        len: usize,
        place: Place,
    ) -> Result<Self> {
        let engine = &device.engine;
        let slot_bytes = len.min(WRITE_BYTES + TILE_BYTES);
        let slot =
            |_| Ok(OwnedDestination::whole(engine, engine.tiles.scratch(slot_bytes, place)?));
        let slots = (0..SLOTS.min(len / WRITE_BYTES + 1)).map(slot).collect::<Result<_>>()?;
        let writes = Started::default();
        Ok(Self { device, priority, file, writes, slots, filled: 0, offset: 0, checksum: 0 })
    }

    /// The next `len` bytes of the slot.
    fn room(&self, len: usize) -> ViewMut<'_> {
        self.slots[0].bytes().part(self.filled..self.filled + len)
    }

    pub(in crate::safetensors) fn push_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        for part in bytes.chunks(TILE_BYTES) {
            self.device.engine.tiles.upload(self.room(part.len()), part, self.priority)?;
            self.advance(part.len())?;
        }
        Ok(())
    }

    /// Adds tiles that were measured to have these entries.
    pub(in crate::safetensors) fn push_tiles(
        &mut self,
        input: &Input<'_>,
        entries: &[Entry],
    ) -> Result<()> {
        let mut first = 0;
        while first < entries.len() {
            let (mut end, mut len) = (first, 0);
            while end < entries.len() && self.filled + len < WRITE_BYTES {
                len += entries[end].form.padded_size();
                end += 1;
            }
            input.encode(first, &entries[first..end], self.room(len))?;
            self.advance(len)?;
            first = end;
        }
        Ok(())
    }

    fn advance(&mut self, len: usize) -> Result<()> {
        self.filled += len;
        if self.filled < WRITE_BYTES {
            return Ok(());
        }
        self.checksum = self.checksum_up_to(WRITE_BYTES)?;
        self.write(WRITE_BYTES)?;
        if self.writes.len() == self.slots.len() {
            self.writes.finish_oldest()?;
        }
        let rest = self.slots[0].part(WRITE_BYTES..self.filled);
        self.slots.rotate_left(1);
        self.filled = rest.bytes().size();
        let copy = Decoding::copies(self.slots[0].bytes().part(0..self.filled), *rest.bytes());
        self.device.engine.tiles.decode(&[copy.collect()], self.priority)
    }

    /// That of the file, up to this byte of the slot.
    fn checksum_up_to(&self, end: usize) -> Result<u32> {
        let bytes = *self.slots[0].bytes().part(0..end);
        input::checksum_after(self.checksum, self.device, bytes, self.priority)
    }

    fn write(&mut self, len: usize) -> Result<()> {
        let bytes = self.slots[0].part(0..len).as_source();
        let mut batch = WriteBatch::new(self.device);
        batch.set_priority(self.priority);
        batch.write_at(self.file, DeviceSlice::<u8>::new(bytes.view()), self.offset);
        self.writes.push(batch.spawn()?);
        self.offset += len as u64;
        Ok(())
    }

    /// Adds the file's checksum, and waits until all has been written.
    pub(in crate::safetensors) fn finish(mut self) -> Result<()> {
        self.push_bytes(&self.checksum_up_to(self.filled)?.to_le_bytes())?;
        self.write(self.filled)?;
        while self.writes.len() > 0 {
            self.writes.finish_oldest()?;
        }
        Ok(())
    }
}
