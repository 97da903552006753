//! Asynchronous and sharded checkpoints.
#![allow(unsafe_code)]

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use hipfile::safetensors::{Checkpoint, Dtype, Model, Rank, SnapshotPool, Target};
use hipfile::{DeviceBuffer, Error};

use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";
const SIZES: [usize; 5] = [300_001, 0, 7, 200_000, 500_003];
const TOTAL: usize = 1_000_011;

/// Device tensors, whose bytes follow from a step.
struct State(Vec<DeviceBuffer<u8>>);

fn bytes_at(step: usize, tensor: usize) -> Vec<u8> {
    pattern(step * SIZES.len() + tensor, SIZES[tensor])
}

impl State {
    fn at(fx: &Fixture, step: usize) -> hipfile::Result<Self> {
        let tensors = (0..SIZES.len()).map(|tensor| fx.gpu.alloc_from(&bytes_at(step, tensor)));
        tensors.collect::<Result<_, _>>().map(Self)
    }

    /// The tensors that are rank `rank`'s of `count`.
    fn share(&self, rank: usize, count: usize) -> hipfile::Result<Checkpoint<'_>> {
        let mut checkpoint = Checkpoint::new(&self.0[0].device());
        for (index, tensor) in self.0.iter().enumerate().skip(rank).step_by(count) {
            checkpoint.add(format!("t{index}"), Dtype::U8, &[tensor.len()], tensor)?;
        }
        Ok(checkpoint)
    }

    fn checkpoint(&self) -> hipfile::Result<Checkpoint<'_>> {
        self.share(0, 1)
    }
}

fn saved_bytes(model: &Model, name: &str) -> anyhow::Result<Vec<u8>> {
    let info = model.get(name).expect("the tensor was saved");
    let file = fs::read(info.path())?;
    Ok(::safetensors::SafeTensors::deserialize(&file)?.tensor(name)?.data().to_vec())
}

