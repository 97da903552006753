//! Loading floats as another type.

use hipfile::safetensors::{Checking, Checkpoint, Dtype, LoadOptions, LoadPlan, Model};
use hipfile::{Device, Error, Runtime, internals};

use crate::checksums::{assert_mismatch, flip};
use crate::plans::{box_of, run_on};
use crate::support::flaky::flaky_device;
use crate::support::*;

const FLOATS: [Dtype; 3] = [Dtype::F16, Dtype::BF16, Dtype::F32];

/// Its rows are an odd number of elements, and it has several blocks of checksums.
const SHAPE: [usize; 3] = [3, 70, 1001];
const COUNT: usize = SHAPE[0] * SHAPE[1] * SHAPE[2];

fn width(dtype: Dtype) -> usize {
    dtype.bits() / 8
}

/// A type by its definition.
struct Format {
    fraction_bits: u32,
    bias: i32,
    sign: u32,
}

impl Format {
    fn of(dtype: Dtype) -> Self {
        let (fraction_bits, bias) = match dtype {
            Dtype::F16 => (10, 15),
            Dtype::BF16 => (7, 127),
            _ => (23, 127),
        };
        Self { fraction_bits, bias, sign: 1 << (dtype.bits() - 1) }
    }

    fn infinity(&self) -> u32 {
        (2 * self.bias as u32 + 1) << self.fraction_bits
    }

    fn is_nan(&self, bits: u32) -> bool {
        bits & !self.sign > self.infinity()
    }

    /// The value of bits with no sign. Infinity counts as the next power of two.
    fn value(&self, bits: u32) -> f64 {
        let (exponent, fraction) = (bits >> self.fraction_bits, bits % (1 << self.fraction_bits));
        let significand = fraction + (u32::from(exponent > 0) << self.fraction_bits);
        let scale = exponent.max(1) as i32 - self.bias - self.fraction_bits as i32;
        f64::from(significand) * 2f64.powi(scale)
    }

    /// Whether `found` is the nearest value to `bits` of `from`, and the even one of a tie.
    fn is_nearest(&self, found: u32, from: &Self, bits: u32) -> bool {
        if from.is_nan(bits) || self.is_nan(found) {
            return from.is_nan(bits) && self.is_nan(found);
        }
        let has_same_sign = (found & self.sign == 0) == (bits & from.sign == 0);
        let (found, bits) = (found & !self.sign, bits & !from.sign);
        if bits == from.infinity() {
            return has_same_sign && found == self.infinity();
        }
        let (wanted, even) = (from.value(bits), found % 2 == 0);
        let middle = |lower: u32| (self.value(lower) + self.value(lower + 1)) / 2.0;
        let is_large_enough =
            found == 0 || wanted > middle(found - 1) || (even && wanted == middle(found - 1));
        let is_small_enough =
            found == self.infinity() || wanted < middle(found) || (even && wanted == middle(found));
        has_same_sign && is_large_enough && is_small_enough
    }
}

fn elements(bytes: &[u8], dtype: Dtype) -> impl Iterator<Item = u32> {
    let element = |bytes: &[u8]| bytes.iter().rfold(0, |bits, byte| bits << 8 | u32::from(*byte));
    bytes.chunks(width(dtype)).map(element)
}

#[track_caller]
fn assert_cast(found: &[u8], to: Dtype, stored: &[u8], from: Dtype) {
    assert_eq!(found.len() / width(to), stored.len() / width(from));
    let formats = (Format::of(to), Format::of(from));
    for (index, (found, bits)) in elements(found, to).zip(elements(stored, from)).enumerate() {
        let is_right = formats.0.is_nearest(found, &formats.1, bits);
        assert!(is_right, "element {index} is {from} {bits:#x}, and became {to} {found:#x}");
    }
}

fn saved(fx: &Fixture, tensors: &[(&str, Dtype, &[usize], &[u8])]) -> Result<Model> {
    let path = fx.path();
    let mut checkpoint = Checkpoint::new(&fx.gpu);
    for (name, dtype, shape, bytes) in tensors {
        checkpoint.add_bytes(*name, *dtype, shape, bytes)?;
    }
    checkpoint.save(&path)?;
    Ok(Model::open(path)?)
}

