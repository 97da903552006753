//! Uses the project as an outsider would: from a git URL, from its packages, and by `cargo install`.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

const VERSION: &str = env!("CARGO_PKG_VERSION");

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

pub(crate) fn run(shell: &Shell) -> Result<()> {
    let (root, scratch) = (shell.current_dir(), shell.create_temp_dir()?);
    let (outside, url) = (scratch.path(), format!("file://{}", root.display()));
    // One build folder for all three, so that their dependencies are built once.
    let target = root.join("target/dist");
    shell.set_var("CARGO_TARGET_DIR", &target);
    shell.remove_path(target.join("package"))?;

    let unpublished = ["--exclude=hipfile-python", "--exclude=hipfile-remote-bench"];
    cmd!(shell, "cargo package --quiet --workspace {unpublished...} --allow-dirty").run()?;
    let mut patches = String::new();
    for name in ["hipfile", "hipfile-core", "hipfile-hip-sys"] {
        cmd!(shell, "tar -xzf {target}/package/{name}-{VERSION}.crate -C {outside}")
            .quiet()
            .run()?;
        patches += &format!("{name} = {{ path = \"../{name}-{VERSION}\" }}\n");
    }
    round_trip(
        shell,
        &outside.join("from-packages"),
        &format!("hipfile = \"{VERSION}\"\n\n[patch.crates-io]\n{patches}"),
    )?;
    round_trip(shell, &outside.join("from-git"), &format!("hipfile = {{ git = \"{url}\" }}"))?;

    let _outside = shell.push_dir(outside);
    cmd!(shell, "cargo install --quiet --debug --git {url} hipfile-cli --root {outside}").run()?;
    Ok(cmd!(shell, "{outside}/bin/hipfile check {outside}").ignore_stdout().run()?)
}
