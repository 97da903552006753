//! Devices, host memory, owned buffers and late placement, through the public API alone.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::error::Error as _;
use std::io::{ErrorKind, Write};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use hipfile::safetensors::{Dtype, Model};
use hipfile::{
    Completion, Device, DirectMode, Error, Placement, PointerInfo, Priority, ReadBatch,
    RegisteredFile, Runtime, Settings, Stream, StreamTransfer, WriteBatch,
};

const PATIENCE: Duration = Duration::from_secs(60);

fn file_with(bytes: &[u8]) -> Result<RegisteredFile> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    Ok(RegisteredFile::from_fd(file)?)
}

/// Holds `stream` until the sender is dropped, with a read that is slow to be placed.
fn hold(stream: &Stream) -> Result<mpsc::Sender<()>> {
    let (sender, receiver) = mpsc::channel();
    let byte = Placement::new(0, 0, 1);
    StreamTransfer::read(&file_with(b"x")?, stream.device().alloc_host::<u8>(1)?, byte)
        .place_at_turn(move || receiver.recv().err().map(|_| byte))
        .enqueue(stream)?;
    Ok(sender)
}

#[test]
fn listed_devices_are_those_that_open() -> Result<()> {
    let gpus = Device::list()?;
    assert_eq!(Device::count()?, gpus.len());
    assert!(Device::open(gpus.len()).is_err());
    let hosts = Device::list_of(Runtime::Host)?;
    assert_eq!(hosts.len(), 1);
    for info in gpus.iter().chain(&hosts) {
        let device = Device::builder().runtime(info.runtime).index(info.index).open()?;
        assert_eq!(device.name(), info.name);
    }
    Ok(hipfile::check_process()?)
}

#[test]
#[allow(clippy::mutable_key_type)]
fn devices_are_equal_when_their_settings_are() -> Result<()> {
    let other = Device::builder().runtime(Runtime::Host).workers(3).open()?;
    let host = Device::host()?;
    assert_ne!(host, other);
    assert_eq!(host.alloc_pinned::<u8>(1)?.device(), host);
    assert_eq!(HashSet::from([host, Device::host()?, other]).len(), 2);
    Ok(())
}

#[test]
fn settings_are_the_same_before_and_after_opening() -> Result<()> {
    let builder = Device::builder()
        .runtime(Runtime::Host)
        .pinned_limit(Settings::MIN_PINNED_LIMIT)
        .largest_direct_call(8192)
        .stats(false)
        .host_callbacks(true);
    let settings = builder.settings()?;
    assert_eq!(settings.largest_direct_call, 8192);
    assert!(settings.host_callbacks && !settings.stats);
    assert_eq!(builder.open()?.settings(), settings);
    assert!(Device::builder().workers(Settings::MAX_WORKERS + 1).settings().is_err());
    assert!(Device::builder().largest_direct_call(0).settings().is_err());
    Ok(())
}

#[test]
fn only_device_pointers_are_located_on_a_device() -> Result<()> {
    let gpu = Device::auto()?;
    let on_host = PointerInfo::of(&0u8, 1)?;
    assert_eq!(on_host.bytes_following(), None);
    // SAFETY: the pointer is refused.
    assert!(unsafe { gpu.borrow_located(&on_host, 1) }.is_err());
    if gpu.runtime() != Runtime::Host {
        let buffer = gpu.alloc_from(b"abcd")?;
        let info = PointerInfo::of(buffer.slice(1..)?.as_ptr(), 3)?;
        assert_eq!(info.device_index(), Some(gpu.index()));
        // SAFETY: the buffer outlives the borrow, and the download blocks.
        assert_eq!(unsafe { gpu.borrow_located(&info, 3) }?.share(1..)?.to_vec()?, b"cd");
        // SAFETY: the length is refused.
        assert!(unsafe { gpu.borrow_located(&info, usize::MAX) }.is_err());
    }
    Ok(())
}

