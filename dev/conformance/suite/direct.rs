//! The direct path: which bytes take it, how it falls back, and what the user is told.
#![allow(unsafe_code)]

use std::fs;
use std::os::unix::process::ExitStatusExt;

use hipfile::Direction::{Read, Write};
use hipfile::{
    Backend, CachePolicy, Device, DirectMode, Direction, Error, Reason, RegisteredFile, Runtime,
};

use crate::support::*;

const LEN: usize = 12 * MIB;

/// The bytes that the direct and the staged backend have carried.
fn carried(gpu: &Device, direction: Direction) -> [usize; 2] {
    [Backend::Direct, Backend::Staged]
        .map(|backend| gpu.stats().totals(backend, direction).bytes as usize)
}

fn fallbacks(gpu: &Device, direction: Direction) -> Vec<(Reason, u64)> {
    gpu.stats().fallbacks(direction).collect()
}

/// For a case that needs a direct path that works on a stream, the double's or a real one. It gives
/// the data, and a file of it opened with `O_DIRECT`.
fn with_direct_path(fx: &Fixture) -> Result<(Vec<u8>, RegisteredFile)> {
    if double::is_loaded() {
        double::fail(0, 0, 0);
    }
    let data = pattern(1, LEN);
    let file = open(&fx.path_with(&data)?, libc::O_DIRECT)?;
    // A device of its own, so that the fixture's counters stay at zero.
    let gpu = fx.other_device(|_| {})?;
    file.read_exact_at_async(&gpu.alloc::<u8>(MIB)?, 0, &gpu.stream()?)?.wait()?;
    skip_unless(carried(&gpu, Read) == [MIB, 0], "needs a direct path")?;
    Ok((data, file))
}

/// The same for a case that scripts the double.
fn scripted(fx: &Fixture) -> Result<(Vec<u8>, RegisteredFile)> {
    skip_unless(double::plays("ais"), "needs the double's direct path")?;
    with_direct_path(fx)
}

pub fn explain_and_counters_agree_on_what_carried_the_bytes(fx: &Fixture) -> Outcome {
    let (file, buffer) = (open(&fx.path_with(&pattern(1, LEN))?, libc::O_DIRECT)?, fx.buffer(LEN)?);
    // The first transfer is what finds out that a driver refuses.
    file.read_exact_at(&buffer, 0)?;
    let (before, explanation) = (carried(&fx.gpu, Read), file.explain(Read, &buffer, 0)?);
    file.read_exact_at(&buffer, 0)?;
    let after = carried(&fx.gpu, Read);
    assert_eq!(
        [after[0] - before[0], after[1] - before[1]],
        [Backend::Direct, Backend::Staged].map(|backend| explanation.of(backend).bytes)
    );
    assert_eq!(after[0] + after[1], 2 * LEN);
    assert!(
        fx.gpu.stats().totals(explanation.chosen().unwrap(), Read).time > std::time::Duration::ZERO
    );

    let expected = match fx.target.name {
        "double" if double::plays("ais") => None,
        "double" if double::plays("midway") => Some(Reason::Refused),
        // `cargo xtask sim --rocm 7` sets the variable.
        "hip" if let Ok(mode) = std::env::var("HIPFILE_SIM_AIS") => match &*mode {
            "works" | "unannounced" => None,
            "no-route" => Some(Reason::Refused),
            _ => Some(Reason::NoKernelSupport),
        },
        "hip" | "cuda" => explanation.of(Backend::Direct).reasons.first().copied(),
        _ => Some(Reason::NoDirectIo),
    };
    assert_eq!(explanation.of(Backend::Direct).reasons.first(), expected.as_ref());
    let backend = if expected.is_some() { Backend::Staged } else { Backend::Direct };
    assert_eq!(explanation.chosen(), Some(backend));
    if let Some(reason) = expected {
        assert!(explanation.to_string().contains(reason.remedy()));
        assert!(fallbacks(&fx.gpu, Read).contains(&(reason, 2)));
    }
    let pinned = fx.gpu.alloc_pinned::<u8>(10)?;
    assert_eq!(file.explain(Write, &pinned, 0)?.chosen(), Some(Backend::InPlace));
    Ok(())
}

