//! Bad input gets an error that names the cause, before any byte moves.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use hipfile::internals::core::device::RawStream;
use hipfile::internals::core::device::host::Host;
use hipfile::internals::core::engine::Engine;
use hipfile::{Device, Error, RegisteredFile, Runtime, Stream, internals};

use crate::support::*;

pub fn a_wrong_device_index_or_setting_is_named(fx: &Fixture) -> Outcome {
    let builder = || Device::builder().runtime(fx.gpu.runtime());
    for index in [99, usize::MAX] {
        let opened = builder().index(index).open();
        assert_fails!(opened, Error::NoSuchDevice { .. }, &index.to_string());
    }
    assert_invalid!(builder().workers(0).open(), "workers");
    assert_invalid!(builder().pinned_limit(4096).open(), "8 MiB");
    match Device::open(0) {
        Ok(gpu) => assert_ne!(gpu.runtime(), Runtime::Host),
        absent => _ = assert_fails!(absent, Error::NoGpu { .. }, "hip: ", "cuda: "),
    }
    Ok(())
}

#[allow(clippy::reversed_empty_ranges)]
pub fn a_range_outside_the_buffer_is_refused(fx: &Fixture) -> Outcome {
    let (buffer, mut pinned) = (fx.gpu.alloc::<u32>(10)?, fx.gpu.alloc_pinned::<u32>(10)?);
    assert_fails!(buffer.slice(5..11), Error::OutOfRange { .. }, "5..11", "10 elements");
    assert_fails!(buffer.slice(6..5), Error::OutOfRange { .. });
    assert_fails!(buffer.slice(..=usize::MAX), Error::OutOfRange { .. });
    assert_fails!(buffer.slice(2..4)?.slice(..3), Error::OutOfRange { .. });
    assert_fails!(pinned.slice_mut(11..), Error::OutOfRange { .. });
    assert!(buffer.slice(10..)?.is_empty());
    Ok(())
}

pub fn an_offset_that_overflows_is_refused(fx: &Fixture) -> Outcome {
    let ((file, _), buffer) = (fx.file_with(b"x")?, fx.buffer(100)?);
    for (way, offset) in pairs(WAYS, [usize::MAX, i64::MAX as usize - 99]) {
        let read = way.read(fx, &file, &buffer, offset);
        assert_fails!(read, Error::OffsetOverflow, "cannot read 100 bytes");
        assert_fails!(way.write(fx, &file, &buffer, offset), Error::OffsetOverflow);
        assert_eq!(way.read(fx, &file, &buffer, i64::MAX as usize - 100)?, 0);
    }
    assert_fails!(file.set_len(u64::MAX), Error::OffsetOverflow);
    assert_eq!(file.len()?, 1);
    Ok(())
}

pub fn only_files_can_be_registered(fx: &Fixture) -> Outcome {
    let pipe = fx.path();
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into())?;
    for (path, kind) in [
        (fx.folder(), "a directory"),
        (&pipe, "a pipe"),
        ("/dev/null".as_ref(), "a character device"),
    ] {
        assert_fails!(RegisteredFile::open(path), Error::NotAFile { .. }, kind);
        assert_fails!(RegisteredFile::create(path), Error::NotAFile { .. }, kind);
    }
    assert_fails!(RegisteredFile::from_fd(std::io::pipe()?.0), Error::NotAFile { .. }, "a pipe");
    let only_a_name =
        File::options().read(true).custom_flags(libc::O_PATH).open(fx.path_with(b"x")?)?;
    assert_fails!(RegisteredFile::from_fd(only_a_name), Error::NotAFile { .. }, "O_PATH");
    let error =
        assert_fails!(RegisteredFile::open(fx.folder().join("absent")), Error::Os { .. }, "absent");
    assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::NotFound);
    Ok(())
}

