//! The library against a real object store, on the host device. `cargo xtask stores` starts seaweedfs,
//! MinIO and Azurite in turn, and runs these tests against each.

#[path = "stores/server.rs"]
mod server;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use hipfile::remote::object_store::ObjectStore;
use hipfile::remote::object_store::aws::AmazonS3Builder;
use hipfile::remote::object_store::azure::MicrosoftAzureBuilder;
use hipfile::remote::object_store::signer::{Method, Signer};
use hipfile::remote::{self, Bucket};
use hipfile::safetensors::{
    Checkpoint, Dtype, LoadOptions, Model, Rank, Run, SnapshotPool, Target, Tensor,
};
use hipfile::{Device, Draft, Error, ReadBatch, RegisteredFile, Result, WriteBatch};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use self::server::{
    Prefix, WRONG_SECRET, is_azure, pattern, schemes, secret_name, variable, variables,
};

const MIB: usize = 1 << 20;

/// An upload of this size has three parts, and a read of it takes several requests.
const LARGE: usize = 17 * MIB + 13;

/// Each tensor of these tests is a matrix of bytes with rows of this length.
const ROW: usize = 1000;

const INDEX: &str = "model.safetensors.index.json";

/// The bytes of each tensor, by name.
type Weights = BTreeMap<String, Vec<u8>>;

fn gpu() -> Device {
    Device::host().unwrap()
}

fn download(url: &str) -> Result<Vec<u8>> {
    let file = RegisteredFile::open(url)?;
    let buffer = gpu().alloc::<u8>(file.len()? as usize)?;
    file.read_exact_at(&buffer, 0)?;
    buffer.to_vec()
}

fn upload(url: &str, bytes: &[u8]) -> Result<()> {
    let draft = Draft::new(url)?;
    draft.file().write_all_at(&gpu().alloc_from(bytes)?, 0)?;
    draft.commit()
}

fn weights(names: &[&str], rows: usize, seed: u8) -> Weights {
    let tensor = |(name, seed): (&&str, u8)| (name.to_string(), pattern(rows * ROW, seed));
    names.iter().zip(seed..).map(tensor).collect()
}

