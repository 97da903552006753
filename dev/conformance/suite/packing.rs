//! Packed checkpoints: every way to save and to load gives the very same bytes.

use std::fs;
use std::io::ErrorKind::InvalidData;
use std::ops::Range;
use std::path::{Path, PathBuf};

use hipfile::safetensors::{
    Checking, Dtype, LoadOptions, LoadPlan, Model, Rank, Run, SnapshotPool, Target,
};
use hipfile::{Device, Error, RegisteredFile, Runtime};

use crate::checksums::{assert_mismatch, flip};
use crate::plans::{box_of, run_on};
use crate::support::flaky::{flaky_device, flaky_device_with_no_direct_path};
use crate::support::served::{PROTOCOLS, Protocol, Served};
use crate::support::weights::*;
use crate::support::*;

fn saved(fx: &Fixture, state: &State) -> Result<PathBuf> {
    let path = fx.path().with_extension("hipack");
    state.on(&fx.gpu)?.checkpoint()?.save(&path)?;
    Ok(path)
}

fn assert_packed(path: &Path, state: &State, gpu: &Device) -> Outcome {
    let model = Model::open(path)?;
    assert!(model.tensors().iter().all(|info| info.is_packed()));
    State::loaded(&model, gpu)?.assert_is(state);
    assert_eq!(model.checked_bytes(), state.bytes() as u64);
    Ok(())
}

pub fn the_gpu_and_the_cpus_write_the_same_file_from_any_memory(fx: &Fixture) -> Outcome {
    let (state, path) = (State::mixed(), fx.path().with_extension("hipack"));
    state.on(&Device::host()?)?.checkpoint()?.save(&path)?;
    let expected = fs::read(&path)?;
    assert!(expected.len() < state.bytes() * 3 / 4);
    with_cpus_and_kernels(fx, || {
        let live = state.on(&fx.gpu)?;
        assert_same(&fs::read(saved(fx, &state)?)?, &expected);
        // The snapshot is on the device, or is cut inside a tile, or there is none.
        for (on_device, pinned) in [(2 * MIB, 0), (TILE + 1001, TILE + 7), (0, 0)] {
            let pool = SnapshotPool::new(&fx.gpu, on_device, pinned)?;
            live.checkpoint()?.save_async(&Target::file(&path), &pool, &fx.stream)?.wait()?;
            assert_same(&fs::read(&path)?, &expected);
        }
        assert_packed(&path, &state, &fx.gpu)
    })
}

pub fn a_kernel_packs_and_unpacks_so_only_packed_bytes_cross_the_link(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() != Runtime::Host, "the host device runs no kernel")?;
    let (gpu, driver) = flaky_device_with_no_direct_path(fx)?;
    assert!(load_kernels(&gpu));
    let state = State::of([("w", Values::new(Dtype::BF16, &[2 * MIB]))]);
    let (live, path) = (state.on(&gpu)?, fx.path().with_extension("hipack"));
    let before = driver.bytes_copied();
    live.checkpoint()?.save(&path)?;
    let tensors = Model::open(&path)?.load(&gpu)?;
    assert!(driver.bytes_copied() - before < 2 * fs::metadata(&path)?.len() as usize + 8 * KIB);
    assert_same(&tensors["w"].data().to_vec()?, &state.0["w"].bytes);
    Ok(())
}

pub fn a_kernel_that_fails_its_test_leaves_the_work_to_the_cpus(fx: &Fixture) -> Outcome {
    skip_unless(double::is_loaded(), "only the double can break the kernel")?;
    if role().is_none() {
        return passes(fx.child("broken")?.env("HIP_DOUBLE", "broken-tiles"));
    }
    assert!(!load_kernels(&fx.gpu));
    assert_packed(&saved(fx, &State::mixed())?, &State::mixed(), &fx.gpu)
}

