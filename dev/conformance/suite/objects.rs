//! Reads of objects on a server that behaves.

use std::fs;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hipfile::remote::object_store::memory::InMemory;
use hipfile::remote::{self, Bucket};
use hipfile::{
    Backend, Direction, Draft, Error, Placement, Priority, ReadBatch, Reason, RegisteredFile,
    StreamTransfer, WriteBatch,
};
use hipfile_test_server::Fault;

use crate::support::served::{FOR_EVER, PROTOCOLS, Protocol, Served};
use crate::support::*;

pub fn any_range_arrives_in_every_way(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let data = pattern(1, 11 * MIB + 77);
    let ranges =
        [(0, data.len()), (1, 1), (MIB - 3, 2 * MIB + 5), (9 * MIB, 4 * MIB), (20 * MIB, 9)];
    for protocol in PROTOCOLS {
        let file = served.open(protocol, &data)?;
        assert_eq!(file.len()?, data.len() as u64);
        for (way, (offset, len)) in pairs(WAYS, ranges) {
            let mut expected = data[offset.min(data.len())..data.len().min(offset + len)].to_vec();
            let count = expected.len();
            expected.resize(len, UNTOUCHED);
            let buffer = fx.buffer(len)?;
            assert_eq!(way.read(fx, &file, &buffer, offset)?, count);
            assert_same(&buffer.to_vec()?, &expected);
            let mut pinned = fx.gpu.alloc_pinned::<u8>(len)?;
            pinned.as_mut_slice()?.fill(UNTOUCHED);
            assert_eq!(way.read(fx, &file, &mut pinned, offset)?, count);
            assert_same(pinned.as_slice()?, &expected);
        }
        let buffer = fx.buffer(9)?;
        assert_fails!(file.read_exact_at(&buffer, data.len() as u64 - 8), Error::UnexpectedEof);
        assert_fails!(file.write_at(&buffer, 0), Error::ReadOnly);
        let explanation = file.explain(Direction::Read, &buffer, 0)?;
        assert_eq!(explanation.chosen(), Some(Backend::Staged));
        assert!(explanation.to_string().contains(&Reason::Remote.to_string()), "{explanation}");
        assert_eq!(rustix::io::pread(file.as_fd(), &mut [0], 0), Err(rustix::io::Errno::BADF));
        assert_eq!(served.open(protocol, &[])?.read_at(&buffer, 0)?, 0);
    }
    Ok(())
}

pub fn a_batch_mixes_objects_files_and_kinds_of_memory(fx: &Fixture) -> Outcome {
    let servers = [Served::new()?, Served::new()?];
    let contents = [pattern(1, 3 * MIB), pattern(2, 3 * MIB), pattern(3, 3 * MIB)];
    let files = [
        servers[0].open(Protocol::S3, &contents[0])?,
        fx.file_with(&contents[1])?.0,
        servers[1].open(Protocol::Web, &contents[2])?,
    ];
    let mut random = Random(16);
    for way in WAYS {
        let buffer = fx.buffer(8 * MIB)?;
        let mut pinned = fx.gpu.alloc_pinned::<u8>(MIB)?;
        let mut batch = ReadBatch::new(&fx.gpu);
        let mut expected = Vec::new();
        // The ranges overlap in their files, and some are the same.
        while expected.len() < 6 * MIB {
            let source = random.below(3);
            let longest = [9, 9 * KIB, 9 * KIB, 900 * KIB][random.below(4)];
            let len = 1 + random.below(longest);
            let offset = random.below(40) * 50_001;
            let to = buffer.slice(expected.len()..expected.len() + len)?;
            batch.read_exact_at(&files[source], to, offset as u64);
            expected.extend_from_slice(&contents[source][offset..offset + len]);
        }
        let columns = buffer.slice(expected.len()..expected.len() + 700 * 100)?;
        batch.read_strided_at(&files[0], columns, 5, 100, 4000);
        contents[0][5..].chunks(4000).take(700).for_each(|row| expected.extend(&row[..100]));
        batch.read_exact_at(&files[2], &mut pinned, 7);
        crate::batches::run!(fx, way, batch)?.total()?;
        expected.resize(8 * MIB, UNTOUCHED);
        assert_same(&buffer.to_vec()?, &expected);
        assert_same(pinned.as_slice()?, &contents[2][7..7 + MIB]);
    }
    Ok(())
}

