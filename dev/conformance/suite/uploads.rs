//! Drafts of objects, and models and checkpoints on a server.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use hipfile::safetensors::{Checkpoint, Dtype, LoadOptions, Model, Rank, SnapshotPool, Target};
use hipfile::{Draft, Error, WriteBatch, remote};
use hipfile_test_server::{Fault, Request, Server};

use crate::support::served::{
    self, DENIED, FOR_EVER, PROTOCOLS, Protocol, SHORT_DEADLINE, Served, is_completion, is_part,
};
use crate::support::*;

const INDEX: &str = "model/model.safetensors.index.json";

pub fn an_upload_appears_whole_at_its_commit(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    for (way, len) in
        WAYS.into_iter().zip([16 * MIB, 8 * MIB + 1, 9 * MIB]).chain([(Way::Blocking, 3)])
    {
        served.put("data", b"old");
        served.server.clear_requests();
        let data = pattern(len, len);
        let buffer = fx.gpu.alloc_from(&data)?;
        let mut pinned = fx.gpu.alloc_pinned::<u8>(1)?;
        pinned.as_mut_slice()?[0] = data[len - 2];
        let draft = Draft::new(served.url(Protocol::S3, "data"))?;
        way.write(fx, draft.file(), buffer.slice(..len / 3)?, 0)?;
        let mut batch = WriteBatch::new(&fx.gpu);
        batch.write_at(draft.file(), buffer.slice(len - 1..)?, len as u64 - 1);
        batch.write_at(draft.file(), &pinned, len as u64 - 2);
        batch.write_at(draft.file(), buffer.slice(len / 3..len - 2)?, len as u64 / 3);
        batch.run()?.total()?;
        assert_eq!(draft.file().len()?, len as u64);
        assert_fails!(draft.file().read_at(&buffer, 0), Error::WriteOnly);
        assert_eq!(served.get("data").as_deref(), Some(&b"old"[..]));
        draft.commit()?;
        assert_same(&served.get("data").expect("it was committed"), &data);
        assert_eq!(served.server.requests().iter().any(is_part), len > 8 * MIB);
    }
    assert_eq!(served.server.unfinished_uploads(), 0);
    let on_the_web = Draft::new(served.url(Protocol::Web, "data"));
    assert_fails!(on_the_web, Error::Remote { .. }, "can only be read");
    Ok(())
}

pub fn each_request_of_an_upload_is_retried(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let upload = |data: &[u8]| -> Outcome {
        let draft = Draft::new(served.url(Protocol::S3, "data"))?;
        draft.file().write_all_at(fx.gpu.alloc_from(data)?, 0)?;
        draft.commit()?;
        assert_same(&served.get("data").expect("it was committed"), data);
        Ok(())
    };
    let faults = [Fault::CutAfter(0), Fault::Status { status: 503, code: "SlowDown" }];
    for (seed, fault) in faults.into_iter().enumerate() {
        for len in [9, 9 * MIB] {
            served.at_first(fault.clone());
            upload(&pattern(seed, len))?;
        }
    }
    Ok(())
}

pub fn a_failed_upload_is_aborted_and_leaves_the_old_object(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let buffer = fx.buffer(17 * MIB)?;
    let is_second_part: fn(&Request) -> bool = |request| request.query.contains("partNumber=2");
    for (picks, fault, deadline, words) in [
        (is_second_part, DENIED, FOR_EVER, "part 2"),
        (is_completion, DENIED, FOR_EVER, "status 403"),
        (is_second_part, Fault::StallAfter { bytes: 0, time: FOR_EVER }, SHORT_DEADLINE, "stalled"),
    ] {
        let served = Served::on(Server::start(), deadline)?;
        served.put("data", b"old");
        served.server.set_faults(move |request| picks(request).then(|| fault.clone()));
        let draft = Draft::new(served.url(Protocol::S3, "data"))?;
        let written = draft.file().write_all_at(&buffer, 0);
        assert_fails!(written.and(draft.commit()), Error::Remote { .. }, words);
        assert_eq!(served.get("data").as_deref(), Some(&b"old"[..]));
        assert_eq!(served.server.unfinished_uploads(), 0);
    }
    Ok(())
}

