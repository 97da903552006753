//! Many slices of a model, each read into memory of the caller's.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hipfile_core::base::error;
use hipfile_core::engine::Handle;
use hipfile_core::order::{Operand, ViewMut};
use hipfile_core::plan::{Item, MAX_RANGES, Rows};

use super::check::{Check, Landed, Layout};
use super::slice::Grid;
use super::{Checking, Model, TensorInfo, TensorSlice};
use crate::{
    CachePolicy, Completion, Destination, Device, Error, Event, Priority, ReadBatch,
    RegisteredFile, Result, Stream, operand,
};

/// A model's plans of this size are served one after another. Side by side, the disk would seek among
/// them, and their copies would be too short to fill the link.
const LARGE_PLAN: usize = 32 << 20;

/// Reads slices of a model's tensors into buffers that you have, and takes no device memory of its
/// own. Only the slices' bytes cross the link. It keeps open each shard that it reads. Of one
/// model's plans of 32 MiB or more, at one priority, the oldest gets the workers first.
///
/// ```
/// use hipfile::safetensors::{Checkpoint, Dtype, LoadPlan, Model};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// let gpu = hipfile::Device::auto()?;
/// # let (q, k) = (gpu.alloc_from(&[1u8, 2, 3, 4])?, gpu.alloc_from(&[5u8, 6, 7, 8])?);
/// # let mut checkpoint = Checkpoint::new(&gpu);
/// # checkpoint.add("q", Dtype::U8, &[2, 2], &q)?;
/// # checkpoint.add("k", Dtype::U8, &[2, 2], &k)?;
/// # checkpoint.save(&path)?;
/// let model = Model::open(&path)?;
/// let (q, k) = (model.get("q").unwrap(), model.get("k").unwrap());
///
/// // The second row of one tensor and all of another, in one buffer.
/// let fused = gpu.alloc::<u8>(6)?;
/// let mut plan = LoadPlan::new(&model, &gpu);
/// plan.read(q.narrow(0, 1..2)?, fused.slice(..2)?)?;
/// plan.read(k, fused.slice(2..)?)?;
/// plan.run()?;
/// assert_eq!(fused.to_vec()?, [3, 4, 5, 6, 7, 8]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a plan does nothing until it is run"]
pub struct LoadPlan<'a> {
    model: &'a Model,
    device: Device,
    batch: ReadBatch<'a>,
    policy: CachePolicy,
    checking: Checking,
    check: Check,
    /// By their indexes among the model's shards.
    files: HashMap<usize, RegisteredFile>,
    /// Each slice's tensor, with the index of its first entry in the batch.
    tensors: Vec<(usize, &'a TensorInfo)>,
    ranges: usize,
    progress: Progress,
}

#[derive(Debug, Default)]
struct Counts {
    done: Arc<AtomicUsize>,
    total: AtomicUsize,
}

/// How far a [`LoadPlan`] has come. Any thread may ask, at any time.
#[derive(Clone, Debug)]
pub struct Progress(Arc<Counts>);

impl Progress {
    /// The bytes that have been read so far. Only the plan's result says that they have arrived.
    pub fn done(&self) -> usize {
        self.0.done.load(Relaxed)
    }

    /// The bytes of all of the plan's slices.
    pub fn total(&self) -> usize {
        self.0.total.load(Relaxed)
    }
}

impl<'a> LoadPlan<'a> {
    /// An empty plan to read `model` into `device`'s buffers.
    pub fn new(model: &'a Model, device: &Device) -> Self {
        let progress = Progress(Arc::default());
        let mut batch = ReadBatch::new(device);
        batch.request.progress = Some(Arc::clone(&progress.0.done));
        Self {
            model,
            device: device.clone(),
            batch,
            policy: CachePolicy::Auto,
            checking: Checking::Auto,
            check: Check::new(device, &model.checked),
            files: HashMap::new(),
            tensors: Vec::new(),
            ranges: 0,
            progress,
        }
    }

    /// Sets how the slices that are added from now on treat the page cache.
    pub fn set_cache_policy(&mut self, policy: CachePolicy) {
        self.policy = policy;
    }

    /// Sets which bytes are compared with their checksums, of the slices that are added from now on.
    pub fn set_checking(&mut self, checking: Checking) {
        self.checking = checking;
    }

