//! Other libraries' memory, streams and events. The bare driver plays the other library.
#![allow(unsafe_code)]

use hipfile::Runtime;
use hipfile::internals::core::base::{DeviceAddress, HostAddress};
use hipfile::internals::core::device::{Ends, EventKind, RawCopy, RawStream};

use crate::support::*;

pub fn borrowed_objects_work_and_stay_their_owners(fx: &Fixture) -> Outcome {
    let (theirs, data) = (fx.engine().gpu().driver(), pattern(1, MIB));
    let ((file, _), mut found) = (fx.file_with(&data)?, vec![0u8; MIB]);
    let address = theirs.alloc(MIB + 8)?;
    let raw_stream = theirs.create_stream(Default::default())?;
    let raw_event = theirs.create_event(EventKind::default())?;
    // SAFETY: the three outlive their borrows, and are freed once the work on them has ended.
    unsafe {
        let buffer = fx.gpu.borrow_buffer((address + 8).0 as *mut u64, MIB / 8)?;
        let (stream, event) =
            (fx.gpu.borrow_stream(raw_stream.0 as _)?, fx.gpu.borrow_event(raw_event.0 as _)?);
        theirs.fill(raw_stream, address, [9; 4], MIB + 8)?;
        file.read_exact_at_async(&buffer, 0, &stream)?;
        event.record(&stream)?;
        drop((buffer, stream, event));

        theirs.synchronize_event(raw_event)?;
        fx.engine().gpu().flush_reaper();
        let ends = Ends::ToHost { to: HostAddress(found.as_mut_ptr() as usize), from: address + 8 };
        theirs.copy(raw_stream, RawCopy { ends, len: MIB })?;
        theirs.synchronize_stream(raw_stream)?;
        theirs
            .destroy_event(raw_event)
            .and(theirs.destroy_stream(raw_stream))
            .and(theirs.free(address))?;
    }
    assert_same(&found, &data);
    Ok(())
}

pub fn bad_pointers_and_handles_are_refused(fx: &Fixture) -> Outcome {
    let (buffer, mut pageable) = (fx.gpu.alloc::<u32>(1024)?, [0u32; 4]);
    // SAFETY: each is refused, or is the default stream.
    unsafe {
        assert_invalid!(fx.gpu.borrow_buffer(pageable.as_mut_ptr(), 4), "not device memory");
        assert_invalid!(fx.gpu.borrow_buffer(std::ptr::null_mut::<u32>(), 4));
        assert_invalid!(fx.gpu.borrow_buffer(buffer.as_ptr(), 1 << 30), "allocation ends");
        assert_invalid!(fx.gpu.borrow_buffer(buffer.as_ptr().wrapping_byte_add(1), 1), "aligned");
        assert_invalid!(fx.gpu.borrow_stream(2 as _), "per-thread");
        assert_invalid!(fx.gpu.borrow_event(std::ptr::null_mut()));
        assert!(fx.gpu.borrow_stream(std::ptr::null_mut())?.as_raw().is_null());
    }
    Ok(())
}

pub fn our_objects_can_be_lent(fx: &Fixture) -> Outcome {
    let ((file, path), buffer) = (fx.file_with(&[])?, fx.buffer(4096)?);
    let stream = RawStream(fx.stream.as_raw() as usize);
    let address = DeviceAddress(buffer.as_ptr() as usize);
    // SAFETY: the stream and the buffer outlive the fill, which the write is ordered behind.
    unsafe { fx.engine().gpu().driver().fill(stream, address, [4; 4], 4096) }?;
    Way::Ordered.write(fx, &file, &buffer, 0)?;
    assert_eq!(std::fs::read(path)?, [4; 4096]);
    assert!(fx.gpu.event()?.as_raw().is_some());
    Ok(())
}

pub fn the_callers_current_context_is_left_as_it_was(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() == Runtime::Cuda, "only CUDA has contexts")?;
    let ((file, _), mut current) = (fx.file_with(&pattern(2, MIB))?, std::ptr::null_mut());
    for way in WAYS {
        assert_eq!(way.read(fx, &file, &fx.buffer(MIB)?, 0)?, MIB);
    }
    // SAFETY: the output is a live pointer.
    unsafe { hip_sys::cuda::load()?.cuCtxGetCurrent(&mut current) }?;
    assert!(current.is_null());
    Ok(())
}
