//! `verify`, `inspect` and `export`, as a user runs them.

mod common;

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use hipfile::Device;
use hipfile::safetensors::{Checkpoint, Dtype, Model, Run, Target};
use serde_json::{Value, json};
use tempfile::TempDir;

use self::common::{expect_failure, fails, shell};

const BLOCK: usize = 256 << 10;

#[track_caller]
fn works(folder: &Path, line: &str) -> String {
    let output = shell(folder, line);
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// Its tensors are of `U16`.
fn checkpoint(tensors: &[(&str, &[usize], &[u8])]) -> Checkpoint<'static> {
    let mut checkpoint = Checkpoint::new(&Device::host().unwrap());
    for (name, shape, bytes) in tensors {
        checkpoint.add_bytes(*name, Dtype::U16, shape, bytes).unwrap();
    }
    checkpoint
}

fn flip(path: &Path, name: &str, byte: usize) {
    let model = Model::open(path).unwrap();
    let info = model.get(name).unwrap();
    let file = fs::File::options().read(true).write(true).open(info.path()).unwrap();
    let (mut old, offset) = ([0], info.offset() + byte as u64);
    file.read_exact_at(&mut old, offset).unwrap();
    file.write_all_at(&[old[0] ^ 2], offset).unwrap();
}

fn load(path: &Path) -> Vec<(String, Vec<usize>, Vec<u8>)> {
    let model = Model::open(path).unwrap();
    let tensors = model.load(&Device::host().unwrap()).unwrap().into_iter();
    let tensors: Vec<_> =
        tensors.map(|(name, it)| (name, it.shape().into(), it.data().to_vec().unwrap())).collect();
    let bytes: usize = tensors.iter().map(|(.., bytes): &(_, _, Vec<u8>)| bytes.len()).sum();
    assert_eq!(model.checked_bytes(), bytes as u64);
    tensors
}

#[test]
fn verify_names_each_damaged_tensor() {
    let folder = TempDir::new().unwrap();
    let at = folder.path();
    // The large one takes two windows.
    let (large, small) = (pattern(40 << 20), pattern(6));
    let tensors = [("a", &[3][..], &small[..]), ("b", &[20 << 20], &large), ("c", &[3], &small)];
    checkpoint(&tensors).save_to(&Target::shards(at.join("model"), (40 << 20) + 6)).unwrap();
    assert!(works(at, "hipfile verify model").contains("all tensors match"));
    let report = parse(&works(at, "hipfile verify --json model/*.json"));
    assert_eq!(report["status"], "verified");
    assert_eq!(report["checkpoints"][0]["checked_bytes"], (40 << 20) + 12);

    for (name, byte) in [("a", 0), ("b", 150 * BLOCK + 9), ("b", 151 * BLOCK)] {
        flip(&at.join("model"), name, byte);
    }
    let line = "hipfile verify --json model";
    let report = parse(&expect_failure(line, shell(at, line), "is damaged"));
    let faults = report["checkpoints"][0]["faults"].as_array().unwrap();
    let found: Vec<_> = faults.iter().map(|it| json!([it["tensor"], it["block"]])).collect();
    assert_eq!(found, [json!(["a", 0]), json!(["b", 150])]);
    assert_eq!(faults[1]["file"], "model/model-g1-00001-of-00002.safetensors");
    assert_eq!(report["checkpoints"][0]["checked_bytes"], 6);
}

#[test]
fn verify_checks_the_structure_of_a_file_with_no_checksums_and_says_so() {
    let folder = TempDir::new().unwrap();
    let at = folder.path();
    let target = Target::file(at.join("plain")).checksums(false);
    checkpoint(&[("a", &[3], &pattern(6))]).save_to(&target).unwrap();
    assert!(works(at, "hipfile verify plain").contains("it has no checksums"));
    assert_eq!(parse(&works(at, "hipfile verify --json plain"))["status"], "unchecked");
    let line = "truncate -s -1 plain; hipfile verify plain";
    assert!(expect_failure(line, shell(at, line), "is damaged").contains("cut short"));
    fails(at, "hipfile verify absent", "No such file");
    fails(at, "hipfile inspect plain", "cut short");
    fails(at, "hipfile verify r2://bucket/a", "is not a kind of URL");
}