pub fn the_environment_is_obeyed_and_checked(fx: &Fixture) -> Outcome {
    let Some(role) = role() else {
        fx.only_once_per_runtime()?;
        for (role, name, value) in [
            ("off", "FORCE_COMPAT_MODE", "ON"),
            ("strict", "ALLOW_COMPAT_MODE", "0"),
            ("uncounted", "STATS_LEVEL", "0"),
        ] {
            let status = fx.child(role)?.env(format!("HIPFILE_{name}"), value).status()?;
            assert!(status.success(), "{name}");
        }
        let refusal = fx.child("none")?.env("HIPFILE_ALLOW_COMPAT_MODE", "perhaps").output()?;
        assert!(!refusal.status.success());
        assert!(String::from_utf8(refusal.stderr)?.contains("HIPFILE_ALLOW_COMPAT_MODE"));
        return Ok(());
    };
    let gpu = Device::builder().runtime(fx.gpu.runtime()).open()?;
    let result = fx.file_with(b"data")?.0.read_exact_at(&gpu.alloc::<u8>(4)?, 0);
    match &*role {
        "strict" => _ = assert_fails!(result, Error::NotDirect(_), "remedy"),
        "off" => {
            assert!(result.is_ok() && fallbacks(&gpu, Read).contains(&(Reason::DirectDisabled, 1)))
        }
        _ => assert!(result.is_ok() && carried(&gpu, Read) == [0, 0]),
    }
    Ok(())
}

pub fn an_aligned_middle_goes_direct_and_only_edges_are_staged(fx: &Fixture) -> Outcome {
    let (data, file) = with_direct_path(fx)?;
    for (round, way) in (1..).zip(WAYS) {
        let (buffer, path) = (fx.buffer(LEN + MIB)?, fx.path_with(&[])?);
        // The read passes the end of the file, which no direct call may.
        assert_eq!(way.read(fx, &file, buffer.slice(100..)?, 100)?, LEN - 100);
        way.write(fx, &open(&path, libc::O_DIRECT)?, buffer.slice(100..LEN - 1)?, 100)?;
        assert_same(&fs::read(path)?[100..], &data[100..LEN - 1]);
        assert_eq!(carried(&fx.gpu, Read), [LEN - 4096, 3996].map(|bytes| bytes * round));
        assert_eq!(carried(&fx.gpu, Write), [LEN - 8192, 3996 + 4095].map(|bytes| bytes * round));
    }
    assert_eq!(fx.gpu.stats().totals(Backend::Direct, Write).operations, 3);
    let explanation = file.explain(Read, fx.buffer(MIB)?.slice(512..)?, 0)?;
    assert_eq!(explanation.of(Backend::Direct).reasons[0], Reason::Misaligned);
    Ok(())
}

pub fn cached_data_is_staged_unless_the_file_was_opened_direct(fx: &Fixture) -> Outcome {
    let (data, _) = with_direct_path(fx)?;
    let ((file, path), buffer) = (fx.file_with(&data)?, fx.buffer(LEN)?);
    file.read_exact_at(&buffer, 0)?;
    assert_eq!(carried(&fx.gpu, Read), [0, LEN]);
    assert_eq!(fallbacks(&fx.gpu, Read), [(Reason::Cached, 1)]);
    open(&path, libc::O_DIRECT)?.read_exact_at(&buffer, 0)?;
    assert_eq!(carried(&fx.gpu, Read), [LEN, LEN]);
    evict(&path)?;
    skip_unless(
        file.explain(Read, &buffer, 0)?.of(Backend::Direct).reasons != [Reason::Cached],
        "this file system's cache cannot be emptied",
    )?;
    file.read_exact_at(&buffer, 0)?;
    file.with_cache_policy(CachePolicy::Use).read_exact_at(&buffer, 0)?;
    assert_eq!(carried(&fx.gpu, Read), [2 * LEN, 2 * LEN]);
    Ok(())
}

pub fn a_stream_proves_the_path_for_a_new_write_only_file(fx: &Fixture) -> Outcome {
    use std::os::unix::fs::OpenOptionsExt;
    let ((data, _), path) = (with_direct_path(fx)?, fx.path());
    let mut options = fs::File::options();
    options.write(true).create_new(true).custom_flags(libc::O_DIRECT);
    let file = RegisteredFile::from_fd(options.open(&path)?)?;
    Way::Ordered.write(fx, &file, &fx.gpu.alloc_from(&data)?, 0)?;
    assert_same(&fs::read(path)?, &data);
    assert_eq!(fs::read_dir(fx.folder())?.count(), 2, "the probe leaves no file");
    skip_unless(
        fallbacks(&fx.gpu, Write) != [(Reason::Unproven, 1)],
        "this file system has no O_TMPFILE",
    )?;
    assert_eq!(carried(&fx.gpu, Write), [LEN, 0]);
    Ok(())
}

