//! Slices of a model, read into the caller's own memory or streamed within a budget.

use std::ops::Range;

use hipfile::safetensors::{LoadOptions, LoadPlan, Model, TensorSlice};
use hipfile::{Backend, CachePolicy, Direction, Error, Runtime, Stream};

use crate::safetensors::{Described, bytes_of, file_of};
use crate::support::cache::cached_percent;
use crate::support::flaky::flaky_device;
use crate::support::*;

fn model_of(fx: &Fixture, tensors: &[Described<'_>]) -> Result<Model> {
    Ok(Model::open(fx.path_with(&file_of(tensors))?)?)
}

fn whole<'a>(model: &'a Model, name: &str) -> TensorSlice<'a> {
    model.get(name).expect("the model has it").into()
}

/// The bytes of a box of a tensor, found element by element.
pub(crate) fn box_of(bytes: &[u8], shape: &[usize], ranges: &[Range<usize>]) -> Vec<u8> {
    let Some((range, inner)) = ranges.split_first() else { return bytes.to_vec() };
    let parts = bytes.chunks(bytes.len() / shape[0]).skip(range.start).take(range.len());
    parts.flat_map(|part| box_of(part, &shape[1..], inner)).collect()
}

pub(crate) fn run_on(stream: &Stream, plan: LoadPlan<'_>, way: Way) -> hipfile::Result<usize> {
    match way {
        Way::Blocking => plan.run(),
        Way::Background => plan.run_background()?.wait(),
        Way::Ordered => plan.run_async(stream)?.wait(),
    }
}