pub fn near_ranges_share_a_request_and_far_ones_do_not(fx: &Fixture) -> Outcome {
    let data = pattern(2, 8 * MIB);
    let read = |count: usize, pitch: usize| -> Result<Served> {
        let served = Served::new()?;
        let file = served.open(Protocol::S3, &data)?;
        let buffer = fx.buffer(count * 100)?;
        let mut batch = ReadBatch::new(&fx.gpu);
        for index in Random(3).shuffled(count) {
            let to = buffer.slice(index * 100..index * 100 + 100)?;
            batch.read_exact_at(&file, to, (index * pitch) as u64);
        }
        batch.run()?.total()?;
        let rows: Vec<_> = data.chunks(pitch).take(count).map(|row| &row[..100]).collect();
        assert_same(&buffer.to_vec()?, &rows.concat());
        Ok(served)
    };
    assert!(read(20_000, 400)?.server.requests().len() < 100);
    assert_eq!(read(16, 512 * KIB)?.bytes_asked_for(), 16 * 100);
    Ok(())
}

pub fn a_stream_fetches_ahead_but_fills_only_at_its_turn(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let data = pattern(3, 2 * MIB);
    let file = served.open(Protocol::S3, &data)?;
    let [buffer, before, after] =
        [fx.buffer(data.len())?, fx.buffer(data.len())?, fx.buffer(data.len())?];
    let gate = Gate::hold(&fx.stream)?;
    before.copy_from_async(&buffer, &fx.stream)?;
    let read = file.read_exact_at_async(&buffer, 0, &fx.stream)?;
    after.copy_from_async(&buffer, &fx.stream)?;
    eventually("all is fetched", || served.bytes_asked_for() == data.len())?;
    assert!(!read.is_finished());
    gate.open()?;
    fx.stream.synchronize()?;
    assert_same(&before.to_vec()?, &vec![UNTOUCHED; data.len()]);
    assert_same(&after.to_vec()?, &data);
    Ok(())
}

pub fn a_late_request_reads_where_it_is_placed(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let data = pattern(4, 4 * MIB);
    let file = served.open(Protocol::S3, &data)?;
    let buffer = fx.buffer(3 * MIB)?;
    let transfer = StreamTransfer::read(&file, &buffer, Placement::new(0, 0, 3 * MIB));
    let placed = transfer.place_at_turn(|| Some(Placement::new(2 * MIB as u64, 0, 3 * MIB)));
    assert_eq!(placed.enqueue(&fx.stream)?.wait()?, 2 * MIB);
    assert_same(&buffer.to_vec()?, &[&data[2 * MIB..], &vec![UNTOUCHED; MIB]].concat());
    Ok(())
}

pub fn a_held_stream_keeps_bounded_memory_and_holds_up_nobody(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    fx.needs_separate_queues()?;
    // The room is the process's, and other cases would take some.
    run_alone(fx)?;
    let served = Served::new()?;
    let data = pattern(5, 32 * MIB);
    let file = served.open(Protocol::Web, &data)?;
    let [held, other] = [fx.buffer(data.len())?, fx.buffer(data.len())?];
    let other_stream = fx.gpu.stream()?;
    // Each has a name of its own, so that the server's record tells them apart.
    let names = (0..12).map(|index| format!("copy-{index}"));
    let copies = names.map(|name| {
        served.put(&name, &data);
        RegisteredFile::open(served.url(Protocol::Web, &name))
    });
    let copies = copies.collect::<hipfile::Result<Vec<_>>>()?;
    let gate = Gate::hold(&fx.stream)?;
    for copy in &copies {
        drop(copy.read_exact_at_async(&held, 0, &fx.stream)?);
    }
    eventually("the room is full", || served.bytes_asked_for() >= 190 * MIB)?;
    file.read_exact_at(&other, 0)?;
    file.read_exact_at_async(&other, 0, &other_stream)?.wait()?;
    assert!(served.bytes_asked_for() <= 200 * MIB + data.len());
    gate.open()?;
    fx.stream.synchronize()?;
    assert_same(&held.to_vec()?, &data);
    assert_same(&other.to_vec()?, &data);
    Ok(())
}

