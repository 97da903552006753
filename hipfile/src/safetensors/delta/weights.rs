//! Live tensors that are to be changed in place.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use hipfile_core::base::error;

use crate::safetensors::destination::OwnedDestination;
use crate::safetensors::{
    Checking, Dtype, LoadPlan, Model, TensorInfo, TensorSlice, Version, walk,
};
use crate::{Destination, Device, Error, Result, operand};

/// The tensors that a [`Delta`](super::Delta) or an [`Update`](crate::safetensors::Update) changes, or a
/// rank's slices of them. They are in device or host memory. Tied weights, which are the same memory
/// under several names, are changed once.
#[derive(Debug)]
pub struct Weights<'a> {
    pub(super) device: Device,
    targets: Vec<Target>,
    pub(super) version: Option<Version>,
    /// A host buffer must not be looked at between being added and being changed.
    buffers: PhantomData<&'a ()>,
}

#[derive(Debug)]
struct Target {
    name: String,
    dtype: Dtype,
    /// One for each axis.
    ranges: Vec<Range<usize>>,
    is_whole: bool,
    destination: OwnedDestination,
}

/// Memory that is not empty, and what it holds.
pub(super) struct Held<'a> {
    pub(super) slice: TensorSlice<'a>,
    pub(super) destination: &'a OwnedDestination,
}

impl<'a> Weights<'a> {
    /// None yet, for `device`'s buffers.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), targets: Vec::new(), version: None, buffers: PhantomData }
    }

    /// Adds a whole tensor, whose bytes are in row-major order.
    ///
    /// # Errors
    /// The data is another device's, or its size is not that of the shape and type.
    pub fn add(
        &mut self,
        name: impl Into<String>,
        dtype: Dtype,
        shape: &[usize],
        data: impl Destination<'a>,
    ) -> Result<()> {
        let ranges: Vec<_> = shape.iter().map(|side| 0..*side).collect();
        self.add_slice(name, dtype, &ranges, data)?;
        self.targets.last_mut().into_iter().for_each(|added| added.is_whole = true);
        Ok(())
    }

    /// Adds the part of a tensor that lies in these ranges, one for each of its axes.
    ///
    /// # Errors
    /// As for [`add`](Self::add).
    pub fn add_slice(
        &mut self,
        name: impl Into<String>,
        dtype: Dtype,
        ranges: &[Range<usize>],
        data: impl Destination<'a>,
    ) -> Result<()> {
        let (name, view) = (name.into(), operand::view(&data));
        if !Arc::ptr_eq(view.engine, &self.device.engine) {
            return Err(Error::DeviceMismatch("weights and buffer"));
        }
        let shape: Vec<_> = ranges.iter().map(Range::len).collect();
        dtype.check_size(&name, &shape, view.size())?;
        let destination = OwnedDestination::of(&data);
        self.targets.push(Target {
            name,
            dtype,
            ranges: ranges.into(),
            is_whole: false,
            destination,
        });
        Ok(())
    }

    /// The version that they hold, if that is known.
    pub fn version(&self) -> Option<Version> {
        self.version
    }

    /// Says which version they hold, such as that of the [model](Model::version) that they were loaded from.
    pub fn set_version(&mut self, version: Option<Version>) {
        self.version = version;
    }

    /// What each memory holds of the tensors that `find` gives, and the names of those that are held whole.
    pub(super) fn resolve<'b>(
        &'b self,
        find: impl Fn(&str) -> Option<&'b TensorInfo>,
    ) -> Result<(Vec<Held<'b>>, BTreeSet<&'b str>)> {
        let addresses = |target: &Target| {
            let bytes = target.destination.bytes();
            (bytes.address(), bytes.address() + bytes.size())
        };
        let mut targets: Vec<_> = self.targets.iter().collect();
        targets.sort_by_key(|target| addresses(target));
        let (mut all, mut whole) = (Vec::<Held<'_>>::new(), BTreeSet::new());
        let is_tied = |a: &&Target, b: &&Target| {
            addresses(a) == addresses(b) && a.destination.bytes().size() > 0
        };
        for tied in targets.chunk_by(is_tied) {
            let known = tied.iter().filter_map(|target| Some((*target, find(&target.name)?)));
            let slices: Vec<_> =
                known.map(|(it, info)| it.slice_of(info)).collect::<Result<_>>()?;
            let unknown = || refusal(format!("the new version has no tensor {:?}", tied[0].name));
            let slice = slices.first().ok_or_else(unknown)?;
            if let Some(other) = slices.iter().find(|other| !are_alike(slice, other)) {
                return Err(overlap(slice, other));
            }
            let held_whole = slices.iter().filter(|slice| slice.shape() == slice.info().shape());
            whole.extend(held_whole.map(|slice| slice.info().name()));
            if slice.bytes() > 0 {
                all.push(Held { slice: slice.clone(), destination: &tied[0].destination });
            }
        }
        for [lower, upper] in all.array_windows() {
            let (bytes, next) = (lower.destination.bytes(), upper.destination.bytes());
            if bytes.address() + bytes.size() > next.address() {
                return Err(overlap(&lower.slice, &upper.slice));
            }
        }
        Ok((all, whole))
    }

    /// Fills them from `model`.
    pub(in crate::safetensors) fn load(&mut self, model: &Model) -> Result<()> {
        let mut plan = LoadPlan::new(model, &self.device);
        let (mut all, _) = self.resolve(|name| model.get(name))?;
        all.sort_by_key(|held| (held.slice.info().shard, held.slice.info().offset()));
        for Held { slice, destination } in all {
            let info = model.get(slice.info().name()).expect("it was found there");
            let destination = destination.part(0..slice.bytes());
            plan.add_grids(info, slice.grids().collect(), None, destination, None)?;
        }
        self.version = None;
        // The borrow of the buffers ends with this call, so it returns only once no byte can move.
        let read = plan.run_background()?;
        walk::wait(&read).inspect_err(|_| {
            read.cancel();
            let _ = read.wait();
        })?;
        self.version = model.version();
        Ok(())
    }
}

