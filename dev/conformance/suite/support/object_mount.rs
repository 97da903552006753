//! A FUSE mount of one folder in memory, which refuses what mounts of object stores refuse.
//!
//! It never takes `chmod`, `chown`, `fallocate` or `O_TMPFILE`, and its locks are the kernel's own.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use fuser::{
    BackgroundSession, BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags,
    Generation, INodeNo, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyEmpty, ReplyEntry, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use parking_lot::{Mutex, MutexGuard};

use super::{Fixture, Skip};

/// The kernel keeps no name or attribute.
const KEEP: Duration = Duration::ZERO;

/// The inode number of the first file. The folder's is 1.
const FIRST_FILE: u64 = 2;

/// What else the mount refuses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refuses {
    NothingMore,
    /// Also any write that is not at the end of its file.
    Renames,
}

#[derive(Debug)]
struct Object {
    mode: u32,
    bytes: Vec<u8>,
}

/// What the mount holds, and what it has seen.
#[derive(Debug, Default)]
pub(crate) struct Contents {
    objects: Vec<Object>,
    names: BTreeMap<OsString, INodeNo>,
    pub(crate) bytes_written: usize,
    pub(crate) renames: usize,
    /// Writes with `O_DIRECT`, and calls of `fallocate`.
    pub(crate) short_cuts: usize,
    /// A write that would make a file longer than this fails.
    pub(crate) longest_file: Option<usize>,
}

impl Contents {
    pub(crate) fn names(&self) -> Vec<String> {
        self.names.keys().map(|name| name.to_string_lossy().into()).collect()
    }

    fn object(&mut self, inode: INodeNo) -> &mut Object {
        &mut self.objects[(inode.0 - FIRST_FILE) as usize]
    }

    fn attributes(&mut self, inode: INodeNo) -> FileAttr {
        let (kind, mode, size) = if inode == INodeNo::ROOT {
            (FileType::Directory, 0o755, 0)
        } else {
            let object = self.object(inode);
            (FileType::RegularFile, object.mode, object.bytes.len() as u64)
        };
        FileAttr {
            ino: inode,
            size,
            blocks: size.div_ceil(512),
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind,
            perm: mode as u16,
            nlink: 1,
            uid: rustix::process::getuid().as_raw(),
            gid: rustix::process::getgid().as_raw(),
            rdev: 0,
            flags: 0,
            blksize: 4096,
        }
    }
}

struct Server {
    refuses: Refuses,
    contents: Arc<Mutex<Contents>>,
}

impl Filesystem for Server {
    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let mut contents = self.contents.lock();
        match contents.names.get(name).copied() {
            Some(inode) => reply.entry(&KEEP, &contents.attributes(inode), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&KEEP, &self.contents.lock().attributes(inode));
    }

    fn setattr(
        &self,
        _: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        if mode.or(uid).or(gid).is_some() || size.is_some_and(|size| size > 0) {
            return reply.error(Errno::EPERM);
        }
        let mut contents = self.contents.lock();
        if size.is_some() {
            contents.object(inode).bytes.clear();
        }
        reply.attr(&KEEP, &contents.attributes(inode));
    }

    fn create(
        &self,
        _: &Request,
        _: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let mut contents = self.contents.lock();
        let inode = INodeNo(FIRST_FILE + contents.objects.len() as u64);
        contents.objects.push(Object { mode: mode & !umask & 0o777, bytes: Vec::new() });
        contents.names.insert(name.into(), inode);
        let attributes = contents.attributes(inode);
        reply.created(&KEEP, &attributes, Generation(0), FileHandle(0), FopenFlags::empty());
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut contents = self.contents.lock();
        let rest = contents.object(inode).bytes.get(offset as usize..).unwrap_or_default();
        reply.data(&rest[..rest.len().min(size as usize)]);
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let mut contents = self.contents.lock();
        let (start, end) = (offset as usize, offset as usize + data.len());
        contents.short_cuts += usize::from(flags.0 & libc::O_DIRECT != 0);
        if contents.longest_file.is_some_and(|longest| end > longest) {
            return reply.error(Errno::ENOSPC);
        }
        let bytes = &mut contents.object(inode).bytes;
        if self.refuses == Refuses::Renames && start != bytes.len() {
            return reply.error(Errno::EINVAL);
        }
        if start > bytes.len() {
            bytes.resize(start, 0);
        }
        let (over_old, past_end) = data.split_at(data.len().min(bytes.len() - start));
        bytes[start..start + over_old.len()].copy_from_slice(over_old);
        bytes.extend_from_slice(past_end);
        contents.bytes_written += data.len();
        reply.written(data.len() as u32);
    }

    fn fallocate(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: u64,
        _: u64,
        _: i32,
        reply: ReplyEmpty,
    ) {
        self.contents.lock().short_cuts += 1;
        reply.error(Errno::EOPNOTSUPP);
    }

    fn unlink(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        match self.contents.lock().names.remove(name) {
            Some(_) => reply.ok(),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn rename(
        &self,
        _: &Request,
        _: INodeNo,
        old_name: &OsStr,
        _: INodeNo,
        new_name: &OsStr,
        _: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if self.refuses == Refuses::Renames {
            return reply.error(Errno::ENOSYS);
        }
        let mut contents = self.contents.lock();
        let Some(inode) = contents.names.remove(old_name) else {
            return reply.error(Errno::ENOENT);
        };
        contents.names.insert(new_name.into(), inode);
        contents.renames += 1;
        reply.ok();
    }
}

/// It is unmounted when it is dropped.
pub(crate) struct ObjectMount {
    folder: PathBuf,
    contents: Arc<Mutex<Contents>>,
    _session: BackgroundSession,
}

impl ObjectMount {
    /// This skips the case where nothing can be mounted.
    pub(crate) fn new(fx: &Fixture, refuses: Refuses) -> Result<Self> {
        let folder = fx.path();
        std::fs::create_dir(&folder)?;
        let contents = Arc::<Mutex<Contents>>::default();
        let server = Server { refuses, contents: Arc::clone(&contents) };
        let session = fuser::spawn_mount(server, &folder, &fuser::Config::default());
        let _session = session.map_err(|cause| Skip(format!("needs to mount FUSE: {cause}")))?;
        Ok(Self { folder, contents, _session })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The mount answers nothing while this is held.
    pub(crate) fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock()
    }
}
