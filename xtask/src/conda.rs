//! Installs pinned programs from conda-forge under `target/`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Returns the folder `target/<name>`, which holds exactly these packages.
pub(crate) fn install(shell: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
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
