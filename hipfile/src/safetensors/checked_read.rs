//! A batch that reads slices as they are, and the check of those bytes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use hipfile_core::engine::Handle;
use hipfile_core::order::{Operand, ViewMut};
use hipfile_core::plan::{Item, Rows};

use super::check::{Check, Landed, Layout};
use super::destination::OwnedDestination;
use super::slice::Grid;
use super::{Checking, TensorInfo};
use crate::{Device, Priority, ReadBatch, RegisteredFile, Result, Stream};

/// Where a tensor is read from, and how it is checked.
pub(super) struct Origin {
    pub(super) file: RegisteredFile,
    pub(super) checksums: Option<Arc<[u32]>>,
    pub(super) checking: Checking,
}

/// What a plan's reads add to.
#[derive(Clone)]
pub(super) struct Counters {
    /// The plan's bytes that have been read.
    pub(super) read: Arc<AtomicUsize>,
    /// The model's bytes that have been checked.
    pub(super) checked: Arc<AtomicU64>,
}

pub(super) struct CheckedRead {
    pub(super) batch: ReadBatch<'static>,
    check: Check,
}

impl CheckedRead {
    pub(super) fn new(device: &Device, counters: &Counters) -> Self {
        let mut batch = ReadBatch::new(device);
        batch.request.progress = Some(Arc::clone(&counters.read));
        Self { batch, check: Check::new(device, &counters.checked) }
    }

    pub(super) fn set_priority(&mut self, priority: Priority) {
        self.batch.set_priority(priority);
        self.check.priority = priority;
    }

    /// Adds bytes that fit `destination`, where they are packed unless they have a layout. There is at
    /// least one grid, and they are all of one size.
    pub(super) fn add(
        &mut self,
        info: &TensorInfo,
        origin: &Origin,
        grids: Vec<Grid>,
        destination: OwnedDestination,
        layout: Option<Layout>,
    ) {
        let mut entries = Entries {
            batch: &mut self.batch,
            file: &origin.file,
            destination: destination.bytes(),
            position: 0,
        };
        for &grid in &grids {
            match layout {
                None => entries.add_packed(grid),
                Some(layout) => entries.add_pitched(grid, layout),
            }
        }
        if let Some(checksums) = &origin.checksums {
            let landed = Landed::new(info, checksums, &origin.file, grids, destination, layout);
            self.check.add(landed, origin.checking);
        }
    }

    pub(super) fn run(self) -> Result<()> {
        let check = self.check.prepare();
        self.batch.run()?.total()?;
        check.map_or(Ok(()), Check::run)
    }

    pub(super) fn spawn(self) -> Result<Handle> {
        match self.check.prepare() {
            Some(check) => self.batch.spawn_checked(|| check.run()),
            None => self.batch.spawn(),
        }
    }

    pub(super) fn enqueue(self, stream: &Stream) -> Result<Handle> {
        match self.check.prepare() {
            Some(check) => check.enqueue(self.batch, stream),
            None => self.batch.enqueue(stream),
        }
    }
}

/// Adds one slice's entries to a batch.
struct Entries<'b> {
    batch: &'b mut ReadBatch<'static>,
    file: &'b RegisteredFile,
    destination: ViewMut<'b>,
    /// Where the next byte goes in the destination.
    position: usize,
}

impl Entries<'_> {
    fn push(&mut self, bytes: Range<usize>, offset: u64, rows: Option<Rows>) {
        let operand = Operand::Destination(self.destination.part(bytes));
        self.batch.request.push(Item { rows, ..self.file.exact_item(operand, offset) });
    }

    fn add_packed(&mut self, grid: Grid) {
        let rows = Rows { len: grid.row_bytes, pitch: grid.pitch as u64 };
        self.push(self.position..self.position + grid.bytes(), grid.offset, Some(rows));
        self.position += grid.bytes();
    }

    /// Each row is an entry, so that slices which interleave in one buffer are not taken to overlap.
    fn add_pitched(&mut self, grid: Grid, layout: Layout) {
        for row in 0..grid.rows {
            // A row of the file holds one or more of the destination's.
            for inside in (0..grid.row_bytes).step_by(layout.row_bytes) {
                let offset = grid.offset + (row * grid.pitch + inside) as u64;
                self.push(self.position..self.position + layout.row_bytes, offset, None);
                self.position = self.position.saturating_add(layout.pitch);
            }
        }
    }
}