pub fn a_late_refusal_is_finished_by_staging_and_remembered(fx: &Fixture) -> Outcome {
    for (errno, reason) in [
        (libc::ENODEV, Reason::Refused),
        (libc::EREMOTEIO, Reason::Refused),
        (libc::ENOTTY, Reason::NoKernelSupport),
    ] {
        let ((data, file), gpu) = (scripted(fx)?, fx.device_with_workers(4)?);
        let buffer = gpu.alloc::<u8>(LEN)?;
        double::fail(1, u32::MAX, errno);
        assert_reads(&file, &buffer, &data)?;
        assert_eq!(carried(&gpu, Read), [LEN / 4, 3 * LEN / 4]);
        assert_eq!(fallbacks(&gpu, Read), [(reason, 1)]);

        // Another attempt on this file would now be an I/O error.
        double::fail(0, 1, libc::EIO);
        file.write_at(&buffer, 0)?;
        assert_eq!(carried(&gpu, Write), [0, LEN]);
        let (_, other) = scripted(fx)?;
        let goes_direct = other.explain(Read, &buffer, 0)?.chosen() == Some(Backend::Direct);
        assert_eq!(goes_direct, reason == Reason::Refused);
    }
    Ok(())
}

pub fn a_stream_learns_of_a_refusal_from_its_probe(fx: &Fixture) -> Outcome {
    let ((data, file), buffer) = (scripted(fx)?, fx.buffer(LEN)?);
    double::fail(0, 1, libc::ENODEV);
    Way::Ordered.read(fx, &file, &buffer, 0)?;
    assert_same(&buffer.to_vec()?, &data);
    assert_eq!(carried(&fx.gpu, Read), [0, LEN]);
    assert_eq!(fallbacks(&fx.gpu, Read), [(Reason::Refused, 1)]);
    Ok(())
}

