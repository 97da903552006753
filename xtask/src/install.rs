//! The C library's header, and installing the two.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

const HEADER: &str = "hipfile/capi/include/hipfile.h";

/// In AMD's header the tag of `hipFileDescr_t` is `hipFileDescr`, and programs use both names. Only
/// the parameters' enums keep the suffix.
fn with_short_tags(header: &str) -> String {
    let mut previous = "";
    let shorten = |word: &str, is_tag: bool| match is_tag
        && word.starts_with("hipFile")
        && !word.contains("Parameter")
    {
        true => word.replacen("_t", "", 1),
        false => word.to_owned(),
    };
    let words = header.split_inclusive([' ', '\n', '(']);
    words
        .map(|word| {
            shorten(word, matches!(std::mem::replace(&mut previous, word), "struct " | "enum "))
        })
        .collect()
}

/// Makes the header again. With `check`, it only says whether that would change it.
pub(crate) fn header(shell: &Shell, check: bool) -> Result<()> {
    let folder = shell.current_dir().join("hipfile/capi");
    let config =
        cbindgen::Config::from_file(folder.join("cbindgen.toml")).map_err(anyhow::Error::msg)?;
    let mut text = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(folder.join("src/lib.rs"))
        .generate()?
        .write(&mut text);
    let text = with_short_tags(&String::from_utf8(text)?);
    if check {
        ensure!(shell.read_file(HEADER)? == text, "{HEADER} is stale; run `cargo xtask header`");
        return Ok(());
    }
    Ok(shell.write_file(HEADER, text)?)
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Gets lib/libhipfile.so, include/hipfile.h and lib/pkgconfig/hipfile.pc
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
}

/// Points `link` at `target`, in place of whatever it was.
pub(crate) fn symlink(shell: &Shell, target: impl AsRef<Path>, link: &Path) -> Result<()> {
    let target = target.as_ref();
    Ok(cmd!(shell, "ln -sfn {target} {link}").quiet().run()?)
}

pub(crate) fn run(shell: &Shell, Args { prefix }: Args) -> Result<()> {
    cmd!(shell, "cargo build --release --package hipfile-capi").run()?;
    copy(shell, Path::new("target/release"), &std::path::absolute(prefix)?)
}

/// Installs the library that has been built in the folder `built`.
pub(crate) fn copy(shell: &Shell, built: &Path, prefix: &Path) -> Result<()> {
    let (library, header) = (prefix.join("lib/libhipfile.so.0"), prefix.join("include/hipfile.h"));
    // `install` makes a new file, which leaves programs that have the old one mapped unharmed.
    cmd!(shell, "install -D -m 755 {built}/libhipfile.so {library}").run()?;
    cmd!(shell, "install -D -m 644 {HEADER} {header}").run()?;
    symlink(shell, "libhipfile.so.0", &prefix.join("lib/libhipfile.so"))?;
    let description = format!(
        "prefix={}\nName: hipfile\nDescription: GPU-direct storage I/O\nVersion: {}\nLibs: -L${{prefix}}/lib -lhipfile\nCflags: -I${{prefix}}/include\n",
        prefix.display().to_string().replace(' ', "\\ "),
        env!("CARGO_PKG_VERSION"),
    );
    Ok(shell.write_file(prefix.join("lib/pkgconfig/hipfile.pc"), description)?)
}