const SHAPE: [usize; 3] = [5, 300, 301];

/// Saves `ranks` as four ranks would: each has one corner of a tensor that is cut on two axes.
fn save_from_ranks(folder: &Path, name: &str, axes: [usize; 2]) -> Vec<u8> {
    let whole = pattern(2 * SHAPE.iter().product::<usize>());
    let source = folder.join("whole");
    checkpoint(&[("w", &SHAPE, &whole)]).save(&source).unwrap();
    let (source, device) = (Model::open(source).unwrap(), Device::host().unwrap());
    let _ = fs::remove_dir_all(folder.join("ranks"));
    fs::create_dir(folder.join("ranks")).unwrap();
    for rank in 0..4 {
        let (mut slice, mut offsets) = (source.get("w").unwrap().narrow(0, 0..5).unwrap(), [0; 3]);
        for (axis, is_second) in axes.into_iter().zip([rank & 1 != 0, rank & 2 != 0]) {
            let cut = SHAPE[axis] / 3 + 1;
            offsets[axis] = if is_second { cut } else { 0 };
            slice = slice.narrow(axis, if is_second { cut..SHAPE[axis] } else { 0..cut }).unwrap();
        }
        let (buffer, shape) = (device.alloc::<u8>(slice.bytes()).unwrap(), slice.shape().to_vec());
        let mut plan = hipfile::safetensors::LoadPlan::new(&source, &device);
        plan.read(slice, &buffer).unwrap();
        plan.run().unwrap();

        let (own, bytes) = (format!("optimizer.{rank}"), buffer.to_vec().unwrap());
        let mut file = checkpoint(&[(name, &shape, &bytes), (&own, &[1], &[0, 0])]);
        let nesting: Vec<_> = name.splitn(2, '.').collect();
        let place = json!({"saved_offsets": offsets, "whole_shape": SHAPE, "nesting": nesting});
        file.set_metadata("DCP_SHARDING_INFO", json!({name: place}).to_string());
        let file_name = format!("shard-{:05}-model-00001-of-00001.safetensors", rank + 1);
        file.save(folder.join("ranks").join(file_name)).unwrap();
    }
    whole
}

#[test]
fn export_joins_chunks_that_were_cut_on_any_axes() {
    let folder = TempDir::new().unwrap();
    let at = folder.path();
    let names = ["model.w", "model.module._orig_mod.w", "model._checkpoint_wrapped_module.w"];
    for (axes, name) in [[0, 1], [0, 2], [1, 2]].into_iter().zip(names) {
        let whole = save_from_ranks(at, name, axes);
        assert!(works(at, "hipfile export ranks out").contains("1 tensors"));
        assert!(load(&at.join("out")) == [("w".into(), SHAPE.into(), whole)]);
        assert_eq!(Model::open(at.join("out")).unwrap().metadata()["format"], "pt");
    }
    works(at, "hipfile export --key optimizer ranks moments; hipfile export --key '' ranks all");
    assert_eq!((load(&at.join("moments")).len(), load(&at.join("all")).len()), (4, 5));
}

