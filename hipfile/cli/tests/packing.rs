//! `pack`, `unpack`, `diff` and `patch`, as a user runs them.

mod common;

use std::fs;
use std::path::Path;

use hipfile::Device;
use hipfile::safetensors::{Checkpoint, Dtype, Model, Target};
use hipfile_test_server::Server;

use self::common::{fails, shell};

#[track_caller]
fn works(folder: &Path, line: &str) -> String {
    let output = shell(folder, line);
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// Each `step` changes one element in a thousand of `w`.
fn checkpoint(step: usize) -> Checkpoint<'static> {
    let element = |index: usize| [(index * 7 + usize::from(index % 1000 < step)) as u8, 0x3c];
    let bytes: Vec<u8> = (0..300_001).flat_map(element).collect();
    let mut checkpoint = Checkpoint::new(&Device::host().unwrap());
    checkpoint.add_bytes("w", Dtype::BF16, &[300_001], &bytes).unwrap();
    checkpoint.add_bytes("ids", Dtype::I32, &[3], &[1; 12]).unwrap();
    checkpoint.add_bytes("none", Dtype::F32, &[0], &[]).unwrap();
    checkpoint.set_metadata("step", step.to_string());
    checkpoint
}

/// It has a file as stock safetensors writes it, and a folder of shards with a configuration.
fn folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let at = folder.path();
    checkpoint(0).save_to(&Target::file(at.join("stock.safetensors")).like_stock()).unwrap();
    checkpoint(0).save_to(&Target::shards(at.join("model"), 1000)).unwrap();
    fs::write(at.join("model/config.json"), "{}").unwrap();
    folder
}

#[test]
fn a_file_or_a_folder_comes_back_byte_for_byte() {
    let folder = folder();
    let at = folder.path();
    for _ in 0..2 {
        assert!(works(at, "hipfile pack stock.safetensors w.hipack").contains("became"));
        works(at, "hipfile unpack w.hipack back && cmp stock.safetensors back");
    }
    let len = |name| fs::metadata(at.join(name)).unwrap().len();
    assert!(len("w.hipack") < len("back") * 2 / 3);
    works(at, "hipfile pack model packed && hipfile unpack packed plain && diff -r model plain");
    works(at, "hipfile pack model packed && hipfile verify packed && test ! -e packed/model");
    assert!(Model::open(at.join("packed")).unwrap().tensors().iter().all(|it| it.is_packed()));
    assert!(works(at, "hipfile inspect --json packed").contains("\"is_packed\": true"));

    // The tool and a save write the same file, and other readers look for the usual name.
    fs::create_dir(at.join("saved")).unwrap();
    checkpoint(0).save(at.join("saved/model.hipack")).unwrap();
    checkpoint(0).save(at.join("plain.safetensors")).unwrap();
    works(at, "hipfile pack plain.safetensors w.hipack && cmp w.hipack saved/model.hipack");
    works(at, "hipfile unpack saved out && cmp out/model.safetensors plain.safetensors");
}

#[test]
fn deltas_give_the_new_tensors_back() {
    let folder = folder();
    let at = folder.path();
    (1..3).for_each(|step| checkpoint(step).save(at.join(format!("step-{step}"))).unwrap());
    works(at, "hipfile diff stock.safetensors step-1 a && hipfile diff step-1 step-2 b");
    assert!(fs::metadata(at.join("a")).unwrap().len() < 2000);
    works(at, "hipfile verify a && hipfile diff model step-1 same && cmp a same");
    works(at, "hipfile patch stock.safetensors a b new && cmp new step-2");
    works(at, "hipfile patch model a folder && cmp folder/model.safetensors step-1");
    works(
        at,
        "hipfile patch step-1 b new.hipack && hipfile unpack new.hipack new && cmp new step-2",
    );

    fails(at, "hipfile patch model b wrong", "for other weights");
    fails(at, "hipfile patch stock.safetensors b wrong", "does not match its checksum");
    fails(at, "hipfile patch model a model", "has a checkpoint");
    fails(at, "hipfile patch a model wrong", "it is a delta");
    fails(at, "hipfile diff step-1 step-2 ./step-1", "one of the two models");
    assert!(!at.join("wrong").exists());
}

#[test]
fn bad_input_is_named_and_leaves_the_target_as_it_was() {
    let folder = folder();
    let at = folder.path();
    works(at, "hipfile pack stock.safetensors w.hipack && echo kept >out");
    fails(at, "hipfile pack model/config.json out", "no \"weight_map\"");
    fails(at, "hipfile pack w.hipack w.hipack", "the same file");
    fails(at, "head -c 9000 w.hipack >cut && hipfile unpack cut out", "cut short");
    let mut bytes = fs::read(at.join("w.hipack")).unwrap();
    bytes[5000] ^= 1;
    fs::write(at.join("flipped"), bytes).unwrap();
    fails(at, "hipfile unpack flipped out", "block 0 of the tensor \"w\"");
    fails(at, "hipfile verify flipped", "is damaged");
    assert_eq!(fs::read(at.join("out")).unwrap(), b"kept\n");
}

#[test]
fn each_command_takes_urls() {
    let (folder, server) = (folder(), Server::start());
    let at = folder.path();
    checkpoint(1).save(at.join("step-1")).unwrap();
    server.create_bucket("b");
    let keys = "AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_REGION=us-east-1";
    let works =
        |line| works(at, &format!("export {keys} AWS_ENDPOINT_URL={}; {line}", server.url()));
    works(
        "hipfile pack model s3://b/packed && hipfile unpack s3://b/packed plain && diff -r model plain",
    );
    works("hipfile diff s3://b/packed step-1 s3://b/d.hipack");
    works("hipfile patch s3://b/packed s3://b/d.hipack s3://b/new.safetensors");
    assert!(server.get("b/new.safetensors").unwrap() == fs::read(at.join("step-1")).unwrap());
}
