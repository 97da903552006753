//! Many slices of a model, each read into memory of the caller's.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hipfile_core::base::cast::Cast;
use hipfile_core::base::error;
use hipfile_core::engine::Handle;
use hipfile_core::plan::MAX_RANGES;

use super::check::Layout;
use super::checked_read::{CheckedRead, Counters, Origin};
use super::conversions::{Conversions, ConvertedSlice};
use super::destination::OwnedDestination;
use super::pack::tiled::Tiled;
use super::pack::unpacking::{PackedSlice, Unpacking};
use super::rounds::Started;
use super::slice::Grid;
use super::{Checking, Model, TensorInfo, TensorSlice};
use crate::{
    CachePolicy, Completion, Destination, Device, Error, Event, Priority, RegisteredFile, Result,
    Stream, operand,
};

/// A model's plans of this size are served one after another. Side by side, the disk would seek among
/// them, and their copies would be too short to fill the link.
const LARGE_PLAN: usize = 32 << 20;

/// Reads slices of a model's tensors into buffers that you have, and takes no device memory of its
/// own unless one is [cast](TensorSlice::cast) or [packed](super::Target::packed). Only the slices'
/// bytes cross the link, or the tiles that hold them. It keeps open each shard that it reads.
/// Of one model's plans of 32 MiB or more, at one priority, the oldest gets
/// the workers first.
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
    /// The slices that keep their type.
    plain: CheckedRead,
    conversions: Conversions,
    packed: Vec<PackedSlice>,
    policy: CachePolicy,
    checking: Checking,
    /// By their indexes among the model's shards.
    files: HashMap<usize, RegisteredFile>,
    /// Each plain slice's tensor, with the index of its first entry in the batch.
    tensors: Vec<(usize, &'a TensorInfo)>,
    ranges: usize,
    progress: Progress,
    counters: Counters,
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

    /// The bytes of all of the plan's slices, before any cast and after any unpacking.
    pub fn total(&self) -> usize {
        self.0.total.load(Relaxed)
    }
}

impl<'a> LoadPlan<'a> {
    /// An empty plan to read `model` into `device`'s buffers.
    pub fn new(model: &'a Model, device: &Device) -> Self {
        let progress = Progress(Arc::default());
        let counters =
            Counters { read: Arc::clone(&progress.0.done), checked: Arc::clone(&model.checked) };
        Self {
            model,
            device: device.clone(),
            plain: CheckedRead::new(device, &counters),
            conversions: Conversions::new(device, counters.clone()),
            counters,
            packed: Vec::new(),
            policy: CachePolicy::Auto,
            checking: Checking::Auto,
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
        self.plain.set_priority(priority);
        self.conversions.priority = priority;
    }

    /// As [`ReadBatch::start_after`](crate::ReadBatch::start_after).
    ///
    /// # Errors
    /// The event is another device's.
    pub fn start_after(&mut self, event: &Event) -> Result<()> {
        self.plain.batch.start_after(event)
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
    /// The same, or a row does not fit the pitch, or the last row does not fit the destination, or
    /// the slice is cast to another type.
    pub fn read_pitched<'t>(
        &mut self,
        slice: impl Into<TensorSlice<'t>>,
        destination: impl Destination<'a>,
        pitch: usize,
    ) -> Result<()> {
        let slice = slice.into();
        if slice.conversion().is_some() {
            return Err(slice.refusal("and is cast, so its rows cannot have a pitch".into()));
        }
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
        let ranges = self.ranges + slice.stored_bytes() / range_bytes;
        if ranges > MAX_RANGES {
            return Err(slice.refusal(format!("and takes the plan past {MAX_RANGES} rows")));
        }
        let (grids, destination) = (slice.grids().collect(), OwnedDestination::of(destination));
        self.add_grids(info, grids, slice.conversion(), destination, layout)?;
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
        let grids = vec![Grid::of_bytes(info.offset(), bytes)];
        self.add_grids(info, grids, None, OwnedDestination::of(&destination), None)
    }

    /// There is at least one grid, and they are all of one size.
    pub(super) fn add_grids(
        &mut self,
        info: &'a TensorInfo,
        grids: Vec<Grid>,
        cast: Option<Cast>,
        destination: OwnedDestination,
        layout: Option<Layout>,
    ) -> Result<()> {
        let bytes = grids.len() * grids[0].bytes();
        if info.is_packed() {
            let checks = Arc::clone(&self.device.engine.checks);
            let tensor = Tiled::open(info, self.checking, checks, |shard| self.file(shard))?;
            self.packed.push(PackedSlice { tensor, grids, cast, layout, destination });
        } else {
            let checksums = info.checksums(self.checking)?.cloned();
            let origin =
                Origin { file: self.file(info.shard)?, checksums, checking: self.checking };
            self.add_plain(info, origin, grids, cast, destination, layout);
        }
        self.progress.0.total.fetch_add(bytes, Relaxed);
        Ok(())
    }

    /// Opens a shard, unless the plan has.
    fn file(&mut self, shard: usize) -> Result<RegisteredFile> {
        let file = match self.files.entry(shard) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(closed) => closed.insert(self.model.file(shard)?),
        };
        Ok(file.with_cache_policy(self.policy))
    }

