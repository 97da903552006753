//! Replacing a file: by a draft, and by a batch, which must treat the old file alike.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;
use std::process::{Child, Stdio};

use hipfile::{CachePolicy, Draft, Error, Placement, RegisteredFile, StreamTransfer, WriteBatch};
use rustix::fs::{Mode, XattrFlags, getxattr, setxattr};
use rustix::process::{geteuid, umask};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::batches::run;
use crate::support::object_mount::{ObjectMount, Refuses};
use crate::support::served::{Protocol, Served};
use crate::support::*;

const ACCESS_ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";

/// A user and a group that are not ours.
const STRANGER: u32 = 1234;

type Replace = fn(&Fixture, &Path, &[u8]) -> hipfile::Result<()>;

const REPLACERS: [Replace; 2] = [by_draft, by_batch];

fn by_draft(fx: &Fixture, path: &Path, bytes: &[u8]) -> hipfile::Result<()> {
    let draft = Draft::new(path)?;
    draft.file().write_all_at(&fx.gpu.alloc_from(bytes)?, 0)?;
    draft.commit()
}

fn by_batch(fx: &Fixture, path: &Path, bytes: &[u8]) -> hipfile::Result<()> {
    let buffer = fx.gpu.alloc_from(bytes)?;
    let mut batch = WriteBatch::new(&fx.gpu);
    batch.write_file(path, [(&buffer, 0)]);
    batch.run()?.total().map(drop)
}

fn mode_of(path: &Path) -> Result<u32> {
    Ok(fs::symlink_metadata(path)?.mode() & 0o7777)
}

fn set_mode(path: &Path, mode: u32) -> Outcome {
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}

fn count_files(fx: &Fixture) -> Result<usize> {
    Ok(fs::read_dir(fx.folder())?.count())
}

