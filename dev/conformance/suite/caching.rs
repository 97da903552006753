//! What a transfer leaves in the page cache, and why.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hipfile::internals::core::store::file::File;
use hipfile::internals::core::store::file::fill_cost::{self, Cost};
use hipfile::internals::core::store::file::interceptor::Method;
use hipfile::safetensors::{Checkpoint, Dtype, LoadOptions, Model, Rank, SnapshotPool, Target};
use hipfile::{
    CachePolicy, Caching, Device, DeviceBuffer, DirectMode, Direction, ReadBatch, RegisteredFile,
    WriteBatch, internals,
};
use hipfile_conformance::bytes_from_disk;

use crate::support::cache::{Counted, cached_percent, needs_a_disk};
use crate::support::object_mount::{ObjectMount, Refuses};
use crate::support::*;

const LEN: usize = 32 * MIB;

/// A model has this many tensors, of 512 rows each.
const TENSORS: usize = 8;

/// A device that never takes the direct path, with this setting for the cache.
fn device(fx: &Fixture, cache: CachePolicy) -> Result<Device> {
    fx.only_once_per_runtime()?;
    needs_a_disk(fx)?;
    fx.other_device(|config| {
        config.direct = DirectMode::Off;
        config.cache = cache;
    })
}

fn cold_file(fx: &Fixture) -> Result<PathBuf> {
    let path = fx.path_with(&pattern(21, LEN))?;
    evict(&path).map(|()| path)
}

fn checkpoint<'a>(gpu: &Device, data: &'a DeviceBuffer<u8>) -> Result<Checkpoint<'a>> {
    let mut checkpoint = Checkpoint::new(gpu);
    let len = LEN / TENSORS;
    for number in 0..TENSORS {
        let bytes = data.slice(number * len..(number + 1) * len)?;
        checkpoint.add(number.to_string(), Dtype::U8, &[512, len / 512], bytes)?;
    }
    Ok(checkpoint)
}

fn save_cold_model(gpu: &Device, path: &Path) -> Outcome {
    checkpoint(gpu, &gpu.alloc_from(&pattern(21, LEN))?)?.save(path)?;
    evict(path)
}

/// Loads a whole model, and checks its bytes.
fn load(gpu: &Device, path: &Path) -> Outcome {
    let tensors = Model::open(path)?.load(gpu)?;
    let bytes = tensors.values().map(|tensor| tensor.data().to_vec());
    assert_same(&bytes.collect::<hipfile::Result<Vec<_>>>()?.concat(), &pattern(21, LEN));
    Ok(())
}

fn caching_of_read(file: &RegisteredFile, buffer: &DeviceBuffer<u8>) -> Result<Option<Caching>> {
    Ok(file.explain(Direction::Read, buffer, 0)?.caching())
}

fn caching_of_load(gpu: &Device, path: &Path) -> Result<Option<Caching>> {
    Ok(Model::open(path)?.explain(&gpu.alloc::<u8>(LEN)?, &LoadOptions::new())?.caching())
}

/// Reading a header, and the edges of a direct read, bring a little into the cache. How much
/// depends on the disk's readahead.
#[track_caller]
fn assert_cold(path: &Path) {
    let percent = cached_percent(path).unwrap();
    assert!(percent < 30, "{percent} % of {path:?} is cached");
}

#[track_caller]
fn assert_cached(path: &Path) {
    assert_eq!(cached_percent(path).unwrap(), 100, "of {path:?}");
}