    fn add_plain(
        &mut self,
        info: &'a TensorInfo,
        origin: Origin,
        grids: Vec<Grid>,
        cast: Option<Cast>,
        destination: OwnedDestination,
        layout: Option<Layout>,
    ) {
        if let Some(cast) = cast {
            let info = info.clone();
            self.conversions.slices.push(ConvertedSlice { info, origin, grids, cast, destination });
        } else {
            self.tensors.push((self.plain.batch.len(), info));
            self.plain.add(info, &origin, grids, destination, layout);
        }
    }

    /// The number that a large plan shares with its model's others.
    fn sequence(&self) -> Option<u64> {
        (self.progress.total() >= LARGE_PLAN).then(|| std::ptr::from_ref(self.model).addr() as u64)
    }

    /// Whether one batch is all of it.
    fn is_plain(&self) -> bool {
        self.conversions.slices.is_empty() && self.packed.is_empty()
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
    /// count of bytes, as [`Progress::total`] has it.
    ///
    /// # Errors
    /// Two destinations overlap, and nothing has been read. Or a read failed, or a block does not
    /// match its checksum.
    pub fn run(mut self) -> Result<usize> {
        if !self.is_plain() {
            return self.run_background()?.wait();
        }
        self.plain.batch.request.sequence = self.sequence();
        self.plain.run().map_err(|cause| name_overlap(cause, &self.tensors))?;
        Ok(self.progress.total())
    }

    /// Runs it without blocking the caller or any stream.
    ///
    /// # Errors
    /// Two destinations overlap.
    pub fn run_background(self) -> Result<Completion> {
        self.start(None)
    }

    /// Runs it in order on `stream`, where it is checked too. A mismatch counts as a failed read, and
    /// its block is not read again. The reads that [`Checking::All`] adds are made during this call.
    /// Packed tensors are unpacked by the CPUs, since a stream must wait for no kernel of another.
    ///
    /// # Errors
    /// Two destinations overlap, one of those reads fails, or as for
    /// [`ReadBatch::run_async`](crate::ReadBatch::run_async).
    pub fn run_async(self, stream: &Stream) -> Result<Completion> {
        self.start(Some(stream))
    }

    /// Starts it on `stream`, or else in the background.
    fn start(mut self, stream: Option<&Stream>) -> Result<Completion> {
        if stream.is_some() {
            self.read_packed_as_plain()?;
        }
        let (is_plain, sequence) = (self.is_plain(), self.sequence());
        if !is_plain {
            self.refuse_overlap()?;
        }
        let Self { device, mut plain, conversions, packed, tensors, progress, counters, .. } = self;
        plain.batch.request.sequence = sequence;
        let after = plain.batch.after.clone();
        let read = match stream {
            Some(stream) => plain.enqueue(stream),
            None => plain.spawn(),
        };
        let read = read.map_err(|cause| name_overlap(cause, &tensors))?;
        if is_plain {
            return Ok(completion(read, progress.total()));
        }

        let mut started = Started::default();
        started.push(read);
        let priority = conversions.priority;
        Unpacking {
            device: &device,
            priority,
            counters: &counters,
            sequence,
            after: after.clone(),
        }
        .spawn(packed, &mut started)?;
        match stream {
            _ if conversions.slices.is_empty() => {}
            Some(stream) => conversions.enqueue(stream, &mut started)?,
            None => started.push(conversions.spawn(after)?),
        }
        Ok(completion(started.join(&device, stream), progress.total()))
    }

    /// Has the workers decode the packed slices, as they would read any other.
    fn read_packed_as_plain(&mut self) -> Result<()> {
        for slice in std::mem::take(&mut self.packed) {
            let (info, origin) = (self.own(slice.info())?, slice.as_origin()?);
            self.add_plain(info, origin, slice.grids, slice.cast, slice.destination, slice.layout);
        }
        Ok(())
    }

    /// Refuses destinations outside the batch that overlap each other, or the batch's.
    fn refuse_overlap(&self) -> Result<()> {
        let converted = self.conversions.slices.iter();
        let converted = converted.map(|slice| (&slice.info, vec![slice.destination.bytes()]));
        let packed = self.packed.iter().map(|slice| (slice.info(), slice.destinations()));
        let (mut tensors, mut destinations) = (self.tensors.clone(), Vec::new());
        for (info, own) in converted.chain(packed) {
            tensors.push((self.plain.batch.len() + destinations.len(), info));
            destinations.extend(own);
        }
        let refused = self.plain.batch.request.refuse_overlap_with(&destinations);
        refused.map_err(|cause| name_overlap(cause, &tensors))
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

impl fmt::Debug for LoadPlan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadPlan")
            .field(
                "slices",
                &(self.tensors.len() + self.conversions.slices.len() + self.packed.len()),
            )
            .field("bytes", &self.progress.total())
            .finish_non_exhaustive()
    }
}