#[test]
fn export_refuses_what_would_not_be_the_model_and_keeps_the_old_one() {
    let folder = TempDir::new().unwrap();
    let at = folder.path();
    save_from_ranks(at, "app.w", [0, 1]);
    fails(at, "hipfile export ranks out", "say which of [\"app\", \"optimizer\"]");
    fails(at, "hipfile export --key ap ranks out", "no tensor is under \"ap\"");
    fails(at, "hipfile export --key app ranks s3://bucket/out", "only local paths");
    works(at, "hipfile export --key app ranks out");
    let old = load(&at.join("out"));
    fails(at, "hipfile export out out", "is the source");
    fails(at, "mkdir a; touch a/.manifest.json; hipfile export out a", "it has a checkpoint");

    let second = "ranks/shard-00002-model-00001-of-00001.safetensors";
    fails(at, &format!("hipfile export --key app {second} out"), "a file is missing");
    works(at, &format!("hipfile verify {second}; hipfile inspect {second}"));
    flip(&at.join(second), "app.w", 77);
    fails(at, "hipfile export --key app ranks out", "does not match its checksum");
    fails(at, "hipfile verify ranks", "is damaged");
    fails(at, &format!("rm {second}; hipfile export --key app ranks out"), "a file is missing");
    fails(at, "hipfile verify ranks", "is damaged");
    assert!(load(&at.join("out")) == old);
    assert_eq!(fs::read_dir(at.join("out")).unwrap().count(), 1);
}

#[test]
fn inspect_lists_whole_tensors_and_the_files_of_their_chunks() {
    let folder = TempDir::new().unwrap();
    let at = folder.path();
    save_from_ranks(at, "model.w", [0, 1]);
    let text = works(at, "hipfile inspect ranks");
    assert!(text.contains("Files: 4") && text.contains("[5, 300, 301]"), "{text}");
    let report = parse(&works(at, "hipfile inspect --json ranks"));
    let tensor = &report["tensors"][0];
    assert_eq!((&tensor["name"], &tensor["has_checksums"]), (&json!("model.w"), &json!(true)));
    assert_eq!(tensor["chunks"][3]["offsets"], json!([2, 101, 0]));
    assert_eq!(tensor["chunks"][3]["file"], report["files"][3]["path"]);

    checkpoint(&[("\x1b[2J", &[1], &[0, 0])]).save(at.join("odd")).unwrap();
    assert!(!works(at, "hipfile inspect odd").contains('\x1b'));
}

#[test]
fn a_run_stands_for_its_newest_sound_step_and_verify_checks_them_all() {
    let folder = TempDir::new().unwrap();
    let at = folder.path();
    let run = Run::new(at.join("run")).unwrap();
    for step in 1..=3 {
        checkpoint(&[("w", &[1], &[step, 0])]).save_to(&run.target(step.into())).unwrap();
    }
    assert_eq!(works(at, "hipfile verify run").matches("all tensors match").count(), 3);
    assert!(works(at, "hipfile inspect run").contains("step-3"));
    flip(&at.join("run/step-3"), "w", 0);
    let line = "hipfile verify --json run";
    let report = parse(&expect_failure(line, shell(at, line), "is damaged"));
    let statuses: Vec<_> = (0..3).map(|index| &report["checkpoints"][index]["status"]).collect();
    assert_eq!(statuses, ["damaged", "verified", "verified"]);
    assert!(works(at, "hipfile export run out 2>&1").contains("passed over step 3"));
    assert_eq!(load(&at.join("out"))[0].2, [2, 0]);
}

#[test]
fn what_the_releases_stored_is_sound_and_exports() {
    let folder = TempDir::new().unwrap();
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../dev/compat/bc9370f");
    for name in
        ["model.safetensors", "shards", "ranks", "dcp-one-rank", "dcp-two-ranks", "dcp-prefix"]
    {
        let sample = samples.join(name);
        // That release did not record a state's nesting.
        let key = if name.starts_with("dcp") { "--key model" } else { "" };
        if !key.is_empty() {
            fails(folder.path(), &format!("hipfile export {sample:?} out"), "say which of");
        }
        let line = format!("hipfile verify {sample:?} && hipfile export {key} {sample:?} out");
        assert!(works(folder.path(), &line).contains("the structure is sound"));
        let names: Vec<_> = load(&folder.path().join("out")).into_iter().map(|it| it.0).collect();
        assert_eq!(names, ["bias", "count", "empty", "weight"], "{name}");
    }
}
