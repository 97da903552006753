//! `cudarc`'s slices and views, on each kind of stream that it has.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use hipfile::cudarc::SharedStream;
use hipfile::safetensors::Model;
use hipfile::{Error, Runtime};

use crate::safetensors::{bytes_of, file_of};
use crate::support::*;

/// Enough that a transfer is still under way when the next few calls have been made.
const SLOW: usize = 256 * MIB;

fn context(fx: &Fixture) -> Result<Arc<CudaContext>> {
    skip_unless(fx.gpu.runtime() == Runtime::Cuda, "cudarc needs CUDA")?;
    Ok(CudaContext::new(0)?)
}

/// Each has its own context object, since a created stream changes how `cudarc` treats the others.
fn streams(fx: &Fixture) -> Result<[Arc<CudaStream>; 3]> {
    Ok([
        context(fx)?.default_stream(),
        context(fx)?.per_thread_stream(),
        context(fx)?.new_stream()?,
    ])
}

pub fn slices_and_views_are_read_into_and_written_from(fx: &Fixture) -> Outcome {
    for theirs in streams(fx)? {
        let mut data = pattern(3, 5 * MIB);
        let (source, _) = fx.file_with(&data)?;
        let (target, path) = fx.file_with(&[])?;
        let stream = SharedStream::new(&theirs)?;
        let mut slice = theirs.alloc_zeros::<u32>(data.len() / 4)?;
        stream.read_exact_at(&source, &mut slice, 0)?;
        assert_same(bytemuck::cast_slice(&theirs.clone_dtoh(&slice)?), &data);

        stream.read_view_exact_at(&source, slice.slice_mut(1..3), 101)?;
        data.copy_within(101..109, 4);
        stream.write_at(&target, &slice, 0)?;
        stream.write_view_at(&target, slice.slice(2..5), data.len() as u64)?;
        data.extend_from_within(8..20);
        drop(slice);
        stream.synchronize()?;
        assert_same(&std::fs::read(path)?, &data);
    }
    Ok(())
}

pub fn batches_take_views(fx: &Fixture) -> Outcome {
    for theirs in streams(fx)? {
        let (source, _) = fx.file_with(b"abcdefgh")?;
        let (target, path) = fx.file_with(&[])?;
        let stream = SharedStream::new(&theirs)?;
        let mut slice = theirs.alloc_zeros::<u8>(6)?;
        let (front, back) = slice.split_at_mut(2);
        let mut reads = stream.read_batch();
        reads.read_exact_at(&source, front, 6)?;
        reads.read_strided_at(&source, back, 0, 2, 3)?;
        let read = reads.run_async()?;
        assert_eq!(theirs.clone_dtoh(&slice)?, b"ghabde");
        assert_eq!(read.wait()?.total()?, 6);

        let mut writes = stream.write_batch();
        writes.write_at(&target, slice.slice(2..), 0)?;
        writes.write_at(&target, slice.slice(..2), 4)?;
        assert_eq!(writes.run_async()?.wait()?.total()?, 6);
        assert_eq!(std::fs::read(path)?, b"abdegh");
    }
    Ok(())
}