/// A model with `w`, which has [`SHAPE`] and is `F32`, and with three bytes called `n`.
fn small_model(fx: &Fixture) -> Result<(Model, Vec<u8>)> {
    let weight = pattern(0, 4 * COUNT);
    let model = saved(fx, &[("n", Dtype::U8, &[3], b"abc"), ("w", Dtype::F32, &SHAPE, &weight)])?;
    Ok((model, weight))
}

fn load_kernel(gpu: &Device) -> bool {
    internals::engine(gpu).casts.load_kernel()
}

/// Runs `case` while the CPUs convert, and then with the kernel, if there is one.
fn with_cpus_and_kernel(fx: &Fixture, case: impl Fn() -> Outcome) -> Outcome {
    case()?;
    assert_eq!(load_kernel(&fx.gpu), fx.gpu.runtime() != Runtime::Host);
    if load_kernel(&fx.gpu) { case() } else { Ok(()) }
}

fn all_as(dtype: Dtype) -> LoadOptions<'static> {
    LoadOptions::new().cast(move |info| FLOATS.contains(&info.dtype()).then_some(dtype))
}

pub fn each_value_becomes_the_nearest_and_ties_go_to_even(fx: &Fixture) -> Outcome {
    let narrow: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    // These are the ties of either narrow type, and their neighbours.
    let low_halves = [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff];
    let wide = (0..1 << 16).flat_map(|high: u32| low_halves.map(|low| high << 16 | low));
    let wide: Vec<u8> = wide.flat_map(u32::to_le_bytes).collect();
    let stored = [
        ("f16", Dtype::F16, &[1 << 16][..], &narrow[..]),
        ("bf16", Dtype::BF16, &[1 << 16], &narrow),
        ("f32", Dtype::F32, &[wide.len() / 4], &wide),
    ];
    let model = saved(fx, &stored)?;
    with_cpus_and_kernel(fx, || {
        for to in FLOATS {
            let tensors = model.load_with(&fx.gpu, &all_as(to))?;
            for (name, from, shape, bytes) in stored {
                assert_eq!((tensors[name].dtype(), tensors[name].shape()), (to, shape));
                match tensors[name].data().to_vec()? {
                    found if from == to => assert_same(&found, bytes),
                    found => assert_cast(&found, to, bytes, from),
                }
            }
        }
        Ok(())
    })
}

pub fn each_way_converts_slices_into_any_memory_beside_plain_ones(fx: &Fixture) -> Outcome {
    let (model, weight) = small_model(fx)?;
    let boxes = [[0..3, 0..70, 0..1001], [1..3, 5..9, 0..1001], [0..3, 1..60, 7..10]];
    with_cpus_and_kernel(fx, || {
        for (index, (way, ranges)) in pairs(WAYS, boxes.each_ref()).enumerate() {
            let (start, to) = (index % 3, FLOATS[index % 2]);
            let mut slice = model.get("w").unwrap().cast(to)?;
            for (axis, range) in ranges.iter().enumerate() {
                slice = slice.narrow(axis, range.clone())?;
            }
            let stored = box_of(&weight, &SHAPE, ranges);
            let end = start + slice.bytes();
            let (buffer, mut host) = (fx.buffer(end + 4)?, fx.gpu.alloc_host::<u8>(end)?);
            let before = buffer.to_vec()?;

            let mut plan = LoadPlan::new(&model, &fx.gpu);
            plan.read(slice.clone(), buffer.slice(start..end)?)?;
            plan.read(model.get("n").unwrap(), buffer.slice(end + 1..)?)?;
            let progress = plan.progress();
            assert_eq!(run_on(&fx.stream, plan, way)?, stored.len() + 3);
            assert_eq!((progress.done(), progress.total()), (stored.len() + 3, stored.len() + 3));
            let found = buffer.to_vec()?;
            assert_cast(&found[start..end], to, &stored, Dtype::F32);
            assert_eq!((&found[..start], found[end]), (&before[..start], before[end]));
            assert_eq!(&found[end + 1..], b"abc");

            let mut plan = LoadPlan::new(&model, &fx.gpu);
            plan.read(slice, host.slice_mut(start..)?)?;
            run_on(&fx.stream, plan, way)?;
            assert_same(&host.as_slice()?[start..], &found[start..end]);
        }
        Ok(())
    })
}