pub fn a_model_of_many_rounds_takes_bounded_device_memory(fx: &Fixture) -> Outcome {
    skip_unless(!is_simulated(), "the simulator's kernels are too slow")?;
    let (gpu, driver) = flaky_device(&fx.target.config, usize::MAX)?;
    load_kernels(&gpu);
    // Its file takes all three slots of the writer, and the first again. Only `a` is coded.
    let (coded, plain) =
        (Values::new(Dtype::BF16, &[27 * MIB + 5]), pattern(1, 3 * MIB + 1).repeat(56));
    let plain = Values { dtype: Dtype::U8, shape: vec![plain.len()], bytes: plain };
    let state = State::of([("a", coded), ("b", plain)]);
    let (live, path) = (state.on(&gpu)?, fx.path().with_extension("hipack"));
    let scratch_of = |work: &dyn Fn() -> Outcome| {
        let before = driver.bytes_allocated();
        work().map(|()| driver.bytes_allocated() - before)
    };
    assert!(scratch_of(&|| Ok(live.checkpoint()?.save(&path)?))? <= 256 * MIB);
    hipfile::internals::check_file(&path, &gpu)?;

    let (model, buffer) = (Model::open(&path)?, gpu.alloc::<u8>(state.bytes())?);
    let (first, second) = (&state.0["a"].bytes, &state.0["b"].bytes);
    let load = || {
        let mut plan = LoadPlan::new(&model, &gpu);
        plan.read(model.get("a").unwrap(), buffer.slice(..first.len())?)?;
        plan.read(model.get("b").unwrap(), buffer.slice(first.len()..)?)?;
        Ok(plan.run().map(drop)?)
    };
    assert!(scratch_of(&load)? <= 256 * MIB);
    assert!(buffer.to_vec()? == [&first[..], second].concat());
    Ok(())
}

/// Rows inside one tile and across several, columns, and a box.
const BOXES: [[Range<usize>; 2]; 5] =
    [[0..700, 0..601], [3..5, 0..601], [100..690, 0..601], [0..700, 7..300], [200..500, 600..601]];

pub fn any_slice_loads_in_any_way_to_any_memory(fx: &Fixture) -> Outcome {
    let state = State::mixed();
    let model = Model::open(saved(fx, &state)?)?;
    let (info, bytes) = (model.get("w").unwrap(), &state.0["w"].bytes);
    with_cpus_and_kernels(fx, || {
        for (way, [rows, columns]) in pairs(WAYS, BOXES) {
            let slice = info.narrow(0, rows.clone())?.narrow(1, columns.clone())?;
            let expected =
                box_of(bytes, &[SHAPE[0], SHAPE[1], 2], &[rows.clone(), columns.clone(), 0..2]);
            let (len, row, pitch) = (expected.len(), 2 * columns.len(), 2 * columns.len() + 3);
            let (packed, pitched) = (fx.buffer(len + 2)?, fx.buffer(rows.len() * pitch)?);
            let (singles, mut host) = (fx.buffer(2 * len)?, fx.gpu.alloc_host::<u8>(len)?);
            let mut plan = LoadPlan::new(&model, &fx.gpu);
            plan.read(slice.clone(), packed.slice(1..len + 1)?)?;
            plan.read_pitched(slice.clone(), &pitched, pitch)?;
            plan.read(slice.clone().cast(Dtype::F32)?, &singles)?;
            plan.read(slice, &mut host)?;
            let progress = plan.progress();
            assert_eq!((run_on(&fx.stream, plan, way)?, progress.done()), (4 * len, 4 * len));

            assert_same(&packed.to_vec()?, &[&[UNTOUCHED], &expected[..], &[UNTOUCHED]].concat());
            let spaced: Vec<_> =
                expected.chunks(row).flat_map(|it| [it, &[UNTOUCHED; 3]]).collect();
            assert_same(&pitched.to_vec()?, &spaced.concat());
            assert_same(host.as_slice()?, &expected);
            let widened: Vec<_> = expected.chunks(2).flat_map(|it| [0, 0, it[0], it[1]]).collect();
            assert_same(&singles.to_vec()?, &widened);
        }
        Ok(())
    })
}

pub fn tables_streams_and_plain_reads_take_a_packed_model(fx: &Fixture) -> Outcome {
    let state = State::mixed();
    let model = Model::open(saved(fx, &state)?)?;
    let (bytes, row) = (&state.0["w"].bytes, 2 * SHAPE[1]);
    let (indices, buffer) = ([699, 0, 218, 218, 436], fx.buffer(5 * row)?);
    model.table("w")?.read_rows(&buffer, &indices)?;
    assert_same(&buffer.to_vec()?, &indices.map(|it| &bytes[it as usize * row..][..row]).concat());

    let mut some = vec![0; 2 * TILE];
    model.read_plain("w", 77, &mut some, Checking::Auto)?;
    assert_same(&some, &bytes[77..][..2 * TILE]);

    let options = LoadOptions::new();
    let (mut tensors, mut count) = (model.stream(&fx.gpu, &options, MIB)?, 0);
    while let Some(tensor) = tensors.next_tensor()? {
        assert_same(&tensor.data().to_vec()?, &state.0[tensor.info().name()].bytes);
        count += 1;
    }
    assert_eq!(count, state.0.len());

    let info = model.get("w").unwrap();
    let at_its_offset = RegisteredFile::open(info.path())?.read_exact_at(&buffer, info.offset());
    assert!(at_its_offset.is_err());
    Ok(())
}

