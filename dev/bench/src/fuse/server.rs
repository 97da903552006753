//! A read-only file system of one file, which answers each read after a delay, however many wait.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, Generation, INodeNo, KernelConfig,
    LockOwner, MountOption, OpenFlags, ReplyAttr, ReplyData, ReplyEntry, Request,
};
use hipfile_cli::harness::{child, fill_words};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(super) const FILE_NAME: &str = "data";

/// The most that one read asks of the server.
const LARGEST_READ: usize = 1 << 20;

/// The content repeats after this many bytes. It is no multiple of a page, so a misplaced block shows.
const PERIOD: usize = LARGEST_READ + 8;

const FILE: INodeNo = INodeNo(2);

/// How long the kernel may keep names and attributes, which never change.
const KEEP: Duration = Duration::from_secs(3600);

/// The threads that answer. An answer is a copy, so one thread could be the limit.
const ANSWERERS: usize = 2;

#[derive(Clone, Copy, clap::Args, Serialize, Deserialize)]
pub(crate) struct Storage {
    /// The size of the file, in MiB. Twice as much memory is needed
    #[arg(long, default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    size_mib: u32,
    /// What the server adds to each read, in milliseconds
    #[arg(long, default_value_t = 5)]
    delay_ms: u64,
    /// The most that the kernel asks of the server in one read, in KiB
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(4..=LARGEST_READ as i64 >> 10))]
    largest_read_kib: u32,
}

impl Storage {
    pub(super) fn size(self) -> usize {
        (self.size_mib as usize) << 20
    }
}

/// Two periods of the file, so that every read is one slice, and costs the server only its copy.
pub(super) struct Content(Vec<u8>);

impl Content {
    pub(super) fn new() -> Self {
        let mut period = vec![0; PERIOD];
        fill_words(0, &mut period);
        Self(period.repeat(2))
    }

    fn at(&self, offset: u64, len: usize) -> &[u8] {
        &self.0[offset as usize % PERIOD..][..len]
    }

    /// Fails unless `found` is the start of the file.
    pub(super) fn check(&self, found: &[u8]) -> Result<()> {
        let is_right = found.chunks(PERIOD).all(|period| self.0.starts_with(period));
        ensure!(is_right, "WRONG BYTES from the mount");
        Ok(())
    }
}

/// A read that has not been answered.
struct Delayed {
    due: Instant,
    offset: u64,
    len: usize,
    reply: ReplyData,
}

struct Slow {
    storage: Storage,
    delayed: Sender<Delayed>,
}

impl Slow {
    fn attributes(&self, inode: INodeNo) -> FileAttr {
        let is_file = inode == FILE;
        let size = if is_file { self.storage.size() as u64 } else { 0 };
        FileAttr {
            ino: inode,
            size,
            blocks: size / 512,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: if is_file { FileType::RegularFile } else { FileType::Directory },
            perm: if is_file { 0o444 } else { 0o555 },
            nlink: 1,
            uid: rustix::process::getuid().as_raw(),
            gid: rustix::process::getgid().as_raw(),
            rdev: 0,
            flags: 0,
            blksize: 4096,
        }
    }
}

impl Filesystem for Slow {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // By default the kernel keeps only a few reads ahead in flight, which would hold back
        // buffered readers.
        let refused = |_| io::Error::other("the kernel's queue cannot be made deeper");
        config.set_max_background(1024).map_err(refused)?;
        config.set_congestion_threshold(1024).map_err(refused)?;
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if name == FILE_NAME {
            reply.entry(&KEEP, &self.attributes(FILE), Generation(0));
        } else {
            reply.error(Errno::ENOENT);
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&KEEP, &self.attributes(inode));
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let due = Instant::now() + Duration::from_millis(self.storage.delay_ms);
        let len = (size as usize).min(self.storage.size().saturating_sub(offset as usize));
        // A reply that is dropped fails its read.
        let _ = self.delayed.send(Delayed { due, offset, len, reply });
    }
}

/// Answers reads as they fall due, which is in the order that they came.
fn answer(delayed: &Mutex<Receiver<Delayed>>, content: &Content) {
    loop {
        let Ok(Delayed { due, offset, len, reply }) = delayed.lock().recv() else { return };
        thread::sleep(due.saturating_duration_since(Instant::now()));
        reply.data(content.at(offset, len));
    }
}

/// The child's side: mounts the file system, and serves until standard input ends.
pub(crate) fn main((folder, storage): (PathBuf, Storage)) -> Result<()> {
    let (sender, receiver) = mpsc::channel();
    let receiver = Mutex::new(receiver);
    let content = Content::new();
    let mut config = fuser::Config::default();
    let largest_read = MountOption::CUSTOM(format!("max_read={}", storage.largest_read_kib << 10));
    config.mount_options = vec![MountOption::RO, largest_read];
    let session = fuser::spawn_mount(Slow { storage, delayed: sender }, folder, &config)
        .context("cannot mount: this needs /dev/fuse, and either root or fusermount3")?;
    thread::scope(|scope| {
        for _ in 0..ANSWERERS {
            scope.spawn(|| answer(&receiver, &content));
        }
        let served = child::serve((), |()| Ok(()));
        session.umount_and_join().context("cannot unmount").and(served)
    })
}
