//! Uses the project as an outsider would: from a git URL, from its packages, and by `cargo install`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::cargo;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// So many crates build in under a minute on two CPUs.
const MOST_CRATES: usize = 70;

/// Fails if the README's first command has many crates to build, or TLS, or C.
fn check_first_run_is_small(shell: &Shell) -> Result<()> {
    let tree = cmd!(shell, "cargo tree --locked --prefix=none").read()?;
    let crates: BTreeSet<_> = tree.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    ensure!(crates.len() <= MOST_CRATES, "the examples need {} crates: {crates:#?}", crates.len());
    let heavy = crates.iter().find(|name| name.starts_with("cc ") || name.contains("tls"));
    ensure!(heavy.is_none(), "the examples need {heavy:?}");
    Ok(())
}

/// Makes a new program out of the round trip, with this way to get `hipfile`, and runs it.
fn round_trip(shell: &Shell, folder: &Path, source: &str) -> Result<()> {
    let others = "anyhow = \"1\"\nlibc = \"0.2\"\ntempfile = \"3\"\ntwox-hash = \"2\"";
    let manifest = format!(
        "[package]\nname = \"newcomer\"\nedition = \"2024\"\n\n[dependencies]\n{others}\n{source}\n"
    );
    shell.write_file(folder.join("Cargo.toml"), manifest)?;
    shell
        .write_file(folder.join("src/main.rs"), shell.read_file("examples/roundtrip_async.rs")?)?;
    let _inside = shell.push_dir(folder);
    Ok(cmd!(shell, "cargo run --quiet").run()?)
}

/// The names of the workspace's crates that may be published.
fn published_crates(shell: &Shell) -> Result<Vec<String>> {
    let metadata = cmd!(shell, "cargo metadata --no-deps --format-version=1").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("cargo listed no packages")?;
    let published = packages.iter().filter(|package| package["publish"].is_null());
    Ok(published.filter_map(|package| package["name"].as_str()).map(str::to_owned).collect())
}

/// Packages each published crate, unpacks it into `folder`, and checks it there. Gives the table
/// that makes a manifest use those copies.
///
/// This takes the place of Cargo's own verifying, which keeps the crates that it unpacks in its home
/// folder, by version. From its second run on, it would build each crate against old copies of the rest.
fn build_packages(shell: &Shell, folder: &Path) -> Result<String> {
    let names = published_crates(shell)?;
    let choice = names.iter().map(|name| format!("--package={name}"));
    let target = shell.current_dir().join("target/outside");
    shell.remove_path(target.join("package"))?;
    cmd!(shell, "cargo package --quiet --no-verify --allow-dirty {choice...}").run()?;

    shell.create_dir(folder)?;
    let mut patches = String::from("[patch.crates-io]\n");
    for name in &names {
        // A package's files all have one old date, with which an earlier build would pass for fresh.
        cmd!(shell, "tar --touch -xzf {target}/package/{name}-{VERSION}.crate -C {folder}")
            .quiet()
            .run()?;
        let unpacked = folder.join(format!("{name}-{VERSION}"));
        patches += &format!("{name} = {{ path = '{}' }}\n", unpacked.display());
    }
    let workspace = format!("[workspace]\nresolver = \"3\"\nmembers = [\"*\"]\n\n{patches}");
    shell.write_file(folder.join("Cargo.toml"), workspace)?;
    shell.copy_file("Cargo.lock", folder)?;
    let _inside = shell.push_dir(folder);
    // Each is checked alone, so that none borrows a feature from another. The steps after this link.
    for name in &names {
        cmd!(shell, "cargo check --quiet --package={name}").run()?;
    }
    Ok(patches)
}

pub(crate) fn run(shell: &Shell) -> Result<()> {
    check_first_run_is_small(shell)?;
    let (shell, scratch) = (&cargo::outside(shell), shell.create_temp_dir()?);
    let (outside, url) = (scratch.path(), format!("file://{}", shell.current_dir().display()));

    let patches = build_packages(shell, &outside.join("packages"))?;
    round_trip(
        shell,
        &outside.join("from-packages"),
        &format!("hipfile = \"{VERSION}\"\n\n{patches}"),
    )?;
    round_trip(shell, &outside.join("from-git"), &format!("hipfile = {{ git = \"{url}\" }}"))?;

    let _outside = shell.push_dir(outside);
    cmd!(shell, "cargo install --quiet --locked --debug --git {url} hipfile-cli --root {outside}")
        .run()?;
    Ok(cmd!(shell, "{outside}/bin/hipfile check {outside}").ignore_stdout().run()?)
}