pub fn a_load_comes_between_earlier_and_later_work_on_all_of_its_destination(
    fx: &Fixture,
) -> Outcome {
    let state = State::mixed();
    let (model, bytes) = (Model::open(saved(fx, &state)?)?, &state.0["w"].bytes);
    with_cpus_and_kernels(fx, || {
        // No packed byte lands in the end of the buffer.
        let (buffer, end) = (fx.buffer(bytes.len())?, bytes.len() - 100..bytes.len());
        let (slow, disk) = fx.stalled_file(&[1; 100])?;
        let earlier = slow.read_exact_at_background(buffer.slice(end.clone())?, 0)?;
        let mut plan = LoadPlan::new(&model, &fx.gpu);
        plan.read(model.get("w").unwrap(), &buffer)?;
        let load = plan.run_background()?;
        let (copy, path) = fx.file_with(&[])?;
        let later = copy.write_at_background(buffer.slice(end.clone())?, 0)?;
        assert!(load.wait_timeout(std::time::Duration::from_millis(50)).is_none());
        disk.resume();
        later.wait().and(earlier.wait()).and(load.wait())?;
        assert_same(&fs::read(path)?, &bytes[end]);

        let mut plan = LoadPlan::new(&model, &fx.gpu);
        plan.read(model.get("w").unwrap(), &buffer)?;
        plan.read(model.get("step").unwrap(), buffer.slice(bytes.len() - 4..)?)?;
        assert_invalid!(plan.run(), "\"w\" and \"step\" overlap");
        Ok(())
    })
}

pub fn shards_ranks_and_runs_are_packed_under_their_usual_names(fx: &Fixture) -> Outcome {
    let (state, served) = (State::mixed(), Served::new()?);
    let live = state.on(&fx.gpu)?;
    let checkpoint = live.checkpoint()?;
    for folder in [fx.path(), served.url(Protocol::S3, "model").into()] {
        checkpoint.save_to(&Target::shards(&folder, 300_000).packed(true))?;
        assert_packed(&folder, &state, &fx.gpu)?;
        let rank = Rank::join(&folder, 0, 1)?;
        checkpoint.save_to(&rank.target(9).packed(true))?;
        rank.commit(9)?;
        assert_packed(&folder, &state, &fx.gpu)?;
    }
    let run = Run::new(fx.path())?;
    checkpoint.save_to(&run.target(3).packed(true))?;
    let file = run.resume(|model| Ok(model.tensors()[0].path().to_owned()))?.unwrap().value;
    assert!(file.ends_with("step-3/model.safetensors"));
    assert_packed(&file, &state, &fx.gpu)?;
    assert!(safetensors::SafeTensors::deserialize(&fs::read(&file)?).is_err());

    let folder = fx.path();
    fs::create_dir(&folder)?;
    checkpoint.save(folder.join("model.hipack"))?;
    assert_packed(&folder, &state, &fx.gpu)
}

pub fn a_range_of_rows_reads_only_its_tiles_from_a_server(fx: &Fixture) -> Outcome {
    let state = State::of([("w", Values::new(Dtype::BF16, &[32, TILE / 2]))]);
    let served = Served::new()?;
    state.on(&fx.gpu)?.checkpoint()?.save(served.url(Protocol::S3, "w.hipack"))?;
    for ((protocol, way), first) in pairs(PROTOCOLS, WAYS).zip((4..).step_by(3)) {
        let model = Model::open(served.url(protocol, "w.hipack"))?;
        let (before, buffer) = (served.bytes_asked_for(), fx.buffer(2 * TILE)?);
        let mut plan = LoadPlan::new(&model, &fx.gpu);
        plan.read(model.get("w").unwrap().narrow(0, first..first + 2)?, &buffer)?;
        run_on(&fx.stream, plan, way)?;
        assert_same(&buffer.to_vec()?, &state.0["w"].bytes[first * TILE..][..2 * TILE]);
        assert!((TILE..3 * TILE / 2).contains(&(served.bytes_asked_for() - before)));
    }
    Ok(())
}

