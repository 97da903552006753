//! Copies and fills.
#![allow(unsafe_code)]

use hipfile::{Error, Launch, Pod, Stream};

use crate::support::*;

pub fn new_buffers_are_zeroed(fx: &Fixture) -> Outcome {
    for _ in 0..3 {
        let (buffer, pinned) = (fx.gpu.alloc::<u8>(MIB + 1)?, fx.gpu.alloc_pinned::<u8>(MIB + 1)?);
        assert_same(&buffer.to_vec()?, &vec![0; MIB + 1]);
        assert_same(pinned.as_slice()?, &vec![0; MIB + 1]);
        buffer.fill(9)?;
        drop(buffer);
        fx.engine().gpu().flush_reaper();
    }
    Ok(())
}

pub fn pageable_memory_goes_up_and_down_at_every_size(fx: &Fixture) -> Outcome {
    for len in [0, 1, 4097, MIB, MIB + 1, 70 * MIB + 3] {
        let (data, buffer) = (pattern(len, len + 1), fx.buffer(len + 3)?);
        let part = buffer.slice(3..)?;
        part.upload(&data[1..])?;
        assert_same(&buffer.to_vec()?, &[&[UNTOUCHED; 3], &data[1..]].concat());
        for stream in [&fx.stream, &fx.gpu.default_stream()] {
            part.fill_async(0, stream)?;
            part.upload_async(&data[..len], stream)?;
            assert_same(&part.to_vec_async(stream)?.wait()?, &data[..len]);
        }
    }
    Ok(())
}

pub fn an_upload_has_read_its_source_when_it_returns(fx: &Fixture) -> Outcome {
    for len in [100, 3 * MIB] {
        let (data, buffer, mut pinned) =
            (pattern(1, len), fx.buffer(len)?, fx.gpu.alloc_pinned(len)?);
        for source in [&mut vec![0; len][..], pinned.as_mut_slice()?] {
            source.copy_from_slice(&data);
            buffer.fill(0)?;
            Gate::hold(&fx.stream)?.open_soon();
            buffer.upload_async(source, &fx.stream)?;
            source.fill(0xff);
            assert_same(&buffer.to_vec()?, &data);
        }
    }
    Ok(())
}

pub fn pinned_and_device_memory_copy_every_way(fx: &Fixture) -> Outcome {
    let values: Vec<u32> = (0..100_000).collect();
    for stream in [None, Some(&fx.stream), Some(&fx.gpu.default_stream())] {
        let (mut up, mut down) =
            (fx.gpu.alloc_pinned(values.len())?, fx.gpu.alloc_pinned(values.len())?);
        let buffer = fx.gpu.alloc::<u32>(2 * values.len())?;
        let (first, second) = (buffer.slice(..values.len())?, buffer.slice(values.len()..)?);
        up.as_mut_slice()?.copy_from_slice(&values);
        match stream {
            None => first.copy_from(&up).and(first.copy_to(second)).and(second.copy_to(&mut down)),
            Some(on) => first
                .copy_from_async(&up, on)
                .and(second.copy_from_async(first, on))
                .and(second.copy_to_async(&mut down, on)),
        }?;
        assert_eq!(down.as_slice()?, values);
    }
    Ok(())
}

