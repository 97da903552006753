//! Unpacks ROCm 7 from Debian, with the glibc that it needs. Nothing is installed on the system.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::install::symlink;

const RUNTIME: &str = "libamdhip64-7";

/// Debian keeps only the newest version, so none is named. It may be in either of these suites.
const SUITES: [&str; 2] = ["sid", "experimental"];

/// Without this, apt would take nothing from experimental.
const PREFERENCES: &str = "\
Package: libamdhip64-* libhsa-runtime64-* libamd-comgr*
Pin: release a=experimental
Pin-Priority: 500
";

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub(crate) struct Rocm7 {
    /// What `ROCM_PATH` should be.
    pub(crate) folder: PathBuf,
    pub(crate) version: String,
}

/// The packages cannot be had here.
#[derive(Debug)]
pub(crate) struct Unavailable;

impl std::fmt::Display for Unavailable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ROCm 7 cannot be downloaded, which needs Debian's apt and its mirror")
    }
}

/// Unpacks the newest ROCm 7 under `target/rocm7`, unless one is there.
pub(crate) fn install(shell: &Shell) -> Result<Rocm7> {
    let root = shell.create_dir("target")?.join("rocm7");
    let folder = root.join("usr");
    // The version is written last, so an installation that was cut short is made again.
    let record = root.join("version.txt");
    if let Ok(version) = shell.read_file(&record) {
        return Ok(Rocm7 { folder, version });
    }
    shell.remove_path(&root)?;
    let apt = shell.create_dir(root.join("apt"))?;
    let packages = download(shell, &apt).context(Unavailable)?;
    let mut version = None;
    for package in packages {
        cmd!(shell, "dpkg-deb --extract {package} {root}").quiet().run()?;
        if cmd!(shell, "dpkg-deb --field {package} Package").read()? == RUNTIME {
            version = Some(cmd!(shell, "dpkg-deb --field {package} Version").read()?);
        }
    }
    shell.remove_path(apt)?;
    // libLLVM looks for its own libraries in ../lib.
    symlink(shell, "x86_64-linux-gnu", &folder.join("lib/lib"))?;
    let version = version.context("the runtime was not among the packages")?;
    shell.write_file(record, &version)?;
    Ok(Rocm7 { folder, version })
}

/// Gives the runtime's packages and all that they need. apt keeps its state in `folder`.
fn download(shell: &Shell, folder: &Path) -> Result<Vec<PathBuf>> {
    let mirrors =
        cmd!(shell, "apt-get indextargets --format $(REPO_URI) 'Label: Debian'").read()?;
    let mirror = mirrors.lines().next().context("apt knows no mirror of Debian")?;
    let sources = SUITES.map(|suite| format!("deb [signed-by={KEYRING}] {mirror} {suite} main\n"));
    shell.write_file(folder.join("sources.list"), sources.concat())?;
    shell.write_file(folder.join("preferences"), PREFERENCES)?;
    shell.create_dir(folder.join("lists/partial"))?;
    shell.create_dir(folder.join("archives/partial"))?;

    let at = folder.display();
    let options = [
        format!("Dir::Etc::sourcelist={at}/sources.list"),
        format!("Dir::Etc::preferences={at}/preferences"),
        format!("Dir::State::lists={at}/lists"),
        format!("Dir::Cache={at}"),
        "Dir::Etc::sourceparts=-".into(),
        "Dir::State::status=/dev/null".into(),
        "Acquire::Languages=none".into(),
    ];
    let options = options.map(|option| format!("--option={option}"));
    let apt = || cmd!(shell, "apt-get -qq").args(&options).quiet();
    apt().arg("update").run()?;
    apt()
        .args(["install", "--download-only", "--no-install-recommends", RUNTIME, "patchelf"])
        .run()?;
    let mut packages = shell.read_dir(folder.join("archives"))?;
    packages.retain(|path| path.extension() == Some("deb".as_ref()));
    Ok(packages)
}
