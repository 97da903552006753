//! Memory's contents in a file, as a sleeping server keeps them.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hipfile::internals::{Swap, view, writable};
use hipfile::{DeviceBuffer, Error};

use crate::support::*;

const SIZES: [usize; 3] = [3 << 20, 1000, (1 << 20) + 4096];

/// A swap file, and another descriptor of it.
fn open(fx: &Fixture) -> Result<(Swap, File)> {
    let folder = fx.path();
    std::fs::create_dir(&folder)?;
    let file = tempfile::tempfile_in(&folder)?;
    Ok((Swap::new(&fx.gpu, file.try_clone()?, &folder)?, file))
}

fn filled(fx: &Fixture) -> Result<Vec<DeviceBuffer<u8>>> {
    let fill = |size| Ok(fx.gpu.alloc_from(&pattern(size, size))?);
    SIZES.into_iter().map(fill).collect()
}

fn write(swap: &mut Swap, buffers: &[DeviceBuffer<u8>]) -> hipfile::Result<usize> {
    swap.write(&buffers.iter().map(view).collect::<Vec<_>>())
}

fn read(fx: &Fixture, swap: &Swap, index: usize) -> hipfile::Result<Vec<u8>> {
    let buffer = fx.gpu.alloc::<u8>(SIZES[index])?;
    swap.read(&[(index, writable(&buffer))])?;
    buffer.to_vec()
}

pub fn only_regions_that_have_changed_are_written_again(fx: &Fixture) -> Outcome {
    let ((mut swap, file), buffers) = (open(fx)?, filled(fx)?);
    assert_eq!(write(&mut swap, &buffers)?, SIZES.iter().sum::<usize>());
    assert_eq!(write(&mut swap, &buffers)?, 0);
    buffers[2].slice(1 << 20..)?.fill(7)?;
    assert_eq!(write(&mut swap, &buffers)?, SIZES[2]);
    for (index, buffer) in buffers.iter().enumerate() {
        assert_same(&read(fx, &swap, index)?, &buffer.to_vec()?);
    }

    assert_eq!(write(&mut swap, &buffers[..1])?, 0);
    assert_eq!(file.metadata()?.len(), SIZES[0] as u64);
    assert_fails!(read(fx, &swap, 1), Error::Invalid { .. });
    assert_eq!(write(&mut swap, &buffers)?, SIZES[1] + SIZES[2]);
    Ok(())
}

pub fn a_damaged_or_short_file_fails_the_read(fx: &Fixture) -> Outcome {
    let ((mut swap, file), buffers) = (open(fx)?, filled(fx)?);
    write(&mut swap, &buffers)?;
    file.write_all_at(&[0; 8], 1 << 20)?;
    assert_fails!(read(fx, &swap, 0), Error::Checksum { block: 4, .. });
    assert_same(&read(fx, &swap, 1)?, &buffers[1].to_vec()?);
    file.set_len(4 << 20)?;
    assert_fails!(read(fx, &swap, 2), Error::UnexpectedEof);
    Ok(())
}