pub fn a_tensor_is_found_by_name_with_its_file_and_offset(fx: &Fixture) -> Outcome {
    let tensors: [Described<'_>; 2] = [("a", "F16", &[3, 5]), ("b", "U8", &[9])];
    let model = model_of(fx, &tensors)?;
    assert!(model.get("c").is_none());
    for tensor in tensors {
        let info = model.get(tensor.0).unwrap();
        let file = std::fs::read(info.path())?;
        assert_same(&file[info.offset() as usize..][..info.bytes()], &bytes_of(tensor));
    }
    Ok(())
}

pub fn any_box_of_a_tensor_arrives_packed_or_pitched(fx: &Fixture) -> Outcome {
    let tensor: Described<'_> = ("t", "F16", &[3, 4, 5, 6]);
    let model = model_of(fx, &[("before", "U8", &[3]), tensor])?;
    let mut random = Random(14);
    for round in 0..150 {
        let mut slice = whole(&model, "t");
        let mut ranges: Vec<_> = tensor.2.iter().map(|side| 0..*side).collect();
        for _ in 0..random.below(5) {
            let axis = random.below(ranges.len());
            let start = random.below(ranges[axis].len());
            let len = 1 + random.below(ranges[axis].len() - start);
            slice = slice.narrow(axis, start..start + len)?;
            ranges[axis] = ranges[axis].start + start..ranges[axis].start + start + len;
        }
        let packed = box_of(&bytes_of(tensor), tensor.2, &ranges);
        assert_eq!(slice.bytes(), packed.len());

        let row_bytes = 2 * slice.shape()[3];
        let gap = vec![UNTOUCHED; round % 3];
        let expected: Vec<_> =
            packed.chunks(row_bytes).flat_map(|row| [row, &gap].concat()).collect();
        let buffer = fx.buffer(expected.len())?;
        let mut plan = LoadPlan::new(&model, &fx.gpu);
        if round % 6 == 0 {
            plan.read(slice, &buffer)?;
        } else {
            plan.read_pitched(slice, &buffer, row_bytes + gap.len())?;
        }
        assert_eq!(plan.run()?, packed.len());
        assert_same(&buffer.to_vec()?, &expected);
    }
    Ok(())
}

pub fn projections_are_fused_and_heads_replicated_in_each_way(fx: &Fixture) -> Outcome {
    const HEAD: usize = 64 * 512 * 2;
    let tensors: [Described<'_>; 5] = [
        ("q", "BF16", &[4 * 64, 512]),
        ("k", "BF16", &[64, 512]),
        ("v", "BF16", &[64, 512]),
        ("scale", "F32", &[]),
        ("empty", "F32", &[0, 9]),
    ];
    let model = model_of(fx, &tensors)?;
    let [q, k, v, scale, _] = tensors.map(bytes_of);
    for way in WAYS {
        let (fused, mut pinned) = (fx.buffer(5 * HEAD)?, fx.gpu.alloc_pinned::<u8>(4)?);
        let mut plan = LoadPlan::new(&model, &fx.gpu);
        plan.read(whole(&model, "q").narrow(0, 128..256)?, fused.slice(..2 * HEAD)?)?;
        for (place, name) in (2..).zip(["k", "k", "v"]) {
            plan.read(whole(&model, name), fused.slice(place * HEAD..(place + 1) * HEAD)?)?;
        }
        plan.read(whole(&model, "scale"), &mut pinned)?;
        plan.read(whole(&model, "empty"), fused.slice(..0)?)?;
        let progress = plan.progress();
        assert_eq!((progress.done(), progress.total()), (0, 5 * HEAD + 4));

        assert_eq!(run_on(&fx.stream, plan, way)?, progress.total());
        assert_eq!(progress.done(), progress.total());
        assert_same(&fused.to_vec()?, &[&q[2 * HEAD..], &k, &k, &v].concat());
        assert_same(pinned.as_slice()?, &scale);
    }
    Ok(())
}

pub fn slices_interleave_in_one_buffer(fx: &Fixture) -> Outcome {
    let tensors: [Described<'_>; 2] = [("gate", "U8", &[3000, 100]), ("up", "U8", &[3000, 28])];
    let model = model_of(fx, &tensors)?;
    let [gate, up] = tensors.map(bytes_of);
    let rows = gate.chunks(100).zip(up.chunks(28));
    let expected: Vec<_> = rows.flat_map(|(gate, up)| [gate, up].concat()).collect();
    for way in WAYS {
        let buffer = fx.buffer(expected.len())?;
        let mut plan = LoadPlan::new(&model, &fx.gpu);
        plan.read_pitched(whole(&model, "gate"), &buffer, 128)?;
        plan.read_pitched(whole(&model, "up"), buffer.slice(100..)?, 128)?;
        run_on(&fx.stream, plan, way)?;
        assert_same(&buffer.to_vec()?, &expected);
    }
    Ok(())
}

pub fn a_plan_on_a_stream_waits_for_its_turn(fx: &Fixture) -> Outcome {
    let tensor: Described<'_> = ("t", "U8", &[300, 1000]);
    let model = model_of(fx, &[tensor])?;
    let buffer = fx.buffer(300_000)?;
    let mut plan = LoadPlan::new(&model, &fx.gpu);
    plan.read(whole(&model, "t"), &buffer)?;
    let progress = plan.progress();
    // A driver may wait for every stream when it first loads what a call needs.
    buffer.fill_async(0, &fx.stream)?;
    let gate = Gate::hold(&fx.stream)?;
    buffer.fill_async(1, &fx.stream)?;
    let load = plan.run_async(&fx.stream)?;
    drop(model);
    assert_eq!(progress.done(), 0);
    gate.open()?;
    load.wait()?;
    assert_same(&buffer.to_vec()?, &bytes_of(tensor));
    Ok(())
}

pub fn only_a_ranks_share_is_moved(fx: &Fixture) -> Outcome {
    let tensors: [Described<'_>; 2] = [("up", "U8", &[4096, 512]), ("down", "U8", &[512, 4096])];
    let model = model_of(fx, &tensors)?;
    let (gpu, driver) = flaky_device(&fx.target.config, usize::MAX)?;
    let buffers = [gpu.alloc::<u8>(256 * KIB)?, gpu.alloc::<u8>(256 * KIB)?];
    let allocations = driver.calls("alloc");
    let mut plan = LoadPlan::new(&model, &gpu);
    plan.set_cache_policy(CachePolicy::Use);
    plan.read(whole(&model, "up").narrow(0, 512..1024)?, &buffers[0])?;
    plan.read(whole(&model, "down").narrow(1, 512..1024)?, &buffers[1])?;
    plan.run()?;
    assert_eq!(gpu.stats().totals(Backend::Staged, Direction::Read).bytes, 512 << 10);
    assert_eq!(driver.calls("alloc"), allocations);
    let columns = box_of(&bytes_of(tensors[1]), tensors[1].2, &[0..512, 512..1024]);
    assert_same(&buffers[1].to_vec()?, &columns);
    Ok(())
}

pub fn bypass_keeps_a_column_slice_out_of_the_cache(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    for columns in [256, 8192, 512 * KIB] {
        let tensor: Described<'_> = ("t", "U8", &[16 * MIB / columns, columns]);
        let path = fx.path_with(&file_of(&[tensor]))?;
        let model = Model::open(&path)?;
        open(&path, libc::O_DIRECT)?;
        evict(&path)?;
        skip_unless(cached_percent(&path)? == 0, "this file system keeps files in memory")?;

        // The last rank's last row ends with the file, inside a block.
        let options = LoadOptions::new().split(7, 8, |_| Some(1)).cache_policy(CachePolicy::Bypass);
        let loaded = model.load_with(&fx.gpu, &options)?;
        let ranges = [0..tensor.2[0], columns / 8 * 7..columns];
        assert_same(&loaded["t"].data().to_vec()?, &box_of(&bytes_of(tensor), tensor.2, &ranges));
        assert_eq!(cached_percent(&path)?, 0, "with rows of {} bytes", columns / 8);
    }
    Ok(())
}

pub fn bad_slices_and_destinations_are_named_and_change_nothing(fx: &Fixture) -> Outcome {
    let model = model_of(fx, &[("w", "F16", &[4, 6]), ("nibbles", "F4", &[4, 3])])?;
    let (w, nibbles) = (model.get("w").unwrap(), model.get("nibbles").unwrap());
    assert_invalid!(w.narrow(2, 0..1), "\"w\"", "no axis 2");
    assert_invalid!(w.narrow(1, 2..7), "2..7 does not lie on axis 1");
    assert_invalid!(w.narrow(0, 1..3)?.narrow(0, 0..3), "[2, 6]");
    assert_invalid!(nibbles.narrow(0, 1..3), "inside a byte");
    assert_invalid!(nibbles.narrow(1, 0..2), "inside a byte");
    assert_eq!(nibbles.narrow(0, 2..4)?.bytes(), 3);

    let buffer = fx.buffer(64)?;
    let other_model = model_of(fx, &[("w", "F16", &[4, 6])])?;
    let other_buffer = fx.other_device(|_| {})?.alloc::<u8>(48)?;
    let mut plan = LoadPlan::new(&model, &fx.gpu);
    assert_invalid!(plan.read(w, &buffer), "48 bytes", "has 64");
    assert_invalid!(plan.read_pitched(w, &buffer, 11), "pitch of 11");
    assert_invalid!(plan.read_pitched(w, &buffer, 18), "needs 66");
    assert_invalid!(plan.read_pitched(w, &buffer, usize::MAX), "needs");
    assert_invalid!(plan.read_pitched(nibbles, &buffer, 8), "whole bytes");
    assert_fails!(plan.read(w, &other_buffer), Error::DeviceMismatch(_));
    let foreign = plan.read(whole(&other_model, "w"), buffer.slice(..48)?);
    assert_invalid!(foreign, "another model");
    assert_eq!(plan.progress().total(), 0);

    plan.read_pitched(w, &buffer, 16)?;
    plan.read(nibbles, buffer.slice(42..48)?)?;
    assert_invalid!(plan.run(), "\"w\" and \"nibbles\" overlap");
    assert_same(&buffer.to_vec()?, &[UNTOUCHED; 64]);
    Ok(())
}

pub fn a_stream_gives_every_tensor_within_its_budget(fx: &Fixture) -> Outcome {
    let mut random = Random(3);
    let names: Vec<_> = (0..120).map(|index| format!("t{index:03}")).collect();
    let shapes: Vec<_> =
        (0..120).map(|index| [2, [0, 7, random.below(20_000)][index % 3]]).collect();
    let tensors: Vec<Described<'_>> =
        names.iter().zip(&shapes).map(|(name, shape)| (&**name, "U8", &shape[..])).collect();
    let model = model_of(fx, &tensors)?;
    let options = LoadOptions::new().split(1, 2, |_| Some(0));
    let too_small = model.stream(&fx.gpu, &options, 10_000);
    assert_invalid!(too_small, "10000 bytes", "alone needs");

    for budget in [20_224, 50_001, usize::MAX] {
        let mut stream = model.stream(&fx.gpu, &options, budget)?;
        let mut addresses = Vec::new();
        for &expected in &tensors {
            let tensor = stream.next_tensor()?.unwrap();
            assert_eq!(tensor.info().name(), expected.0);
            assert_eq!(tensor.shape(), [1, expected.2[1]]);
            assert_same(&tensor.data().to_vec()?, &bytes_of(expected)[expected.2[1]..]);
            let address = tensor.data().as_ptr() as usize;
            assert_eq!(address % 256, 0);
            addresses.extend([address, address + tensor.data().len()]);
        }
        assert!(stream.next_tensor()?.is_none() && stream.next_tensor()?.is_none());
        addresses.sort_unstable();
        assert!(addresses[addresses.len() - 1] - addresses[0] <= budget);
    }
    Ok(())
}

fn eight_tensors(fx: &Fixture) -> Result<(Model, Vec<u8>)> {
    let tensors = ["a", "b", "c", "d", "e", "f", "g", "h"].map(|name| (name, "U8", &[MIB][..]));
    Ok((model_of(fx, &tensors)?, tensors.map(bytes_of).concat()))
}

pub fn a_stream_reads_ahead_and_keeps_a_tensor_until_its_copy_has_run(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let (model, expected) = eight_tensors(fx)?;
    let copies = fx.buffer(expected.len())?;
    let options = LoadOptions::new().cache_policy(CachePolicy::Use);
    let mut stream = model.stream(&fx.gpu, &options, 4 * MIB)?;
    let read = || fx.gpu.stats().totals(Backend::Staged, Direction::Read).bytes as usize;
    eventually("the budget is full", || read() == 4 * MIB)?;

    Gate::hold(&fx.stream)?.open_soon();
    let mut start = 0;
    while let Some(tensor) = stream.next_tensor()? {
        copies.slice(start..start + MIB)?.copy_from_async(tensor.data(), &fx.stream)?;
        start += MIB;
    }
    assert_same(&copies.to_vec()?, &expected);
    Ok(())
}

pub fn a_stream_reports_a_failed_read_again_and_again(fx: &Fixture) -> Outcome {
    let (model, _) = eight_tensors(fx)?;
    let cut = model.get("f").unwrap();
    std::fs::File::options().write(true).open(cut.path())?.set_len(cut.offset() + 1)?;
    let options = LoadOptions::new();
    let mut stream = model.stream(&fx.gpu, &options, 2 * MIB)?;
    for name in ["a", "b", "c", "d", "e"] {
        assert_eq!(stream.next_tensor()?.unwrap().info().name(), name);
    }
    assert_fails!(stream.next_tensor(), Error::UnexpectedEof);
    assert_fails!(stream.next_tensor(), Error::UnexpectedEof);
    Ok(())
}

pub fn a_low_figure_for_free_memory_refuses_no_load_that_fits(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() != Runtime::Host, "the host device's figure is exact")?;
    let (model, expected) = eight_tensors(fx)?;
    let (gpu, driver) = flaky_device(&fx.target.config, usize::MAX)?;
    driver.claim_free(MIB);
    for shares_one in [false, true] {
        let loaded = model.load_with(&gpu, &LoadOptions::new().one_allocation(shares_one))?;
        assert_same(&loaded["h"].data().to_vec()?, &expected[7 * MIB..]);
    }

    gpu.release_dropped_memory()?;
    let before = gpu.stats();
    driver.allow_allocations(7);
    assert_fails!(model.load(&gpu), Error::OutOfMemory { .. }, "the model needs");
    assert_eq!(gpu.stats(), before);
    Ok(())
}