pub fn the_policy_decides_what_stays_in_the_page_cache(fx: &Fixture) -> Outcome {
    use CachePolicy::{Auto, Bypass, NoReuse, Use};
    let path = cold_file(fx)?;
    for (setting, policy, read, write) in [
        (Auto, Auto, Caching::Fits, Caching::LargeWrite),
        (Auto, NoReuse, Caching::NoReuse, Caching::NoReuse),
        (Auto, Use, Caching::UseRequested, Caching::UseRequested),
        (Auto, Bypass, Caching::BypassRequested, Caching::BypassRequested),
        (Use, Auto, Caching::UseRequested, Caching::UseRequested),
        (Bypass, Auto, Caching::BypassRequested, Caching::BypassRequested),
        (Bypass, Use, Caching::UseRequested, Caching::UseRequested),
    ] {
        let buffer = device(fx, setting)?.alloc::<u8>(LEN)?;
        let file = open(&path, 0)?.with_cache_policy(policy);
        for (direction, caching) in [(Direction::Read, read), (Direction::Write, write)] {
            evict(&path)?;
            let explanation = file.explain(direction, &buffer, 0)?;
            assert_eq!(explanation.caching(), Some(caching));
            assert!(explanation.to_string().contains(&format!("page cache: {caching}")));
            match direction {
                Direction::Read => file.read_exact_at(&buffer, 0)?,
                Direction::Write => file.write_all_at(&buffer, 0)?,
            }
            let percent = if caching.uses_cache() { 100 } else { 0 };
            assert_eq!(cached_percent(&path)?, percent, "a {direction} with {caching:?}");
        }
    }
    assert_same(&fs::read(&path)?, &pattern(21, LEN));
    Ok(())
}

pub fn a_whole_file_is_fetched_in_blocks_once(fx: &Fixture) -> Outcome {
    let gpu = device(fx, CachePolicy::Auto)?;
    let (path, stream) = (cold_file(fx)?, gpu.stream()?);
    for way in WAYS {
        evict(&path)?;
        let disk = Arc::new(Counted::default());
        let file = File::open(&path, rustix::fs::OFlags::RDONLY)?.with_interceptor(disk.clone());
        let file = internals::file(file);
        let read = || -> Result<usize> {
            let buffer = gpu.alloc::<u8>(LEN)?;
            match way {
                Way::Ordered => file.read_exact_at_async(&buffer, 0, &stream)?.wait()?,
                _ => way.read(fx, &file, &buffer, 0)?,
            };
            assert_same(&buffer.to_vec()?, &pattern(21, LEN));
            Ok(disk.bytes(Method::Fill))
        };
        let filled = read()?;
        assert!(filled > 0, "{way:?}");
        assert_cached(&path);
        assert_eq!(caching_of_read(&file, &gpu.alloc(LEN)?)?, Some(Caching::Cached));
        assert_eq!(read()?, filled, "a cached file was fetched again");
    }
    Ok(())
}

pub fn a_part_of_a_file_stays_out(fx: &Fixture) -> Outcome {
    let buffer = device(fx, CachePolicy::Auto)?.alloc::<u8>(LEN / 4)?;
    let path = cold_file(fx)?;
    let file = RegisteredFile::open(&path)?;
    assert_eq!(caching_of_read(&file, &buffer)?, Some(Caching::Partial));
    file.read_exact_at(&buffer, 0)?;
    assert_eq!(cached_percent(&path)?, 0);
    Ok(())
}

pub fn a_file_opened_direct_stays_out_under_any_setting(fx: &Fixture) -> Outcome {
    let path = cold_file(fx)?;
    let direct = open(&path, libc::O_DIRECT)?;
    let automatic = direct.with_cache_policy(CachePolicy::Auto);
    for (setting, file) in [(CachePolicy::Use, direct), (CachePolicy::Auto, automatic)] {
        let buffer = device(fx, setting)?.alloc::<u8>(LEN)?;
        assert_eq!(caching_of_read(&file, &buffer)?, Some(Caching::OpenedDirect));
        file.read_exact_at(&buffer, 0)?;
        assert_eq!(cached_percent(&path)?, 0);
    }
    Ok(())
}

pub fn the_direct_path_leaves_the_cache_empty(fx: &Fixture) -> Outcome {
    skip_unless(double::plays("ais"), "needs the double's direct path")?;
    needs_a_disk(fx)?;
    let (path, buffer) = (cold_file(fx)?, fx.buffer(LEN)?);
    let file = RegisteredFile::open(&path)?;
    assert_eq!(caching_of_read(&file, &buffer)?, Some(Caching::DirectPath));
    file.read_exact_at(&buffer, 0)?;
    assert_eq!(cached_percent(&path)?, 0);
    Ok(())
}