pub fn the_access_mode_is_held_to(fx: &Fixture) -> Outcome {
    let (path, buffer) = (fx.path_with(b"kept")?, fx.buffer(4096)?);
    let read_only = RegisteredFile::open(&path)?;
    let write_only = RegisteredFile::from_fd(File::options().write(true).open(&path)?)?;
    for way in WAYS {
        let error = assert_fails!(way.write(fx, &read_only, &buffer, 0), Error::ReadOnly);
        assert_eq!(
            error.to_string(),
            format!("cannot write 4096 bytes at offset 0 of {path:?}: the file is open read-only")
        );
        assert_fails!(way.read(fx, &write_only, &buffer, 0), Error::WriteOnly, "write-only");
    }
    assert_fails!(read_only.set_len(0), Error::ReadOnly);
    assert_eq!((fs::read(path)?, buffer.to_vec()?), (b"kept".into(), vec![UNTOUCHED; 4096]));
    Ok(())
}

pub fn writes_with_o_append_are_refused_not_misplaced(fx: &Fixture) -> Outcome {
    let (path, buffer) = (fx.path_with(b"kept")?, fx.buffer(4)?);
    let file = open(&path, libc::O_APPEND)?;
    for way in WAYS {
        assert_fails!(way.write(fx, &file, &buffer, 0), Error::Append, "O_APPEND");
        assert_eq!(way.read(fx, &file, &buffer, 0)?, 4);
    }
    assert_eq!(fs::read(path)?, b"kept");
    Ok(())
}

pub fn an_allocation_that_cannot_be_had_is_an_error(fx: &Fixture) -> Outcome {
    assert_fails!(fx.gpu.alloc::<u8>(1 << 55), Error::OutOfMemory { .. }, "free");
    assert_fails!(fx.gpu.alloc::<u64>(usize::MAX), Error::OutOfMemory { .. });
    assert_fails!(fx.gpu.alloc_pinned::<u8>(usize::MAX), Error::OutOfMemory { .. });
    assert_eq!(fx.gpu.alloc::<u8>(3)?.to_vec()?, [0; 3]);
    Ok(())
}

pub fn another_devices_stream_is_refused(fx: &Fixture) -> Outcome {
    let ((file, _), theirs) = (fx.file_with(b"data")?, fx.other_device(|_| {})?.stream()?);
    let buffer = fx.buffer(4)?;
    let read = file.read_at_async(&buffer, 0, &theirs);
    assert_fails!(read, Error::DeviceMismatch(_), "stream and buffer");
    assert_fails!(buffer.fill_async(0, &theirs), Error::DeviceMismatch(_));
    assert_fails!(fx.gpu.event()?.record(&theirs), Error::DeviceMismatch(_));
    Ok(())
}

pub fn a_stream_under_capture_is_refused(fx: &Fixture) -> Outcome {
    let (file, path) = fx.file_with(b"kept")?;
    let refused = |stream: &Stream, buffer: &hipfile::DeviceBuffer<u8>| {
        assert_fails!(file.read_at_async(buffer, 0, stream), Error::Capturing, "graph capture");
        assert_fails!(file.write_at_async(buffer, 0, stream), Error::Capturing);
        assert_fails!(buffer.slice(..1)?.upload_async(&[1], stream), Error::Capturing);
        assert_fails!(stream.synchronize(), Error::Capturing);
        Ok(())
    };
    if fx.gpu.runtime() == Runtime::Host {
        let host = Arc::new(Host::new(fx.target.config.host_limits));
        let gpu = internals::device(Engine::with_driver(&fx.target.config, host.clone()));
        host.set_capturing(RawStream::DEFAULT, true)?;
        refused(&gpu.default_stream(), &gpu.alloc(4)?)?;
    } else {
        let buffer = fx.buffer(4)?;
        let raw = fx.stream.as_raw() as usize;
        vendor::Vendor::of(&fx.gpu)?.capturing(raw, || refused(&fx.stream, &buffer))?;
        assert_eq!(Way::Ordered.read(fx, &file, &buffer, 0)?, 4);
    }
    assert_eq!(fs::read(path)?, b"kept");
    Ok(())
}
