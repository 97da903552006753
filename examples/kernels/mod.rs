//! Loads `kernels.c` for whichever device is open.
#![allow(unsafe_code)]

use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, ensure};
use hipfile::{Device, Module, Runtime};

fn native() -> Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    let (source, library) = (folder.path().join("kernels.c"), folder.path().join("kernels.so"));
    std::fs::write(&source, include_str!("kernels.c"))?;
    let built = Command::new("cc")
        .args(["-O2", "-shared", "-fPIC", "-o"])
        .args([&library, &source])
        .status();
    ensure!(
        built.context("the host device's kernels need a C compiler, cc")?.success(),
        "cc failed"
    );
    Ok(std::fs::read(library)?)
}

/// `HIPFILE_KERNELS` names what `cargo xtask kernels --amd` built for a GPU that the bundle lacks.
fn for_amd() -> Result<Vec<u8>> {
    match std::env::var("HIPFILE_KERNELS") {
        Ok(path) => std::fs::read(&path).context(path),
        Err(_) => Ok(include_bytes!("kernels.hipfb").into()),
    }
}

/// The kernels' image for `device`.
pub(crate) fn image(device: &Device) -> Result<Vec<u8>> {
    static NATIVE: LazyLock<Result<Vec<u8>>> = LazyLock::new(native);
    match device.runtime() {
        Runtime::Cuda => Ok(include_bytes!("kernels.ptx").into()),
        Runtime::Hip if !device.name().contains("test double") => for_amd(),
        _ => NATIVE.as_ref().cloned().map_err(|error| anyhow!("{error:#}")),
    }
}

/// The kernels, loaded.
pub(crate) fn load(device: &Device) -> Result<Module> {
    // SAFETY: the image is built from our own source.
    Ok(unsafe { device.load_module(&image(device)?) }?)
}

/// What the kernel `stir` makes of one value.
pub(crate) fn stirred(value: u32, rounds: u64) -> u32 {
    (0..rounds)
        .fold(value, |value, _| (value ^ (value >> 15)).wrapping_mul(0x2c1b_3c6d).wrapping_add(1))
}