#[test]
fn host_buffer_is_ordered_with_reads_and_copies() -> Result<()> {
    let gpu = Device::auto()?;
    let stream = gpu.stream()?;
    let buffer = gpu.alloc::<u8>(4)?;
    let mut host = gpu.alloc_host::<u8>(4)?;
    assert!((host.as_ptr() as usize).is_multiple_of(4096));
    assert_eq!(host.as_slice()?, [0; 4]);
    file_with(b"abcd")?.read_exact_at_async(&mut host, 0, &stream)?;
    buffer.copy_from_async(&host, &stream)?;
    buffer.slice(..2)?.copy_to_async(host.slice_mut(2..)?, &stream)?;
    assert_eq!(host.as_slice()?, b"abab");
    assert_eq!(host.cast::<u16>()?.len(), 2);
    assert!(host.slice(1..3)?.cast::<u16>().is_err());
    Ok(())
}

#[test]
fn dropped_host_buffer_outlives_its_write() -> Result<()> {
    let gpu = Device::auto()?;
    let stream = gpu.stream()?;
    let file = file_with(b"")?;
    let mut host = gpu.alloc_host::<u8>(1 << 20)?;
    host.as_mut_slice()?.fill(7);
    let held = hold(&stream)?;
    let write = file.write_at_async(host, 0, &stream)?;
    assert!(!write.is_finished());
    drop(held);
    assert_eq!(write.wait()?, 1 << 20);
    let mut back = gpu.alloc_host::<u8>(1 << 20)?;
    file.read_exact_at(&mut back, 0)?;
    assert!(back.as_slice()?.iter().all(|byte| *byte == 7));
    Ok(())
}

#[test]
fn borrowed_host_memory_is_filled_in_place() -> Result<()> {
    let gpu = Device::auto()?;
    let mut numbers = [0u16; 2];
    // SAFETY: the array is left alone until the blocking read has returned.
    let borrowed = unsafe { gpu.borrow_host_buffer(numbers.as_mut_ptr(), 2) }?;
    file_with(&[1, 1, 2, 2])?.read_exact_at(borrowed, 0)?;
    assert_eq!(numbers, [0x101, 0x202]);
    for (address, len) in [(0, 1), (1, 1), (2, usize::MAX / 2)] {
        // SAFETY: no element is used.
        assert!(unsafe { gpu.borrow_host_buffer(address as *mut u16, len) }.is_err());
    }
    Ok(())
}

#[test]
fn batches_of_shared_buffers_move_to_other_threads() -> Result<()> {
    let gpu = Device::auto()?;
    let file = file_with(b"")?;
    let source = gpu.alloc_from(b"abcd")?;
    let mut writes = WriteBatch::<'static>::new(&gpu);
    writes.write_at(&file, source.share(1..)?.share(1..)?, 0);
    writes.write_at(&file, source.share(..2)?, 2);
    assert!(source.share(..2)?.share(..3).is_err());
    drop(source);
    let target = gpu.alloc::<u8>(5)?;
    let mut reads = ReadBatch::<'static>::new(&gpu);
    reads.read_exact_at(&file, target.share(..4)?, 0);
    reads.read_exact_at(&file, target.share(4..)?, 4);
    let run = move || writes.run()?.total().and_then(|_| reads.run());
    let results = std::thread::spawn(run).join().unwrap()?;
    assert_eq!(results.len(), 2);
    assert_eq!(results.into_iter().map(|result| result.ok()).collect::<Vec<_>>(), [Some(4), None]);
    assert_eq!(target.to_vec()?, b"cdab\0");
    // SAFETY: the buffer outlives the borrow.
    assert!(unsafe { gpu.borrow_buffer(target.as_ptr(), 5) }?.share(..).is_err());
    Ok(())
}