pub fn a_flipped_bit_names_its_block_in_any_slice_and_is_read_once_more(fx: &Fixture) -> Outcome {
    let path = saved(fx, &State::of([("w", Values::new(Dtype::BF16, &SHAPE))]))?;
    flip(&path, fs::metadata(&path)?.len() / 2, 3)?;
    let model = Model::open(&path)?;
    with_cpus_and_kernels(fx, || {
        for (way, [rows, columns]) in pairs(WAYS, [BOXES[0].clone(), BOXES[4].clone()]) {
            let slice = model.get("w").unwrap().narrow(0, rows)?.narrow(1, columns)?;
            let (buffer, before) = (fx.buffer(slice.bytes())?, fx.gpu.stats().checks().rereads);
            let mut plan = LoadPlan::new(&model, &fx.gpu);
            plan.read(slice, &buffer)?;
            assert_mismatch(run_on(&fx.stream, plan, way), "w", 1);
            assert!(fx.gpu.stats().checks().rereads > before);
            let _ = fx.stream.synchronize();
        }
        let rescued = model.load_with(&fx.gpu, &LoadOptions::new().checking(Checking::Off))?;
        assert_same(
            &rescued["w"].data().to_vec()?[..TILE],
            &Values::new(Dtype::BF16, &SHAPE).bytes[..TILE],
        );
        Ok(())
    })
}

pub fn a_tile_that_the_link_has_spoilt_is_read_again(fx: &Fixture) -> Outcome {
    let (gpu, driver) = flaky_device_with_no_direct_path(fx)?;
    load_kernels(&gpu);
    let state = State::of([("w", Values::new(Dtype::U8, &[TILE]))]);
    let (model, buffer) = (Model::open(saved(fx, &state)?)?, gpu.alloc::<u8>(TILE)?);
    let mut plan = LoadPlan::new(&model, &gpu);
    plan.read(model.get("w").unwrap(), &buffer)?;
    driver.spoil_next_copy();
    plan.run()?;
    assert_same(&buffer.to_vec()?, &state.0["w"].bytes);
    assert_eq!((gpu.stats().checks().rereads, gpu.stats().checks().failures), (1, 0));
    Ok(())
}

/// Small enough that most of its file is the head, and the tiles' own heads.
fn small_state() -> State {
    State::of([
        ("a", Values::new(Dtype::BF16, &[4001])),
        ("b", Values::new(Dtype::F8_E5M2, &[3001])),
        ("c", Values::new(Dtype::F32, &[7])),
    ])
}

pub fn a_file_that_is_cut_grown_or_of_a_later_version_is_refused(fx: &Fixture) -> Outcome {
    let whole = fs::read(saved(fx, &small_state())?)?;
    let open = |bytes: &[u8]| Model::open(fx.path_with(bytes).unwrap());
    for len in [8, 39, 40, 4000, whole.len() - 1] {
        assert_invalid!(open(&whole[..len]), "it is cut short");
    }
    assert_invalid!(open(&[&whole[..], &[0]].concat()), "accounts for less");
    let mut later = whole.clone();
    later[8] = 2;
    assert_invalid!(open(&later), "needs a later hipfile");
    Ok(())
}

/// `HIPFILE_FUZZ_CASES` makes this a longer run of fuzzing.
pub fn a_damaged_or_forged_file_gives_its_own_values_or_an_error(fx: &Fixture) -> Outcome {
    let (state, path) = (small_state(), fx.path());
    let whole = fs::read(saved(fx, &state)?)?;
    let entries = 40 + u64::from_le_bytes(whole[16..24].try_into()?) as usize;
    load_kernels(&fx.gpu);
    let mut random = Random(27);
    for case in 0..fuzz_cases() {
        let mut bytes = whole.clone();
        let place =
            [12..40, 40..300, entries..entries + 24, entries..entries + 700, 0..whole.len()];
        let place = &place[case % place.len()];
        for _ in 0..1 << random.below(6) {
            bytes[place.start + random.below(place.len())] =
                [0, 0xff, random.below(256) as u8][random.below(3)];
        }
        let is_forged = case % 2 == 1;
        if is_forged {
            reseal(&mut bytes);
        }
        fs::write(&path, &bytes)?;
        let loaded =
            Model::open(&path).map_err(Into::into).and_then(|it| State::loaded(&it, &fx.gpu));
        match loaded {
            // A forger can rename a tensor, but cannot change its bytes without its checksums.
            Ok(found) if is_forged => assert!(
                found.0.values().all(|it| state.0.values().any(|own| own.bytes == it.bytes))
            ),
            Ok(found) => found.assert_is(&state),
            Err(error) => {
                let error: Error = error.downcast()?;
                assert!(error.kind() == InvalidData || bytes[8..16] != whole[8..16], "{error}");
            }
        }
    }
    Ok(())
}
