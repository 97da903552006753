//! `hipfile bench` at its smallest size, on the host device.

mod common;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use self::common::{fails, shell, works};

fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// The first of the benchmark's rows with this `id`.
#[track_caller]
fn row<'a>(results: &'a Value, id: &str) -> &'a Value {
    results["rows"].as_array().unwrap().iter().find(|row| row["id"] == id).expect(id)
}

fn saved_results(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join("results.json")).unwrap()).unwrap()
}

#[test]
fn bench_runs_every_workload_and_writes_over_nothing() {
    let folder = folder();
    fs::write(folder.path().join("model.safetensors"), "kept").unwrap();
    let json: Value =
        serde_json::from_str(&works(folder.path(), "hipfile bench . --size 8M --rounds 1 --json"))
            .unwrap();
    let rows = json["rows"].as_array().unwrap();
    // How many rows these groups have depends on the CPUs.
    let varies = |row: &&Value| {
        ["life_", "checks_", "packed_"]
            .iter()
            .any(|group| row["id"].as_str().unwrap().starts_with(group))
    };
    let others = rows.iter().filter(|row| row["cpus"].is_null() && !varies(row)).count();
    assert_eq!((&json["runtime"], others), (&"host".into(), 42));
    for id in ["first", "second", "ranks", "save", "saved", "large", "large_cached", "pread"] {
        row(&json, &format!("life_{id}"));
    }
    for id in ["verify", "cached", "plan", "first", "cold"] {
        row(&json, &format!("checks_{id}"));
    }
    assert!(row(&json, "packed_size")["hipfile"].as_f64() > Some(1.4));
    assert_eq!([&row(&json, "cpus_file")["cpus"], &row(&json, "packed_cached")["cpus"]], [1, 1]);
    assert!(rows.iter().all(|row| row["hipfile"].as_f64().is_some_and(f64::is_finite)));
    fails(folder.path(), "hipfile bench model.safetensors", "never written over");
    fails(folder.path(), "hipfile bench . --size 512k", "at least 8 MiB");
    fails(folder.path(), "hipfile bench . --size 1000T", "needs twice");
    assert_eq!(fs::read(folder.path().join("model.safetensors")).unwrap(), b"kept");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn bench_gives_rate_and_cpu_cost_by_cpu_count_and_no_target_on_the_host_device() {
    let folder = folder();
    let at = folder.path();
    let count = std::thread::available_parallelism().unwrap().get().min(2);
    let options = format!("--only cpus --cpus {count} --save results.json");
    let text = works(at, &format!("hipfile bench . --size 8M --rounds 1 {options}"));
    assert!(text.contains("CPU ms/GB") && text.contains("% lent"), "{text}");
    assert!(!text.contains("target") && !text.contains("MISSED"), "{text}");

    let results = saved_results(at);
    let mut ids = vec!["cpus_file", "cpus_model", "cpus_lent", "cpus_staged"];
    if count == 2 {
        ids.extend(["cpus_staged_ordered", "cpus_files", "cpus_models"]);
    }
    for id in ids {
        let row = row(&results, id);
        assert_eq!(row["cpus"], count);
        assert!(row["hipfile"].as_f64() > Some(0.0), "{row}");
        assert!(row["cpu_ms_per_gb"].as_f64() > Some(0.0), "{row}");
        assert!(row["limits"][0]["target"].is_null(), "{row}");
    }
    assert_eq!(row(&results, "cpus_staged")["lent_share"], 0.0);
    assert!(row(&results, "cpus_lent")["lent_share"].as_f64() > Some(0.0));
    fails(at, "hipfile bench . --cpus 0", "counts from 1");
    fails(at, "hipfile bench . --cpus 2,100000", "counts from 1");
}

#[test]
fn bench_uses_its_input_again_and_no_other_file() {
    let folder = folder();
    let at = folder.path();
    fs::write(at.join("in"), "kept").unwrap();
    let bench = "hipfile bench . --rounds 1 --only calls --input";
    works(at, &format!("{bench} kept --size 8M"));
    let made = || fs::metadata(at.join("kept")).unwrap().modified().unwrap();
    let first = made();
    works(at, &format!("{bench} kept --size 8M"));
    fails(at, &format!("{bench} kept --size 9M"), "never written over");
    fails(at, &format!("{bench} in --size 8M"), "never written over");
    assert_eq!(made(), first);
    assert_eq!(fs::read(at.join("in")).unwrap(), b"kept");
}

/// Peers that log each question. Their rates are 10, 9 and 1 GB/s, and three more fail.
const PEERS: &str = r#"#!/bin/sh
peer() { echo "{\"library\":\"$1\",\"tuning\":\"default\"}"; }
run() { echo "{\"ok\":{\"peer\":$(peer $1),\"bytes\":${2}000000000,\"seconds\":1,\"cpu_seconds\":1}}"; }
while read -r question; do
    echo "$question" >> questions
    case $question in
    *'"ask":"ready"'*) echo '{"ok":null}' ;;
    *'"ask":"peers"'*) echo "{\"ok\":[$(peer slow),$(peer hangs),$(peer refuses),$(peer dies),$(peer close),$(peer fast)]}" ;;
    *hangs*) ;;
    *refuses*) echo '{"error":"not today"}' ;;
    *dies*) exit 1 ;;
    *fast*) run fast 10 ;;
    *close*) run close 9 ;;
    *slow*) run slow 1 ;;
    esac
done
"#;

#[test]
fn bench_drops_slow_peers_and_outlasts_those_that_fail() {
    let folder = folder();
    let at = folder.path();
    fs::write(at.join("text"), PEERS).unwrap();
    // A file that this process wrote could still be open in another test's child, and so not run.
    assert!(shell(at, "install text peers").status.success());
    let bench = "hipfile bench . --size 8M --only cpus --cpus 1 --save results.json";
    works(at, &format!("{bench} --peers ./peers --peer-timeout 3"));

    let results = saved_results(at);
    let peers = row(&results, "cpus_file")["peers"].as_array().unwrap();
    let found: Vec<_> =
        peers.iter().map(|peer| json!([peer["library"], peer["value"], peer["runs"]])).collect();
    assert_eq!(json!(found), json!([["fast", 10.0, 3], ["close", 9.0, 3], ["slow", 1.0, 1]]));
    let failures = results["peer_failures"].to_string();
    for words in ["no answer in 3s", "not today", "its process ended"] {
        assert!(failures.contains(words), "{failures}");
    }
    let questions = fs::read_to_string(at.join("questions")).unwrap();
    assert_eq!(questions.matches("hangs").count(), 1, "a library hangs only once");
    for line in questions.lines().filter(|line| line.contains(r#""workload":"cpus""#)) {
        let question: Value = serde_json::from_str(line).unwrap();
        assert_eq!(question["task"]["cpus"].as_array().unwrap().len(), 1);
    }

    works(at, &format!("{bench} --peers false"));
    let results = saved_results(at);
    assert_eq!(results["peer_failures"], json!(["starting the peers failed: its process ended"]));
    assert_eq!(row(&results, "cpus_file")["peers"], json!([]));
}