pub fn a_tensor_larger_than_the_scratch_is_converted_and_checked_whole(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    // A row is no multiple of a part, so one that lands in a wrong place shows.
    let (rows, row) = (1700, pattern(0, 4 * 25_013));
    let weight = row.repeat(rows);
    let model = saved(fx, &[("w", Dtype::F32, &[rows, row.len() / 4], &weight)])?;
    let buffer = fx.buffer(weight.len() / 2)?;
    load_kernel(&fx.gpu);
    for (way, columns) in [(Way::Background, row.len() / 4), (Way::Ordered, 24_000)] {
        let slice = model.get("w").unwrap().narrow(1, 0..columns)?.cast(Dtype::F16)?;
        let destination = buffer.slice(..slice.bytes())?;
        let mut plan = LoadPlan::new(&model, &fx.gpu);
        plan.read(slice, destination)?;
        run_on(&fx.stream, plan, way)?;
        let found = destination.to_vec()?;
        assert_cast(&found[..2 * columns], Dtype::F16, &row[..4 * columns], Dtype::F32);
        assert_same(&found, &found[..2 * columns].repeat(rows));
    }
    assert_eq!(model.checked_bytes(), weight.len() as u64);
    Ok(())
}

pub fn a_stream_of_tensors_has_their_new_type(fx: &Fixture) -> Outcome {
    let (model, weight) = small_model(fx)?;
    let options = all_as(Dtype::BF16);
    let mut tensors = model.stream(&fx.gpu, &options, 2 * COUNT + 256)?;
    let mut types = Vec::new();
    while let Some(tensor) = tensors.next_tensor()? {
        types.push((tensor.info().dtype(), tensor.dtype()));
        if tensor.info().name() == "w" {
            assert_cast(&tensor.data().to_vec()?, Dtype::BF16, &weight, Dtype::F32);
        }
    }
    types.sort_by_key(|(stored, _)| stored.bits());
    assert_eq!(types, [(Dtype::U8, Dtype::U8), (Dtype::F32, Dtype::BF16)]);
    Ok(())
}

pub fn a_bit_that_rounding_would_hide_is_still_a_mismatch(fx: &Fixture) -> Outcome {
    let (model, _) = small_model(fx)?;
    let info = model.get("w").unwrap();
    flip(info.path(), info.offset() + 512 * KIB as u64, 0)?;
    let buffer = fx.buffer(2 * COUNT)?;
    with_cpus_and_kernel(fx, || {
        for (way, checking) in pairs(WAYS, [Checking::Auto, Checking::Off]) {
            let mut plan = LoadPlan::new(&model, &fx.gpu);
            plan.set_checking(checking);
            plan.read(info.cast(Dtype::BF16)?, &buffer)?;
            match run_on(&fx.stream, plan, way) {
                result if checking == Checking::Off => assert_eq!(result?, 4 * COUNT),
                result => assert_mismatch(result, "w", 2),
            }
            let is_the_streams = (way, checking) == (Way::Ordered, Checking::Auto);
            assert_eq!(fx.stream.synchronize().is_err(), is_the_streams);
        }
        Ok(fx.gpu.synchronize()?)
    })
}

pub fn it_keeps_its_turn_among_the_work_on_its_destination(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let (model, weight) = small_model(fx)?;
    let (buffer, other) = (fx.buffer(2 * COUNT)?, fx.buffer(2 * COUNT)?);
    let (file, path) = fx.file_with(b"")?;
    let plan_for = |buffer| {
        let mut plan = LoadPlan::new(&model, &fx.gpu);
        plan.read(model.get("w").unwrap().cast(Dtype::F16)?, buffer).map(|()| plan)
    };
    with_cpus_and_kernel(fx, || {
        let gate = Gate::hold(&fx.stream)?;
        buffer.fill_async(7, &fx.stream)?;
        let cancelled = plan_for(&buffer)?.run_background()?;
        let load = plan_for(&buffer)?.run_background()?;
        let write = file.write_at_background(&buffer, 0)?;
        cancelled.cancel();
        assert_fails!(cancelled.wait(), Error::Cancelled);
        // One that waits holds up no other.
        plan_for(&other)?.run()?;
        assert!(!load.is_finished());
        gate.open()?;
        write.wait()?;
        assert_cast(&std::fs::read(&path)?, Dtype::F16, &weight, Dtype::F32);
        Ok(load.wait().map(drop)?)
    })
}

