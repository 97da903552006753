//! Deltas: making them, applying them in place, and opening them with their base.

use std::fs;
use std::path::{Path, PathBuf};

use hipfile::safetensors::{Delta, Dtype, LoadPlan, Model, OpenOptions, Target, Tracker, Weights};
use hipfile::{Device, Error, Runtime};

use crate::checksums::flip;
use crate::plans::{box_of, run_on};
use crate::support::flaky::flaky_device_with_no_direct_path;
use crate::support::served::{Protocol, Served};
use crate::support::weights::*;
use crate::support::*;

fn between(gpu: &Device, old: &State, new: &State) -> Result<Delta> {
    Ok(Delta::between(&old.on(gpu)?.checkpoint()?, &new.on(gpu)?.checkpoint()?)?)
}

fn saved(fx: &Fixture, delta: &Delta) -> Result<PathBuf> {
    let path = fx.path();
    delta.save(&path)?;
    Ok(path)
}

/// A step, in which one tile of `w` and all of `half` have changed too much.
fn next_of(old: &State) -> State {
    let mut new = old.stepped(1);
    new.0.get_mut("w").unwrap().bytes[2 * TILE..3 * TILE].rotate_left(2);
    new.0.get_mut("half").unwrap().bytes.rotate_left(2);
    new
}

pub fn a_delta_is_small_exact_and_the_same_from_the_gpu_and_the_cpus(fx: &Fixture) -> Outcome {
    let old = State::mixed();
    let new = next_of(&old);
    let expected = fs::read(saved(fx, &between(&Device::host()?, &old, &new)?)?)?;
    with_cpus_and_kernels(fx, || {
        assert!(between(&fx.gpu, &old, &old.stepped(2))?.bytes() < old.bytes() / 50);
        let delta = between(&fx.gpu, &old, &new)?;
        let path = saved(fx, &delta)?;
        assert_same(&fs::read(&path)?, &expected);
        for delta in [delta, Delta::open(&path, &fx.gpu)?, Delta::open(&path, &Device::host()?)?] {
            let live = old.on(&fx.gpu)?;
            assert_eq!(live.checkpoint()?.version()?, delta.base());
            let mut weights = live.weights()?;
            delta.apply(&mut weights)?;
            live.now()?.assert_is(&new);
            assert_eq!(weights.version(), Some(live.checkpoint()?.version()?));
        }
        Ok(())
    })
}

pub fn kernels_make_and_apply_it_so_no_weight_crosses_the_link(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() != Runtime::Host, "the host device runs no kernel")?;
    let (gpu, driver) = flaky_device_with_no_direct_path(fx)?;
    assert!(load_kernels(&gpu));
    let (old, new) = (State::mixed().on(&gpu)?, State::mixed().stepped(1).on(&gpu)?);
    let before = driver.bytes_copied();
    Delta::between(&old.checkpoint()?, &new.checkpoint()?)?.apply(&mut old.weights()?)?;
    assert!(driver.bytes_copied() - before < 4 * KIB);
    old.now()?.assert_is(&new.now()?);
    Ok(())
}

pub fn a_delta_for_another_base_changes_nothing(fx: &Fixture) -> Outcome {
    let old = State::mixed();
    with_cpus_and_kernels(fx, || {
        let delta = between(&fx.gpu, &old, &next_of(&old))?;
        // The delta changes the first of these tiles, leaves the second, and replaces the third.
        for tile in 0..3 {
            let mut other = old.clone();
            other.0.get_mut("w").unwrap().bytes[tile * TILE + 9] ^= 1;
            let live = other.on(&fx.gpu)?;
            let mut weights = live.weights()?;
            for claimed in [None, Some(delta.base()), Some(delta.result())] {
                weights.set_version(claimed);
                assert_fails!(delta.apply(&mut weights), Error::WrongBase(_));
                assert_eq!(weights.version(), claimed);
            }
            live.now()?.assert_is(&other);
        }
        Ok(())
    })
}