pub fn an_upload_with_a_gap_or_a_cancelled_write_never_appears(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let buffer = fx.buffer(9 * MIB)?;
    let begun = || -> Result<Draft> {
        let draft = Draft::new(served.url(Protocol::S3, "data"))?;
        draft.file().write_all_at(&buffer, 0)?;
        assert_eq!(served.server.unfinished_uploads(), 1);
        Ok(draft)
    };
    for offset in [0, 9 * MIB + 1] {
        let draft = begun()?;
        let misplaced = draft.file().write_at(buffer.slice(..8)?, offset as u64);
        assert_invalid!(misplaced, "in order");
        assert_invalid!(draft.commit());
    }

    let draft = begun()?;
    let gate = Gate::hold(&fx.stream)?;
    let write = draft.file().write_at_async(buffer.slice(..8)?, 9 * MIB as u64, &fx.stream)?;
    write.cancel();
    gate.open()?;
    assert_fails!(draft.commit(), Error::Cancelled);
    assert_fails!(fx.stream.synchronize(), Error::Cancelled);

    let draft = begun()?;
    let outliving = draft.file().clone();
    drop(draft);
    assert_invalid!(outliving.write_at(&buffer, 9 * MIB as u64), "dropped");
    assert_eq!((served.get("data"), served.server.unfinished_uploads()), (None, 0));
    Ok(())
}

type Tensors = BTreeMap<String, Vec<u8>>;

/// Matrices of 64 rows.
fn tensors(seed: usize, count: usize, len: usize) -> Tensors {
    (0..count).map(|index| (format!("{seed}.{index}"), pattern(seed + index, len))).collect()
}

fn checkpoint_of(fx: &Fixture, tensors: &Tensors) -> Result<Checkpoint<'static>> {
    let mut checkpoint = Checkpoint::new(&fx.gpu);
    for (index, (name, bytes)) in tensors.iter().enumerate() {
        let shape = [64, bytes.len() / 64];
        match index % 3 {
            0 => checkpoint.add_bytes(name, Dtype::U8, &shape, bytes)?,
            _ => checkpoint.add(name, Dtype::U8, &shape, fx.gpu.alloc_from(bytes)?)?,
        }
    }
    Ok(checkpoint)
}

fn load(fx: &Fixture, url: &str) -> Result<Tensors> {
    let loaded = Model::open(url)?.load(&fx.gpu)?;
    loaded.into_iter().map(|(name, tensor)| Ok((name, tensor.data().to_vec()?))).collect()
}

pub fn a_model_opens_from_a_file_an_index_or_a_prefix(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let expected = tensors(1, 7, 64 * KIB);
    let mut checkpoint = checkpoint_of(fx, &expected)?;
    // The header is longer than what the opening of an object brings.
    checkpoint.set_metadata("notes", "x".repeat(300 * KIB));
    checkpoint.save(served.url(Protocol::S3, "one/model.safetensors"))?;
    checkpoint.save(served.url(Protocol::S3, "no-ending"))?;
    checkpoint.save_to(&Target::shards(served.url(Protocol::S3, "model"), 128 << 10))?;
    let local = fx.path();
    checkpoint.save(&local)?;
    assert_eq!(served.get("no-ending"), Some(std::fs::read(local)?));
    for protocol in PROTOCOLS {
        for key in ["one/model.safetensors", "one", "no-ending", INDEX, "model", "model/"] {
            assert!(load(fx, &served.url(protocol, key))? == expected, "{key}");
        }
        for key in ["none", "none/", "none.safetensors", ""] {
            let error = Model::open(served.url(protocol, key)).unwrap_err();
            assert!(error.kind() == ErrorKind::NotFound || key.is_empty(), "{error}");
        }
    }

    // The query goes to each shard, and a bucket need not allow a listing.
    let is_denied = |request: &Request| {
        request.query != "token=1" && request.header("authorization").is_none()
            || request.query.contains("list-type")
    };
    served.server.set_faults(move |request| is_denied(request).then_some(DENIED));
    assert!(load(fx, &served.url(Protocol::Web, "model?token=1"))? == expected);
    assert!(load(fx, &served.url(Protocol::S3, "model"))? == expected);
    let error = Model::open(served.url(Protocol::Web, "model")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);

    served.behave();
    served.put("model/model.safetensors", b"stale");
    assert_invalid!(Model::open(served.url(Protocol::S3, "model")), "has both");
    Ok(())
}

