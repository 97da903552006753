//! Runs lines of `sh` in which `hipfile` is the tool, on the host device.
#![allow(dead_code, reason = "each test program uses a part")]

use std::path::Path;
use std::process::{Command, Output};

const HOST_NOTICE: &str = "running on the host device";

pub(crate) fn command(folder: &Path, line: &str) -> Command {
    let script = format!("export HIPFILE_RUNTIME=host; hipfile() {{ \"$0\" \"$@\"; }}; {line}");
    let mut command = Command::new("sh");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_hipfile")]).current_dir(folder);
    command
}

pub(crate) fn shell(folder: &Path, line: &str) -> Output {
    command(folder, line).output().unwrap()
}

/// Expects success, and gives the standard output.
#[track_caller]
pub(crate) fn expect_success(line: &str, output: Output) -> String {
    let has_notice = String::from_utf8_lossy(&output.stderr).contains(HOST_NOTICE);
    assert!(output.status.success() && has_notice, "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Expects one line of error that has `words`, and gives the standard output.
#[track_caller]
pub(crate) fn expect_failure(line: &str, output: Output, words: &str) -> String {
    let said = String::from_utf8(output.stderr).unwrap();
    let errors: Vec<_> = said.lines().filter(|line| !line.contains(HOST_NOTICE)).collect();
    let has_one_error = errors.len() == 1 && errors[0].contains(words);
    assert!(!output.status.success() && has_one_error, "{line}: {said}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub(crate) fn works(folder: &Path, line: &str) -> String {
    expect_success(line, shell(folder, line))
}

#[track_caller]
pub(crate) fn fails(folder: &Path, line: &str, words: &str) {
    expect_failure(line, shell(folder, line), words);
}