pub fn a_read_that_nobody_takes_stops_at_the_bound_on_memory(fx: &Fixture) -> Outcome {
    const COPIES: usize = 10;
    skip_unless(fx.target.name == "host", "run once")?;
    run_alone(fx)?;
    let gpu = fx.device_with_workers(1)?;
    let served = Served::new()?;
    let data = pattern(14, 64 * MIB);
    let object = served.open(Protocol::Web, &data)?;
    let (local, disk) = fx.stalled_file(&data[..MIB])?;
    let buffers = (0..COPIES).map(|_| gpu.alloc::<u8>(data.len()));
    let buffers = buffers.collect::<hipfile::Result<Vec<_>>>()?;
    // Low priority needs the only worker, and this keeps that busy.
    let stalled = local.read_exact_at_background(gpu.alloc::<u8>(MIB)?, 0)?;
    let before = resident_bytes()?;
    let mut batch = ReadBatch::new(&gpu);
    batch.set_priority(Priority::Low);
    buffers.iter().for_each(|buffer| _ = batch.read_exact_at(&object, buffer, 0));
    let read = batch.run_background()?;
    let mut sent = 0;
    eventually("the server has to wait", || {
        std::thread::sleep(Duration::from_millis(300));
        let earlier = std::mem::replace(&mut sent, served.server.bytes_sent());
        sent == earlier && sent >= 270 << 20
    })?;
    let growth = resident_bytes()? - before;
    assert!((250 * MIB..512 * MIB).contains(&growth), "{} MiB", growth / MIB);
    disk.resume();
    stalled.wait()?;
    read.wait()?.total()?;
    for buffer in buffers {
        assert_same(&buffer.to_vec()?, &data);
    }
    Ok(())
}

pub fn requests_that_wait_for_a_server_hold_up_no_local_one(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let data = pattern(6, 2 * MIB);
    let object = served.open(Protocol::Web, &data)?;
    let (local, _) = fx.file_with(&data)?;
    let [from_server, from_disk] = [fx.buffer(200 * KIB)?, fx.buffer(data.len())?];
    let hold = served.hold(|_| true);
    let start = |index| {
        let to = from_server.slice(index * KIB..(index + 1) * KIB)?;
        object.read_exact_at_background(to, (index * KIB) as u64)
    };
    let reads = (0..200).map(start).collect::<hipfile::Result<Vec<_>>>()?;
    local.read_exact_at(&from_disk, 0)?;
    assert_same(&from_disk.to_vec()?, &data);
    drop(hold);
    reads.into_iter().try_for_each(|read| read.wait().map(drop))?;
    assert_same(&from_server.to_vec()?, &data[..200 * KIB]);
    Ok(())
}

pub fn a_piece_that_finds_a_slot_needs_no_worker(fx: &Fixture) -> Outcome {
    let gpu = fx.device_with_workers(1)?;
    let served = Served::new()?;
    let data = pattern(11, MIB);
    let object = served.open(Protocol::S3, &data)?;
    let (local, disk) = fx.stalled_file(&data)?;
    let [from_server, from_disk] = [gpu.alloc::<u8>(MIB)?, gpu.alloc::<u8>(MIB)?];
    let stalled = local.read_exact_at_background(&from_disk, 0)?;
    object.read_exact_at(&from_server, 0)?;
    assert!(!stalled.is_finished());
    disk.resume();
    stalled.wait()?;
    assert_same(&from_server.to_vec()?, &data);

    // Low priority goes by the workers.
    assert_reads(&object.with_priority(Priority::Low), &from_server, &data)
}