impl Target {
    fn slice_of<'a>(&self, info: &'a TensorInfo) -> Result<TensorSlice<'a>> {
        let Self { name, dtype, ranges, is_whole, .. } = self;
        let shape: Vec<_> = ranges.iter().map(Range::len).collect();
        let fits =
            if *is_whole { shape == info.shape() } else { shape.len() == info.shape().len() };
        if !fits || *dtype != info.dtype() {
            let (new_shape, new_dtype) = (info.shape(), info.dtype());
            return Err(refusal(format!(
                "{name:?} is {shape:?} of {dtype}, and the new version has {new_shape:?} of {new_dtype}"
            )));
        }
        let mut axes = ranges.iter().cloned().enumerate();
        axes.try_fold(info.into(), |slice: TensorSlice<'_>, (axis, range)| {
            slice.narrow(axis, range)
        })
    }
}

/// Whether two slices are the same bytes of tensors that are equal, and were so before.
fn are_alike(first: &TensorSlice<'_>, second: &TensorSlice<'_>) -> bool {
    let describe = |slice: &TensorSlice<'_>| {
        let info = slice.info();
        let starts: Vec<_> = slice.grids().map(|grid| grid.offset - info.offset()).collect();
        let checksums = info.checksums(Checking::Auto).ok().flatten().cloned();
        (starts, checksums, super::head::base_checksums(info).map(Vec::from))
    };
    std::ptr::eq(first, second)
        || (first.shape() == second.shape() && describe(first) == describe(second))
}

fn refusal(reason: String) -> Error {
    error::invalid("weights", reason)
}

fn overlap(first: &TensorSlice<'_>, second: &TensorSlice<'_>) -> Error {
    let (first, second) = (first.info().name(), second.info().name());
    refusal(format!("{first:?} and {second:?} share memory, and are not the same tensor"))
}
