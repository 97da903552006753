//! The kernels that encode and decode tiles in device memory. They read their jobs from pinned memory.
#![allow(unsafe_code)]

use bytemuck::{Pod, Zeroable};
use hipfile_tiles::{self as tiles, Coding, Elements, Form, Width};

use super::lazy_kernel::{TestedKernel, device_view, host_bytes, launch, noise};
use super::{Kernel, LiveStream, Memory, OpenStream, RawFunction};
use crate::base::DeviceAddress;
use crate::base::error::Result;

/// One tile, as `kernels/tiles.h` describes it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Job {
    plain: u64,
    stored: u64,
    base: u64,
    len: u32,
    size: u32,
    coding: u32,
    width: u32,
    are_floats: u32,
    unused: u32,
}

impl Job {
    /// One that only measures the `len` bytes at `plain`.
    pub(crate) fn new(plain: DeviceAddress, len: usize, elements: Elements) -> Self {
        let (width, are_floats) = (elements.width as u32, elements.are_floats.into());
        Self { plain: plain.0 as u64, len: len as u32, width, are_floats, ..Zeroable::zeroed() }
    }

    pub(crate) fn with_base(self, base: DeviceAddress) -> Self {
        Self { base: base.0 as u64, ..self }
    }

    pub(crate) fn with_stored(self, stored: DeviceAddress, form: Form) -> Self {
        Self { stored: stored.0 as u64, size: form.size as u32, coding: form.coding as u32, ..self }
    }

    /// The form that packing has found.
    pub(crate) fn form(&self) -> Option<Form> {
        Some(Form { coding: Coding::of(self.coding)?, size: self.size as usize })
    }
}

/// Jobs in pinned memory.
pub(crate) struct Jobs<'a> {
    memory: &'a Memory,
    count: usize,
}

impl<'a> Jobs<'a> {
    /// # Safety
    /// Nothing else uses the start of `memory` while the result lives.
    pub(crate) unsafe fn store(memory: &'a Memory, jobs: &[Job]) -> Result<Self> {
        device_view(memory)?;
        // SAFETY: it is host memory, which the caller leaves to us.
        let bytes = unsafe { host_bytes(memory) };
        bytes.slice(0..size_of_val(jobs)).copy_from_slice(bytemuck::cast_slice(jobs));
        Ok(Self { memory, count: jobs.len() })
    }

    /// Queues one launch for each of `steps`, which count the jobs in order.
    ///
    /// # Safety
    /// The jobs' ranges stay valid until the stream has run them. Their forms suit them.
    pub(crate) unsafe fn enqueue(
        &self,
        stream: LiveStream<'_>,
        kernel: RawFunction,
        steps: &[usize],
    ) -> Result<()> {
        assert_eq!(steps.iter().sum::<usize>(), self.count, "the steps are not the jobs");
        let mut first = device_view(self.memory)?;
        for &count in steps.iter().filter(|count| **count > 0) {
            // SAFETY: the kernel takes the address of its jobs, for which the caller vouches.
            unsafe { launch(stream, kernel, count as u32, &(first.0 as u64)) }?;
            first = first + count * size_of::<Job>();
        }
        Ok(())
    }

    /// The jobs as the kernel has left them.
    pub(crate) fn read(&self) -> Vec<Job> {
        let mut jobs = vec![Job::zeroed(); self.count];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut jobs);
        // SAFETY: as in `store`.
        unsafe { host_bytes(self.memory) }.copy_to_slice(0..bytes.len(), bytes);
        jobs
    }
}

/// Tiles of each coding and width, laid out in a test's memory as the CPU has encoded them.
struct Samples {
    jobs: Vec<Job>,
    /// The memory with each tile plain, but not stored.
    only_plain: Vec<u8>,
    /// With each tile stored, and its base in place of its plain bytes.
    only_stored: Vec<u8>,
    both: Vec<u8>,
}

impl Samples {
    const BYTES: usize = 512 << 10;

    /// The jobs come before this.
    const START: usize = 4096;