/// The kernel's form of a list that lets the owner and [`STRANGER`] read and write, and nobody else.
fn strangers_acl() -> Vec<u8> {
    let entry = |tag: u16, permissions: u16, id: u32| {
        [&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    let version = 2u32.to_le_bytes().to_vec();
    let owner = entry(0x01, 6, u32::MAX);
    let stranger = entry(0x02, 6, STRANGER);
    let group = entry(0x04, 0, u32::MAX);
    let mask = entry(0x10, 6, u32::MAX);
    let others = entry(0x20, 0, u32::MAX);
    [version, owner, stranger, group, mask, others].concat()
}

fn set_strangers_acl(path: &Path, attribute: &str) -> Outcome {
    let set = setxattr(path, attribute, &strangers_acl(), XattrFlags::empty());
    skip_unless(set.is_ok(), "needs a file system with ACLs")
}

fn acl_of(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = [0; 256];
    getxattr(path, ACCESS_ACL, &mut bytes).ok().map(|len| bytes[..len].to_vec())
}

pub fn a_draft_replaces_the_file_only_when_it_is_committed(fx: &Fixture) -> Outcome {
    let data = pattern(1, 5 * MIB + 1);
    let buffer = fx.gpu.alloc_from(&data)?;
    let path = fx.path_with(b"old")?;
    let dropped = Draft::new(&path)?;
    dropped.file().write_all_at(&buffer, 0)?;
    drop(dropped);
    assert_eq!((fs::read(&path)?, count_files(fx)?), (b"old".into(), 1));

    let draft = Draft::new(&path)?;
    let write = draft.file().write_at_background(&buffer, 0)?;
    assert_eq!(fs::read(&path)?, b"old");
    std::thread::spawn(|| draft.commit()).join().unwrap()?;
    assert_same(&fs::read(&path)?, &data);
    assert_eq!((write.wait()?, count_files(fx)?), (data.len(), 1));

    // A folder takes the name meanwhile, so the rename fails.
    let blocked = fx.path();
    let draft = Draft::new(&blocked)?;
    fs::create_dir(&blocked)?;
    assert_fails!(draft.commit(), Error::Os { .. }, "rename");
    assert_eq!(count_files(fx)?, 2);
    Ok(())
}

pub fn a_draft_that_lacks_a_write_cannot_be_committed(fx: &Fixture) -> Outcome {
    let buffer = fx.gpu.alloc_from(b"new")?;
    let (path, served) = (fx.path_with(b"old")?, Served::new()?);
    served.put("object", b"old");
    let foreign = fx.other_device(|_| {})?.stream()?;
    // No file system has a file this long, but the offset is valid, so only the write itself fails.
    let far = i64::MAX as u64 - 3;
    let spoilers: [&dyn Fn(&RegisteredFile); 4] = [
        &|file| drop(file.write_at(&buffer, u64::MAX)),
        &|file| drop(file.write_at_async(&buffer, 3, &foreign)),
        &|file| drop(file.write_at_background(&buffer, far)),
        &|file| {
            let mut batch = WriteBatch::new(&fx.gpu);
            batch.write_at(file, &buffer, u64::MAX);
            drop(batch.run());
        },
    ];
    // tmpfs does have such files.
    let is_limited = fs::File::create(fx.path())?.set_len(far).is_err();
    for place in [path.clone(), served.url(Protocol::S3, "object").into()] {
        for (index, spoil) in
            spoilers.iter().enumerate().filter(|(index, _)| is_limited || *index != 2)
        {
            let draft = Draft::new(&place)?;
            draft.file().write_all_at(&buffer, 0)?;
            spoil(draft.file());
            assert!(draft.commit().is_err(), "{index} to {place:?}");
        }
    }
    assert_eq!((fs::read(path)?, served.get("object")), (b"old".into(), Some(b"old".into())));
    Ok(())
}

pub fn what_cannot_be_replaced_is_refused_at_once(fx: &Fixture) -> Outcome {
    let pipe = fx.path();
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, Mode::from(0o600))?;
    for in_place in [false, true] {
        let open = |path: &Path| Draft::builder().in_place(in_place).open(path);
        let kind = |name: &str| open(&fx.folder().join(name)).unwrap_err().kind();
        assert_fails!(open(fx.folder()), Error::NotAFile { .. }, "a directory");
        assert_fails!(open(&pipe), Error::NotAFile { .. }, "a pipe");
        assert_invalid!(open(Path::new("")), "no file name");
        assert_eq!(kind("absent/file"), ErrorKind::NotFound);
        assert_eq!(kind("absent/"), ErrorKind::NotADirectory);
        assert_eq!(kind("absent/."), ErrorKind::NotADirectory);
        assert_eq!(kind(&"n".repeat(256)), ErrorKind::InvalidFilename);
    }
    assert_eq!(count_files(fx)?, 1);
    Ok(())
}

pub fn a_name_may_have_255_bytes(fx: &Fixture) -> Outcome {
    let path = fx.folder().join("n".repeat(255));
    for (replace, bytes) in REPLACERS.into_iter().zip([b"one", b"two"]) {
        replace(fx, &path, bytes)?;
        assert_eq!((fs::read(&path)?, count_files(fx)?), (bytes.into(), 1));
    }
    Ok(())
}

pub fn the_old_mode_is_kept_under_any_umask(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    for mask in [0o000, 0o022, 0o077] {
        umask(Mode::from(mask));
        for replace in REPLACERS {
            for mode in [0o600, 0o640, 0o604, 0o444, 0o666, 0o4755] {
                let path = fx.path_with(b"old")?;
                set_mode(&path, mode)?;
                replace(fx, &path, b"new")?;
                assert_eq!(mode_of(&path)?, mode & 0o777, "{mode:o} under {mask:o}");
            }
            let new = fx.path();
            replace(fx, &new, b"new")?;
            assert_eq!(mode_of(&new)?, 0o666 & !mask);
        }
        let chosen = fx.path();
        Draft::builder().mode(0o750).open(&chosen)?.commit()?;
        Draft::builder().mode(0o777).open(&chosen)?.commit()?;
        assert_eq!(mode_of(&chosen)?, 0o750 & !mask);
    }
    Ok(())
}

pub fn a_link_is_replaced_unless_it_is_followed(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let in_place: Replace = |_, path, _| Draft::builder().in_place(true).open(path)?.commit();
    let blob = fx.path_with(b"old")?;
    let link_to = |target: &Path| {
        let link = fx.path();
        symlink(target, &link).map(|()| link)
    };
    for (mode, mask) in [(0o600, 0o000), (0o640, 0o022), (0o666, 0o022), (0o644, 0o077)] {
        umask(Mode::from(mask));
        set_mode(&blob, mode)?;
        for replace in [by_draft, by_batch, in_place] {
            let (live, dangling) = (link_to(&blob)?, link_to(&fx.path())?);
            replace(fx, &live, b"new")?;
            replace(fx, &dangling, b"new")?;
            assert_eq!((mode_of(&live)?, mode_of(&dangling)?), (mode & !mask, 0o666 & !mask));
            assert_eq!(fs::read(&blob)?, b"old");
        }
    }
    let link = link_to(&blob)?;
    Draft::builder().follow_link(true).open(&link)?.commit()?;
    assert!(link.is_symlink());
    assert_eq!((fs::read(&blob)?, mode_of(&blob)?), (Vec::new(), 0o644));
    Ok(())
}

pub fn the_old_acl_is_kept_and_the_folders_is_not_added(fx: &Fixture) -> Outcome {
    let (listed, plain) = (fx.path_with(b"old")?, fx.path_with(b"old")?);
    set_strangers_acl(&listed, ACCESS_ACL)?;
    set_mode(&plain, 0o640)?;
    for replace in REPLACERS {
        replace(fx, &listed, b"new")?;
        assert_eq!((acl_of(&listed), mode_of(&listed)?), (Some(strangers_acl()), 0o660));
    }
    set_strangers_acl(fx.folder(), DEFAULT_ACL)?;
    for replace in REPLACERS {
        replace(fx, &plain, b"new")?;
        assert_eq!((acl_of(&plain), mode_of(&plain)?), (None, 0o640));
    }
    Ok(())
}

pub fn the_owner_is_kept_or_else_access_narrows(fx: &Fixture) -> Outcome {
    let strangers_file = |mode| {
        let path = fx.path_with(b"old")?;
        set_mode(&path, mode)?;
        let given = chown(&path, Some(STRANGER), Some(STRANGER));
        skip_unless(given.is_ok(), "needs leave to give files away").map(|()| path)
    };
    for replace in REPLACERS {
        let path = strangers_file(0o640)?;
        replace(fx, &path, b"new")?;
        let status = fs::metadata(&path)?;
        assert_eq!((status.uid(), status.gid(), mode_of(&path)?), (STRANGER, STRANGER, 0o640));
    }

    let listed = strangers_file(0o600)?;
    set_strangers_acl(&listed, ACCESS_ACL)?;
    let narrowed = [
        (strangers_file(0o666)?, 0o666),
        (strangers_file(0o664)?, 0o644),
        (strangers_file(0o640)?, 0o600),
        (strangers_file(0o604)?, 0o600),
        (listed, 0o600),
    ];
    // Capabilities belong to a thread.
    let without_chown = || {
        let mut sets = capabilities(None)?;
        sets.effective.remove(CapabilitySet::CHOWN);
        set_capabilities(None, sets)?;
        for (path, mode) in &narrowed {
            Draft::new(path)?.commit()?;
            assert_eq!(fs::metadata(path)?.uid(), geteuid().as_raw());
            assert_eq!((mode_of(path)?, acl_of(path)), (*mode, None));
        }
        Ok(())
    };
    on_another_thread(without_chown)
}

pub fn a_mount_without_chmod_takes_a_second_save(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    umask(Mode::from(0o022));
    let mount = ObjectMount::new(fx, Refuses::NothingMore)?;
    let path = mount.folder().join("file");
    for (round, replace) in [by_draft, by_draft, by_batch].into_iter().enumerate() {
        replace(fx, &path, &[round as u8])?;
        assert_eq!((fs::read(&path)?, mode_of(&path)?), (vec![round as u8], 0o644));
        assert_eq!(mount.contents().names(), ["file"]);
    }
    Ok(())
}

/// Starts a process that holds a draft for `path` until it is killed.
fn start_writer(fx: &Fixture, path: &Path) -> Result<Child> {
    let mut command = fx.child(&path.to_string_lossy())?;
    let mut writer = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let line = BufReader::new(writer.stdout.take().unwrap()).lines().next();
    assert_eq!(line.transpose()?.as_deref(), Some("writing"));
    Ok(writer)
}

fn be_writer(fx: &Fixture, path: &str) -> Outcome {
    let draft = Draft::new(path)?;
    draft.file().write_all_at(&fx.buffer(KIB)?, 0)?;
    println!("writing");
    std::io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

pub fn a_killed_writers_draft_goes_and_a_living_ones_stays(fx: &Fixture) -> Outcome {
    match role() {
        None => return passes(&mut fx.child("alone")?),
        Some(path) if path != "alone" => return be_writer(fx, &path),
        Some(_) => {}
    }
    let mount = ObjectMount::new(fx, Refuses::NothingMore)?;
    let path = mount.folder().join("file");
    let drafts = || mount.contents().names().iter().filter(|name| name.ends_with(".tmp")).count();
    for replace in REPLACERS {
        let writer = start_writer(fx, &path)?;
        replace(fx, &path, b"new")?;
        assert_eq!(drafts(), 1);
        kill(writer)?;
        replace(fx, &mount.folder().join("other"), b"new")?;
        assert_eq!(drafts(), 1);
        replace(fx, &path, b"new")?;
        assert_eq!(drafts(), 0);
    }

    // The dead writer had the second name, and the first is free again.
    let first = Draft::new(&path)?;
    kill(start_writer(fx, &path)?)?;
    first.commit()?;
    assert_eq!(drafts(), 1);
    by_draft(fx, &path, b"new")?;
    assert_eq!(drafts(), 0);
    Ok(())
}

pub fn a_killed_writer_leaves_nothing_on_a_local_disk(fx: &Fixture) -> Outcome {
    if let Some(path) = role() {
        return be_writer(fx, &path);
    }
    let (file, path) = fx.file_with(b"old")?;
    let kind = file.mount().map(|mount| mount.file_system).unwrap_or_default();
    skip_unless(["ext4", "xfs", "tmpfs"].contains(&&*kind), "needs ext4, XFS or tmpfs")?;
    kill(start_writer(fx, &path)?)?;
    assert_eq!((fs::read(&path)?, count_files(fx)?), (b"old".into(), 1));
    Ok(())
}

pub fn racing_writers_each_publish_a_whole_file(fx: &Fixture) -> Outcome {
    const LEN: usize = 20 * KIB;
    let path = fx.path();
    let write = |writer: u8| {
        for _ in 0..20 {
            REPLACERS[usize::from(!writer.is_multiple_of(4))](fx, &path, &[writer; LEN])?;
            let found = fs::read(&path)?;
            assert_same(&found, &[found[0]; LEN]);
        }
        anyhow::Ok(())
    };
    on_threads(0..12, write)?;
    assert_eq!(count_files(fx)?, 1);
    Ok(())
}

pub fn a_mount_without_rename_fails_before_writing(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let mount = ObjectMount::new(fx, Refuses::Renames)?;
    for replace in REPLACERS {
        let result = replace(fx, &mount.folder().join("file"), b"new");
        let error = assert_fails!(result, Error::Os { .. }, "rename", "in place");
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        let contents = mount.contents();
        assert_eq!((contents.bytes_written, contents.names().len()), (0, 0));
    }
    Ok(())
}

pub fn a_batch_tries_a_mounts_rename_only_once(fx: &Fixture) -> Outcome {
    const FILES: usize = 20;
    run_alone(fx)?;
    let mount = ObjectMount::new(fx, Refuses::NothingMore)?;
    for number in 0..FILES {
        by_batch(fx, &mount.folder().join(number.to_string()), b"new")?;
    }
    assert_eq!(mount.contents().renames, FILES + 1);
    Ok(())
}

pub fn an_in_place_draft_is_written_in_order(fx: &Fixture) -> Outcome {
    const PART: usize = 3 * MIB + 1;
    const PARTS: usize = 6;
    run_alone(fx)?;
    let mount = ObjectMount::new(fx, Refuses::Renames)?;
    let path = mount.folder().join("file");
    let data = pattern(1, PARTS * PART);
    let on_device = fx.gpu.alloc_from(&data)?;
    let mut on_host = fx.gpu.alloc_host::<u8>(data.len())?;
    on_host.as_mut_slice()?.copy_from_slice(&data);
    let check = |write: &dyn Fn(&hipfile::RegisteredFile) -> Outcome| {
        let draft = Draft::builder().in_place(true).open(&path)?;
        write(draft.file())?;
        draft.commit()?;
        assert_same(&fs::read(&path)?, &data);
        anyhow::Ok(())
    };

    for way in WAYS {
        check(&|file| Ok(way.write(fx, file, &on_device, 0).map(drop)?))?;
        // The parts alternate between two backends and two policies, and are listed backwards.
        check(&|file| {
            let bypassing = file.with_cache_policy(CachePolicy::Bypass);
            let mut batch = WriteBatch::new(&fx.gpu);
            for start in (0..PARTS).rev().map(|part| part * PART) {
                let range = start..start + PART;
                match start / PART % 2 {
                    0 => batch.write_at(&bypassing, on_device.slice(range)?, start as u64),
                    _ => batch.write_at(file, on_host.slice(range)?, start as u64),
                };
            }
            assert_eq!(run!(fx, way, batch)?.total()?, data.len());
            Ok(())
        })?;
    }
    check(&|file| {
        let all = Placement::new(0, 0, data.len());
        let late = StreamTransfer::write(file, &on_device, all).place_at_turn(move || Some(all));
        assert_eq!(late.enqueue(&fx.stream)?.wait()?, data.len());
        Ok(())
    })?;
    assert_eq!(mount.contents().short_cuts, 0);
    assert_eq!(mount.contents().names(), ["file"]);
    Ok(())
}

pub fn an_in_place_draft_keeps_the_order_of_its_requests(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let mount = ObjectMount::new(fx, Refuses::Renames)?;
    let path = mount.folder().join("file");
    let data = pattern(2, 8 * MIB + 20);
    let buffer = fx.gpu.alloc_from(&data)?;
    let draft = Draft::builder().in_place(true).open(&path)?;
    // Left to themselves, the small writes would pass the large one.
    let large = draft.file().write_at_background(buffer.slice(..8 * MIB)?, 0)?;
    let small = buffer.slice(8 * MIB..8 * MIB + 10)?;
    let small = draft.file().write_at_background(small, 8 * MIB as u64)?;
    draft.file().write_all_at(buffer.slice(8 * MIB + 10..)?, 8 * MIB as u64 + 10)?;
    assert_eq!((large.wait()?, small.wait()?), (8 * MIB, 10));
    draft.commit()?;
    assert_same(&fs::read(&path)?, &data);
    Ok(())
}

pub fn an_in_place_write_fails_as_a_whole(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let mount = ObjectMount::new(fx, Refuses::NothingMore)?;
    let path = mount.folder().join("file");
    let buffer = fx.gpu.alloc_from(b"ab")?;
    for way in WAYS {
        // The entries after a gap are held back until all have come.
        let write_with_gaps = |draft: &Draft| {
            let mut batch = WriteBatch::new(&fx.gpu);
            [0, 3, 6].into_iter().for_each(|at| _ = batch.write_at(draft.file(), &buffer, at));
            run!(fx, way, batch)
        };
        mount.contents().longest_file = None;
        let draft = Draft::builder().in_place(true).open(&path)?;
        assert_eq!(write_with_gaps(&draft)?.total()?, 6);
        draft.commit()?;
        assert_eq!(fs::read(&path)?, b"ab\0ab\0ab");

        mount.contents().longest_file = Some(4);
        let draft = Draft::builder().in_place(true).open(&path)?;
        for result in write_with_gaps(&draft)?.iter() {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::StorageFull);
        }
        drop(draft);
        assert!(mount.contents().names().is_empty());
    }
    Ok(())
}