pub fn an_index_cannot_name_a_shard_outside_its_prefix(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    checkpoint_of(fx, &tensors(2, 1, 64))?.save(served.url(Protocol::S3, "outside"))?;
    let by_url = PROTOCOLS.map(|protocol| served.url(protocol, "outside"));
    let by_path = format!("/{}", served.path("outside"));
    let names = [
        "../outside",
        "a/../../outside",
        "%2e%2e/outside",
        "..\\outside",
        &by_path,
        &by_url[0],
        &by_url[1],
    ];
    for (protocol, name) in pairs(PROTOCOLS, names) {
        served.put(INDEX, serde_json::json!({"weight_map": {"2.0": name}}).to_string().as_bytes());
        served.server.clear_requests();
        let error = Model::open(served.url(protocol, INDEX)).unwrap_err();
        // An escape or a backslash is just a part of a name, which no object has.
        let is_literal = name.contains(['%', '\\']);
        let expected = if is_literal { ErrorKind::NotFound } else { ErrorKind::InvalidData };
        assert_eq!(error.kind(), expected);
        assert!(
            served.server.requests().iter().all(|it| it.path.starts_with(&served.path("model/")))
        );
    }
    Ok(())
}

pub fn a_rank_fetches_little_more_than_its_share(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let whole = tensors(3, 8, 4 * MIB);
    let path = fx.path();
    checkpoint_of(fx, &whole)?.save(&path)?;
    served.put("model.safetensors", &std::fs::read(path)?);
    let model = Model::open(served.url(Protocol::S3, "model.safetensors"))?;
    let share = model.load_with(&fx.gpu, &LoadOptions::new().split(3, 8, |_| Some(0)))?;
    assert!(served.bytes_asked_for() <= 4 * MIB * 11 / 10);
    for (name, tensor) in share {
        assert_same(&tensor.data().to_vec()?, &whole[&name][3 * MIB / 2..2 * MIB]);
    }
    Ok(())
}

pub fn a_failed_save_to_a_prefix_leaves_the_old_checkpoint(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let url = served.url(Protocol::S3, "model");
    let target = Target::shards(&url, 64);
    let [old, new] = [tensors(4, 3, 64), tensors(5, 3, 64)];
    checkpoint_of(fx, &old)?.save_to(&target)?;
    let checkpoint = checkpoint_of(fx, &new)?;
    // A claim, three shards and the index are put, and each of those fails in turn.
    for failing in 0..5 {
        let puts = AtomicUsize::new(0);
        served.server.set_faults(move |request| {
            let fails = request.method == "PUT" && puts.fetch_add(1, SeqCst) == failing;
            fails.then_some(DENIED)
        });
        assert_fails!(checkpoint.save_to(&target), Error::Remote { .. }, "403");
        assert!(load(fx, &url)? == old);
    }

    // A reader that has the old index when the new one comes can finish.
    let hold = served.hold(|request| request.method == "GET" && request.path.contains("-g1-"));
    served.server.clear_requests();
    let read = std::thread::scope(|scope| {
        let reader = scope.spawn(|| load(fx, &url));
        eventually("it opens a shard", || {
            served.server.requests().iter().any(|it| it.path.contains("-g1-"))
        })?;
        checkpoint.save_to(&target)?;
        drop(hold);
        reader.join().expect("the reader does not panic")
    });
    assert!(read? == old && load(fx, &url)? == new);
    assert_eq!(served.server.keys().len(), 1 + 2 * 3);
    Ok(())
}

pub fn ranks_save_to_a_prefix_from_snapshots(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let url = served.url(Protocol::S3, "model");
    let shares = [tensors(6, 5, 256 * KIB), tensors(7, 5, 256 * KIB)];
    // The snapshot lies in both kinds of room, and the rest is written from the tensors.
    let pool = SnapshotPool::new(&fx.gpu, 200 * KIB, 300 * KIB)?;
    let ranks = [Rank::join(&url, 0, 2)?, Rank::join(&url, 1, 2)?];
    for (rank, share) in ranks.iter().zip(&shares) {
        assert_invalid!(rank.commit(9), "has not saved step 9");
        checkpoint_of(fx, share)?.save_async(&rank.target(9), &pool, &fx.stream)?.wait()?;
    }
    ranks[0].commit(9)?;
    assert!(load(fx, &url)? == shares.into_iter().flatten().collect());
    Ok(())
}

