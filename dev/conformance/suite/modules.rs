//! Modules and launches.
#![allow(unsafe_code)]

use hipfile::{ByValue, Error, Launch};

use crate::kernels;
use crate::support::*;

pub fn typed_and_packed_arguments_reach_the_kernel(fx: &Fixture) -> Outcome {
    fx.kernels()?;
    let (values, launch) =
        (fx.gpu.alloc_from(&[1u32, 2, 3])?, Launch::new_3d([2, 1, 1], [32, 1, 1]).shared_bytes(16));
    let packed = [1, values.as_ptr() as u64, 2, 3];
    // SAFETY: the image is our own, and each launch has the kernel's parameters.
    unsafe {
        let path = fx.path_with(&kernels::image(&fx.gpu)?)?;
        let affine = fx.gpu.load_module_file(path)?.function("affine")?;
        affine.launch(&fx.stream, launch, (5u8, values.slice(1..)?, 10u32, 2usize))?;
        let arguments = bytemuck::bytes_of(&packed);
        affine.launch_packed(&fx.stream, launch, arguments, &[values.as_bytes()])?;
        affine.launch(&fx.stream, launch, (0u8, &values, ByValue([3u32]), 1u64))?;
    }
    assert_eq!(values.to_vec()?, [9, 51, 71]);
    Ok(())
}

pub fn transfers_and_kernels_keep_stream_order(fx: &Fixture) -> Outcome {
    const LEN: usize = 1 << 16;
    const ROUNDS: u64 = 300;
    let (stir, values) = (fx.kernels()?.function("stir")?, (0..4 * LEN as u32).collect::<Vec<_>>());
    let expected: Vec<_> =
        values.iter().step_by(61).map(|value| kernels::stirred(*value, ROUNDS)).collect();
    let (input, buffer) = (fx.path_with(bytemuck::cast_slice(&values))?, fx.gpu.alloc::<u32>(LEN)?);
    for flags in [0, libc::O_DIRECT] {
        let output = fx.path_with(&[])?;
        let (source, target) = (open(&input, flags)?, open(&output, flags)?);
        for offset in (0..4).map(|chunk| chunk * LEN as u64 * 4) {
            source.read_exact_at_async(&buffer, offset, &fx.stream)?;
            // SAFETY: these are the kernel's parameters. One small block makes it slow.
            unsafe { stir.launch(&fx.stream, Launch::new(1, 32), (&buffer, LEN, ROUNDS)) }?;
            target.write_at_async(&buffer, offset, &fx.stream)?;
        }
        fx.stream.synchronize()?;
        let found: Vec<u32> = bytemuck::pod_collect_to_vec(&std::fs::read(output)?);
        assert!(found.iter().step_by(61).eq(&expected));
    }
    Ok(())
}

pub fn a_launch_keeps_its_buffers_and_module(fx: &Fixture) -> Outcome {
    let (add, sum) = (fx.kernels()?.function("add")?, fx.gpu.alloc::<u32>(MIB)?);
    let (left, right) =
        (fx.gpu.alloc_from(&vec![2u32; MIB])?, fx.gpu.alloc_from(&vec![3u32; MIB])?);
    let gate = Gate::hold(&fx.stream)?;
    // SAFETY: these are the kernel's parameters, and the three buffers are that long.
    unsafe { add.launch(&fx.stream, Launch::new(64, 256), (&sum, &left, &right, MIB)) }?;
    drop((add, left, right));
    gate.open_soon();
    assert!(sum.to_vec()? == vec![5; MIB]);
    Ok(())
}

pub fn five_hundred_and_twelve_threads_load_launch_and_check(fx: &Fixture) -> Outcome {
    fx.kernels()?;
    let (image, start) = (kernels::image(&fx.gpu)?, std::sync::Barrier::new(512));
    let run = |number: u32| {
        start.wait();
        let (values, stream) = (fx.gpu.alloc_from(&[number; 64])?, fx.gpu.stream()?);
        // SAFETY: the image is our own, and these are the kernel's parameters.
        unsafe {
            let affine = fx.gpu.load_module(&image)?.function("affine")?;
            affine.launch(&stream, Launch::new(1, 64), (1u8, &values, 3u32, 64u64))
        }?;
        stream.synchronize()?;
        assert_eq!(values.to_vec()?, [3 * number + 1; 64]);
        anyhow::Ok(())
    };
    on_threads(0..512, run)
}

pub fn bad_images_names_and_launches_are_errors(fx: &Fixture) -> Outcome {
    let (module, image) = (fx.kernels()?, kernels::image(&fx.gpu)?);
    for name in ["absent", "", "a\0b", "malloc"] {
        assert_fails!(module.function(name), Error::NoSuchKernel(_));
    }
    let add = module.function("add")?;
    // SAFETY: none of these images loads, and none of these launches is made.
    unsafe {
        assert_invalid!(fx.gpu.load_module(&[]), "empty");
        for bad in
            [&image[..3], &image[..image.len() / 2], &image[..image.len() - 20], b"plain text"]
        {
            assert_invalid!(fx.gpu.load_module(bad), "module image");
        }
        assert_fails!(fx.gpu.load_module_file(fx.path()), Error::Os { .. });
        assert_fails!(fx.gpu.load_module_file(fx.folder()), Error::NotAFile { .. });
        assert_invalid!(add.launch(&fx.stream, Launch::new(0, 1), ()), "grid");
        assert_invalid!(add.launch(&fx.stream, Launch::new(1, 1025), ()), "1024");
        assert_invalid!(add.launch_packed(&fx.stream, Launch::new(1, 1), &[0; 4097], &[]), "4096");
    }
    Ok(())
}