#[test]
fn transfer_is_placed_at_its_turn_and_claims_its_whole_buffer() -> Result<()> {
    let gpu = Device::auto()?;
    let stream = gpu.stream()?;
    let mut host = gpu.alloc_host::<u8>(4)?;
    let (place, placed) = mpsc::channel();
    let (report, reported) = mpsc::channel();
    let held = hold(&stream)?;
    StreamTransfer::read(&file_with(b"abcdef")?, &mut host, Placement::new(0, 0, 2))
        .place_at_turn(move || placed.try_recv().ok())
        .on_result(move |result| _ = report.send(result))
        .enqueue(&stream)?;
    let copy = file_with(b"")?;
    let write = copy.write_at_background(host.slice(2..)?, 0)?;
    assert!(write.wait_timeout(Duration::from_millis(50)).is_none());
    place.send(Placement::new(4, 2, 2))?;
    drop(held);
    assert_eq!(host.as_slice()?, b"\0\0ef");
    assert_eq!(reported.try_recv()??, 2);
    assert_eq!(write.wait()?, 2);
    Ok(())
}

#[test]
fn bad_placement_fails_and_moves_nothing() -> Result<()> {
    let file = file_with(b"abcdef")?;
    let answers: [fn() -> Option<Placement>; 5] = [
        || None,
        || panic!("the closure fails"),
        || Some(Placement::new(0, 0, 3)),
        || Some(Placement::new(0, 3, 2)),
        || Some(Placement::new(0, usize::MAX, 2)),
    ];
    // In strict mode the call itself waits for the stream, and asks.
    for mode in [DirectMode::Auto, DirectMode::Strict] {
        let gpu = Device::builder().allow_host(true).direct(mode).open()?;
        let buffer = gpu.alloc::<u8>(8)?;
        for answer in answers {
            let result = StreamTransfer::read(&file, buffer.slice(..4)?, Placement::new(0, 0, 2))
                .place_at_turn(answer)
                .on_result(|_| panic!("the report fails too"))
                .enqueue(&gpu.stream()?)
                .and_then(Completion::wait);
            assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(buffer.to_vec()?, [0; 8]);
    }
    Ok(())
}

#[test]
fn finished_completion_keeps_its_vec() -> Result<()> {
    let gpu = Device::auto()?;
    let download = gpu.alloc_from(&[1u8, 2, 3])?.to_vec_async(&gpu.stream()?)?;
    let (sender, finished) = mpsc::channel();
    download.on_finish(move || _ = sender.send(()));
    finished.recv_timeout(PATIENCE)?;
    assert!(download.is_finished());
    assert_eq!(download.wait()?, [1, 2, 3]);
    Ok(())
}

#[test]
fn errors_have_a_kind_and_a_source() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let missing = RegisteredFile::open(&path).unwrap_err();
    assert_eq!(missing.kind(), ErrorKind::NotFound);
    assert_eq!(missing.source().map(ToString::to_string), Some(missing.root_cause().to_string()));
    for content in ["<html>not found</html>", r#"{"weight_map": 7}"#] {
        std::fs::write(&path, content)?;
        let corrupt = Model::open(&path).unwrap_err();
        assert!(matches!(corrupt.root_cause(), Error::Invalid { .. }));
        assert_eq!(std::io::Error::from(corrupt).kind(), ErrorKind::InvalidData);
    }
    assert_eq!("F7".parse::<Dtype>().unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}

#[test]
fn file_names_its_mount() -> Result<()> {
    let mount = RegisteredFile::open("/proc/self/status")?.mount().expect("/proc is mounted");
    assert_eq!(mount.file_system, "proc");
    Ok(())
}

#[test]
fn write_all_at_extends_the_file() -> Result<()> {
    let file = file_with(b"")?;
    file.write_all_at(Device::auto()?.alloc::<u32>(2)?, 3)?;
    assert_eq!(file.len()?, 11);
    Ok(())
}

#[test]
fn priorities_are_ordered_and_dtypes_hash() {
    assert!(Priority::High > Priority::Normal && Priority::Normal > Priority::Low);
    assert_eq!(HashSet::from([Dtype::F16, Dtype::BF16, Dtype::F16]).len(), 2);
}