pub fn a_ranks_slices_change_once_their_version_is_named(fx: &Fixture) -> Outcome {
    let old = State::mixed();
    let new = next_of(&old);
    with_cpus_and_kernels(fx, || {
        let delta = between(&fx.gpu, &old, &new)?;
        for ranges in [[0..700, 0..601], [100..690, 0..601], [3..5, 0..601], [0..700, 7..300]] {
            let [rows, columns] = ranges.clone();
            let of = |state: &State| {
                box_of(
                    &state.0["w"].bytes,
                    &[SHAPE[0], SHAPE[1], 2],
                    &[rows.clone(), columns.clone(), 0..2],
                )
            };
            let (buffer, mut host) =
                (fx.gpu.alloc_from(&of(&old))?, fx.gpu.alloc_host(of(&old).len())?);
            host.as_mut_slice()?.copy_from_slice(&of(&old));
            let mut weights = Weights::new(&fx.gpu);
            weights.add_slice("w", Dtype::BF16, &ranges, &buffer)?;
            weights.add_slice("w", Dtype::BF16, &ranges, &mut host)?;
            assert_fails!(delta.apply(&mut weights), Error::WrongBase(_));
            weights.set_version(Some(delta.base()));
            delta.apply(&mut weights)?;
            assert_fails!(delta.apply(&mut weights), Error::WrongBase(_));
            assert_same(&buffer.to_vec()?, &of(&new));
            assert_same(host.as_slice()?, &of(&new));
        }
        Ok(())
    })
}

pub fn tied_weights_change_once_and_weights_that_do_not_fit_are_refused(fx: &Fixture) -> Outcome {
    let values = Values::new(Dtype::BF16, &[4096]);
    let mut old = State::of([("a", values.clone()), ("b", values.clone()), ("c", values.clone())]);
    let mut new = old.stepped(1);
    new.0.insert("b".into(), new.0["a"].clone());
    let (delta, buffer) =
        (between(&fx.gpu, &old, &new)?, fx.gpu.alloc_from(&values.bytes.repeat(2))?);
    let apply = |tensors: &[(&str, Dtype, usize, usize)]| {
        let mut weights = Weights::new(&fx.gpu);
        weights.set_version(Some(delta.base()));
        for &(name, dtype, count, start) in tensors {
            weights.add(name, dtype, &[count], buffer.slice(start..start + 2 * count)?)?;
        }
        delta.apply(&mut weights)
    };
    let [a, b, c, unknown] = ["a", "b", "c", "head"].map(|name| (name, Dtype::BF16, 4096, 0));
    assert_invalid!(apply(&[a, c]), "share memory");
    assert_invalid!(apply(&[a, ("b", Dtype::BF16, 4096, 2)]), "share memory");
    assert_invalid!(apply(&[unknown]), "has no tensor \"head\"");
    assert_invalid!(apply(&[("a", Dtype::F16, 4096, 0)]), "the new version has [4096] of BF16");
    assert_invalid!(apply(&[("a", Dtype::BF16, 4095, 0)]), "the new version has [4096] of BF16");
    assert_same(&buffer.to_vec()?, &values.bytes.repeat(2));
    apply(&[unknown, a, b])?;
    assert_same(
        &buffer.to_vec()?,
        &[new.0["a"].bytes.clone(), old.0.remove("a").unwrap().bytes].concat(),
    );
    Ok(())
}

pub fn a_base_and_a_chain_of_deltas_open_as_one_model(fx: &Fixture) -> Outcome {
    let first = State::mixed();
    let mut second = next_of(&first);
    second.0.remove("eight");
    second.0.insert("ids".into(), Values::new(Dtype::I32, &[5]));
    second.0.insert("added".into(), Values::new(Dtype::F16, &[9000]));
    let (third, served) = (second.stepped(3), Served::new()?);
    let deltas =
        [saved(fx, &between(&fx.gpu, &first, &second)?)?, served.url(Protocol::S3, "d").into()];
    let last = between(&fx.gpu, &second, &third)?;
    last.save(&deltas[1])?;
    let open = |base: &Path, deltas: &[PathBuf]| {
        Model::open_with(base, &deltas.iter().fold(OpenOptions::new(), OpenOptions::delta))
    };
    assert_invalid!(Model::open(&deltas[0]), "it is a delta");

    let (live, base) = (first.on(&fx.gpu)?, fx.path());
    with_cpus_and_kernels(fx, || {
        let shards = || Target::shards(&base, 300_000);
        for target in [shards(), shards().packed(true)] {
            live.checkpoint()?.save_to(&target)?;
            let model = open(&base, &deltas)?;
            assert_eq!(model.version(), Some(last.result()));
            State::loaded(&model, &fx.gpu)?.assert_is(&third);
            for way in WAYS {
                let (buffer, mut plan) = (fx.buffer(700 * 6)?, LoadPlan::new(&model, &fx.gpu));
                plan.read(model.get("w").unwrap().narrow(1, 5..8)?, &buffer)?;
                run_on(&fx.stream, plan, way)?;
                assert_same(
                    &buffer.to_vec()?,
                    &box_of(&third.0["w"].bytes, &[700, 1202], &[0..700, 10..16]),
                );
            }
            assert_fails!(open(&base, &deltas[1..]), Error::WrongBase(_));
        }
        // With no checksums, only a load can tell that the base is another.
        live.checkpoint()?.save_to(&shards().checksums(false))?;
        State::loaded(&open(&base, &deltas)?, &fx.gpu)?.assert_is(&third);
        first.stepped(9).on(&fx.gpu)?.checkpoint()?.save_to(&shards().checksums(false))?;
        assert_fails!(open(&base, &deltas)?.load(&fx.gpu), Error::Checksum { .. });
        Ok(())
    })
}

