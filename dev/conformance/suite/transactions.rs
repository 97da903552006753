//! What a save of shards promises about kills, forks, waits and readers, on a disk and on a prefix.
#![allow(unsafe_code)]

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use hipfile::Error;
use hipfile::internals::{Layout, Names, Transaction, directory};
use hipfile::safetensors::{Checkpoint, Dtype, Model, SnapshotPool, Target};
use hipfile_test_server::Fault;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::served::{FOR_EVER, Protocol, Served};
use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";

/// Two tensors, each of whose bytes is `step`.
fn checkpoint(fx: &Fixture, step: u8, len: usize) -> Result<Checkpoint<'static>> {
    let mut checkpoint = Checkpoint::new(&fx.gpu);
    for name in ["a", "b"] {
        checkpoint.add_bytes(name, Dtype::U8, &[len], &vec![step; len])?;
    }
    Ok(checkpoint)
}

fn steps(fx: &Fixture, model: &Model) -> Result<Vec<u8>> {
    model.load(&fx.gpu)?.values().map(|tensor| Ok(tensor.data().to_vec()?[0])).collect()
}

pub fn a_killed_writers_space_is_free_although_its_fork_lives(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    if let Some(folder) = role() {
        fs::remove_dir(fx.folder())?;
        let names = [1, 2].map(|number| format!("model-g1-0000{number}-of-00002.safetensors"));
        let layout = Layout::of_record(INDEX).unwrap();
        let files = names.clone().into();
        let place = directory(folder.as_ref())?;
        let (mut transaction, _) =
            Transaction::begin_copy(place, layout, &files, Names::new(), false)?;
        transaction.add(&names[0], 0o600)?.open(0)?.commit()?;
        let _unfinished = transaction.add(&names[1], 0o600)?.open(0)?;
        // SAFETY: the fork only prints and sleeps, and no other thread prints.
        if unsafe { libc::fork() } == 0 {
            println!("{}", std::process::id());
        }
        std::thread::sleep(Duration::from_secs(300));
    }
    let folder = fx.path();
    let mut writer = fx.child(folder.to_str().unwrap())?.stdout(Stdio::piped()).spawn()?;
    let fork = BufReader::new(writer.stdout.take().unwrap()).lines().next().unwrap()?;
    kill(writer)?;
    let open = fs::read_dir(format!("/proc/{fork}/fd"))?.flat_map(|fd| fs::read_link(fd?.path()));
    let held: Vec<_> = open.filter(|path| path.starts_with(&folder)).collect();
    kill_process(Pid::from_raw(fork.parse()?).unwrap(), Signal::KILL)?;
    assert!(held.is_empty(), "{held:?}");

    // This save fails at its first shard, so whatever is gone went before it wrote.
    let mut failing = Checkpoint::new(&fx.gpu);
    failing.add("a", Dtype::U8, &[9], fx.other_device(|_| {})?.alloc::<u8>(9)?)?;
    assert!(fs::read_dir(&folder)?.count() >= 2);
    let target = Target::shards(&folder, 1).checksums(false);
    assert_fails!(failing.save_to(&target), Error::DeviceMismatch(_));
    assert_eq!(fs::read_dir(&folder)?.count(), 0);
    Ok(())
}

pub fn any_wait_of_a_save_can_be_cancelled_and_a_queued_one_has_no_thread(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    run_alone(fx)?;
    let pool = SnapshotPool::new(&fx.gpu, 0, 0)?;
    let save = |target: &Target, len| {
        anyhow::Ok(checkpoint(fx, 2, len)?.save_async(target, &pool, &fx.stream)?)
    };
    let folder = fx.path();
    let target = Target::shards(&folder, 1);
    checkpoint(fx, 1, 9)?.save_to(&target)?;
    let lock = fs::File::open(&folder)?;
    lock.lock()?;
    let threads = count_own("task");
    let queued: Vec<_> = (0..100).map(|_| save(&target, 9)).collect::<Result<_>>()?;
    assert!(count_own("task") < threads + 10);
    // The first waits for the lock, and the others for the first.
    for waiting in queued.into_iter().rev() {
        waiting.cancel();
        assert_fails!(waiting.wait(), Error::Cancelled);
    }
    assert_eq!(steps(fx, &Model::open(&folder)?)?, [1, 1]);

    let served = Served::new()?;
    served.always(Fault::StallAfter { bytes: 0, time: FOR_EVER });
    let url = served.url(Protocol::S3, "model");
    let targets =
        [(Target::shards(&url, 1), 9), (Target::file(&url), 9), (Target::file(&url), 9 * MIB)];
    for (target, len) in targets {
        served.server.clear_requests();
        let waiting = save(&target, len)?;
        eventually("it has asked the server", || !served.server.requests().is_empty())?;
        waiting.cancel();
        assert_fails!(waiting.wait(), Error::Cancelled);
    }
    Ok(())
}

pub fn replaced_shards_outlive_the_commit_on_a_prefix(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let url = served.url(Protocol::S3, "model");
    let save = |step| anyhow::Ok(checkpoint(fx, step, MIB)?.save_to(&Target::shards(&url, 1))?);
    save(1)?;
    let reader = Model::open(&url)?;
    // A killed save has left this, and it has no readers.
    served.put("model/model-g2-00001-of-00002.safetensors", b"left");
    save(2)?;
    save(3)?;
    assert_eq!(steps(fx, &reader)?, [1, 1]);
    assert_eq!(served.server.keys().len(), 1 + 3 * 2);

    let key = format!("model/{INDEX}");
    let mut index: Value = serde_json::from_slice(&served.get(&key).unwrap())?;
    index["expires"].as_object_mut().unwrap().values_mut().for_each(|time| *time = json!(1));
    served.put(&key, index.to_string().as_bytes());
    save(4)?;
    assert_eq!(served.server.keys().len(), 1 + 2 * 2);
    assert_eq!(steps(fx, &Model::open(&url)?)?, [4, 4]);

    served.server.delete(&served.path("model/model-g5-00002-of-00002.safetensors"));
    assert_fails!(Model::open(&url), Error::Remote { .. }, "00002-of-00002");
    Ok(())
}

pub fn an_index_that_would_not_load_is_refused(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let mut verbose = Checkpoint::new(&fx.gpu);
    for letter in ["a", "b", "c"] {
        // JSON takes six bytes for each of these.
        verbose.add_bytes("\x01".repeat(6_000_000) + letter, Dtype::U8, &[1], &[2])?;
    }
    let served = Served::new()?;
    for place in [fx.path(), served.url(Protocol::S3, "model").into()] {
        let target = Target::shards(&place, 1);
        checkpoint(fx, 1, 9)?.save_to(&target)?;
        assert_invalid!(verbose.save_to(&target), "past the limit");
        assert_eq!(steps(fx, &Model::open(&place)?)?, [1, 1]);
    }
    Ok(())
}
