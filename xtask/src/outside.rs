//! Checks against things that we did not write: hipFile's clients, and real models.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::install::{self, symlink};
use crate::{cargo, headers, tools};

/// The first comes only as source. It is built against our header, so pip must not keep it.
const CLIENTS: [&str; 4] = [
    "--no-cache-dir",
    "hipfile==0.4.0.dev0",
    "rocm-bindings-systems==10.0.0.0.1.2",
    "fastsafetensors==0.5.0",
];

/// Installs the C library under `prefix`, and builds our C programs against it there.
pub(crate) fn build_c_programs(shell: &Shell, prefix: &Path) -> Result<Vec<PathBuf>> {
    install::copy(shell, &cargo::build(shell)?, prefix)?;
    let flags = cmd!(shell, "pkg-config --cflags --libs hipfile")
        .env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"))
        .read()?;
    let flags: &Vec<_> = &flags.split_whitespace().collect();
    let folder = shell.create_dir(prefix.join("bin"))?;
    let build = |name: &str| {
        let program = folder.join(name);
        cmd!(
            shell,
            "cc -Wall -Wextra -Werror hipfile/capi/tests/{name}.c -o {program} {flags...} -ldl"
        )
        .run()?;
        Ok(program)
    };
    ["roundtrip", "calls", "held"].into_iter().map(build).collect()
}

/// Installs the C library, and runs our C programs and three Python bindings on it.
pub(crate) fn clients(shell: &Shell) -> Result<()> {
    install::header(shell, true)?;
    shell.remove_path("target/clients")?;
    let (root, work) = (shell.current_dir(), shell.create_dir("target/clients")?);
    let (prefix, double) = (work.join("prefix"), shell.create_dir(work.join("double"))?);
    let programs = build_c_programs(shell, &prefix)?;
    for name in ["libamdhip64.so.7", "libamdhip64.so"] {
        symlink(shell, root.join("target/debug/libhipfile_hip_double.so"), &double.join(name))?;
    }
    let (library, with_double) =
        (prefix.join("lib"), std::env::join_paths([prefix.join("lib"), double.clone()])?);
    shell.set_var("HIPFILE_UNSUPPORTED_FILE_SYSTEMS", "true");

    for program in programs {
        for path in [library.as_os_str(), &with_double] {
            cmd!(shell, "{program} {work}").env("LD_LIBRARY_PATH", path).quiet().run()?;
        }
    }

    // From here on the header finds AMD's own, as it would on a ROCm machine.
    symlink(
        shell,
        headers::include(shell, headers::CURRENT, "amd")?.join("hip"),
        &prefix.join("include/hip"),
    )?;
    cmd!(shell, "c++ -fsyntax-only -x c++ -I{prefix}/include {prefix}/include/hipfile.h").run()?;
    shell.set_var("ROCM_PATH", &prefix);
    let python = tools::python(shell, "target/python/clients", &CLIENTS)?;
    symlink(shell, double.join("libamdhip64.so"), &library.join("libamdhip64.so"))?;
    for client in ["hipfile", "rocm_bindings", "fastsafetensors"] {
        // The first uses a HIP symbol that it does not link.
        let preload = if client == "hipfile" { "libamdhip64.so" } else { "" };
        cmd!(shell, "{python} hipfile/capi/tests/clients.py {client} {work}")
            .env("LD_LIBRARY_PATH", &with_double)
            .env("LD_PRELOAD", preload)
            .quiet()
            .run()?;
    }
    Ok(())
}

pub(crate) fn python_for_models(shell: &Shell) -> Result<PathBuf> {
    tools::python(shell, "target/python/models", &["huggingface_hub", "safetensors", "numpy"])
}

/// Downloads three models, and compares what we load and save with Python's `safetensors`.
pub(crate) fn models(shell: &Shell) -> Result<()> {
    let (built, python) = (cargo::build(shell)?, python_for_models(shell)?);
    let scratch = shell.create_temp_dir()?;
    let arguments =
        [built.join("examples/checkpoint"), built.join("hipfile"), scratch.path().into()];
    Ok(cmd!(shell, "{python} dev/conformance/tests/real_models.py {arguments...}").run()?)
}