pub fn a_tracker_gives_each_steps_delta_from_either_memory(fx: &Fixture) -> Outcome {
    with_cpus_and_kernels(fx, || {
        for mut tracker in [Tracker::new(&fx.gpu), Tracker::pinned(&fx.gpu)] {
            let mut state = State::mixed();
            let served = state.on(&fx.gpu)?;
            assert!(tracker.update(&served.checkpoint()?)?.is_none());
            for seed in 1..3 {
                state = state.stepped(seed);
                let delta = tracker.update(&state.on(&fx.gpu)?.checkpoint()?)?.unwrap();
                assert!(delta.bytes() < state.bytes() / 50);
                delta.apply(&mut served.weights()?)?;
                served.now()?.assert_is(&state);
            }
        }
        Ok(())
    })
}

pub fn any_flipped_bit_is_noticed_before_anything_changes(fx: &Fixture) -> Outcome {
    let old = State::mixed();
    let delta = between(&fx.gpu, &old, &old.stepped(1))?;
    let (path, mut random) = (saved(fx, &delta)?, Random(5));
    for _ in 0..fuzz_cases() {
        let (offset, bit) = (random.below(delta.bytes()) as u64, random.below(8));
        flip(&path, offset, bit)?;
        assert_fails!(Delta::open(&path, &fx.gpu), Error::Invalid { .. });
        flip(&path, offset, bit)?;
    }
    Ok(())
}

/// `HIPFILE_FUZZ_CASES` makes this a longer run of fuzzing.
pub fn a_forged_delta_stays_inside_its_tensor_and_passes_for_no_other(fx: &Fixture) -> Outcome {
    const COUNT: usize = 20_001;
    let old = State::of([("w", Values::new(Dtype::BF16, &[COUNT]))]);
    let new = old.stepped(1);
    let (whole, path) = (fs::read(saved(fx, &between(&fx.gpu, &old, &new)?)?)?, fx.path());
    let tile = (56 + u64::from_le_bytes(whole[16..24].try_into()?) as usize).next_multiple_of(16);
    let guarded =
        |state: &State| [&[UNTOUCHED; 64], &state.0["w"].bytes[..], &[UNTOUCHED; 64]].concat();
    load_kernels(&fx.gpu);
    let (mut random, buffer) = (Random(8), fx.buffer(guarded(&old).len())?);
    for case in 0..fuzz_cases() {
        let mut bytes = whole.clone();
        let reach = [4, 24, whole.len() - tile][case % 3];
        for _ in 0..1 << random.below(6) {
            bytes[tile + random.below(reach)] = [0, 0xff, random.below(256) as u8][random.below(3)];
        }
        reseal(&mut bytes);
        fs::write(&path, bytes)?;
        buffer.upload(&guarded(&old))?;
        let mut weights = Weights::new(&fx.gpu);
        weights.add("w", Dtype::BF16, &[COUNT], buffer.slice(64..64 + 2 * COUNT)?)?;
        let applied = Delta::open(&path, &fx.gpu)?.apply(&mut weights);
        let found = buffer.to_vec()?;
        assert_eq!([&found[..64], &found[64 + 2 * COUNT..]], [[UNTOUCHED; 64]; 2]);
        assert_eq!(applied.is_ok(), found == guarded(&new));
        assert_eq!(applied.is_ok(), weights.version().is_some());
    }
    Ok(())
}
