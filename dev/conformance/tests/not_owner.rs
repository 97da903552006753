//! Reads of a file that the user may not write, for which `mincore` calls every page cached. Only
//! root can both read as another user and see what the cache really holds.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::thread;
use std::time::Duration;

use hipfile::{CachePolicy, Device, DeviceBuffer, ReadBatch, RegisteredFile, Runtime};
use hipfile_conformance::{bytes_from_disk, cached_pages};
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};
use rustix::param::page_size;
use rustix::process::{Uid, geteuid};

const SIZE: usize = 64 << 20;
const RANGES: usize = 256;
const NOBODY: u32 = 65534;

/// The tests take turns, because the count of bytes from disk is the whole process's.
static TURN: Mutex<()> = Mutex::new(());

fn skip<T>(reason: &str) -> Option<T> {
    // The harness hides what `eprintln` says.
    let _ = writeln!(std::io::stderr(), "skipped: {reason}");
    None
}

/// A file of root's, open for reading, with nothing in the cache.
fn cold_file() -> Option<File> {
    make_cold(tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
}

/// The same on an overlay, as in a container's image. There, as on most network file systems, the
/// kernel refuses `RWF_NOWAIT`.
fn cold_file_on_an_overlay(folder: &Path) -> Option<File> {
    let [first, second, merged] = ["first", "second", "merged"].map(|name| folder.join(name));
    [&first, &second, &merged].iter().for_each(|path| std::fs::create_dir(path).unwrap());
    make_cold(File::create_new(first.join("file")).unwrap())?;
    let text = |text: String| CString::new(text).unwrap();
    let options = text(format!("lowerdir={}:{}", first.display(), second.display()));
    let target = text(merged.display().to_string());
    let kind = c"overlay".as_ptr();
    // SAFETY: each pointer is to text that ends with a zero byte.
    if unsafe { libc::mount(kind, target.as_ptr(), kind, 0, options.as_ptr().cast()) } != 0 {
        return skip("an overlay cannot be mounted");
    }
    let file = File::open(merged.join("file"));
    // SAFETY: as above. The mount lasts, unseen, for as long as the file is open.
    assert_eq!(unsafe { libc::umount2(target.as_ptr(), libc::MNT_DETACH) }, 0);
    Some(file.unwrap())
}

fn make_cold(mut file: File) -> Option<File> {
    if !geteuid().is_root() {
        return skip("this needs root");
    }
    file.set_permissions(Permissions::from_mode(0o644)).unwrap();
    file.write_all(&vec![7; SIZE]).unwrap();
    file.sync_all().unwrap();
    fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    if cached_pages(&file) > 0 {
        return skip("this file system keeps everything cached");
    }
    Some(File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap())
}

/// Runs `read` on a thread of another user's, with an engine whose workers are that user's too.
fn as_nobody(file: &File, read: impl FnOnce(&Device, RegisteredFile, &DeviceBuffer<u8>) + Send) {
    let work = || {
        rustix::thread::set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
        let gpu = Device::builder().runtime(Runtime::Host).open().unwrap();
        read(&gpu, RegisteredFile::duplicate(file).unwrap(), &gpu.alloc(SIZE).unwrap());
    };
    thread::scope(|scope| scope.spawn(work).join().unwrap());
}

fn read_whole(_: &Device, file: RegisteredFile, buffer: &DeviceBuffer<u8>) {
    file.read_exact_at(buffer, 0).unwrap();
}

fn read_whole_once(gpu: &Device, file: RegisteredFile, buffer: &DeviceBuffer<u8>) {
    read_whole(gpu, file.with_cache_policy(CachePolicy::NoReuse), buffer);
}

#[test]
fn a_cold_file_that_is_read_whole_is_left_cached() {
    let _turn = TURN.lock();
    let Some(file) = &cold_file() else { return };
    as_nobody(file, read_whole);
    assert_eq!(cached_pages(file), SIZE / page_size());
}

#[test]
fn a_cold_file_stays_cold_however_often_it_is_read_with_no_reuse() {
    let _turn = TURN.lock();
    let Some(file) = &cold_file() else { return };
    for _ in 0..3 {
        as_nobody(file, read_whole_once);
    }
    // A request's last thread drops the probed pages, which may be after the call has returned.
    // A few stay if the disk was quick enough for their probes to hit.
    let is_cold = || cached_pages(file) < 16;
    for _ in (0..500).take_while(|_| !is_cold()) {
        thread::sleep(Duration::from_millis(10));
    }
    assert!(is_cold(), "{} pages are cached", cached_pages(file));
}

#[test]
fn a_cached_file_is_read_from_the_cache() {
    let _turn = TURN.lock();
    let Some(file) = &cold_file() else { return };
    file.read_exact_at(&mut vec![0; SIZE], 0).unwrap();
    let before = bytes_from_disk();
    as_nobody(file, read_whole);
    assert!(bytes_from_disk() - before < SIZE / 4);
}

#[test]
fn probed_pages_stay_if_the_request_wants_them_cached() {
    let _turn = TURN.lock();
    let Some(file) = &cold_file() else { return };
    let page = page_size();
    let read = |gpu: &Device, file: RegisteredFile, buffer: &DeviceBuffer<u8>| {
        let file = file.with_cache_policy(CachePolicy::Use);
        let mut batch = ReadBatch::new(gpu);
        for start in (1..=RANGES).map(|index| index * 3 * page) {
            batch.read_at(&file, buffer.slice(start..start + page).unwrap(), start as u64);
        }
        assert_eq!(batch.run().unwrap().total().unwrap(), RANGES * page);
    };
    as_nobody(file, read);
    assert!(cached_pages(file) >= RANGES);
}

#[test]
fn an_overlay_tells_cold_from_cached_too() {
    let _turn = TURN.lock();
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let Some(file) = &cold_file_on_an_overlay(folder.path()) else { return };
    as_nobody(file, read_whole_once);
    // A piece goes through the cache if the disk was so quick that its probes never slept.
    let cached = cached_pages(file) * page_size();
    assert!(cached < SIZE / 2, "{cached} bytes are cached");

    file.read_exact_at(&mut vec![0; SIZE], 0).unwrap();
    let before = bytes_from_disk();
    as_nobody(file, read_whole_once);
    assert!(bytes_from_disk() - before < SIZE / 4);
}