pub fn bytes_are_passed_on_before_their_piece_is_whole(fx: &Fixture) -> Outcome {
    let gpu = fx.other_device(|config| config.stats = true)?;
    let served = Served::new()?;
    let data = pattern(15, 200 * KIB);
    let object = served.open(Protocol::Web, &data)?;
    let has_rest = Arc::new(AtomicBool::new(false));
    let gives_rest = Arc::clone(&has_rest);
    served.server.set_faults(move |request| {
        let bytes = if request.range.as_ref()?.start == 0 { 100 * KIB } else { 0 };
        (!gives_rest.load(SeqCst)).then_some(Fault::StallAfter { bytes, time: FOR_EVER })
    });
    let buffer = gpu.alloc::<u8>(data.len())?;
    let read = object.read_exact_at_background(&buffer, 0)?;
    let staged = || gpu.stats().totals(Backend::Staged, Direction::Read).bytes;
    eventually("the first half is in a slot", || staged() == 100 << 10)?;
    has_rest.store(true, SeqCst);
    read.wait()?;
    assert_eq!(staged(), data.len() as u64);
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

pub fn pieces_that_have_waited_share_a_slot(fx: &Fixture) -> Outcome {
    let gpu = fx.device_with_workers(1)?;
    let served = Served::new()?;
    let data = pattern(12, 5 * MIB + 1);
    let object = served.open(Protocol::S3, &data)?.with_priority(Priority::Low);
    let (local, disk) = fx.stalled_file(&data)?;
    let [from_server, from_disk] = [gpu.alloc::<u8>(data.len())?, gpu.alloc::<u8>(MIB)?];
    // The only worker is busy until all of the object has come.
    let stalled = local.read_exact_at_background(&from_disk, 0)?;
    let read = object.read_exact_at_background(&from_server, 0)?;
    eventually("all is sent", || served.server.bytes_sent() >= data.len() as u64)?;
    disk.resume();
    stalled.wait()?;
    read.wait()?;
    assert_same(&from_server.to_vec()?, &data);
    Ok(())
}

pub fn an_urgent_read_passes_those_that_wait(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    run_alone(fx)?;
    let served = Served::new()?;
    let data = pattern(7, MIB);
    let file = served.open(Protocol::Web, &data)?;
    let buffer = fx.buffer(102)?;
    let start = |file: &RegisteredFile, index: usize| {
        file.read_exact_at_background(buffer.slice(index..index + 1)?, index as u64)
    };
    let hold = served.hold(|request| request.range.as_ref().is_some_and(|range| range.start < 100));
    let low = file.with_priority(Priority::Low);
    let waiting = (0..101).map(|index| start(&low, index)).collect::<hipfile::Result<Vec<_>>>()?;
    let urgent = file.with_priority(Priority::High);
    start(&urgent, 101)?.wait()?;
    assert!(!waiting[100].is_finished());
    // An urgent read of the same byte lends its priority to the one that it waits for.
    start(&urgent, 100)?.wait()?;
    drop(hold);
    waiting.into_iter().try_for_each(|read| read.wait().map(drop))?;
    assert_same(&buffer.to_vec()?, &data[..102]);
    Ok(())
}

pub fn a_cancelled_read_ends_without_its_answers(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let data = pattern(8, 6 * MIB);
    let file = served.open(Protocol::S3, &data)?;
    let buffer = fx.buffer(data.len())?;
    let hold = served.hold(|request| request.range.as_ref().is_some_and(|range| range.start > 0));
    for way in [Way::Background, Way::Ordered] {
        served.server.clear_requests();
        let read = match way {
            Way::Ordered => file.read_at_async(&buffer, 0, &fx.stream)?,
            _ => file.read_at_background(&buffer, 0)?,
        };
        eventually("it has begun", || served.server.requests().len() > 1)?;
        read.cancel();
        assert_fails!(read.wait(), Error::Cancelled);
    }
    assert_fails!(fx.stream.synchronize(), Error::Cancelled);
    let mut small = ReadBatch::new(&fx.gpu);
    small.read_at(&file, buffer.slice(..8)?, 8);
    assert_fails!(small.run_unless(|| true)?.total(), Error::Cancelled);
    drop(hold);
    file.read_exact_at(&buffer, 0)?;
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

pub fn more_requests_run_at_once_while_the_server_keeps_up(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    run_alone(fx)?;
    let served = Served::new()?;
    let file = served.open(Protocol::Web, &pattern(9, KIB))?;
    served.server.set_pace(Duration::from_millis(40), 90_000_000);
    let buffer = fx.buffer(1000)?;
    let start = |index| file.read_exact_at_background(buffer.slice(index..index + 1)?, 0);
    let reads = (0..1000).map(start).collect::<hipfile::Result<Vec<_>>>()?;
    reads.into_iter().try_for_each(|read| read.wait().map(drop))?;
    assert!(served.server.most_at_once() > 32);
    Ok(())
}

pub fn the_caller_may_have_a_runtime_of_its_own(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let data = pattern(10, MIB);
    served.put("data", &data);
    let buffer = fx.buffer(data.len())?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let file = runtime.block_on(async {
        let file = RegisteredFile::open(served.url(Protocol::S3, "data"))?;
        file.read_exact_at_background(&buffer, 0)?.await?;
        let draft = Draft::new(served.url(Protocol::S3, "copy"))?;
        draft.file().write_all_at(&buffer, 0)?;
        draft.commit().map(|()| file)
    })?;
    assert_same(&served.get("copy").expect("it was committed"), &data);
    drop(runtime);
    Ok(file.read_exact_at(&buffer, 0)?)
}

pub fn a_store_of_the_users_serves_any_bucket(fx: &Fixture) -> Outcome {
    let bucket = format!("gs://own-{}", fx.target.name);
    Bucket::new(&bucket).store(Arc::new(InMemory::new())).register()?;
    for len in [0, 5, 17 * MIB] {
        let data = pattern(len, len);
        let url = remote::join(&bucket, &format!("a/{len}"))?;
        let draft = Draft::new(&url)?;
        draft.file().write_all_at(fx.gpu.alloc_from(&data)?, 0)?;
        draft.commit()?;
        assert_reads(&RegisteredFile::open(&url)?, &fx.buffer(len)?, &data)?;
    }
    let file = RegisteredFile::open(format!("{bucket}/a/5"))?;
    Draft::new(format!("{bucket}/a/5"))?.commit()?;
    assert_fails!(file.read_at(fx.buffer(5)?, 0), Error::Replaced);
    remote::remove(format!("{bucket}/a/0"))?;
    let listed = remote::list(format!("{bucket}/a"))?;
    let listed: Vec<_> = listed.iter().map(|object| (&*object.name, object.len)).collect();
    assert_eq!(listed, [("17825792", 17 << 20), ("5", 0)]);
    Ok(())
}

pub fn reads_go_through_a_proxy_that_is_set(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let [store, proxy] = [Served::new()?, Served::new()?];
    let data = pattern(13, MIB);
    // The proxy answers for itself, and the store has nothing.
    proxy.put("data", &data);
    let url = proxy.url(Protocol::S3, "data");
    Bucket::new(proxy.url(Protocol::S3, ""))
        .option("aws_endpoint_url", store.server.url())
        .option("aws_proxy_url", proxy.server.url())
        .option("aws_access_key_id", "id")
        .option("aws_secret_access_key", "key")
        .register()?;
    assert_reads(&RegisteredFile::open(url)?, &fx.buffer(data.len())?, &data)?;
    assert!(store.server.requests().is_empty());
    Ok(())
}

pub fn a_url_is_never_taken_for_a_local_path(fx: &Fixture) -> Outcome {
    let url = Served::new()?.url(Protocol::S3, "data");
    let buffer = fx.buffer(8)?;
    assert_invalid!(RegisteredFile::create(&url), "Draft");
    assert_invalid!(RegisteredFile::open_or_create(&url), "Draft");
    let mut writes = WriteBatch::new(&fx.gpu);
    writes.write_file(&url, [(&buffer, 0)]);
    assert_invalid!(writes.run()?.total(), "URL", &url);
    let mut reads = ReadBatch::new(&fx.gpu);
    reads.read_file(&url, [(&buffer, 0)]);
    assert_invalid!(reads.run()?.total(), "URL");
    assert!(fs::metadata("s3:").is_err());
    Ok(())
}

pub fn bad_settings_are_refused_by_name(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    for (bucket, words) in [
        (Bucket::new("ftp://bucket"), "s3://"),
        (Bucket::new("s3://bucket/key"), "past the bucket"),
        (Bucket::new("s3://bucket").option("aws_endpiont", "x"), "aws_endpiont"),
        (Bucket::new("s3://bucket").deadline(Duration::ZERO), "zero"),
    ] {
        assert_invalid!(bucket.register(), words);
    }
    let url = format!("s3://bad-{}", fx.target.name);
    for (name, value) in [
        ("aws_endpoint_url", "127.0.0.1:9"),
        ("aws_access_key_id", "key\n"),
        ("aws_session_token", "token\r\n"),
        ("aws_region", "two words"),
    ] {
        let sound = Bucket::new(&url)
            .option("aws_endpoint_url", served.server.url())
            .option("aws_access_key_id", "id")
            .option("aws_secret_access_key", "key");
        sound.option(name, value).register()?;
        let opened = RegisteredFile::open(format!("{url}/key"));
        assert_invalid!(opened, &name.to_uppercase());
    }
    Ok(())
}