pub fn a_plan_fills_views_whole_and_side_by_side(fx: &Fixture) -> Outcome {
    for theirs in streams(fx)? {
        let described = [("q", "U8", &[3, 4][..]), ("k", "U8", &[3, 2])];
        let [q_bytes, k_bytes] = described.map(bytes_of);
        let model = Model::open(fx.path_with(&file_of(&described))?)?;
        let [q, k] = ["q", "k"].map(|name| model.get(name).unwrap());
        let stream = SharedStream::new(&theirs)?;
        let mut last_rows = theirs.alloc_zeros::<u8>(8)?;
        let mut fused = theirs.alloc_zeros::<u8>(3 * 7)?;
        let mut small = theirs.alloc_zeros::<u8>(2)?;

        let mut plan = stream.load_plan(&model);
        plan.read(q.narrow(0, 1..3)?, last_rows.as_view_mut())?;
        plan.read_pitched([(q, 0), (k, 4)], fused.as_view_mut(), 7)?;
        let (first, second) = small.split_at_mut(1);
        assert_invalid!(plan.read(k, first), "destination has 1");
        assert_fails!(plan.read_pitched([(k, 2)], second, 2), Error::OutOfRange { .. });
        let loaded = plan.run_async()?;

        let rows = q_bytes.chunks(4).zip(k_bytes.chunks(2));
        let expected: Vec<_> = rows.flat_map(|(q, k)| [q, k, &[0]].concat()).collect();
        assert_eq!(theirs.clone_dtoh(&fused)?, expected);
        assert_eq!(theirs.clone_dtoh(&last_rows)?, q_bytes[4..]);
        assert_eq!(loaded.wait()?, 26);
    }
    Ok(())
}

/// Allocates again what has just been freed, and checks that no late read lands in it.
fn assert_reuse_is_undisturbed(home: &Arc<CudaStream>) -> Outcome {
    let reused = home.alloc_zeros::<u8>(SLOW)?;
    home.context().synchronize()?;
    assert_same(&home.clone_dtoh(&reused)?, &vec![0; SLOW]);
    Ok(())
}

pub fn a_slice_dropped_on_another_thread_outlasts_its_read(fx: &Fixture) -> Outcome {
    for theirs in streams(fx)? {
        let (file, _) = fx.file_with(&vec![7; SLOW])?;
        let stream = SharedStream::new(&theirs)?;
        let mut slice = theirs.alloc_zeros::<u8>(SLOW)?;
        stream.read_exact_at(&file, &mut slice, 0)?;
        let other = std::thread::spawn(move || {
            theirs.context().bind_to_thread()?;
            drop(slice);
            assert_reuse_is_undisturbed(&theirs)
        });
        other.join().unwrap()?;
        stream.synchronize()?;
    }
    Ok(())
}

pub fn a_slice_outlasts_its_read_on_a_stream_that_is_dropped(fx: &Fixture) -> Outcome {
    let home = context(fx)?.default_stream();
    let (file, _) = fx.file_with(&vec![7; SLOW])?;
    let stream = SharedStream::new(&home.context().new_stream()?)?;
    let mut slice = home.alloc_zeros::<u8>(SLOW)?;
    let read = stream.read_exact_at(&file, &mut slice, 0)?;
    drop(stream);
    drop(slice);
    assert_reuse_is_undisturbed(&home)?;
    assert_eq!(read.wait()?, SLOW);
    Ok(())
}

pub fn a_source_is_not_overwritten_after_another_reader(fx: &Fixture) -> Outcome {
    let home = context(fx)?.new_stream()?;
    let (file, path) = fx.file_with(&[])?;
    let stream = SharedStream::new(&home.context().new_stream()?)?;
    let data = vec![7u8; SLOW];
    let mut slice = home.clone_htod(&data)?;
    stream.write_at(&file, &slice, 0)?;
    assert_eq!(home.clone_dtoh(&slice.slice(..1))?, [7]);
    home.memset_zeros(&mut slice)?;
    stream.synchronize()?;
    assert_same(&std::fs::read(path)?, &data);
    Ok(())
}

pub fn a_slice_of_another_context_object_is_refused(fx: &Fixture) -> Outcome {
    let [ours, other, _] = streams(fx)?;
    let (file, _) = fx.file_with(b"a")?;
    let stream = SharedStream::new(&ours)?;
    let mut slice = other.alloc_zeros::<u8>(1)?;
    let why = "another CudaContext";
    assert_invalid!(stream.read_exact_at(&file, &mut slice, 0), why);
    assert_invalid!(stream.write_batch().write_at(&file, slice.as_view(), 0), why);
    Ok(())
}