pub fn rival_saves_to_a_prefix_leave_one_whole_checkpoint(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let [old, slow, quick] = [8, 9, 10].map(|seed| tensors(seed, 2, 64));
    // The slow save is held before each of its requests in turn, while the whole of the other runs.
    for held_at in 0.. {
        let served = Served::new()?;
        let url = served.url(Protocol::S3, "model");
        checkpoint_of(fx, &old)?.save_to(&Target::shards(&url, 64))?;
        // One process would make its saves to one URL take turns, so this one has another.
        let alias = url.replace("s3://", "s3a://");
        let bucket = alias.trim_end_matches("/model");
        served::register_as(bucket, "rival", &served.server.url(), FOR_EVER)?;
        let rival_requests = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&rival_requests);
        let hold = served.hold(move |request| {
            let is_rivals = request.header("authorization").is_some_and(|it| it.contains("rival"));
            is_rivals && count.fetch_add(1, SeqCst) >= held_at
        });
        let checkpoint = checkpoint_of(fx, &slow)?;
        let (slow_result, was_held) = std::thread::scope(|scope| {
            let saver = scope.spawn(|| checkpoint.save_to(&Target::shards(&alias, 64)));
            let is_held = || rival_requests.load(SeqCst) > held_at;
            eventually("it is held or has ended", || is_held() || saver.is_finished())?;
            let was_held = is_held();
            checkpoint_of(fx, &quick)?.save_to(&Target::shards(&url, 64))?;
            drop(hold);
            anyhow::Ok((saver.join().expect("the saver does not panic"), was_held))
        })?;
        let found = load(fx, &url)?;
        assert!(found == quick || (found == slow && slow_result.is_ok()), "held at {held_at}");
        if slow_result.is_err() {
            assert_invalid!(slow_result, "another process");
        }
        if !was_held {
            ensure!(held_at > 8, "a save made only {held_at} requests");
            break;
        }
    }
    Ok(())
}

pub fn a_store_with_no_conditions_takes_a_save_too(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let url = served.url(Protocol::S3, "model");
    for (seed, status) in [(11, 501), (12, 400)] {
        served.server.set_faults(move |request| {
            let has_condition =
                request.header("if-match").or(request.header("if-none-match")).is_some();
            (request.method == "PUT" && has_condition).then_some(Fault::Status { status, code: "" })
        });
        let saved = tensors(seed, 2, 64);
        checkpoint_of(fx, &saved)?.save_to(&Target::shards(&url, 64))?;
        assert!(load(fx, &url)? == saved);
    }
    Ok(())
}

pub fn only_one_of_many_creates_an_object(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let url = &served.url(Protocol::S3, "claim");
    let results: Vec<_> = std::thread::scope(|scope| {
        let start = |byte| scope.spawn(move || remote::create_new(url, &[byte]).map(|()| byte));
        let threads: Vec<_> = (0..8).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let winners: Vec<u8> = results.iter().flatten().copied().collect();
    assert_eq!(served.get("claim"), Some(winners));
    for error in results.into_iter().filter_map(Result::err) {
        assert_eq!(error.kind(), ErrorKind::AlreadyExists);
        assert!(error.to_string().contains("claim"), "{error}");
    }
    Ok(())
}

pub fn a_create_knows_its_own_object_and_outlasts_a_conflict(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let url = served.url(Protocol::S3, "claim");
    served.at_first(Fault::Status { status: 409, code: "ConditionalRequestConflict" });
    remote::create_new(&url, b"ours")?;
    served.behave();
    // This is what a second attempt meets when the answer to the first was lost.
    remote::create_new(&url, b"ours")?;
    for other in [&b""[..], b"our", b"ours too"] {
        assert_eq!(remote::create_new(&url, other).unwrap_err().kind(), ErrorKind::AlreadyExists);
    }
    assert_eq!(served.get("claim"), Some(b"ours".into()));
    let requests = served.server.requests();
    let mut writes = requests.iter().filter(|request| request.method == "PUT");
    assert!(writes.all(|request| request.header("if-none-match").is_some()));
    Ok(())
}