/// A file that the reference crate has made.
fn serialize(weights: &Weights) -> Vec<u8> {
    let views = weights.iter().map(|(name, bytes)| {
        let shape = vec![bytes.len() / ROW, ROW];
        (name, TensorView::new(safetensors::Dtype::U8, shape, bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// What the reference crate finds in a file.
fn deserialize(file: &[u8]) -> Weights {
    let tensors = SafeTensors::deserialize(file).unwrap().tensors();
    tensors.into_iter().map(|(name, view)| (name, view.data().to_vec())).collect()
}

fn bytes_of(tensors: BTreeMap<String, Tensor>) -> Weights {
    tensors.into_iter().map(|(name, tensor)| (name, tensor.data().to_vec().unwrap())).collect()
}

fn load(url: &str) -> Weights {
    bytes_of(Model::open(url).unwrap().load(&gpu()).unwrap())
}

fn save(weights: &Weights, target: &Target) -> Result<()> {
    let gpu = gpu();
    let mut checkpoint = Checkpoint::new(&gpu);
    for (name, bytes) in weights {
        checkpoint.add(name, Dtype::U8, &[bytes.len() / ROW, ROW], gpu.alloc_from(bytes)?)?;
    }
    checkpoint.save_to(target)
}

trait SigningStore: ObjectStore + Signer {}

impl<T: ObjectStore + Signer> SigningStore for T {}

/// A client of the test's bucket, as a user would build one.
fn own_store(prefix: &Prefix) -> Arc<dyn SigningStore> {
    let url = prefix.url("");
    if is_azure() {
        Arc::new(
            MicrosoftAzureBuilder::from_env().with_allow_http(true).with_url(url).build().unwrap(),
        )
    } else {
        Arc::new(AmazonS3Builder::from_env().with_allow_http(true).with_url(url).build().unwrap())
    }
}

#[track_caller]
fn assert_refused(error: Error, kind: ErrorKind, status: u16, words: &str) {
    let Error::Remote { status: found, .. } = error.root_cause() else { panic!("{error:?}") };
    assert_eq!((error.kind(), *found), (kind, Some(status)), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn blocking_background_and_ordered_reads_give_the_objects_bytes() -> Result<()> {
    let prefix = Prefix::new("reads");
    let data = pattern(LARGE, 0);
    prefix.put("object", &data);
    let gpu = gpu();
    let file = RegisteredFile::open(prefix.url("object"))?;
    assert_eq!(file.len()?, LARGE as u64);

    let device = gpu.alloc::<u8>(LARGE)?;
    file.read_exact_at(&device, 0)?;
    assert!(device.to_vec()? == data);

    let mut pinned = gpu.alloc_pinned::<u8>(9 * MIB)?;
    assert_eq!(file.read_at_background(&mut pinned, 7)?.wait()?, 9 * MIB);
    assert!(pinned.as_slice()? == &data[7..][..9 * MIB]);

    let stream = gpu.stream()?;
    device.fill_async(0, &stream)?;
    let read = file.read_at_async(&device, 11, &stream)?;
    stream.synchronize()?;
    assert_eq!(read.wait()?, LARGE - 11);
    assert!(device.to_vec()? == [&data[11..], &[0; 11]].concat());

    let mut host = gpu.alloc_host::<u8>(100)?;
    assert_eq!(file.read_at(&mut host, LARGE as u64)?, 0);
    assert_eq!(file.read_at(&mut host, LARGE as u64 - 3)?, 3);
    assert_eq!(host.as_slice()?[..3], data[LARGE - 3..]);
    let short = file.read_exact_at(&mut host, LARGE as u64 - 3).unwrap_err();
    assert_eq!(short.kind(), ErrorKind::UnexpectedEof);
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_batch_gathers_near_and_far_ranges_of_two_objects() -> Result<()> {
    const LEN: usize = 3001;
    let prefix = Prefix::new("batch");
    let gpu = gpu();
    let buffer = gpu.alloc::<u8>(200 * LEN)?;
    let mut batch = ReadBatch::new(&gpu);
    let mut expected = Vec::<u8>::new();
    for (name, seed) in [("first", 1), ("second", 2)] {
        let data = pattern(LARGE, seed);
        prefix.put(name, &data);
        let file = RegisteredFile::open(prefix.url(name))?;
        // The first ranges overlap, and the last are too far apart to share a request.
        for offset in (0..100).rev().map(|index| index * index * 1700) {
            let place = buffer.slice(expected.len()..expected.len() + LEN)?;
            batch.read_exact_at(&file, place, offset as u64);
            expected.extend(&data[offset..][..LEN]);
        }
    }
    assert_eq!(batch.run()?.total()?, buffer.len());
    assert!(buffer.to_vec()? == expected);
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_batch_uploads_its_entries_in_any_order() -> Result<()> {
    let prefix = Prefix::new("write-batch");
    let data = pattern(LARGE, 3);
    let gpu = gpu();
    let buffer = gpu.alloc_from(&data)?;
    let draft = Draft::new(prefix.url("object"))?;
    let mut batch = WriteBatch::new(&gpu);
    for start in (0..LARGE).step_by(3 * MIB + 1).rev() {
        let end = LARGE.min(start + 3 * MIB + 1);
        batch.write_at(draft.file(), buffer.slice(start..end)?, start as u64);
    }
    assert_eq!(batch.run()?.total()?, LARGE);
    assert!(prefix.names().is_empty(), "nothing shows before the commit");
    draft.commit()?;
    assert!(prefix.get("object") == data);
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_model_opens_as_a_file_an_index_and_a_prefix() {
    let prefix = Prefix::new("models");
    let first = weights(&["a", "b"], 3000, 1);
    let second = weights(&["c"], 7, 3);
    prefix.put("single/model.safetensors", &serialize(&first));
    prefix.put("sharded/one.safetensors", &serialize(&first));
    prefix.put("sharded/two.safetensors", &serialize(&second));
    let index = serde_json::json!({ "weight_map": {
        "a": "one.safetensors", "b": "one.safetensors", "c": "two.safetensors",
    } });
    prefix.put(&format!("sharded/{INDEX}"), index.to_string().as_bytes());

    for name in ["single/model.safetensors", "single", "single/"] {
        assert!(load(&prefix.url(name)) == first, "{name}");
    }
    let all: Weights = first.into_iter().chain(second).collect();
    for name in [&format!("sharded/{INDEX}"), "sharded", "sharded/"] {
        assert!(load(&prefix.url(name)) == all, "{name}");
    }
    let model = Model::open(prefix.url("sharded")).unwrap();
    let shard = model.get("c").unwrap().path();
    assert_eq!(shard.to_str().unwrap(), prefix.url("sharded/two.safetensors"));
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn each_rank_gets_its_rows_or_columns() -> Result<()> {
    const RANKS: usize = 4;
    let prefix = Prefix::new("split");
    let whole = weights(&["by_columns", "by_rows"], 4000, 1);
    prefix.put("model.safetensors", &serialize(&whole));
    let model = Model::open(prefix.url("model.safetensors"))?;
    for rank in 0..RANKS {
        let options = LoadOptions::new()
            .split(rank, RANKS, |tensor| Some(usize::from(tensor.name() == "by_columns")));
        let found = bytes_of(model.load_with(&gpu(), &options)?);
        let share = |bytes: &[u8]| bytes.chunks(bytes.len() / RANKS).nth(rank).unwrap().to_vec();
        let columns: Vec<_> = whole["by_columns"].chunks(ROW).flat_map(share).collect();
        assert!(found["by_rows"] == share(&whole["by_rows"]), "rank {rank}");
        assert!(found["by_columns"] == columns, "rank {rank}");
    }
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_large_checkpoint_is_saved_in_parts_and_opens_in_the_reference_crate() -> Result<()> {
    let prefix = Prefix::new("save");
    let saved = weights(&["a", "b", "c"], 7001, 1);
    save(&saved, &Target::file(prefix.url("model.safetensors")))?;
    assert!(deserialize(&prefix.get("model.safetensors")) == saved);
    // The ETag of a multipart upload ends in a dash and a count. Azure lists a blob's blocks.
    let (name, flags): (_, &[_]) = match is_azure() {
        true => ("model.safetensors?comp=blocklist", &[]),
        false => ("model.safetensors", &["--head"]),
    };
    let said = String::from_utf8(prefix.request(name, flags)).unwrap();
    assert!(said.contains("-3\"") || said.matches("<Block>").count() == 3, "{said}");
    assert_eq!(prefix.names(), ["model.safetensors"]);
    prefix.assert_unfinished_uploads(&[]);
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_run_keeps_its_last_steps_and_finds_them_by_their_folders() -> Result<()> {
    let prefix = Prefix::new("run");
    let run = Run::new(prefix.url(""))?.keep(2)?;
    assert!(run.resume(|_| Ok(()))?.is_none());
    (1..=3).try_for_each(|step| save(&weights(&["a"], 10, step), &run.target(step.into())))?;
    let names = prefix.names();
    let folders: Vec<_> = names.iter().filter_map(|name| name.split('/').next()).collect();
    assert_eq!(folders, [".run.json", "step-2", "step-2", "step-3", "step-3"]);
    remote::remove(prefix.url(".run.json"))?;
    let resumed = run.resume(|model| model.load(&gpu()))?.unwrap();
    assert!((resumed.step, bytes_of(resumed.value)) == (3, weights(&["a"], 10, 3)));
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_second_save_of_shards_replaces_the_first_and_leaves_it_to_its_readers() -> Result<()> {
    let prefix = Prefix::new("shards");
    prefix.put("config.json", b"{}");
    let target = Target::shards(prefix.url(""), 100 * ROW as u64);
    let shards = || prefix.names().into_iter().filter(|name| name.ends_with(".safetensors"));

    let old = weights(&["a", "b", "c"], 100, 1);
    save(&old, &target)?;
    let old_shards: Vec<_> = shards().collect();
    assert_eq!(old_shards.len(), 3);
    assert!(load(&prefix.url("")) == old);

    let new = weights(&["a", "d"], 100, 5);
    save(&new, &target)?;
    let new_shards = shards().filter(|name| !old_shards.contains(name));
    let stored: Weights = new_shards.flat_map(|name| deserialize(&prefix.get(&name))).collect();
    assert!(stored == new && load(&prefix.url("")) == new);
    assert_eq!(prefix.names().len(), 7, "both saves' shards, the index and config.json");
    assert_eq!(prefix.get("config.json"), b"{}");
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn ranks_publish_a_step_only_when_it_is_committed() -> Result<()> {
    let prefix = Prefix::new("ranks");
    let url = prefix.url("run");
    let ranks = [Rank::join(&url, 0, 2)?, Rank::join(&url, 1, 2)?];
    let share = |rank: usize, step: u8| weights(&[["a", "b"][rank]], 50, 2 * step + rank as u8);
    let whole = |step| -> Weights { share(0, step).into_iter().chain(share(1, step)).collect() };

    save(&share(0, 1), &ranks[0].target(1))?;
    save(&share(1, 1), &ranks[1].target(1))?;
    ranks[0].commit(1)?;
    assert!(load(&url) == whole(1));

    save(&share(0, 2), &ranks[0].target(2))?;
    let early = ranks[0].commit(2).unwrap_err();
    assert!(early.to_string().contains("rank 1 of 2 has not saved step 2"), "{early}");
    save(&share(1, 2), &ranks[1].target(2))?;
    assert!(load(&url) == whole(1));

    ranks[1].commit(2)?;
    assert!(load(&url) == whole(2));
    assert_eq!(prefix.names().len(), 5, "both steps' shards, and the index");
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn save_async_uploads_the_tensors_as_they_were() -> Result<()> {
    let prefix = Prefix::new("async");
    let saved = weights(&["a"], 10_000, 1);
    let gpu = gpu();
    let buffer = gpu.alloc_from(&saved["a"])?;
    let pool = SnapshotPool::new(&gpu, 6 * MIB, 6 * MIB)?;
    let stream = gpu.stream()?;
    let mut checkpoint = Checkpoint::new(&gpu);
    checkpoint.add("a", Dtype::U8, &[10_000, ROW], &buffer)?;
    let durable = checkpoint.save_async(&Target::file(prefix.url("model")), &pool, &stream)?;
    buffer.fill_async(0, &stream)?;
    stream.synchronize()?;
    durable.wait()?;
    assert!(deserialize(&prefix.get("model")) == saved);
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_dropped_or_failed_upload_leaves_no_object_and_no_parts() -> Result<()> {
    let prefix = Prefix::new("abort");
    prefix.put("old", b"kept");
    let buffer = gpu().alloc_from(&pattern(LARGE, 0))?;
    let begin = |name: &str| -> Result<Draft> {
        let draft = Draft::new(prefix.url(name))?;
        draft.file().write_all_at(&buffer, 0)?;
        prefix.assert_unfinished_uploads(&[name]);
        Ok(draft)
    };

    drop(begin("new")?);
    prefix.assert_unfinished_uploads(&[]);

    let draft = begin("old")?;
    let past_a_gap = LARGE as u64 + 1;
    assert!(draft.file().write_all_at(&buffer, past_a_gap).is_err());
    assert!(draft.commit().is_err());
    prefix.assert_unfinished_uploads(&[]);
    assert_eq!(prefix.names(), ["old"]);
    assert_eq!(prefix.get("old"), b"kept");
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_key_is_taken_letter_for_letter() -> Result<()> {
    let prefix = Prefix::new("keys");
    let names = ["100%", "a b", "a#b", "a%20b", "a+b", "a?b", "deep er/模型 é"];
    for name in names {
        upload(&prefix.url(name), name.as_bytes())?;
    }
    assert_eq!(prefix.names(), names);
    let listed = remote::list(prefix.url(""))?;
    let listed: Vec<_> = listed.iter().map(|object| (&*object.name, object.len)).collect();
    assert_eq!(listed, names.map(|name| (name, name.len() as u64)));
    for name in names {
        assert_eq!(download(&prefix.url(name))?, name.as_bytes());
        remote::remove(remote::join(prefix.url(""), name)?)?;
    }
    assert!(prefix.names().is_empty());

    let data = pattern(LARGE, 0);
    upload(&prefix.url("in parts %?#+é"), &data)?;
    assert!(download(&prefix.url("in parts %?#+é"))? == data);
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn an_empty_object_is_written_listed_and_read() -> Result<()> {
    let prefix = Prefix::new("empty");
    Draft::new(prefix.url("nothing"))?.commit()?;
    assert_eq!(prefix.get("nothing"), b"");
    assert_eq!(remote::list(prefix.url(""))?[0].len, 0);
    let file = RegisteredFile::open(prefix.url("nothing"))?;
    assert_eq!(file.len()?, 0);
    assert_eq!(file.read_at(&gpu().alloc::<u8>(10)?, 0)?, 0);
    assert_eq!(Model::open(prefix.url("nothing")).unwrap_err().kind(), ErrorKind::InvalidData);
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_replaced_object_is_an_error_until_it_is_opened_again() -> Result<()> {
    let prefix = Prefix::new("replaced");
    prefix.put("object", &pattern(MIB, 1));
    let file = RegisteredFile::open(prefix.url("object"))?;
    // The length stays, so only the version tells them apart.
    prefix.put("object", &pattern(MIB, 2));
    let error = file.read_exact_at(&gpu().alloc::<u8>(MIB)?, 0).unwrap_err();
    assert!(matches!(error.root_cause(), Error::Replaced), "{error:?}");
    assert!(error.to_string().contains(&prefix.url("object")), "{error}");
    assert!(download(&prefix.url("object"))? == pattern(MIB, 2));
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_wrong_key_is_named_and_never_shown() -> Result<()> {
    let prefix = Prefix::new("wrong-keys");
    prefix.put("object", b"kept");
    // Settings are for a scheme and a bucket, so these do not reach the other tests.
    let [scheme, alias] = schemes();
    let url = prefix.url("object").replacen(scheme, alias, 1);
    let mut mistakes =
        vec![(secret_name(), WRONG_SECRET, if is_azure() { "keys" } else { "secret key" })];
    mistakes.extend((!is_azure()).then_some(("AWS_ACCESS_KEY_ID", "WRONGACCESSKEY", "access key")));
    for (name, wrong, words) in mistakes {
        let mut bucket = Bucket::new(format!("{alias}://{}", prefix.bucket));
        for (name, value) in variables() {
            bucket = bucket.option(name, value);
        }
        bucket.option(name, wrong).register()?;
        let results =
            [download(&url).map(drop), upload(&url, b"new"), remote::list(&url).map(drop)];
        for error in results.map(Result::unwrap_err) {
            let shown = format!("{error} {error:?}");
            assert!(!shown.contains(wrong) && !shown.contains(&variable(secret_name())), "{shown}");
            assert_refused(error, ErrorKind::PermissionDenied, 403, words);
        }
    }
    assert_eq!(prefix.get("object"), b"kept");
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_missing_bucket_and_a_missing_object_are_told_apart() -> Result<()> {
    let prefix = Prefix::new("missing");
    let error = download(&format!("{}://no-such-bucket/object", schemes()[0])).unwrap_err();
    assert_refused(error, ErrorKind::NotFound, 404, "no such bucket");
    let error = Model::open(format!("{}://no-such-bucket/model/", schemes()[0])).unwrap_err();
    assert_refused(error, ErrorKind::NotFound, 404, "no such bucket");

    let url = prefix.url("absent");
    let error = download(&url).unwrap_err();
    assert!(error.to_string().contains(&url), "{error}");
    assert_refused(error, ErrorKind::NotFound, 404, "no such object");
    assert_eq!(Model::open(&url).unwrap_err().kind(), ErrorKind::NotFound);
    assert!(remote::list(&url)?.is_empty());
    remote::remove(&url)
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_presigned_url_loads_and_its_signature_is_never_shown() -> Result<()> {
    let prefix = Prefix::new("presigned");
    let saved = weights(&["a", "b"], 6000, 1);
    // For Azure, `object_store` signs the escaped name, and Azure checks the plain one.
    let name = if is_azure() { "model.safetensors" } else { "a model.safetensors" };
    upload(&prefix.url(name), &serialize(&saved))?;
    let key = format!("{}/{name}", prefix.key).into();
    let hour = Duration::from_secs(3600);
    let url = pollster::block_on(own_store(&prefix).signed_url(Method::GET, &key, hour)).unwrap();
    let (_, signature) =
        url.query_pairs().find(|(name, _)| name == "X-Amz-Signature" || name == "sig").unwrap();
    assert!(load(url.as_str()) == saved);

    // The signature holds for one key only.
    let error = download(&url.as_str().replace("model.safetensors", "other")).unwrap_err();
    let file = RegisteredFile::open(url.as_str())?;
    let model = Model::open(url.as_str())?;
    let shown = format!("{error} {error:?} {file:?} {model:?} {:?}", model.tensors());
    assert!(!shown.contains(&*signature) && !shown.contains("X-Amz"), "{shown}");
    assert_refused(
        error,
        ErrorKind::PermissionDenied,
        403,
        if is_azure() { "expired" } else { "signature" },
    );
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_users_own_store_loads_saves_and_aborts() -> Result<()> {
    let prefix = Prefix::new("own-store");
    // The server has no bucket of this name, so only the store can make these URLs work.
    Bucket::new("s3://users-own").store(own_store(&prefix)).register()?;
    let url = format!("s3://users-own/{}", prefix.key);
    let saved = weights(&["a", "b"], 9000, 1);
    save(&saved, &Target::file(format!("{url}/model.safetensors")))?;
    assert!(deserialize(&prefix.get("model.safetensors")) == saved);
    assert!(load(&url) == saved);

    let draft = Draft::new(format!("{url}/dropped"))?;
    draft.file().write_all_at(&gpu().alloc::<u8>(LARGE)?, 0)?;
    prefix.assert_unfinished_uploads(&["dropped"]);
    drop(draft);
    prefix.assert_unfinished_uploads(&[]);
    assert_eq!(prefix.names(), ["model.safetensors"]);
    Ok(())
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn only_one_of_many_creates_an_object_and_it_knows_its_own() -> Result<()> {
    let prefix = Prefix::new("create");
    let url = &prefix.url("claim");
    let results: Vec<_> = std::thread::scope(|scope| {
        let start = |byte| scope.spawn(move || remote::create_new(url, &[byte]).map(|()| byte));
        let threads: Vec<_> = (0..8).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let winners: Vec<u8> = results.iter().flatten().copied().collect();
    assert_eq!(prefix.get("claim"), winners);
    for error in results.into_iter().filter_map(Result::err) {
        assert_eq!(error.kind(), ErrorKind::AlreadyExists, "{error}");
    }
    remote::create_new(url, &winners)
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_folders_marker_is_no_object() -> Result<()> {
    let prefix = Prefix::new("markers");
    let saved = weights(&["a", "b"], 9, 1);
    prefix.put("original/", b"");
    save(&saved, &Target::shards(prefix.url(""), 1))?;
    assert!(load(&prefix.url("")) == saved);
    let listed = remote::list(prefix.url(""))?;
    assert!(listed.iter().map(|object| &object.name).eq(&prefix.names()));
    Ok(())
}

#[ignore = "needs a real server, GPT-2 and Python's safetensors: cargo xtask stores"]
#[test]
fn gpt2_loads_equal_to_its_file_and_its_checkpoint_opens_in_python() -> Result<()> {
    let prefix = Prefix::new("gpt2");
    let original = variable("HIPFILE_TEST_MODEL");
    prefix.request("model.safetensors", &["--upload-file", &original]);

    let gpu = gpu();
    let model = Model::open(prefix.url(""))?;
    let tensors = model.load(&gpu)?;
    let file = std::fs::read(&original).unwrap();
    let expected = SafeTensors::deserialize(&file).unwrap();
    assert_eq!(tensors.len(), expected.len());
    let mut checkpoint = Checkpoint::new(&gpu);
    for (name, tensor) in &tensors {
        let expected = expected.tensor(name).unwrap();
        assert_eq!(tensor.shape(), expected.shape(), "{name}");
        assert!(tensor.data().to_vec()? == expected.data(), "{name}");
        checkpoint.add(name, tensor.dtype(), tensor.shape(), tensor.data())?;
    }
    model.metadata().iter().for_each(|(key, value)| checkpoint.set_metadata(key, value));
    checkpoint.save(prefix.url("saved.safetensors"))?;

    let copy = tempfile::NamedTempFile::new().unwrap();
    let copy = copy.path().to_str().unwrap();
    prefix.request("saved.safetensors", &["--output", copy]);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stores/same_tensors.py");
    let mut python = Command::new(variable("HIPFILE_TEST_PYTHON"));
    assert!(python.args([script, &original, copy]).status().unwrap().success());
    Ok(())
}
