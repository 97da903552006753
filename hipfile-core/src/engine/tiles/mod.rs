//! Encodes and decodes tiles where they lie: by a kernel in device memory, and otherwise by the CPUs.
//!
//! Each call returns once its work is done, and waits for no other work on its bytes.
#![allow(unsafe_code)]

mod on_cpus;
mod workspace;

use std::sync::{Arc, Weak};

use hipfile_tiles::{ALIGN, Coding, Elements, Form, TILE_BYTES, Width};
use parking_lot::Mutex;

use self::on_cpus::OnCpus;
pub use self::workspace::{WORK_BYTES, Workspace};
use super::Unordered;
use crate::base::error::{Error, Result};
use crate::base::{DeviceAddress, Priority, cancel, process};
use crate::device::lazy_kernel::{LazyKernel, TestedKernel};
use crate::device::tile_kernels::{Job, Jobs, PackKernel, UnpackKernel};
use crate::device::{Gpu, Memory, Place, RawFunction};
use crate::order::{View, ViewMut};

/// The CPUs take about this many times as long for a tile as they do to sum it.
const COST: usize = 8;

/// A stored tile, and the place for its plain bytes. That has its base, if it needs one.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Decoding<'a> {
    pub coding: Coding,
    pub width: Width,
    pub stored: View<'a>,
    pub plain: ViewMut<'a>,
}

impl<'a> Decoding<'a> {
    /// Those that copy `from`, which is as long as `to`.
    pub fn copies(to: ViewMut<'a>, from: View<'a>) -> impl Iterator<Item = Self> {
        (0..to.size()).step_by(TILE_BYTES).map(move |start| {
            let bytes = start..to.size().min(start + TILE_BYTES);
            let (stored, plain) = (from.part(bytes.clone()), to.part(bytes));
            Self { coding: Coding::Plain, width: Width::One, stored, plain }
        })
    }

    fn form(&self) -> Form {
        Form { coding: self.coding, size: self.stored.size() }
    }
}

/// A tile to be measured or encoded.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Encoding<'a> {
    pub elements: Elements,
    pub plain: View<'a>,
    pub base: Option<View<'a>>,
    /// The form that it was measured to have, and the place for that with its padding.
    pub stored: Option<(Form, ViewMut<'a>)>,
}

impl Encoding<'_> {
    fn is_sound(&self) -> bool {
        let len = self.plain.size();
        let fits = |(form, place): (Form, ViewMut<'_>)| place.size() == form.padded_size();
        len > 0
            && Form::plain(len).suits(len, self.elements.width)
            && self.base.is_none_or(|base| base.size() == len)
            && self.stored.is_none_or(fits)
    }
}

/// Codes one device's tiles.
#[derive(Debug)]
pub struct Tiles {
    pack: Arc<LazyKernel<PackKernel>>,
    unpack: Arc<LazyKernel<UnpackKernel>>,
    unordered: Arc<Unordered>,
    workspace: Mutex<Weak<Workspace>>,
}

impl Tiles {
    pub(super) fn new(gpu: &Arc<Gpu>, unordered: &Arc<Unordered>) -> Self {
        Self {
            pack: LazyKernel::new(gpu),
            unpack: LazyKernel::new(gpu),
            unordered: Arc::clone(unordered),
            workspace: Mutex::default(),
        }
    }

    /// Loads the kernels now, and says whether there are both.
    pub fn load_kernels(&self) -> bool {
        self.pack.load().is_some() & self.unpack.load().is_some()
    }

    /// Says that this much device memory is about to be encoded. Once that makes the kernel worth
    /// having, it is loaded meanwhile.
    pub fn expect_encoding(&self, bytes: usize) {
        self.pack.expect(COST.saturating_mul(bytes));
    }

    /// The same for decoding.
    pub fn expect_decoding(&self, bytes: usize) {
        self.unpack.expect(COST.saturating_mul(bytes));
    }

    /// Waits for a kernel that is being loaded, for as long as the CPUs would need to encode `bytes`.
    pub fn wait_for_encoder(&self, bytes: usize) {
        self.pack.wait(COST.saturating_mul(bytes));
    }

    /// The same for decoding.
    pub fn wait_for_decoder(&self, bytes: usize) {
        self.unpack.wait(COST.saturating_mul(bytes));
    }

    /// Whether a kernel encodes device memory by now.
    pub fn has_encoder(&self) -> bool {
        self.pack.get().is_some()
    }

    /// Where to keep the stored form of `bytes` plain bytes in `place`, once that wait has ended.
    pub fn place_for_decoding(&self, place: Place, bytes: usize) -> Place {
        if place != Place::Device {
            return Place::Host;
        }
        self.wait_for_decoder(bytes);
        if self.unpack.get().is_some() { Place::Device } else { Place::Host }
    }

    /// Memory in `place`, or on the host if the device has no room.
    pub fn scratch(&self, len: usize, place: Place) -> Result<Memory> {
        Memory::scratch(&self.pack.gpu, len, place)
    }

    /// The one that this device's loads share, for as long as any has it.
    pub fn workspace(&self) -> Arc<Workspace> {
        let mut shared = self.workspace.lock();
        shared.upgrade().unwrap_or_else(|| {
            let new = Arc::new(Workspace::new(&self.pack.gpu));
            *shared = Arc::downgrade(&new);
            new
        })
    }

    /// Where a kernel finds the bytes, if they are in this device's memory.
    fn on_device(&self, view: View<'_>) -> Option<DeviceAddress> {
        let is_ours = view.place() == Place::Device && Arc::ptr_eq(view.gpu(), &self.pack.gpu);
        is_ours.then(|| DeviceAddress(view.address()))
    }