fn assert_step(path: &Path, step: usize) -> Outcome {
    let model = Model::open(path)?;
    for tensor in 0..SIZES.len() {
        assert_same(&saved_bytes(&model, &format!("t{tensor}"))?, &bytes_at(step, tensor));
    }
    Ok(())
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// What a folder with one checkpoint and nothing else has.
fn checkpoint_names(generation: u64, count: usize) -> Vec<String> {
    let name = |number| format!("model-g{generation}-{number:05}-of-{count:05}.safetensors");
    (1..=count).map(name).chain([INDEX.into()]).collect()
}

/// A pool that has been used. A driver may wait for every stream when it first loads what a call needs.
fn warm_pool(fx: &Fixture, device: usize, pinned: usize) -> anyhow::Result<SnapshotPool> {
    let pool = SnapshotPool::new(&fx.gpu, device, pinned)?;
    let target = Target::file(fx.path());
    State::at(fx, 0)?.checkpoint()?.save_async(&target, &pool, &fx.stream)?.wait()?;
    Ok(pool)
}

pub fn a_snapshot_is_of_its_point_on_the_stream_with_any_room(fx: &Fixture) -> Outcome {
    let source = State::at(fx, 1)?;
    let rooms = [(TOTAL, 0), (0, TOTAL), (400_000, 2 * TOTAL), (100_001, 250_000), (1, 1), (0, 0)];
    for (device, pinned) in rooms {
        let pool = SnapshotPool::new(&fx.gpu, device, pinned)?;
        let [file, folder] = [fx.path(), fx.path()];
        for (target, path) in
            [(Target::file(&file), &file), (Target::shards(&folder, 310_000), &folder)]
        {
            let state = State::at(fx, 0)?;
            let gate = Gate::hold(&fx.stream)?;
            gate.open_soon();
            for (tensor, from) in state.0.iter().zip(&source.0) {
                tensor.copy_from_async(from, &fx.stream)?;
            }
            let durable = state.checkpoint()?.save_async(&target, &pool, &fx.stream)?;
            state.0.iter().try_for_each(|tensor| tensor.fill_async(0, &fx.stream))?;
            pollster::block_on(durable)?;
            assert_step(path, 1)?;
        }
    }
    Ok(())
}

pub fn a_save_with_room_waits_for_neither_its_stream_nor_its_folder(fx: &Fixture) -> Outcome {
    for (device, pinned) in [(TOTAL, 0), (0, TOTAL), (TOTAL - 5000, 5000)] {
        let pool = warm_pool(fx, device, pinned)?;
        let state = State::at(fx, 1)?;
        let mut checkpoint = state.checkpoint()?;
        checkpoint.add_bytes("rng", Dtype::U8, &[3], b"abc")?;
        checkpoint.add("count", Dtype::U8, &[4], fx.gpu.alloc_host::<u8>(4)?)?;
        let folder = fx.path();
        fs::create_dir(&folder)?;
        let lock = fs::File::open(&folder)?;
        lock.lock()?;

        let gate = Gate::hold(&fx.stream)?;
        let durable =
            checkpoint.save_async(&Target::shards(&folder, 310_000), &pool, &fx.stream)?;
        gate.open()?;
        state.0.iter().try_for_each(|tensor| tensor.fill_async(0, &fx.stream))?;
        fx.stream.synchronize()?;
        assert!(!durable.is_finished() && names_in(&folder).is_empty());
        lock.unlock()?;
        durable.wait()?;
        assert_step(&folder, 1)?;
        assert_eq!(saved_bytes(&Model::open(&folder)?, "rng")?, b"abc");
    }
    Ok(())
}

pub fn borrowed_host_tensors_are_free_once_the_call_returns(fx: &Fixture) -> Outcome {
    // SAFETY: the fixture keeps its stream for longer than this case runs.
    let stream = unsafe { fx.gpu.borrow_stream(fx.stream.as_raw()) }?;
    for pinned in [0, 400_000, 2 * TOTAL] {
        let pool = SnapshotPool::new(&fx.gpu, 100_000, pinned)?;
        let state = State::at(fx, 1)?;
        let mut checkpoint = state.share(0, 2)?;
        let mut tensors = [(1, bytes_at(1, 1)), (3, bytes_at(1, 3)), (9, vec![9; 100])];
        for (index, bytes) in &mut tensors {
            // SAFETY: the bytes are left alone until the save's call has returned.
            let borrowed = unsafe { fx.gpu.borrow_host_buffer(bytes.as_mut_ptr(), bytes.len()) }?;
            checkpoint.add(format!("t{index}"), Dtype::U8, &[bytes.len()], borrowed)?;
        }
        let path = fx.path();
        Gate::hold(&stream)?.open_soon();
        let durable = checkpoint.save_async(&Target::file(&path), &pool, &stream)?;
        tensors.iter_mut().for_each(|(_, bytes)| bytes.fill(0));
        durable.wait()?;
        assert_step(&path, 1)?;
        assert_eq!(saved_bytes(&Model::open(&path)?, "t9")?, [9; 100]);
    }
    Ok(())
}

pub fn a_host_tensor_may_be_filled_while_its_snapshot_is_taken(fx: &Fixture) -> Outcome {
    let pool = SnapshotPool::new(&fx.gpu, 0, MIB)?;
    for len in [100, MIB] {
        let (ones, path) = (fx.gpu.alloc_from(&vec![1u8; len])?, fx.path());
        let mut host = fx.gpu.alloc_pinned::<u8>(len)?;
        let shared = host.slice_mut(..)?;
        let mut checkpoint = Checkpoint::new(&fx.gpu);
        checkpoint.add("raced", Dtype::U8, &[len], shared)?;
        std::thread::scope(|scope| {
            scope.spawn(|| (0..20).for_each(|_| ones.copy_to(shared).unwrap()));
            checkpoint.save_async(&Target::file(&path), &pool, &fx.stream)?.wait()
        })?;
        let saved = saved_bytes(&Model::open(&path)?, "raced")?;
        assert!(saved.len() == len && saved.iter().all(|byte| *byte <= 1));
    }
    Ok(())
}

pub fn a_second_save_takes_what_room_is_left_or_waits(fx: &Fixture) -> Outcome {
    let pool = warm_pool(fx, TOTAL + TOTAL / 2, TOTAL)?;
    let states = [State::at(fx, 0)?, State::at(fx, 1)?, State::at(fx, 2)?];
    let paths = [fx.path(), fx.path(), fx.path()];
    let stream = &fx.stream;
    let save = |step: usize| {
        states[step].checkpoint()?.save_async(&Target::file(&paths[step]), &pool, stream)
    };
    let gate = Gate::hold(stream)?;
    let first_two = [save(0)?, save(1)?];
    let third = std::thread::scope(|scope| {
        let third = scope.spawn(|| save(2));
        std::thread::sleep(Duration::from_millis(30));
        assert!(!third.is_finished(), "the pool has no room for it");
        gate.open().map(|()| third.join().unwrap())
    })??;
    first_two.into_iter().chain([third]).try_for_each(hipfile::Completion::wait)?;
    paths.iter().enumerate().try_for_each(|(step, path)| assert_step(path, step))
}

pub fn saves_to_one_target_land_in_order(fx: &Fixture) -> Outcome {
    let pool = warm_pool(fx, 3 * TOTAL, 0)?;
    let states = [State::at(fx, 0)?, State::at(fx, 1)?, State::at(fx, 2)?];
    let link = fx.path();
    std::os::unix::fs::symlink(fx.folder(), &link)?;
    let path = fx.folder().join("latest");
    let other_stream = fx.gpu.stream()?;
    let gate = Gate::hold(&fx.stream)?;
    let first = states[0].checkpoint()?.save_async(&Target::file(&path), &pool, &fx.stream)?;
    let alias = Target::file(link.join("latest"));
    let second = states[1].checkpoint()?.save_async(&alias, &pool, &other_stream)?;
    assert!(second.wait_timeout(Duration::from_millis(100)).is_none());
    gate.open()?;
    second.wait()?;
    first.wait()?;
    assert_step(&path, 1)?;

    Gate::hold(&fx.stream)?.open_soon();
    let earlier = states[0].checkpoint()?.save_async(&alias, &pool, &fx.stream)?;
    states[2].checkpoint()?.save(&path)?;
    earlier.wait()?;
    assert_step(&path, 2)
}

pub fn a_save_behind_a_failed_read_leaves_the_old_file(fx: &Fixture) -> Outcome {
    let (bad, _) = fx.file_on(SlowDisk::failing_at(0, libc::EIO), &bytes_at(1, 0))?;
    for (room, in_place) in [(TOTAL, false), (0, false), (TOTAL, true)] {
        let pool = SnapshotPool::new(&fx.gpu, room, 0)?;
        let path = fx.path_with(b"old")?;
        let target = Target::file(&path).in_place(in_place);
        let state = State::at(fx, 1)?;
        drop(bad.read_exact_at_async(&state.0[0], 0, &fx.stream)?);
        let durable = state.checkpoint()?.save_async(&target, &pool, &fx.stream)?;
        assert_fails!(fx.stream.synchronize(), Error::Os { .. });
        assert_fails!(durable.wait(), Error::Poisoned(_), "save");
        assert_eq!(fs::read(&path)?, b"old");

        State::at(fx, 2)?.checkpoint()?.save_async(&target, &pool, &fx.stream)?.wait()?;
        assert_step(&path, 2)?;
    }
    Ok(())
}

pub fn a_cancelled_save_leaves_the_old_file(fx: &Fixture) -> Outcome {
    let pool = warm_pool(fx, 0, TOTAL)?;
    let path = fx.path_with(b"old")?;
    let state = State::at(fx, 1)?;
    let gate = Gate::hold(&fx.stream)?;
    let durable = state.checkpoint()?.save_async(&Target::file(&path), &pool, &fx.stream)?;
    durable.cancel();
    assert!(durable.wait_timeout(Duration::from_millis(30)).is_none(), "its copies are queued");
    gate.open()?;
    assert_fails!(durable.wait(), Error::Cancelled);
    assert_eq!(fs::read(&path)?, b"old");
    Ok(())
}

pub fn a_failed_save_that_nobody_waits_for_is_reported(fx: &Fixture) -> Outcome {
    let target = Target::file(fx.path().join("in-a-missing-folder"));
    for room in [TOTAL, 0] {
        let pool = SnapshotPool::new(&fx.gpu, room, 0)?;
        drop(State::at(fx, 1)?.checkpoint()?.save_async(&target, &pool, &fx.stream)?);
        assert_fails!(fx.gpu.synchronize(), Error::Os { .. }, "in-a-missing-folder");
        fx.gpu.synchronize()?;
    }
    let foreign = SnapshotPool::new(&fx.other_device(|_| {})?, 0, 0)?;
    let refused = Checkpoint::new(&fx.gpu).save_async(&target, &foreign, &fx.stream);
    assert_fails!(refused, Error::DeviceMismatch(_));
    Ok(())
}

pub fn equal_input_gives_an_equal_file(fx: &Fixture) -> Outcome {
    let pool = SnapshotPool::new(&fx.gpu, 1000, 1000)?;
    let state = State::at(fx, 1)?;
    let build = |keys: [usize; 6]| {
        let mut checkpoint = state.checkpoint()?;
        for key in keys {
            checkpoint.set_metadata(format!("key \"{key}\""), key.to_string());
            checkpoint.add_bytes(format!("plain{key}"), Dtype::F32, &[1], &[key as u8; 4])?;
        }
        anyhow::Ok(checkpoint)
    };
    let paths = [fx.path(), fx.path()];
    build([0, 1, 2, 3, 4, 5])?.save(&paths[0])?;
    build([5, 3, 1, 0, 2, 4])?.save_async(&Target::file(&paths[1]), &pool, &fx.stream)?.wait()?;
    assert_same(&fs::read(&paths[0])?, &fs::read(&paths[1])?);
    assert_eq!(saved_bytes(&Model::open(&paths[0])?, "plain4")?, [4; 4]);
    Ok(())
}

pub fn shards_keep_to_their_limit_and_replace_the_old_checkpoint(fx: &Fixture) -> Outcome {
    let folder = fx.path().join("nested");
    State::at(fx, 1)?.checkpoint()?.save_to(&Target::shards(&folder, 300_008))?;
    assert_eq!(names_in(&folder), checkpoint_names(1, 3));
    let index: serde_json::Value = serde_json::from_slice(&fs::read(folder.join(INDEX))?)?;
    assert_eq!(index["metadata"]["total_size"], TOTAL);
    for (tensor, shard) in [0, 0, 0, 1, 2].into_iter().enumerate() {
        assert_eq!(index["weight_map"][format!("t{tensor}")], checkpoint_names(1, 3)[shard]);
    }
    let reader = Model::open(&folder)?;

    State::at(fx, 2)?.checkpoint()?.save_to(&Target::shards(&folder, 600_000))?;
    assert_eq!(names_in(&folder), checkpoint_names(2, 2));
    assert_same(&reader.load(&fx.gpu)?["t4"].data().to_vec()?, &bytes_at(1, 4));
    assert_step(&folder, 2)
}

pub fn only_a_checkpoints_own_files_are_deleted(fx: &Fixture) -> Outcome {
    let folder = fx.folder().join("model");
    fs::create_dir(&folder)?;
    let outside = fx.folder().join("outside.safetensors");
    let kept = ["config.json", "optimizer.safetensors"];
    let doomed = [
        "model.safetensors",
        "model-g7-00001-of-00009.safetensors",
        ".model-g7-00002-of-00009.safetensors.writing",
    ];
    kept.iter().chain(&doomed).try_for_each(|name| fs::write(folder.join(name), "x"))?;
    fs::write(&outside, "x")?;
    fs::set_permissions(&outside, fs::Permissions::from_mode(0o600))?;
    std::os::unix::fs::symlink(&outside, folder.join("link.safetensors"))?;
    let map = r#"{"a":"link.safetensors","b":"../outside.safetensors","c":"config.json"}"#;
    fs::write(folder.join(INDEX), format!(r#"{{"weight_map":{map}}}"#))?;

    State::at(fx, 1)?.checkpoint()?.save_to(&Target::shards(&folder, u64::MAX))?;
    let mut expected = checkpoint_names(1, 1);
    let mode = folder.join(&expected[0]).metadata()?.permissions().mode();
    assert_eq!(mode & 0o777, 0o600, "a shard allows no more than the old ones");
    expected.extend(kept.map(String::from));
    expected.sort();
    assert_eq!(names_in(&folder), expected);
    assert_eq!(fs::read(outside)?, b"x");
    assert_step(&folder, 1)
}

pub fn a_failed_sharded_save_leaves_the_old_checkpoint(fx: &Fixture) -> Outcome {
    let folder = fx.path();
    let target = Target::shards(&folder, 300_008);
    let state = State::at(fx, 1)?;
    state.checkpoint()?.save_to(&target)?;
    let next = State::at(fx, 2)?;
    let mut checkpoint = next.checkpoint()?;
    checkpoint.add("the last", Dtype::U8, &[9], fx.other_device(|_| {})?.alloc::<u8>(9)?)?;
    assert_fails!(checkpoint.save_to(&target), Error::DeviceMismatch(_));
    assert_eq!(names_in(&folder), checkpoint_names(1, 3));
    assert_step(&folder, 1)
}

pub fn ranks_commit_together_or_not_at_all(fx: &Fixture) -> Outcome {
    let folder = fx.path();
    assert_invalid!(Rank::join(&folder, 2, 2), "not below");
    let ranks = [Rank::join(&folder, 0, 2)?, Rank::join(&folder, 1, 2)?];
    let pool = SnapshotPool::new(&fx.gpu, TOTAL, 0)?;
    let save = |rank: usize, step: usize| {
        let target = ranks[rank].target(step as u64);
        State::at(fx, step)?.share(rank, 2)?.save_async(&target, &pool, &fx.stream)?.wait()
    };
    save(0, 1)?;
    save(1, 1)?;
    // One rank runs ahead, and its shard outlives the commit of the step before.
    save(0, 2)?;
    ranks[1].commit(1)?;
    assert_invalid!(ranks[0].commit(2), "rank 1 of 2 has not saved step 2");
    assert_invalid!(save(1, 1), "1 is not above 1");
    assert_step(&folder, 1)?;

    State::at(fx, 2)?.checkpoint()?.save_to(&ranks[1].target(2))?;
    assert_invalid!(ranks[0].commit(2), "is in both");
    save(1, 2)?;
    ranks.iter().try_for_each(|rank| rank.commit(2))?;
    assert_invalid!(ranks[0].commit(1), "1 is not above 2");
    assert_eq!(names_in(&folder), checkpoint_names(2, 2));
    assert_step(&folder, 2)
}

pub fn a_shard_of_an_earlier_run_is_never_committed(fx: &Fixture) -> Outcome {
    if let Some(role) = role() {
        let (rank, folder) = role.split_once(' ').unwrap();
        let rank = rank.parse()?;
        let target = Rank::join(folder, rank, 2)?.target(5);
        return Ok(State::at(fx, 1)?.share(rank, 2)?.save_to(&target)?);
    }
    let folder = fx.path();
    let run_rank = |rank: usize| passes(&mut fx.child(&format!("{rank} {}", folder.display()))?);
    run_rank(1)?;

    let ranks = [Rank::join(&folder, 0, 2)?, Rank::join(&folder, 1, 2)?];
    State::at(fx, 2)?.share(0, 2)?.save_to(&ranks[0].target(5))?;
    assert_invalid!(ranks[0].commit(5), "rank 1 of 2");
    assert!(Model::open(&folder).is_err(), "one rank's shard is no model");

    (0..2).try_for_each(run_rank)?;
    ranks[0].commit(5)?;
    Rank::join(&folder, 0, 2)?;
    assert_step(&folder, 1)
}

pub fn a_killed_sharded_save_leaves_one_whole_checkpoint(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    if let Some(folder) = role() {
        fs::remove_dir(fx.folder())?;
        let states = [State::at(fx, 0)?, State::at(fx, 1)?];
        for (step, state) in states.iter().enumerate().cycle() {
            let mut checkpoint = state.checkpoint()?;
            checkpoint.set_metadata("step", step.to_string());
            checkpoint.save_to(&Target::shards(&folder, 1))?;
        }
    }
    let folder = fx.path();
    for delay in [0, 1, 2, 3, 5, 8, 13, 21, 34] {
        let before = fs::read(folder.join(INDEX)).ok();
        let child = fx.child(folder.to_str().unwrap())?.spawn()?;
        let saved = eventually("it has saved", || fs::read(folder.join(INDEX)).ok() != before);
        std::thread::sleep(Duration::from_millis(delay));
        kill(child)?;
        saved?;
        assert_step(&folder, Model::open(&folder)?.metadata()["step"].parse()?)?;
    }
    State::at(fx, 2)?.checkpoint()?.save_to(&Target::shards(&folder, u64::MAX))?;
    assert_eq!(names_in(&folder).len(), 2, "{:?}", names_in(&folder));
    Ok(())
}

pub fn a_reader_sees_one_checkpoint_while_it_is_replaced(fx: &Fixture) -> Outcome {
    let folder = fx.path();
    let states = [State::at(fx, 0)?, State::at(fx, 1)?];
    let save = |round: usize| {
        let mut checkpoint = states[round % 2].checkpoint()?;
        checkpoint.set_metadata("step", (round % 2).to_string());
        checkpoint.save_to(&Target::shards(&folder, 1))
    };
    let read = || {
        let model = Model::open(&folder)?;
        let step = model.metadata()["step"].parse()?;
        let tensors = model.load(&fx.gpu)?;
        for tensor in 0..SIZES.len() {
            assert_same(&tensors[&format!("t{tensor}")].data().to_vec()?, &bytes_at(step, tensor));
        }
        anyhow::Ok(())
    };
    save(0)?;
    std::thread::scope(|scope| {
        let saver = scope.spawn(|| (1..20).try_for_each(save));
        while !saver.is_finished() {
            read()?;
        }
        saver.join().unwrap()?;
        read()
    })
}

pub fn checkpoints_can_be_written_in_place(fx: &Fixture) -> Outcome {
    let pool = SnapshotPool::new(&fx.gpu, 100_000, 100_000)?;
    let [file, folder] = [fx.path(), fx.path()];
    for (target, path) in [
        (Target::file(&file), file.clone()),
        (Target::shards(&folder, 400_000), folder.join(INDEX)),
    ] {
        let target = target.in_place(true);
        State::at(fx, 1)?.checkpoint()?.save_to(&target)?;
        let old = fs::File::open(&path)?;
        State::at(fx, 2)?.checkpoint()?.save_async(&target, &pool, &fx.stream)?.wait()?;
        assert_eq!(old.metadata()?.ino(), path.metadata()?.ino());
        assert_step(&path, 2)?;
    }
    Ok(())
}