    /// Sets the whole plan's priority.
    pub fn set_priority(&mut self, priority: Priority) {
        self.batch.set_priority(priority);
        self.check.priority = priority;
    }

    /// As [`ReadBatch::start_after`].
    ///
    /// # Errors
    /// The event is another device's.
    pub fn start_after(&mut self, event: &Event) -> Result<()> {
        self.batch.start_after(event)
    }

    /// A handle that tells how far the plan has come.
    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    /// Adds a tensor, or a slice of one, to fill `destination`. A slice may be read more than once.
    ///
    /// # Errors
    /// Their sizes differ, either is another model's or device's, the shard cannot be opened, or the
    /// tensor's checksums are damaged. The plan is then as it was.
    pub fn read<'t>(
        &mut self,
        slice: impl Into<TensorSlice<'t>>,
        destination: impl Destination<'a>,
    ) -> Result<()> {
        let slice = slice.into();
        let size = operand::view(&destination).size();
        if size != slice.bytes() {
            let why = format!("which is {} bytes, and its destination has {size}", slice.bytes());
            return Err(slice.refusal(why));
        }
        self.add(&slice, &destination, None)
    }

    /// The same, where the rows along the slice's last axis start `pitch` bytes apart in
    /// `destination`. The bytes between them, and after the last, are left alone.
    ///
    /// # Errors
    /// The same, or a row does not fit the pitch, or the last row does not fit the destination.
    pub fn read_pitched<'t>(
        &mut self,
        slice: impl Into<TensorSlice<'t>>,
        destination: impl Destination<'a>,
        pitch: usize,
    ) -> Result<()> {
        let slice = slice.into();
        if slice.bytes() == 0 {
            return self.add(&slice, &destination, None);
        }
        if !slice.row_bits().is_multiple_of(8) {
            return Err(slice.refusal("so its rows are not whole bytes".into()));
        }
        let row_bytes = slice.row_bits() / 8;
        if pitch < row_bytes {
            let why = format!("so its rows of {row_bytes} bytes do not fit a pitch of {pitch}");
            return Err(slice.refusal(why));
        }
        let needed = (slice.bytes() / row_bytes - 1) as u128 * pitch as u128 + row_bytes as u128;
        let size = operand::view(&destination).size();
        if needed > size as u128 {
            let why = format!("which needs {needed} bytes at that pitch, and is given {size}");
            return Err(slice.refusal(why));
        }
        let layout = (pitch > row_bytes).then_some(Layout { row_bytes, pitch });
        self.add(&slice, &destination, layout)
    }

    /// Adds a slice that fits its destination, where it is packed unless it has a layout.
    fn add(
        &mut self,
        slice: &TensorSlice<'_>,
        destination: &impl Destination<'a>,
        layout: Option<Layout>,
    ) -> Result<()> {
        let info = self.own(slice.info())?;
        if !Arc::ptr_eq(operand::view(destination).engine, &self.device.engine) {
            return Err(Error::DeviceMismatch("plan and buffer"));
        }
        let range_bytes = match (layout, slice.grids().next()) {
            (Some(Layout { row_bytes, .. }), _) | (None, Some(Grid { row_bytes, .. })) => row_bytes,
            (None, None) => return Ok(()),
        };
        let ranges = self.ranges + slice.bytes() / range_bytes;
        if ranges > MAX_RANGES {
            return Err(slice.refusal(format!("and takes the plan past {MAX_RANGES} rows")));
        }
        self.add_grids(info, slice.grids().collect(), destination, layout)?;
        self.ranges = ranges;
        Ok(())
    }

    /// Adds some of a tensor's bytes, which fit `destination`.
    pub(super) fn read_bytes(
        &mut self,
        info: &'a TensorInfo,
        bytes: Range<usize>,
        destination: impl Destination<'a>,
    ) -> Result<()> {
        let offset = info.offset() + bytes.start as u64;
        let grid = Grid { offset, rows: 1, row_bytes: bytes.len(), pitch: bytes.len() };
        self.add_grids(info, vec![grid], &destination, None)
    }

    /// There is at least one grid, and they are all of one size.
    fn add_grids(
        &mut self,
        info: &'a TensorInfo,
        grids: Vec<Grid>,
        destination: &impl Destination<'a>,
        layout: Option<Layout>,
    ) -> Result<()> {
        let checksums = info.checksums(self.checking)?;
        let file = match self.files.entry(info.shard) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(closed) => closed.insert(self.model.file(info.shard)?),
        };
        let file = file.with_cache_policy(self.policy);

        self.tensors.push((self.batch.len(), info));
        self.progress.0.total.fetch_add(grids.len() * grids[0].bytes(), Relaxed);
        if self.progress.total() >= LARGE_PLAN {
            self.batch.request.sequence = Some(std::ptr::from_ref(self.model).addr() as u64);
        }
        let mut entries = Entries {
            batch: &mut self.batch,
            file: &file,
            destination: operand::writable(destination),
            position: 0,
        };
        for &grid in &grids {
            match layout {
                None => entries.add_packed(grid),
                Some(layout) => entries.add_pitched(grid, layout),
            }
        }
        if let Some(checksums) = checksums {
            let landed = Landed::new(info, checksums, &file, grids, destination, layout);
            self.check.add(landed, self.checking);
        }
        Ok(())
    }

    /// The model's own description of a tensor.
    fn own(&self, info: &TensorInfo) -> Result<&'a TensorInfo> {
        let is_same = |own: &&TensorInfo| {
            (own.path(), own.offset(), own.dtype(), own.shape())
                == (info.path(), info.offset(), info.dtype(), info.shape())
        };
        self.model.get(info.name()).filter(is_same).ok_or_else(|| {
            error::invalid("slice", format!("{:?} is a tensor of another model", info.name()))
        })
    }

    /// Reads and [checks](Checking) every slice, after earlier work on its destination. Returns the
    /// count of bytes.
    ///
    /// # Errors
    /// Two destinations overlap, and nothing has been read. Or a read failed, or a block does not
    /// match its checksum.
    pub fn run(self) -> Result<usize> {
        let check = self.check.prepare();
        let results = self.batch.run().map_err(|cause| name_overlap(cause, &self.tensors))?;
        let count = results.total()?;
        check.map_or(Ok(()), Check::run).map(|()| count)
    }

    /// Runs it without blocking the caller or any stream.
    ///
    /// # Errors
    /// Two destinations overlap.
    pub fn run_background(self) -> Result<Completion> {
        let started = match self.check.prepare() {
            Some(check) => self.batch.spawn_checked(|| check.run()),
            None => self.batch.spawn(),
        };
        let handle = started.map_err(|cause| name_overlap(cause, &self.tensors))?;
        Ok(completion(handle, self.progress.total()))
    }

    /// Runs it in order on `stream`, where it is checked too. A mismatch counts as a failed read, and
    /// its block is not read again. The reads that [`Checking::All`] adds are made during this call.
    ///
    /// # Errors
    /// Two destinations overlap, one of those reads fails, or as for [`ReadBatch::run_async`].
    pub fn run_async(self, stream: &Stream) -> Result<Completion> {
        let queued = match self.check.prepare() {
            Some(check) => check.enqueue(self.batch, stream),
            None => self.batch.enqueue(stream),
        };
        let handle = queued.map_err(|cause| name_overlap(cause, &self.tensors))?;
        Ok(completion(handle, self.progress.total()))
    }
}

/// A plan that succeeds has read all of its `bytes`.
fn completion(handle: Handle, bytes: usize) -> Completion {
    Completion::new(handle, move |outcome| outcome.total().map(|_| bytes))
}

/// A plan's user knows its tensors, and not the entries that they have become.
fn name_overlap(cause: Error, tensors: &[(usize, &TensorInfo)]) -> Error {
    let Error::Overlap { first, second, .. } = cause else { return cause };
    let name = |entry| tensors[tensors.partition_point(|(start, _)| *start <= entry) - 1].1.name();
    let reason = format!("the destinations of {:?} and {:?} overlap", name(first), name(second));
    error::invalid("load plan", reason)
}

/// Adds one slice's entries to a batch.
struct Entries<'b, 'a> {
    batch: &'b mut ReadBatch<'a>,
    file: &'b RegisteredFile,
    destination: ViewMut<'b>,
    /// Where the next byte goes in the destination.
    position: usize,
}

impl Entries<'_, '_> {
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

impl fmt::Debug for LoadPlan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadPlan")
            .field("slices", &self.tensors.len())
            .field("bytes", &self.progress.total())
            .finish_non_exhaustive()
    }
}