    /// The same, or in memory that it has pinned.
    fn within_reach(&self, view: View<'_>) -> Option<DeviceAddress> {
        let memory = view.buffer().memory();
        let pinned = memory.device_view().filter(|_| Arc::ptr_eq(view.gpu(), &self.pack.gpu));
        let inside = |start: DeviceAddress| start + (view.address() - memory.addresses().start);
        pinned.map(inside).or_else(|| self.on_device(view))
    }

    fn job_to_decode(&self, tile: &Decoding<'_>) -> Option<Job> {
        let stored = self.on_device(tile.stored)?;
        let is_aligned = tile.coding == Coding::Plain || stored.0.is_multiple_of(ALIGN);
        let elements = Elements { width: tile.width, are_floats: false };
        let job = Job::new(self.within_reach(*tile.plain)?, tile.plain.size(), elements);
        is_aligned.then(|| job.with_stored(stored, tile.form()))
    }

    fn job_to_encode(&self, tile: &Encoding<'_>) -> Option<Job> {
        let mut job = Job::new(self.on_device(tile.plain)?, tile.plain.size(), tile.elements);
        if let Some(base) = tile.base {
            job = job.with_base(self.within_reach(base)?);
        }
        if let Some((form, place)) = tile.stored.filter(|(form, _)| form.size > 0) {
            let stored = self.on_device(*place).filter(|it| it.0.is_multiple_of(ALIGN))?;
            job = job.with_stored(stored, form);
        }
        Some(job)
    }

    /// Decodes the tiles of each step after those of the one before.
    pub fn decode(&self, steps: &[Vec<Decoding<'_>>], priority: Priority) -> Result<()> {
        process::check()?;
        let cpus = OnCpus { unordered: &self.unordered, priority };
        let kernel = self.unpack.get();
        // Steps that the kernel takes whole are launched together, and waited for once.
        let (mut jobs, mut counts) = (Vec::new(), Vec::new());
        for (index, step) in steps.iter().enumerate() {
            let (before, mut rest) = (jobs.len(), Vec::new());
            for tile in step.iter().filter(|tile| tile.coding != Coding::Absent) {
                if !tile.form().suits(tile.plain.size(), tile.width) {
                    return Err(Error::Internal(format!("{:?} is no tile's form", tile.form())));
                }
                match kernel.and_then(|_| self.job_to_decode(tile)) {
                    Some(job) => jobs.push(job),
                    None => rest.push(*tile),
                }
            }
            counts.push(jobs.len() - before);
            if let Some(kernel) = kernel.filter(|_| !rest.is_empty() || index + 1 == steps.len()) {
                // SAFETY: the views keep the jobs' ranges, and their forms have been checked.
                unsafe { run(&self.unpack, kernel.0, &jobs, &counts) }?;
                (jobs, counts) = Default::default();
            }
            cpus.each(&rest, OnCpus::decode)?;
        }
        Ok(())
    }

    /// Gives each tile's form, and writes those that have a place and still have the form for it.
    pub fn encode(&self, tiles: &[Encoding<'_>], priority: Priority) -> Result<Vec<Form>> {
        process::check()?;
        if !tiles.iter().all(Encoding::is_sound) {
            return Err(Error::Internal("a tile's parts do not fit each other".into()));
        }
        let kernel = self.pack.get();
        let jobs: Vec<_> = tiles.iter().map(|it| kernel.and(self.job_to_encode(it))).collect();
        let for_kernel: Vec<_> = jobs.iter().flatten().copied().collect();
        let done = match kernel {
            // SAFETY: the views keep the jobs' ranges, and their sizes have been checked.
            Some(kernel) => unsafe { run(&self.pack, kernel.0, &for_kernel, &[for_kernel.len()]) }?,
            None => Vec::new(),
        };
        let rest = tiles.iter().zip(&jobs).filter(|(_, job)| job.is_none()).map(|(tile, _)| *tile);
        let cpus = OnCpus { unordered: &self.unordered, priority };
        let mut by_cpus = cpus.each(&rest.collect::<Vec<_>>(), OnCpus::encode)?.into_iter();
        let mut by_kernel = done.iter();
        let form = |job: &Option<Job>| match job {
            Some(_) => by_kernel.next()?.form(),
            None => by_cpus.next(),
        };
        let forms = jobs.iter().map(form).collect::<Option<_>>();
        forms.ok_or_else(|| Error::Internal("the kernel has given a tile no form".into()))
    }

    /// Fills `to` from memory of any place.
    pub fn download(&self, from: View<'_>, to: &mut [u8], priority: Priority) -> Result<()> {
        OnCpus { unordered: &self.unordered, priority }.download(from, to)
    }

    /// Fills memory of any place.
    pub fn upload(&self, to: ViewMut<'_>, from: &[u8], priority: Priority) -> Result<()> {
        OnCpus { unordered: &self.unordered, priority }.upload(to, from)
    }
}

/// Runs `jobs` in steps of these counts, and gives them as the kernel has left them.
///
/// # Safety
/// As for [`Jobs::enqueue`], until this has returned.
unsafe fn run<K: TestedKernel>(
    state: &LazyKernel<K>,
    kernel: RawFunction,
    jobs: &[Job],
    counts: &[usize],
) -> Result<Vec<Job>> {
    cancel::check()?;
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    let memory = state.lease(size_of_val(jobs))?;
    // SAFETY: the lease is ours.
    let stored = unsafe { Jobs::store(&memory, jobs) }?;
    // SAFETY: passed on from the caller, and `run` waits for the launches.
    state.run(|stream| unsafe { stored.enqueue(stream, kernel, counts) })?;
    let done = stored.read();
    state.give_back(memory);
    Ok(done)
}
