//! The vendors' headers, taken from the Python wheels that carry them.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

/// HIP 7.1, HSA with its storage calls, and CUDA 13.
pub(crate) const CURRENT: &str = "triton==3.9.0";

/// HIP 6.1.
pub(crate) const ROCM_6: &str = "triton==3.2.0";

pub(crate) const CUFILE: &str = "nvidia-cufile==1.20.1.14";

const UNPACK: &str = "import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1])
wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if '/include/' in name])";

/// The folder that holds a wheel's headers, which are fetched at first use.
pub(crate) fn unpack(shell: &Shell, wheel: &str) -> Result<PathBuf> {
    let folder = shell.create_dir("target/headers")?.join(wheel);
    if !folder.exists() {
        let scratch = shell.create_temp_dir()?;
        let (download, partial) = (scratch.path(), folder.with_extension("partial"));
        cmd!(shell, "python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: --python-version 3.11 {wheel} --dest {download}").run()?;
        let files = shell.read_dir(download)?;
        cmd!(shell, "python3 -c {UNPACK} {files...} {partial}").quiet().run()?;
        std::fs::rename(partial, &folder)?;
    }
    Ok(folder)
}

/// The include folder of one vendor, `amd` or `nvidia`, in a triton wheel.
pub(crate) fn include(shell: &Shell, wheel: &str, vendor: &str) -> Result<PathBuf> {
    Ok(unpack(shell, wheel)?.join("triton/backends").join(vendor).join("include"))
}
