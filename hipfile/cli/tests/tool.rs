//! The tool as a user runs it, on the host device.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

fn shell(folder: &Path, line: &str) -> Output {
    let script = format!("hipfile() {{ \"$0\" \"$@\"; }}; {line}");
    Command::new("sh")
        .args(["-c", &script, env!("CARGO_BIN_EXE_hipfile")])
        .current_dir(folder)
        .env("HIPFILE_RUNTIME", "host")
        .output()
        .unwrap()
}

/// Runs a line that must work, and gives its standard output.
#[track_caller]
fn works(folder: &Path, line: &str) -> String {
    let output = shell(folder, line);
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("running on the host device"));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn fails(folder: &Path, line: &str, words: &str) {
    let output = shell(folder, line);
    let said = String::from_utf8(output.stderr).unwrap();
    let errors: Vec<_> =
        said.lines().filter(|line| !line.contains("running on the host device")).collect();
    assert!(
        !output.status.success() && errors.len() == 1 && errors[0].contains(words),
        "{line}: {said}"
    );
}

fn folder_with_data() -> (tempfile::TempDir, Vec<u8>) {
    let (folder, data) = (
        tempfile::tempdir().unwrap(),
        (0..3_000_001u32).map(|index| (index % 253) as u8).collect::<Vec<_>>(),
    );
    fs::write(folder.path().join("in"), &data).unwrap();
    (folder, data)
}

#[test]
fn cp_copies_to_a_new_file_over_an_old_one_through_a_link_and_into_a_folder() {
    let (folder, data) = folder_with_data();
    let at = folder.path();
    works(at, "chmod 700 in; mkdir sub; : > empty; head -c 4000000 /dev/zero > old; echo x > linked; ln -s linked link
        hipfile cp in new && hipfile cp --chunk 300k in old && hipfile cp in link && hipfile cp in sub && hipfile cp empty nothing");
    for name in ["new", "old", "linked", "sub/in"] {
        assert!(fs::read(at.join(name)).unwrap() == data, "{name}");
    }
    assert_eq!(fs::read(at.join("nothing")).unwrap(), b"");
    assert_eq!(fs::metadata(at.join("new")).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn cp_refuses_bad_input_and_leaves_an_old_file_as_it_was() {
    let (folder, data) = folder_with_data();
    let at = folder.path();
    fs::write(at.join("old"), "kept").unwrap();
    for line in [
        "hipfile cp in in",
        "hipfile cp in .",
        "ln in hard; hipfile cp in hard",
        "ln -s in soft; hipfile cp in soft",
    ] {
        fails(at, line, "the same file");
    }
    fails(at, "hipfile cp absent old", "No such file");
    fails(at, "hipfile cp . old", "a directory");
    fails(at, "mkfifo pipe; hipfile cp in pipe", "not a regular file");
    fails(at, "hipfile cp in absent/", "no folder");
    fails(at, "hipfile cp /proc/self/status old", "more than the 0 bytes");
    fails(at, "trap '' XFSZ; ulimit -f 100; hipfile cp in old", "File too large");
    fails(at, "hipfile cp in old --chunk lots", "4GiB");
    fails(at, "hipfile cp in", "<DST>");
    fails(at, "hipfile --device 5 cp in old", "no device 5");
    assert!(
        fs::read(at.join("old")).unwrap() == b"kept" && fs::read(at.join("in")).unwrap() == data
    );
    assert_eq!(fs::read_dir(at).unwrap().count(), 5, "no temporary file is left");
}

#[test]
fn check_explains_and_verifies_a_folder_or_a_file() {
    let (folder, data) = folder_with_data();
    let text = works(folder.path(), "hipfile check");
    assert!(
        text.contains("a write would go: staged")
            && text.contains("remedy")
            && text.contains("8388608 bytes verified"),
        "{text}"
    );
    let json: Value =
        serde_json::from_str(&works(folder.path(), "hipfile check in --json")).unwrap();
    assert_eq!(
        (&json["verified_bytes"], &json["transfers"][0]["backend"]),
        (&data.len().into(), &"staged".into())
    );
    assert!(fs::read(folder.path().join("in")).unwrap() == data);
    fails(folder.path(), "hipfile check absent", "absent");
    fails(
        folder.path(),
        "HIPFILE_STATS_LEVEL=high; export HIPFILE_STATS_LEVEL; hipfile check",
        "HIPFILE_STATS_LEVEL",
    );
}

#[test]
fn bench_runs_every_workload_and_writes_over_nothing() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(folder.path().join("model.safetensors"), "kept").unwrap();
    let json: Value =
        serde_json::from_str(&works(folder.path(), "hipfile bench . --size 8M --rounds 1 --json"))
            .unwrap();
    let rows = json["rows"].as_array().unwrap();
    assert_eq!((&json["runtime"], rows.len()), (&"host".into(), 24));
    assert!(rows.iter().all(|row| row["hipfile"].as_f64().is_some_and(f64::is_finite)));
    fails(folder.path(), "hipfile bench model.safetensors", "never written over");
    fails(folder.path(), "hipfile bench . --size 512k", "at least 8 MiB");
    fails(folder.path(), "hipfile bench . --size 1000T", "needs twice");
    assert_eq!(fs::read(folder.path().join("model.safetensors")).unwrap(), b"kept");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn cp_over_a_dangling_link_gives_the_sources_mode() {
    let (folder, data) = folder_with_data();
    works(folder.path(), "chmod 600 in; ln -s nowhere link; hipfile cp in link");
    let copy = folder.path().join("link");
    assert_eq!(fs::metadata(&copy).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(fs::read(copy).unwrap() == data);
}

#[test]
fn a_full_standard_error_leaves_the_exit_status_as_it_was() {
    let (folder, _) = folder_with_data();
    for (arguments, status) in [("cp in out", 0), ("cp absent out", 1), ("cp", 2)] {
        let output = shell(folder.path(), &format!("hipfile {arguments} 2>/dev/full"));
        assert_eq!(output.status.code(), Some(status), "{arguments}");
    }
}