pub fn a_refusal_after_the_probe_is_an_error_and_remembered(fx: &Fixture) -> Outcome {
    let ((data, file), buffer) = (scripted(fx)?, fx.buffer(LEN)?);
    double::fail(1, 1, libc::EREMOTEIO);
    assert_fails!(Way::Ordered.read(fx, &file, &buffer, 0), Error::NotDirect(Reason::Refused));
    Way::Ordered.read(fx, &file, &buffer, 0)?;
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

pub fn real_errors_are_reported_and_never_retried(fx: &Fixture) -> Outcome {
    let ((_, file), buffer) = (scripted(fx)?, fx.buffer(MIB)?);
    file.read_exact_at(&buffer, 0)?;
    let errnos = [libc::EIO, libc::EBADF, libc::ESRCH, libc::ENOMEM, libc::ENOSPC];
    for (way, errno) in pairs(WAYS, errnos) {
        double::fail(0, 2, errno);
        for result in [way.read(fx, &file, &buffer, 0), way.write(fx, &file, &buffer, 0)] {
            assert_eq!(assert_fails!(result, Error::Os { .. }).raw_os_error(), Some(errno));
        }
    }
    file.read_exact_at(&buffer, 0)?;
    assert_eq!((carried(&fx.gpu, Read), carried(&fx.gpu, Write)), ([2 * MIB, 0], [0, 0]));
    Ok(())
}

pub fn any_failure_is_a_refusal_until_a_transfer_has_worked(fx: &Fixture) -> Outcome {
    const IN_THE_RUNTIME: i32 = 0;
    let errnos = [libc::EIO, libc::EINVAL, libc::EBADF, libc::ENOMEM, IN_THE_RUNTIME];
    let (data, file) = scripted(fx)?;
    for (way, errno) in pairs(WAYS, errnos) {
        let gpu = fx.other_device(|_| {})?;
        let buffer = gpu.alloc::<u8>(MIB)?;
        double::fail(0, u32::MAX, errno);
        match way {
            Way::Blocking => file.read_exact_at(&buffer, 0)?,
            Way::Background => _ = file.read_exact_at_background(&buffer, 0)?.wait()?,
            Way::Ordered => _ = file.read_exact_at_async(&buffer, 0, &gpu.stream()?)?.wait()?,
        }
        assert_same(&buffer.to_vec()?, &data[..MIB]);
        assert_eq!(carried(&gpu, Read), [0, MIB], "{way:?}, errno {errno}");
        assert_eq!(gpu.stats().totals(Backend::Direct, Read).operations, 0);
        assert_eq!(file.explain(Read, &buffer, 0)?.chosen(), Some(Backend::Staged));
    }
    double::fail(0, 0, 0);
    Ok(())
}

pub fn a_refusal_of_a_buffer_leaves_its_file_direct(fx: &Fixture) -> Outcome {
    let (data, file) = scripted(fx)?;
    let buffers = [fx.buffer(MIB)?, fx.buffer(MIB)?, fx.buffer(MIB)?];
    file.read_exact_at(&buffers[0], 0)?;
    // The second stands for the runtime itself, which gives no errno.
    for (buffer, errno) in buffers[1..].iter().zip([libc::EINVAL, 0]) {
        double::fail(0, 1, errno);
        for way in WAYS {
            way.read(fx, &file, buffer, 0)?;
            assert_same(&buffer.to_vec()?, &data[..MIB]);
        }
    }
    file.read_exact_at(&buffers[0], 0)?;
    assert_eq!(carried(&fx.gpu, Read), [2 * MIB, 6 * MIB]);
    assert_eq!(fallbacks(&fx.gpu, Read), [(Reason::BufferRefused, 6)]);
    Ok(())
}

pub fn borrowed_plain_memory_goes_direct_on_a_stream(fx: &Fixture) -> Outcome {
    let (data, file) = with_direct_path(fx)?;
    let owner = fx.buffer(LEN)?;
    // SAFETY: the owner outlives the borrow and the read.
    let borrowed = unsafe { fx.gpu.borrow_buffer(owner.as_ptr(), LEN) }?;
    Way::Ordered.read(fx, &file, &borrowed, 0)?;
    assert_same(&owner.to_vec()?, &data);
    skip_unless(
        fallbacks(&fx.gpu, Read) != [(Reason::Unproven, 1)],
        "this file system has no O_TMPFILE",
    )?;
    assert_eq!(carried(&fx.gpu, Read), [LEN, 0]);
    Ok(())
}

pub fn the_kernels_capability_bit_only_words_a_refusal(fx: &Fixture) -> Outcome {
    skip_unless(double::plays("ais"), "needs the double's direct path")?;
    if let Some(role) = role() {
        let buffer = fx.buffer(MIB)?;
        let obstacles_of_new_file = || {
            let file = open(&fx.path_with(&pattern(1, MIB))?, libc::O_DIRECT)?;
            file.read_exact_at(&buffer, 0)?;
            anyhow::Ok(file.explain(Read, &buffer, 0)?.of(Backend::Direct).reasons.clone())
        };
        double::fail(0, 1, libc::ENODEV);
        let expected = if role == "set" { Reason::Refused } else { Reason::NoKernelSupport };
        assert_eq!(obstacles_of_new_file()?, [expected]);
        assert_eq!(obstacles_of_new_file()?, []);
        assert_eq!(carried(&fx.gpu, Read), [MIB, MIB]);
        double::fail(0, 1, libc::ENODEV);
        assert_eq!(obstacles_of_new_file()?, [Reason::Refused]);
        return Ok(());
    }
    for (role, capability) in [("set", 0x2ca0_a2c0), ("clear", 0x2ca0_a280)] {
        let topology = fx.path();
        // The first node is a CPU, whose bits say nothing.
        for (node, simd_count, capability) in [(0, 0, 0x40), (1, 1216, capability)] {
            let folder = topology.join(format!("nodes/{node}"));
            fs::create_dir_all(&folder)?;
            let properties = format!("simd_count {simd_count}\ncapability {capability}\n");
            fs::write(folder.join("properties"), properties)?;
        }
        passes(fx.child(role)?.env("HSA_MODEL_TOPOLOGY", topology))?;
    }
    Ok(())
}

/// On a card, a stale line would show in the sums. The double counts kernels that could see one.
pub fn no_kernel_runs_between_a_direct_read_and_an_acquire(fx: &Fixture) -> Outcome {
    const SMALL: usize = 64 * KIB;
    let (data, file) = with_direct_path(fx)?;
    if double::is_loaded() && role().is_none() {
        return passes(fx.child("watched")?.env("HIP_DOUBLE", "ais,caches"));
    }
    let add = fx.kernels()?.function("add")?;
    let zeros = fx.gpu.alloc::<u8>(SMALL)?;
    let buffer = fx.buffer(SMALL)?;
    let sum = fx.buffer(SMALL)?;
    // SAFETY: the kernel takes three buffers, and a count of their 32-bit elements.
    let copy_by_kernel = || unsafe {
        add.launch(&fx.stream, hipfile::Launch::new(16, 256), (&sum, &buffer, &zeros, SMALL / 4))
    };
    for (round, way) in WAYS.into_iter().cycle().take(9).enumerate() {
        let offset = round * SMALL;
        copy_by_kernel()?;
        match way {
            Way::Ordered => _ = file.read_exact_at_async(&buffer, offset as u64, &fx.stream)?,
            _ => _ = way.read(fx, &file, &buffer, offset)?,
        }
        copy_by_kernel()?;
        assert_same(&sum.to_vec()?, &data[offset..offset + SMALL]);
    }
    assert_eq!(carried(&fx.gpu, Read), [9 * SMALL, 0]);
    if double::is_loaded() {
        assert_eq!(double::call(c"hip_double_stale_launches", [0; 3]), 0);
    }
    Ok(())
}

pub fn cufile_is_not_held_to_amds_file_systems(fx: &Fixture) -> Outcome {
    skip_unless(double::plays("thorough"), "needs the double's cuFile")?;
    let in_memory = rustix::fs::memfd_create("file", rustix::fs::MemfdFlags::CLOEXEC)?;
    let file = RegisteredFile::from_fd(in_memory)?;
    for is_cufile in [false, true] {
        let gpu = fx.other_device(|config| {
            config.force_cufile = is_cufile;
            config.any_file_system = false;
        })?;
        let explanation = file.explain(Write, &gpu.alloc::<u8>(MIB)?, 0)?;
        let reasons = &explanation.of(Backend::Direct).reasons;
        assert_eq!(reasons.contains(&Reason::FileSystem), !is_cufile);
    }
    Ok(())
}

pub fn strict_mode_fails_instead_of_falling_back(fx: &Fixture) -> Outcome {
    let ((data, file), gpu) =
        (scripted(fx)?, fx.other_device(|config| config.direct = DirectMode::Strict)?);
    let buffer = gpu.alloc::<u8>(LEN)?;
    assert_fails!(file.read_at(buffer.slice(..5000)?, 0), Error::NotDirect(Reason::PartialBlock));
    let write = file.write_at_background(&buffer, 1)?;
    assert_fails!(write.wait(), Error::NotDirect(Reason::Misaligned));
    assert_eq!((carried(&gpu, Read), carried(&gpu, Write)), ([0, 0], [0, 0]));

    // It goes direct though it is cached, and only the file's last, partial block is staged.
    assert_eq!(fx.file_with(&data[..MIB + 5])?.0.read_at(&buffer, 0)?, MIB + 5);
    assert_eq!(carried(&gpu, Read), [MIB, 5]);
    double::fail(0, 1, libc::ENODEV);
    assert_fails!(file.read_at(&buffer, 0), Error::NotDirect(Reason::Refused));
    Ok(())
}

pub fn past_the_cap_on_descriptors_only_strict_mode_goes_direct(fx: &Fixture) -> Outcome {
    const LIMIT: usize = 128;
    const CAP: usize = LIMIT / 8;
    skip_unless(double::plays("ais"), "needs the double's direct path")?;
    run_alone(fx)?;
    let data = pattern(1, MIB);
    let path = fx.path_with(&data)?;
    let buffer = fx.buffer(MIB)?;
    set_limit(rustix::process::Resource::Nofile, LIMIT)?;
    let open = |_| RegisteredFile::open(&path);
    let files = (0..2 * CAP + 1).map(open).collect::<Result<Vec<_>, _>>()?;

    // Small reads have no use for the direct path, and so take nothing from the others.
    let (small, large) = files.split_at(CAP);
    for file in small {
        file.read_exact_at(buffer.slice(..4 * KIB)?, 0)?;
    }
    for file in large {
        file.with_cache_policy(CachePolicy::Bypass).read_exact_at(&buffer, 0)?;
    }
    assert_eq!(carried(&fx.gpu, Read), [CAP * MIB, CAP * 4 * KIB + MIB]);
    assert!(fallbacks(&fx.gpu, Read).contains(&(Reason::NoDirectDescriptor, 1)));

    let strict = fx.other_device(|config| config.direct = DirectMode::Strict)?;
    let buffer = strict.alloc::<u8>(MIB)?;
    large[CAP].read_exact_at(&buffer, 0)?;
    assert_eq!(carried(&strict, Read), [MIB, 0]);
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

pub fn cufile_carries_bytes_but_never_holds_a_stream(fx: &Fixture) -> Outcome {
    skip_unless(double::plays("thorough"), "needs the double's cuFile")?;
    let ((data, file), gpu) =
        (scripted(fx)?, fx.other_device(|config| config.force_cufile = true)?);
    let (buffer, path) = (gpu.alloc::<u8>(LEN)?, fx.path_with(&[])?);
    file.read_exact_at(&buffer, 0)?;
    open(&path, libc::O_DIRECT)?.write_at_background(&buffer, 0)?.wait()?;
    assert_same(&fs::read(path)?, &data);
    file.read_exact_at_async(&buffer, 0, &gpu.stream()?)?.wait()?;
    assert_eq!((carried(&gpu, Read), carried(&gpu, Write)), ([LEN, LEN], [LEN, 0]));

    double::fail(0, 1, libc::EIO);
    assert_fails!(file.read_at(&buffer, 0), Error::Os { .. }, "cuFileRead");
    double::fail(0, 1, 5030);
    assert_fails!(file.read_at(&buffer, 0), Error::Driver { code: 5030, .. });
    double::fail(0, 1, 5008);
    assert_reads(&file, &buffer, &data)?;
    assert_eq!(fallbacks(&gpu, Read), [(Reason::Refused, 1), (Reason::Ordered, 1)]);
    Ok(())
}

pub fn nothing_is_created_on_a_device_not_asked_for(fx: &Fixture) -> Outcome {
    let (data, file) = scripted(fx)?;
    // A process that has opened a second GPU lends nothing, which other cases need.
    run_alone(fx)?;
    // The fixture has used device 0, so the caller's own is 1.
    double::call(c"hipSetDevice", [1, 0, 0]);
    let gpu = Device::open(3)?;
    let (buffer, stream, mut current) = (gpu.alloc::<u8>(LEN)?, gpu.stream()?, -1);
    file.read_exact_at(buffer.slice(1..)?, 0)?;
    file.read_exact_at_async(&buffer, 0, &stream)?.wait()?;
    assert_same(&buffer.to_vec()?, &data);
    // SAFETY: both are refused.
    unsafe {
        assert_invalid!(fx.gpu.borrow_buffer(buffer.as_ptr(), 1), "on device 3");
        assert_fails!(fx.gpu.borrow_stream(stream.as_raw()), Error::DeviceMismatch(_));
    }
    double::call(c"hipGetDevice", [&raw mut current as usize, 0, 0]);
    assert_eq!(current, 1);
    assert_eq!(double::call(c"hip_double_devices_used", [0; 3]), 0b1001);
    assert_eq!(double::call(c"hipGetLastError", [0; 3]), 0);
    Ok(())
}

pub fn the_doubles_device_memory_faults_and_rocm_5_is_refused(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() == Runtime::Hip && double::plays("thorough"), "needs the double")?;
    if role().is_some() {
        let buffer = fx.buffer(1)?;
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
        // SAFETY: this is meant to end the process.
        unsafe { buffer.as_ptr().read_volatile() };
        return Ok(());
    }
    assert_eq!(fx.child("touch")?.output()?.status.signal(), Some(libc::SIGSEGV));
    let refusal = String::from_utf8(fx.child("old")?.env("HIP_DOUBLE", "rocm5").output()?.stderr)?;
    assert!(refusal.contains("found version 5.7.31921, and need 6.0"), "{refusal}");
    Ok(())
}
