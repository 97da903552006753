//! What goes with `.ci/run`: its downloads, and the matrices that are too wide for it.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{glibc, headers, kernels, outside, python, rocm, rocm7, stores};

pub(crate) fn fetch(shell: &Shell) -> Result<()> {
    headers::unpack(shell, headers::CURRENT)?;
    headers::unpack(shell, headers::ROCM_6)?;
    kernels::Llvm::install(shell)?;
    rocm::install(shell)?;
    // The chore that needs it tries again, and reports a failure.
    let _ = rocm7::install(shell);
    glibc::sysroot(shell)?;
    stores::install_all(shell)?;
    stores::gpt2(shell, &outside::python_for_models(shell)?)?;
    python::with_maturin(shell)?;
    python::with_torch(shell)?;
    Ok(())
}

pub(crate) fn all(shell: &Shell) -> Result<()> {
    shell.set_var("HIPFILE_TEST_ALL", "1");
    cmd!(shell, ".ci/run").run()?;
    cmd!(shell, "cargo xtask sim").run()?;
    cmd!(shell, "cargo xtask sim --rocm 7").run()?;
    cmd!(shell, "cargo xtask sim --gpu radeon --brief").run()?;
    cmd!(shell, "cargo xtask sim --gpus 2 --brief").env("HIPFILE_SIM_SVM", "1").run()?;
    Ok(cmd!(shell, "cargo xtask python --release").run()?)
}