pub fn a_model_is_left_cached_by_any_way_to_load_it(fx: &Fixture) -> Outcome {
    let (gpu, path) = (device(fx, CachePolicy::Auto)?, fx.path());
    save_cold_model(&gpu, &path)?;
    assert_eq!(caching_of_load(&gpu, &path)?, Some(Caching::Fits));
    load(&gpu, &path)?;
    assert_cached(&path);
    assert_eq!(caching_of_load(&gpu, &path)?, Some(Caching::Cached));

    evict(&path)?;
    let model = Model::open(&path)?;
    for info in model.tensors() {
        model.load_with(&gpu, &LoadOptions::new().only([info.name()]))?;
    }
    assert_cached(&path);

    // A rank's columns lie in every block, and the other ranks want the rest.
    evict(&path)?;
    model.load_with(&gpu, &LoadOptions::new().split(1, 4, |_| Some(1)))?;
    assert_cached(&path);

    evict(&path)?;
    model.load_with(&gpu, &LoadOptions::new().cache_policy(CachePolicy::NoReuse))?;
    assert_cold(&path);
    Ok(())
}

pub fn a_model_that_does_not_fit_stays_out(fx: &Fixture) -> Outcome {
    let gpu = device(fx, CachePolicy::Auto)?;
    let one_of_many = fx.folder().join("model-00001-of-9999999.safetensors");
    save_cold_model(&gpu, &one_of_many)?;
    assert_eq!(caching_of_load(&gpu, &one_of_many)?, Some(Caching::TooLarge));
    load(&gpu, &one_of_many)?;
    assert_cold(&one_of_many);

    // This one's last tensor is a hole of 8 TiB.
    let huge = fx.path();
    let end = LEN + (8 << 40);
    let header = format!(
        r#"{{"a":{{"dtype":"U8","shape":[{LEN}],"data_offsets":[0,{LEN}]}},
            "b":{{"dtype":"U8","shape":[{}],"data_offsets":[{LEN},{end}]}}}}"#,
        end - LEN
    );
    fs::write(&huge, crate::safetensors::framed(&header, &pattern(21, LEN)))?;
    let file = fs::OpenOptions::new().write(true).open(&huge)?;
    file.set_len((8 + header.len() + end) as u64)?;
    evict(&huge)?;
    assert_eq!(caching_of_load(&gpu, &huge)?, Some(Caching::TooLarge));
    let tensors = Model::open(&huge)?.load_with(&gpu, &LoadOptions::new().only(["a"]))?;
    assert_same(&tensors["a"].data().to_vec()?, &pattern(21, LEN));
    file.set_len(LEN as u64)?;
    assert_cold(&huge);
    Ok(())
}

pub fn storage_that_outruns_the_cpus_is_read_around_the_cache(fx: &Fixture) -> Outcome {
    let gpu = device(fx, CachePolicy::Auto)?;
    // The verdict is the whole process's.
    run_alone(fx)?;
    let path = fx.path();
    save_cold_model(&gpu, &path)?;
    let second = Duration::from_secs(1);
    let cost = Cost { bytes: 1 << 30, fetched: 1 << 30, cpu_time: second, elapsed: second };
    fill_cost::note(rustix::fs::stat(&path)?.st_dev, cost, 1);
    assert_eq!(caching_of_load(&gpu, &path)?, Some(Caching::FastStorage));
    load(&gpu, &path)?;
    assert_cold(&path);
    Ok(())
}

pub fn a_fuse_mount_is_read_around_the_cache(fx: &Fixture) -> Outcome {
    let buffer = device(fx, CachePolicy::Auto)?.alloc::<u8>(LEN)?;
    let mount = ObjectMount::new(fx, Refuses::NothingMore)?;
    let path = mount.folder().join("file");
    fs::write(&path, pattern(21, LEN))?;
    let file = RegisteredFile::open(&path)?;
    assert_eq!(caching_of_read(&file, &buffer)?, Some(Caching::Fuse));
    assert_reads(&file, &buffer, &pattern(21, LEN))
}

