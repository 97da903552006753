//! Writes the files of one save, each whole or not at all.

use std::convert::Infallible;
use std::sync::mpsc::Sender;

use hipfile_core::base::cancel;

use super::image::{Image, Piece};
use super::packing::Packed;
use super::private_copy;
use crate::checkpoint::NewFile;
use crate::view::OwnedView;
use crate::{
    CachePolicy, Device, DeviceSlice, Draft, Error, Event, Priority, RegisteredFile, Result,
    WriteBatch,
};

pub(super) struct Writer<'a> {
    device: &'a Device,
    /// Stands for all the work that the writes must wait for.
    after: Option<&'a Event>,
    /// The caller of an asynchronous save, who waits until this is dropped.
    caller: Option<Sender<Infallible>>,
    /// How many of the files that are still to be written have live pieces.
    live_files: usize,
    pub(super) policy: CachePolicy,
    pub(super) priority: Priority,
    pub(super) packs: bool,
    /// The size of all the files' tensors.
    pub(super) model_bytes: u64,
}

/// Bytes, and where they go in a file.
struct Write<'a> {
    bytes: &'a OwnedView,
    offset: usize,
    is_live: bool,
}

impl<'a> Writer<'a> {
    pub(super) fn new(device: &'a Device) -> Self {
        Self {
            device,
            after: None,
            caller: None,
            live_files: 0,
            policy: CachePolicy::NoReuse,
            priority: Priority::Normal,
            packs: false,
            model_bytes: 0,
        }
    }

    /// Makes it write `images` after `event`, and let `caller` go once the live pieces are written.
    pub(super) fn of_snapshot(
        self,
        event: &'a Event,
        images: &[Image],
        caller: Sender<Infallible>,
    ) -> Self {
        let live_files = images.iter().filter(|image| image.has_live_pieces()).count();
        Self { after: Some(event), caller: Some(caller), live_files, ..self }
    }

    pub(super) fn is_blocking(&self) -> bool {
        self.after.is_none()
    }

    /// Makes `image` the durable content of `output`.
    pub(super) fn write(&mut self, image: &Image, output: &NewFile) -> Result<()> {
        cancel::check()?;
        let write = if self.packs { Self::write_packed } else { Self::write_plain };
        // A file that is written in place may only be complete once it has been closed, as it is by now.
        let draft = write(self, image, output)?;
        cancel::check()?;
        draft.commit().map_err(cause_of)
    }

    fn open(&self, output: &NewFile, len: usize) -> Result<(Draft, RegisteredFile)> {
        let draft = output.open(len as u64).map_err(cause_of)?;
        let file = draft.file().with_cache_policy(self.policy);
        file.set_model_bytes(self.model_bytes);
        Ok((draft, file))
    }

    /// Says that an image needs its live pieces no more.
    fn let_go_of(&mut self, image: &Image) {
        if self.caller.is_some() && image.has_live_pieces() {
            self.live_files -= 1;
            self.caller.take_if(|_| self.live_files == 0);
        }
    }

    fn write_packed(&mut self, image: &Image, output: &NewFile) -> Result<Draft> {
        let packed = Packed::measure(self.device, image, self.priority)?;
        let (draft, file) = self.open(output, packed.file_len())?;
        packed.write(&file).map_err(cause_of)?;
        self.let_go_of(image);
        Ok(draft)
    }

    fn write_plain(&mut self, image: &Image, output: &NewFile) -> Result<Draft> {
        let header = private_copy(self.device, &image.header()?)?;
        let data_start = header.view().size();
        let mut writes = vec![Write { bytes: &header, offset: 0, is_live: false }];
        writes.extend(image.pieces.iter().map(|Piece { offset, bytes, is_live, .. }| Write {
            bytes,
            offset: data_start + offset,
            is_live: *is_live,
        }));
        let len: usize = writes.iter().map(|write| write.bytes.view().size()).sum();
        let (draft, file) = self.open(output, len)?;

        let mut rest = &mut writes[..];
        if self.caller.is_some() && image.has_live_pieces() {
            if !output.in_place {
                rest.sort_by_key(|write| !write.is_live);
            }
            let count = rest.iter().rposition(|write| write.is_live).map_or(0, |last| last + 1);
            let first;
            (first, rest) = rest.split_at_mut(count);
            self.run(&file, first)?;
            self.let_go_of(image);
        }
        self.run(&file, rest).map(|()| draft)
    }

    /// Host and device bytes of one batch travel side by side. A file that is written in order would
    /// have to set aside those that come early, which may be most of it.
    fn run(&self, file: &RegisteredFile, writes: &[Write<'_>]) -> Result<()> {
        if !file.is_in_order {
            return self.run_batch(file, writes);
        }
        let place = |write: &Write<'_>| write.bytes.view().place();
        let mut batches = writes.chunk_by(|first, second| place(first) == place(second));
        batches.try_for_each(|batch| cancel::check().and_then(|()| self.run_batch(file, batch)))
    }

    fn run_batch(&self, file: &RegisteredFile, writes: &[Write<'_>]) -> Result<()> {
        let mut batch = WriteBatch::new(self.device);
        batch.set_priority(self.priority);
        for write in writes {
            batch.write_at(file, DeviceSlice::<u8>::new(write.bytes.view()), write.offset as u64);
        }
        let results = match self.after {
            None => batch.run(),
            Some(event) => {
                batch.start_after(event)?;
                let completion = batch.run_background()?;
                loop {
                    if let Some(results) = completion.wait_timeout(cancel::PERIOD) {
                        break results;
                    }
                    if cancel::check().is_err() {
                        completion.cancel();
                    }
                }
            }
        };
        results?.total().map(drop).map_err(cause_of)
    }
}

/// The save's own error names the target.
fn cause_of(error: Error) -> Error {
    error.root_cause().clone()
}