pub fn pinned_accessors_wait_for_work_in_flight(fx: &Fixture) -> Outcome {
    let (data, mut pinned, buffer) =
        (pattern(2, MIB), fx.gpu.alloc_pinned::<u8>(MIB)?, fx.buffer(MIB)?);
    let (file, _) = fx.file_with(&data)?;
    buffer.register()?;
    let gate = Gate::hold(&fx.stream)?;
    std::mem::forget(file.read_at_async(&mut pinned, 0, &fx.stream)?);
    gate.open_soon();
    assert_same(pinned.as_slice()?, &data);

    let gate = Gate::hold(&fx.stream)?;
    buffer.copy_from_async(&pinned, &fx.stream)?;
    gate.open_soon();
    pinned.as_mut_slice()?.fill(0);
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

pub fn fills_take_elements_of_any_size(fx: &Fixture) -> Outcome {
    fn check<T: Pod + PartialEq + Default + std::fmt::Debug>(stream: &Stream, value: T) -> Outcome {
        for (len, ordered) in [(1, false), (1000, true), (1001, false)] {
            let buffer = stream.device().alloc::<T>(len + 2)?;
            let part = buffer.slice(1..=len)?;
            if ordered { part.fill_async(value, stream) } else { part.fill(value) }?;
            let expected = [&[T::default()][..], &vec![value; len], &[T::default()]].concat();
            assert_eq!(buffer.to_vec()?, expected);
        }
        Ok(())
    }
    let on = &fx.stream;
    check(on, 7u8)
        .and(check(on, 0x0102u16))
        .and(check(on, 1.5f32))
        .and(check(on, -1i64))
        .and(check(on, 2.5f64))?;
    check(on, [1u8, 2, 3]).and(check(on, [5u32, 5])).and(check(on, [1u64, 2, 3, 4, 5]))
}

pub fn invalid_copies_are_errors(fx: &Fixture) -> Outcome {
    let (buffer, mut pinned) = (fx.buffer(8)?, fx.gpu.alloc_pinned::<u8>(9)?);
    assert_invalid!(buffer.upload(&[0; 9]), "9 bytes", "destination 8");
    assert_invalid!(buffer.upload_async(&[0; 7], &fx.stream));
    assert_invalid!(buffer.download(&mut [0; 7]));
    assert_invalid!(buffer.copy_to_async(&mut pinned, &fx.stream));
    assert_invalid!(buffer.slice(..5)?.copy_from(buffer.slice(3..)?), "overlap");
    let foreign = fx.other_device(|_| {})?.alloc::<u8>(8)?;
    assert_fails!(buffer.copy_from(&foreign), Error::DeviceMismatch(_));
    assert_eq!(buffer.to_vec()?, [UNTOUCHED; 8]);
    Ok(())
}

pub fn many_small_copies_in_flight_all_arrive(fx: &Fixture) -> Outcome {
    for (len, copies) in [(1024, 16), (1024, 4), (4096, 64), (6000, 3000)] {
        let (mut up, mut down, buffer) =
            (fx.gpu.alloc_pinned(len)?, fx.gpu.alloc_pinned(len)?, fx.gpu.alloc::<f32>(len)?);
        (0..).zip(up.as_mut_slice()?).for_each(|(index, value)| *value = 0.25 + index as f32);
        let mut parts = (0..len).step_by(len / copies).map(|start| start..start + len / copies);
        parts.clone().try_for_each(|part| {
            buffer.slice(part.clone())?.copy_from_async(up.slice(part)?, &fx.stream)
        })?;
        fx.gpu.synchronize()?;
        parts.try_for_each(|part| {
            buffer.slice(part.clone())?.copy_to_async(down.slice_mut(part)?, &fx.stream)
        })?;
        assert_eq!(down.as_slice()?, up.as_slice()?);
    }
    Ok(())
}

pub fn chunked_vector_add_over_several_streams(fx: &Fixture) -> Outcome {
    const LEN: usize = 100_003;
    let add = fx.kernels()?.function("add")?;
    for (count, blocking_up, blocking_down) in
        [(0, true, true), (0, false, false), (3, true, true), (3, false, true), (7, false, false)]
    {
        let streams = if count == 0 {
            vec![fx.gpu.default_stream()]
        } else {
            (0..count).map(|_| fx.gpu.stream()).collect::<Result<_, _>>()?
        };
        let (mut inputs, mut output) =
            (fx.gpu.alloc_pinned::<u32>(2 * LEN)?, fx.gpu.alloc_pinned::<u32>(LEN)?);
        (0..).zip(inputs.as_mut_slice()?).for_each(|(index, value)| *value = index);
        let (left, right, sum) =
            (fx.gpu.alloc::<u32>(LEN)?, fx.gpu.alloc::<u32>(LEN)?, fx.gpu.alloc::<u32>(LEN)?);
        let share = LEN.div_ceil(streams.len());
        for (stream, start) in streams.iter().zip((0..LEN).step_by(share)) {
            let end = LEN.min(start + share);
            let [left, right, sum] =
                [left.slice(start..end)?, right.slice(start..end)?, sum.slice(start..end)?];
            for (to, from) in
                [(left, inputs.slice(start..end)?), (right, inputs.slice(LEN + start..LEN + end)?)]
            {
                if blocking_up { to.copy_from(from) } else { to.copy_from_async(from, stream) }?;
            }
            // SAFETY: these are the kernel's parameters, and the three slices are that long.
            unsafe { add.launch(stream, Launch::new(8, 128), (sum, left, right, sum.len())) }?;
            let to = output.slice_mut(start..end)?;
            if blocking_down { sum.copy_to(to) } else { sum.copy_to_async(to, stream) }?;
        }
        assert!((0..).zip(output.as_slice()?).all(|(index, sum)| *sum == 2 * index + LEN as u32));
    }
    Ok(())
}

pub fn a_forgotten_download_is_harmless(fx: &Fixture) -> Outcome {
    let buffer = fx.buffer(2 * MIB)?;
    buffer.register()?;
    let gate = Gate::hold(&fx.stream)?;
    drop(buffer.to_vec_async(&fx.stream)?);
    std::mem::forget(buffer.to_vec_async(&fx.stream)?);
    let (kept, bystander) = (buffer.to_vec_async(&fx.stream)?, vec![1u8; 2 * MIB]);
    drop(buffer);
    gate.open()?;
    assert_same(&kept.wait()?, &vec![UNTOUCHED; 2 * MIB]);
    assert_same(&bystander, &vec![1; 2 * MIB]);
    Ok(())
}