    fn at(view: DeviceAddress) -> Self {
        let empty = vec![0; Self::START];
        let [only_plain, only_stored, both] = [empty.clone(), empty.clone(), empty];
        let mut samples = Self { jobs: Vec::new(), only_plain, only_stored, both };
        // They have wide and narrow accesses, and a last unit that is whole or is not.
        let shapes = [(Width::One, 9001, 1), (Width::Two, 8192, 0), (Width::Four, 12_004, 4)];
        for (width, len, misalignment) in shapes {
            let elements = Elements { width, are_floats: true };
            let skewed: Vec<u8> =
                noise(len).iter().map(|byte| byte.leading_zeros() as u8).collect();
            let mut changed = skewed.clone();
            changed.iter_mut().zip(noise(len)).step_by(61).for_each(|(byte, by)| *byte ^= by);
            let mut add = |plain, base| samples.add(view, plain, base, elements, misalignment);
            add(&skewed, None);
            add(&changed, Some(&skewed));
            add(&skewed, Some(&skewed));
            let short = noise(100);
            samples.add(view, &short, None, elements, misalignment);
        }
        samples
    }

    fn add(
        &mut self,
        view: DeviceAddress,
        plain: &[u8],
        base: Option<&[u8]>,
        elements: Elements,
        misalignment: usize,
    ) {
        let mut stored = Vec::new();
        let form = tiles::encode(plain, base, elements, &mut stored);
        let mut append = |misalignment: usize, parts: [&[u8]; 3]| {
            let start = self.both.len().next_multiple_of(tiles::ALIGN) + misalignment;
            let images = [&mut self.only_plain, &mut self.only_stored, &mut self.both];
            for (image, part) in images.into_iter().zip(parts) {
                image.resize(start, 0);
                image.extend(part);
                image.resize(start + parts[2].len(), 0xa5);
            }
            view + start
        };
        let old = base.unwrap_or_default();
        let mut job = Job::new(append(misalignment, [plain, old, plain]), plain.len(), elements);
        if base.is_some() {
            job = job.with_base(append(misalignment, [old; 3]));
        }
        self.jobs.push(job.with_stored(append(0, [&[], &stored, &stored]), form));
    }

    /// Says whether `kernel` turns `input` into the memory that has both, and finds the same forms.
    ///
    /// # Safety
    /// As for [`TestedKernel::passes_test`].
    unsafe fn are_completed_by(
        &self,
        kernel: RawFunction,
        input: &[u8],
        stream: &OpenStream,
        memory: &Memory,
    ) -> Result<bool> {
        // SAFETY: the memory is mapped, and the caller leaves it to us.
        let bytes = unsafe { host_bytes(memory) }.slice(0..input.len());
        bytes.copy_from_slice(input);
        // SAFETY: the same.
        let jobs = unsafe { Jobs::store(memory, &self.jobs) }?;
        // SAFETY: the ranges are inside the memory, and `run` waits for the kernel.
        stream.run(|stream| unsafe { jobs.enqueue(stream, kernel, &[self.jobs.len()]) })?;
        let mut found = vec![0; input.len() - Self::START];
        bytes.copy_to_slice(Self::START..input.len(), &mut found);
        let has_forms = jobs.read().iter().map(Job::form).eq(self.jobs.iter().map(Job::form));
        Ok(has_forms && found == self.both[Self::START..])
    }
}

/// A kernel that has passed its test on this device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PackKernel(pub(crate) RawFunction);

impl TestedKernel for PackKernel {
    const KIND: Kernel = Kernel::Pack;
    const TEST_BYTES: usize = Samples::BYTES;

    fn new(function: RawFunction) -> Self {
        Self(function)
    }

    unsafe fn passes_test(self, stream: &OpenStream, memory: &Memory) -> Result<bool> {
        let samples = Samples::at(device_view(memory)?);
        // SAFETY: passed on from the caller.
        unsafe { samples.are_completed_by(self.0, &samples.only_plain, stream, memory) }
    }
}

/// The same for decoding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnpackKernel(pub(crate) RawFunction);

impl TestedKernel for UnpackKernel {
    const KIND: Kernel = Kernel::Unpack;
    const TEST_BYTES: usize = Samples::BYTES;

    fn new(function: RawFunction) -> Self {
        Self(function)
    }

    unsafe fn passes_test(self, stream: &OpenStream, memory: &Memory) -> Result<bool> {
        let samples = Samples::at(device_view(memory)?);
        // SAFETY: passed on from the caller.
        unsafe { samples.are_completed_by(self.0, &samples.only_stored, stream, memory) }
    }
}

#[cfg(test)]
#[test]
fn the_samples_have_each_coding_in_each_width() {
    use Coding::{Absent, Changes, Packed, Plain};
    let samples = Samples::at(DeviceAddress(4096));
    let codings: Vec<_> = samples.jobs.iter().map(|job| job.form().unwrap().coding).collect();
    assert_eq!(codings, [Packed, Changes, Absent, Plain].repeat(3));
    assert!(samples.both.len() <= Samples::BYTES);
}
