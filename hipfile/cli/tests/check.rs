//! What `hipfile check` reports of runtimes and paths, with the double in place of HIP.

use std::io::Write;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const TOOL: &str = env!("CARGO_BIN_EXE_hipfile");
const TRIP_BYTES: usize = 8 << 20;

/// A folder on a file system with direct I/O, which holds the double under HIP's name.
fn folder() -> TempDir {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let double = std::env::current_exe().unwrap().with_file_name("libhipfile_hip_double.so");
    std::os::unix::fs::symlink(double, folder.path().join("libamdhip64.so.7")).unwrap();
    folder
}

/// `hipfile check` in `folder`, on a double that plays `words`.
fn check(folder: &TempDir, words: &str) -> Command {
    let mut command = Command::new(TOOL);
    command.arg("check").current_dir(folder).env_clear();
    command.env("LD_LIBRARY_PATH", folder.path()).env("HIP_DOUBLE", words);
    command.env("HIPFILE_UNSUPPORTED_FILE_SYSTEMS", "true");
    command
}

fn parse(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[track_caller]
fn report(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    let report = parse(&output);
    assert_eq!(output.status.success(), report["error"].is_null(), "{output:?}");
    report
}

/// Each direction of each round trip.
fn legs(report: &Value) -> Vec<&Value> {
    let trips = report["round_trips"].as_array().unwrap();
    assert_eq!(trips.iter().map(|trip| &trip["mode"]).collect::<Vec<_>>(), ["blocking", "ordered"]);
    trips.iter().flat_map(|trip| trip["transfers"].as_array().unwrap()).collect()
}

#[test]
fn a_direct_path_that_works_is_reported_even_with_the_counters_turned_off() {
    let report = report(check(&folder(), "").env("HIPFILE_STATS_LEVEL", "0"));
    assert_eq!(legs(&report).len(), 4);
    for leg in legs(&report) {
        assert_eq!(leg["backends"], json!([{ "backend": "direct", "bytes": TRIP_BYTES }]));
        assert_eq!(leg["fallbacks"], json!([]));
    }
    assert_eq!(report["transfers"][0]["backend"], "direct");
    assert_eq!(report["verified_bytes"], TRIP_BYTES);
}

#[test]
fn a_cached_file_still_tries_the_direct_path() {
    let folder = folder();
    std::fs::write(folder.path().join("in"), vec![7; 1 << 20]).unwrap();
    let report = report(check(&folder, "").arg("in"));
    let backends: Vec<_> = legs(&report).iter().map(|leg| &leg["backend"]).collect();
    assert_eq!(backends, ["direct", "direct"]);
}

#[test]
fn a_kernel_without_a_direct_path_is_reported_as_staged_with_the_reason() {
    let folder = folder();
    let report = report(&mut check(&folder, "stock-kernel"));
    for leg in legs(&report) {
        assert_eq!(leg["backends"], json!([{ "backend": "staged", "bytes": TRIP_BYTES }]));
        assert!(leg["fallbacks"][0]["remedy"].as_str().unwrap().contains("amdgpu"), "{leg}");
    }
    assert_eq!(report["transfers"][0]["backend"], "staged");
}

#[test]
fn the_text_opens_with_a_verdict_and_gives_each_remedy_once() {
    let folder = folder();
    let text = |command: &mut Command| String::from_utf8(command.output().unwrap().stdout).unwrap();
    let staged = text(&mut check(&folder, "stock-kernel"));
    assert!(staged.starts_with("OK: transfers go through host memory"), "{staged}");
    assert_eq!(staged.matches("remedy: ").count(), 1, "{staged}");
    assert!(staged.contains("remedy: install amdgpu") && !staged.contains("score"), "{staged}");
    let verbose = text(check(&folder, "stock-kernel").arg("--verbose"));
    assert!(verbose.contains("direct: refused") && verbose.contains("staged: score"), "{verbose}");
    assert!(staged.contains("\n- the kernel's GPU driver has no direct"), "{staged}");
    assert!(staged.contains("the blocking read went: staged, 8388608 bytes\n"), "{staged}");
    assert!(!verbose.contains("go: direct") && !verbose.contains("went: direct"), "{verbose}");

    let direct = text(&mut check(&folder, ""));
    assert!(
        direct.starts_with("OK: transfers go directly") && !direct.contains("remedy"),
        "{direct}"
    );
    // The file's tail is staged, even in strict mode, and nothing is to be done about that.
    std::fs::write(folder.path().join("in"), vec![7; (1 << 20) + 1]).unwrap();
    let mixed = text(check(&folder, "").arg("in").env("HIPFILE_ALLOW_COMPAT_MODE", "false"));
    assert!(
        mixed.starts_with("OK: some bytes go directly") && !mixed.contains("remedy"),
        "{mixed}"
    );
    assert!(text(check(&folder, "").arg("absent")).starts_with("FAILED: "));
}

#[test]
fn a_path_that_fails_midway_is_reported_with_both_shares() {
    let report = report(&mut check(&folder(), "midway"));
    let first_write = &report["round_trips"][0]["transfers"][1];
    let shares = first_write["backends"].as_array().unwrap();
    let bytes: Vec<_> = shares.iter().map(|share| share["bytes"].as_u64().unwrap()).collect();
    assert!(bytes.len() == 2 && bytes[0] + bytes[1] == TRIP_BYTES as u64, "{first_write}");
    assert_ne!(first_write["fallbacks"], json!([]));
}

#[test]
fn json_is_printed_on_failure_too() {
    let folder = folder();
    let failed = |command: &mut Command, words: &str| {
        let report = report(command);
        assert!(report["error"].as_str().unwrap().contains(words), "{report}");
        assert_eq!(report["runtimes"][0]["runtime"], "hip");
        assert_eq!(report["verified_bytes"], 0);
        report
    };
    failed(check(&folder, "").arg("absent"), "absent");
    failed(check(&folder, "").args(["--device", "99"]), "no device 99");
    failed(check(&folder, "").env("HIPFILE_STATS_LEVEL", "high"), "HIPFILE_STATS_LEVEL");
    let strict =
        failed(check(&folder, "stock-kernel").env("HIPFILE_ALLOW_COMPAT_MODE", "false"), "direct");
    assert!(strict["round_trips"][0]["error"].is_string());
}

/// The obstacles of the first two runtimes, under a private `/dev` that `setup` fills. The tool
/// runs with no capabilities, so permissions hold for it.
fn obstacles_with_nodes(setup: &str, words: &str) -> Option<[String; 2]> {
    let folder = folder();
    let in_namespace = |line: &str| {
        let script = format!(
            "mount -t tmpfs none /dev && {setup} && exec setpriv --bounding-set -all {line}"
        );
        let mut command = Command::new("unshare");
        command
            .args(["--map-root-user", "--mount", "sh", "-c", &script, TOOL])
            .current_dir(&folder);
        command.env("LD_LIBRARY_PATH", folder.path()).env("HIP_DOUBLE", words).output()
    };
    if !in_namespace("true").is_ok_and(|output| output.status.success()) {
        // The harness hides what `eprintln` says.
        let _ = writeln!(std::io::stderr(), "skipped: this needs user namespaces and setpriv");
        return None;
    }
    let report = parse(&in_namespace("\"$0\" check --json").unwrap());
    Some([0, 1].map(|index| report["runtimes"][index]["obstacles"].to_string()))
}

#[test]
fn a_device_node_with_no_runtime_is_reported_with_the_remedy() {
    let Some([amd, nvidia]) = obstacles_with_nodes(": > /dev/kfd", "rocm5") else { return };
    assert!(amd.contains("/dev/kfd exists, but no runtime") && amd.contains("ROCM_PATH"), "{amd}");
    assert!(!amd.contains("may not open"), "{amd}");
    assert_eq!(nvidia, "[]");
}

#[test]
fn a_device_node_that_the_user_may_not_open_is_reported_with_the_remedy() {
    let setup = "umask 777 && : > /dev/kfd && : > /dev/nvidiactl && umask 22";
    let Some(both) = obstacles_with_nodes(setup, "rocm5") else { return };
    for obstacles in both {
        assert!(obstacles.contains("may not open") && obstacles.contains("group"), "{obstacles}");
    }
}

#[test]
fn a_device_node_whose_runtime_works_needs_no_remedy() {
    let Some([amd, _]) = obstacles_with_nodes(": > /dev/kfd", "") else { return };
    assert_eq!(amd, "[]");
}