pub fn the_kernel_converts_unless_the_device_has_no_room(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() != Runtime::Host, "the host device has no cast kernel")?;
    let (model, weight) = small_model(fx)?;
    let (gpu, driver) = flaky_device(&fx.target.config, usize::MAX)?;
    let buffer = gpu.alloc::<u8>(2 * COUNT)?;
    let launches = || -> Result<usize> {
        buffer.fill(0)?;
        let before = driver.calls("launch");
        let mut plan = LoadPlan::new(&model, &gpu);
        plan.set_checking(Checking::Off);
        plan.read(model.get("w").unwrap().cast(Dtype::BF16)?, &buffer)?;
        plan.run()?;
        let launches = driver.calls("launch") - before;
        assert_cast(&buffer.to_vec()?, Dtype::BF16, &weight, Dtype::F32);
        Ok(launches)
    };
    assert_eq!(launches()?, 0);
    assert!(load_kernel(&gpu));
    driver.allow_allocations(0);
    assert_eq!(launches()?, 0);
    driver.allow_allocations(isize::MAX);
    assert_eq!(launches()?, 1);
    Ok(())
}

pub fn plans_of_any_size_share_one_scratch_while_the_device_is_busy(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() != Runtime::Host, "the host device has no cast kernel")?;
    let (model, _) = small_model(fx)?;
    let (gpu, driver) = flaky_device(&fx.target.config, usize::MAX)?;
    let buffer = gpu.alloc::<u8>(2 * COUNT)?;
    assert!(load_kernel(&gpu));
    let (_busy, before) = (internals::hold_releases(&gpu), driver.calls("alloc"));
    for rows in 1..=SHAPE[1] {
        let slice = model.get("w").unwrap().narrow(1, 0..rows)?.cast(Dtype::F16)?;
        let mut plan = LoadPlan::new(&model, &gpu);
        plan.read(slice.clone(), buffer.slice(..slice.bytes())?)?;
        plan.run()?;
    }
    assert_eq!(driver.calls("alloc") - before, 1);
    Ok(())
}

pub fn a_kernel_that_fails_its_test_leaves_the_work_to_the_cpus(fx: &Fixture) -> Outcome {
    skip_unless(double::is_loaded(), "only the double can break the kernel")?;
    if role().is_none() {
        return passes(fx.child("broken")?.env("HIP_DOUBLE", "broken-cast"));
    }
    assert!(!load_kernel(&fx.gpu));
    let (model, weight) = small_model(fx)?;
    let tensors = model.load_with(&fx.gpu, &all_as(Dtype::F16))?;
    assert_cast(&tensors["w"].data().to_vec()?, Dtype::F16, &weight, Dtype::F32);
    Ok(())
}

pub fn what_cannot_be_converted_is_refused_before_a_byte_moves(fx: &Fixture) -> Outcome {
    let (model, _) = small_model(fx)?;
    let (bytes, weight) = (model.get("n").unwrap(), model.get("w").unwrap());
    assert_invalid!(weight.cast(Dtype::F64), "\"w\" is F32, and cannot become F64");
    let everything = LoadOptions::new().cast(|_| Some(Dtype::F16));
    assert_invalid!(model.load_with(&fx.gpu, &everything), "\"n\" is U8");

    let (half, buffer) = (weight.cast(Dtype::F16)?, fx.buffer(4 * COUNT)?);
    let before = buffer.to_vec()?;
    let mut plan = LoadPlan::new(&model, &fx.gpu);
    assert_invalid!(plan.read(half.clone(), &buffer), &format!("which is {} bytes", 2 * COUNT));
    assert_invalid!(plan.read_pitched(half.clone(), &buffer, 4004), "cannot have a pitch");
    for (way, other) in pairs(WAYS, [bytes.into(), half.clone()]) {
        let mut plan = LoadPlan::new(&model, &fx.gpu);
        let names = format!("{:?} and \"w\" overlap", other.info().name());
        plan.read(half.clone(), buffer.slice(2..2 * COUNT + 2)?)?;
        plan.read(other.clone(), buffer.slice(..other.bytes())?)?;
        assert_invalid!(run_on(&fx.stream, plan, way), &names);
    }
    assert_same(&buffer.to_vec()?, &before);
    Ok(())
}