pub fn ranks_that_load_together_read_the_disk_once(fx: &Fixture) -> Outcome {
    let gpu = device(fx, CachePolicy::Auto)?;
    if let Some(path) = role() {
        // The first load brings this program's own pages in.
        save_cold_model(&gpu, &fx.folder().join("own"))?;
        load(&gpu, &fx.folder().join("own"))?;
        let before = bytes_from_disk();
        load(&gpu, path.as_ref())?;
        println!("{}", bytes_from_disk() - before);
        return Ok(());
    }
    let path = fx.path();
    save_cold_model(&gpu, &path)?;
    let start = |_| -> Result<_> {
        Ok(fx.child(path.to_str().unwrap())?.stdout(std::process::Stdio::piped()).spawn()?)
    };
    let mut total = 0;
    for rank in (0..4).map(start).collect::<Result<Vec<_>>>()? {
        let output = rank.wait_with_output()?;
        assert!(output.status.success());
        total += String::from_utf8(output.stdout)?.trim().parse::<usize>()?;
    }
    assert!((LEN..=LEN * 115 / 100).contains(&total), "the ranks read {total} bytes");
    Ok(())
}

pub fn only_a_blocking_save_is_left_cached_unless_asked(fx: &Fixture) -> Outcome {
    let gpu = device(fx, CachePolicy::Auto)?;
    let data = gpu.alloc_from(&pattern(21, LEN))?;
    let checkpoint = checkpoint(&gpu, &data)?;
    let (pool, stream) = (SnapshotPool::new(&gpu, LEN + MIB, 0)?, gpu.stream()?);
    let path = fx.path();
    let target = Target::file(&path);

    checkpoint.save(&path)?;
    assert_cached(&path);
    // Only pages that have been written back can be dropped.
    rustix::fs::fadvise(fs::File::open(&path)?, 0, None, rustix::fs::Advice::DontNeed)?;
    assert_eq!(cached_percent(&path)?, 0);
    load(&gpu, &path)?;

    checkpoint.save_to(&target.clone().cache_policy(CachePolicy::NoReuse))?;
    assert_cold(&path);
    checkpoint.save_async(&target, &pool, &stream)?.wait()?;
    assert_cold(&path);
    checkpoint.save_async(&target.cache_policy(CachePolicy::Auto), &pool, &stream)?.wait()?;
    assert_cached(&path);
    load(&gpu, &path)?;

    let folder = fx.path();
    let rank = Rank::join(&folder, 0, 1)?;
    checkpoint.save_to(&rank.target(1))?;
    rank.commit(1)?;
    assert_cold(Model::open(&folder)?.tensors()[0].path());
    Ok(())
}

pub fn files_by_path_stay_out_unless_asked(fx: &Fixture) -> Outcome {
    let gpu = device(fx, CachePolicy::Auto)?;
    let data = gpu.alloc_from(&pattern(21, MIB))?;
    for (policy, percent) in [(None, 0), (Some(CachePolicy::Use), 100)] {
        let path = fx.path();
        let mut writes = WriteBatch::new(&gpu);
        policy.into_iter().for_each(|policy| writes.set_cache_policy(policy));
        writes.write_file(&path, [(&data, 0)]);
        writes.run()?.total()?;
        assert_eq!(cached_percent(&path)?, percent, "after a write");

        evict(&path)?;
        let buffer = gpu.alloc::<u8>(MIB)?;
        let mut reads = ReadBatch::new(&gpu);
        policy.into_iter().for_each(|policy| reads.set_cache_policy(policy));
        reads.read_file(&path, [(&buffer, 0)]);
        reads.run()?.total()?;
        assert_same(&buffer.to_vec()?, &pattern(21, MIB));
        assert_eq!(cached_percent(&path)?, percent, "after a read");
    }
    Ok(())
}
