//! Installs the chores' tools under `target/`, from conda-forge and from PyPI.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Returns the folder `target/<name>`, which holds exactly these packages.
pub(crate) fn conda(shell: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = shell.create_dir("target")?.join(name);
    // The list is written last, so an installation that was cut short is made again.
    let list = prefix.join("installed.txt");
    let wanted = packages.join("\n");
    if shell.read_file(&list).is_ok_and(|installed| installed == wanted) {
        return Ok(prefix);
    }
    shell.remove_path(&prefix)?;
    cmd!(shell, "micromamba create --yes --quiet --prefix {prefix}")
        .args(["--channel", "conda-forge", "--override-channels"])
        .args(packages)
        .run()
        .context("this needs micromamba")?;
    shell.write_file(list, wanted)?;
    Ok(prefix)
}

pub(crate) fn pip(shell: &Shell, python: &Path, arguments: &[&str]) -> Result<()> {
    let quietly = ["--quiet", "--disable-pip-version-check", "--root-user-action=ignore"];
    Ok(cmd!(shell, "{python} -m pip install {quietly...} {arguments...}").run()?)
}

/// Returns the interpreter of a virtual environment in `folder`, which has what pip makes of
/// `arguments`.
pub(crate) fn python(
    shell: &Shell,
    folder: impl AsRef<Path>,
    arguments: &[&str],
) -> Result<PathBuf> {
    let folder = shell.current_dir().join(folder);
    if !folder.join("bin/pip").exists() {
        cmd!(shell, "python3 -m venv {folder}").run()?;
    }
    let python = folder.join("bin/python");
    pip(shell, &python, arguments)?;
    Ok(python)
}
