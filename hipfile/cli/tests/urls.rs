//! `cp` and `check` with URLs, as a user runs them on the host device. The ignored tests need the
//! real server of `cargo xtask stores`, and the others have one that misbehaves on request.

mod common;
#[path = "../../../dev/conformance/tests/stores/server.rs"]
mod server;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Output;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use hipfile_test_server::{Fault, Request, Server};
use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use walkdir::WalkDir;

use self::server::{Prefix, WRONG_SECRET, pattern, schemes, secret_name, variables};

/// What an error calls the credential that the store refused.
fn key_at_fault() -> &'static str {
    if server::is_azure() { "keys" } else { "secret key" }
}

const MIB: usize = 1 << 20;

/// An upload of this size has three parts.
const LARGE: usize = 17 * MIB + 13;

/// It stands for a signature or a key, and no output may have it.
const SECRET: &str = "5ecre7";

const DENIED: Fault = Fault::Status { status: 403, code: "AccessDenied" };

/// The bytes of each file or object, by name.
type Objects = BTreeMap<String, Vec<u8>>;

/// Runs the tool in a folder of its own, with one server's variables and no others.
struct User {
    folder: TempDir,
    variables: BTreeMap<&'static str, String>,
    /// The value of `$P`, under which the test keeps its objects.
    prefix: String,
}

impl User {
    #[track_caller]
    fn run(&self, line: &str) -> Output {
        let output = common::command(self.folder.path(), &format!("set -e; {line}"))
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .envs(&self.variables)
            .env("P", &self.prefix)
            .output()
            .unwrap();
        let said = String::from_utf8([&*output.stdout, &*output.stderr].concat()).unwrap();
        let keys = self.variables.iter().filter(|(name, _)| name.contains("KEY"));
        for secret in keys.map(|(_, key)| key.as_str()).chain([SECRET]) {
            assert!(!said.contains(secret), "{said}");
        }
        output
    }

    #[track_caller]
    fn works(&self, line: &str) -> String {
        common::expect_success(line, self.run(line))
    }

    #[track_caller]
    fn fails(&self, line: &str, words: &str) -> String {
        common::expect_failure(line, self.run(line), words)
    }

    fn write(&self, folder: &str, files: &Objects) {
        for (name, bytes) in files {
            let path = self.folder.path().join(folder).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
    }

    /// Every file under a folder, hidden ones too.
    fn files(&self, folder: &str) -> Objects {
        let root = self.folder.path().join(folder);
        let paths = WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
        let file = |path: std::path::PathBuf| {
            (path.strip_prefix(&root).unwrap().display().to_string(), fs::read(&path).unwrap())
        };
        paths.filter(|path| path.is_file()).map(file).collect()
    }
}

/// Objects of these names and lengths, each with bytes of its own.
fn objects(lengths: &[(&str, usize)]) -> Objects {
    let object = |(&(name, len), seed): (&(&str, usize), u8)| (name.into(), pattern(len, seed));
    lengths.iter().zip(0..).map(object).collect()
}

/// A new prefix on the real server, and a user of it.
fn new_prefix(name: &str) -> (Prefix, User) {
    let prefix = Prefix::new(name);
    let url = prefix.url("").trim_end_matches('/').into();
    (prefix, User { folder: TempDir::new().unwrap(), variables: variables(), prefix: url })
}

/// A server whose bucket has these objects, and a user of it.
fn mock_with(objects: &Objects) -> (Arc<Server>, User) {
    let mock = Server::start();
    mock.create_bucket("bucket");
    objects.iter().for_each(|(name, bytes)| mock.put(&format!("bucket/{name}"), bytes));
    let variables = BTreeMap::from([
        ("AWS_ENDPOINT_URL", mock.url()),
        ("AWS_ACCESS_KEY_ID", "MOCKACCESSKEY".into()),
        ("AWS_SECRET_ACCESS_KEY", SECRET.into()),
    ]);
    let user = User { folder: TempDir::new().unwrap(), variables, prefix: "s3://bucket".into() };
    (Arc::new(mock), user)
}

fn stored(mock: &Server) -> Objects {
    let object = |path: String| (path["bucket/".len()..].into(), mock.get(&path).unwrap());
    mock.keys().into_iter().map(object).collect()
}

/// Whether it asks for an object's bytes, and is not the request for one byte that opens it.
fn is_read(request: &Request) -> bool {
    request.range.as_ref().is_some_and(|range| range.end > 1)
}

/// Has someone else store `bytes` at `path`, just before each request that `is_due` picks.
fn replace_before(
    mock: &Arc<Server>,
    is_due: impl Fn(&Request) -> bool + Send + Sync + 'static,
    path: &'static str,
    bytes: Vec<u8>,
) {
    let server = Arc::downgrade(mock);
    mock.set_faults(move |request| {
        if is_due(request) {
            server.upgrade()?.put(path, &bytes);
        }
        None
    });
}

fn parse(report: &str) -> Value {
    serde_json::from_str(report).unwrap()
}

/// The action and the status of each step in a report of `check`.
fn steps(report: &Value) -> Value {
    let steps = report["steps"].as_array().unwrap();
    steps.iter().map(|step| json!([step["action"], step["status"]])).collect()
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn cp_uploads_copies_and_downloads_a_file() {
    let (prefix, user) = new_prefix("cp-file");
    let original = objects(&[("in", LARGE)]);
    user.write("", &original);
    user.works(&format!(
        "hipfile cp in $P/named; hipfile cp --verify $P/named {}:${{P#*:}}/second",
        schemes()[1]
    ));
    // MinIO refuses any region but its own.
    user.works(
        "AWS_REGION=ap-south-1 hipfile cp --verify --chunk 3M in $P/into/
        mkdir out; echo old > out/old
        hipfile cp $P/second out; hipfile cp --verify $P/into/in out/old
        hipfile cp --in-place --verify --chunk 300k $P/named out/new",
    );
    assert_eq!(prefix.names(), ["into/in", "named", "second"]);
    assert!(prefix.names().iter().all(|name| prefix.get(name) == original["in"]));
    let copies = user.files("out");
    assert!(copies.keys().eq(["new", "old", "second"]));
    assert!(copies.values().all(|bytes| *bytes == original["in"]));
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn cp_uploads_copies_and_downloads_a_folder() {
    let (prefix, user) = new_prefix("cp-folder");
    let mut model = objects(&[("a.index.json", 2), ("big", LARGE), ("empty", 0), ("é %?#+/x", 5)]);
    model.extend((0..70).map(|index| (format!("small/{index}"), pattern(3000, index))));
    user.write("model", &model);
    user.works(
        "hipfile cp --verify model $P/; hipfile cp --verify $P/model $P/second
        hipfile cp --verify $P/second/ new
        mkdir there merged; hipfile cp $P/model there; hipfile cp $P/model/. merged",
    );
    let under = |folder| model.keys().map(move |name| format!("{folder}/{name}"));
    assert_eq!(prefix.names(), under("model").chain(under("second")).collect::<Vec<_>>());
    assert!(prefix.get("second/big") == model["big"]);
    for copy in ["new", "there/model", "merged"] {
        assert!(user.files(copy) == model, "{copy}");
    }
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn cp_takes_a_real_servers_folder_markers_for_folders() {
    let (prefix, user) = new_prefix("cp-markers");
    for marker in ["model/", "model/sub/", "model/void/"] {
        prefix.put(marker, b"");
    }
    prefix.put("model/sub/a", b"a");
    user.works("hipfile cp $P/model out");
    assert_eq!(user.files("out"), Objects::from([("sub/a".into(), b"a".into())]));
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn a_failed_cp_keeps_the_old_file_or_object_and_leaves_no_parts() {
    let (prefix, mut user) = new_prefix("cp-fails");
    prefix.put("old", b"kept");
    prefix.put("big", &pattern(LARGE, 0));
    user.fails("echo kept > old; hipfile cp $P/absent old", "no such object");
    user.fails("hipfile cp $P/absent/ new", "no object under");
    user.fails("hipfile cp ${P%%:*}://no-such-bucket/a old", "no such bucket");
    user.fails("trap '' XFSZ; ulimit -f 100; hipfile cp $P/big old", "File too large");
    user.fails("hipfile cp /proc/self/status $P/old", "more than the 0 bytes");

    // This source fails once the upload has sent some parts.
    let (source, _) = mock_with(&objects(&[("in", 40 * MIB)]));
    source.set_faults(|request| (request.range.as_ref()?.start >= 36 << 20).then_some(DENIED));
    user.fails(&format!("hipfile cp {}/bucket/in $P/old", source.url()), "403");

    user.variables.insert(secret_name(), WRONG_SECRET.into());
    user.fails("hipfile cp old $P/old", key_at_fault());
    assert_eq!(user.files(""), Objects::from([("old".into(), b"kept\n".into())]));
    assert_eq!(prefix.names(), ["big", "old"]);
    assert_eq!(prefix.get("old"), b"kept");
    prefix.assert_unfinished_uploads(&[]);
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn check_removes_its_object_from_a_prefix() {
    let (prefix, user) = new_prefix("check");
    prefix.put("model/object", b"kept");
    let text = user.works("hipfile check $P/new/");
    assert!(
        text.contains("upload       works") && text.contains("8388608 bytes verified"),
        "{text}"
    );
    let report = parse(&user.works("hipfile check --json $P/model"));
    let all = json!([["list", null], ["upload", null], ["open", null], ["remove", null]]);
    assert_eq!((steps(&report), &report["verified_bytes"]), (all, &json!(8 * MIB)));
    assert_eq!(prefix.names(), ["model/object"]);
    prefix.assert_unfinished_uploads(&[]);
}

#[ignore = "needs a real server: cargo xtask stores"]
#[test]
fn check_says_whether_the_object_the_bucket_or_the_key_is_wrong() {
    let (_, mut user) = new_prefix("check-fails");
    let text = user.fails("hipfile check $P/absent", "no such object");
    assert!(text.contains("open         failed") && text.contains("remedy"), "{text}");
    let report =
        parse(&user.fails("hipfile check --json ${P%%:*}://no-such-bucket", "no such bucket"));
    assert_eq!(steps(&report), json!([["list", 404]]));

    user.variables.insert(secret_name(), WRONG_SECRET.into());
    let report = parse(&user.fails("hipfile check --json $P/", key_at_fault()));
    assert_eq!(steps(&report), json!([["list", 403], ["upload", 403]]));
    assert_eq!(report["verified_bytes"], 0);
    assert!(report["error"].as_str().unwrap().contains(key_at_fault()), "{report}");
}

#[test]
fn cp_refuses_a_copy_onto_or_into_itself() {
    let before = objects(&[("m/a", 5), ("m/n/n/a", 6)]);
    let (mock, user) = mock_with(&before);
    for ends in ["$P/m/a $P/m/a", "$P/m/a $P/m/", "$P/m/a s3a://bucket/m/a"] {
        user.fails(&format!("hipfile cp {ends}"), "the same object");
    }
    for ends in ["$P/m $P/m", "$P/m $P", "$P/m/ $P/m/new", "$P $P/new", "$P/m/n/. $P/m"] {
        user.fails(&format!("hipfile cp {ends}"), "into itself");
    }
    assert_eq!(stored(&mock), before);
    user.works("hipfile cp $P/m $P/m2");
    assert_eq!(stored(&mock)["m2/n/n/a"], before["m/n/n/a"]);
}

#[test]
fn cp_refuses_keys_that_do_not_fit_the_folder_before_it_writes() {
    for (key, words) in [
        ("m/../escaped", "cannot be copied"),
        ("m/sub/../../escaped", "cannot be copied"),
        ("m//escaped", "cannot be copied"),
        ("m/a/b", "both an object and a prefix"),
    ] {
        let (_mock, user) = mock_with(&objects(&[("m/a", 5), (key, 5)]));
        user.fails("hipfile cp $P/m out", words);
        assert_eq!(fs::read_dir(&user.folder).unwrap().count(), 0, "{key}");
    }
}

#[test]
fn cp_refuses_a_name_that_no_key_can_have_before_it_writes() {
    let (mock, user) = mock_with(&Objects::new());
    user.fails(r"mkdir m; : > m/a; : > m/$(printf 'z\377'); hipfile cp m $P", "not UTF-8");
    assert!(stored(&mock).is_empty());
}

#[test]
fn cp_makes_folders_of_markers_and_files_of_empty_objects() {
    let all = objects(&[("m/sub/a", 5), ("m/empty", 0), ("m/", 0), ("m/sub/", 0), ("m/void/", 0)]);
    let (mock, user) = mock_with(&all);
    let modes = user.works("umask 027; hipfile cp $P/m out; stat -c %A out/void out/empty");
    assert_eq!(modes, "drwxr-x---\n-rw-r-----\n");
    assert_eq!(user.files("out"), objects(&[("sub/a", 5), ("empty", 0)]));

    user.works("hipfile cp $P/m $P/z");
    assert!(stored(&mock).keys().filter(|key| key.starts_with('z')).eq(["z/empty", "z/sub/a"]));
}

#[test]
fn cp_copies_no_index_unless_all_else_has_arrived() {
    let model = objects(&[("m/a.index.json", 5), ("m/b", 5), ("m/c", MIB)]);
    let (mock, user) = mock_with(&model);
    mock.set_faults(|request| {
        let moves_bytes = is_read(request) || request.method == "PUT";
        (moves_bytes && request.path.ends_with("/c")).then_some(DENIED)
    });
    user.fails("hipfile cp $P/m out", "m/c");
    assert!(user.files("out").iter().all(|(name, bytes)| name == "b" && *bytes == model["m/b"]));

    user.write("", &model);
    user.fails("hipfile cp m $P/up", "up/c");
    assert_eq!(mock.get("bucket/up/a.index.json"), None);
}

#[test]
fn cp_copies_no_index_that_was_replaced_after_the_listing() {
    let (mock, user) = mock_with(&objects(&[("m/a.index.json", 5), ("m/shard", 5)]));
    let reads_shard = |request: &Request| request.path.ends_with("shard");
    replace_before(&mock, reads_shard, "bucket/m/a.index.json", b"newer".into());
    user.fails("hipfile cp $P/m out", "replaced");
    assert!(user.files("out").keys().eq(["shard"]));
}

/// A record's name, and those of the two files of its checkpoint.
type Form = [&'static str; 3];

const INDEX: &str = "model.safetensors.index.json";

const FORMS: [Form; 3] = [
    [INDEX, "model-g1-00001-of-00002.safetensors", "model-g1-00002-of-00002.safetensors"],
    [INDEX, "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"],
    [
        ".manifest.json",
        "shard-00001-model-00001-of-00001.safetensors",
        "shard-00002-model-00001-of-00001.safetensors",
    ],
];

/// A checkpoint in the folder `m`. Each of its bytes is `step`.
fn checkpoint([record, first, second]: Form, step: u8) -> Objects {
    let content = match record {
        INDEX => json!({"weight_map": {"a": first, "b": second}}),
        _ => json!({"version": 1, "files": [first, second]}),
    };
    let files =
        [(record, content.to_string().into()), (first, vec![step; 9]), (second, vec![step; 9])];
    files.map(|(name, bytes)| (format!("m/{name}"), bytes)).into()
}

/// The step of each file that the record in `m` names.
fn steps_in(files: &Objects, record: &str) -> Vec<u8> {
    let record: Value = serde_json::from_slice(&files[&format!("m/{record}")]).unwrap();
    let by_tensor = record["weight_map"].as_object().into_iter().flat_map(|map| map.values());
    let names = by_tensor.chain(record["files"].as_array().into_iter().flatten());
    names.map(|name| files[&format!("m/{}", name.as_str().unwrap())][0]).collect()
}

/// Calls `act` before the request with this number, and holds that request meanwhile.
fn at_request(mock: &Server, number: usize, act: impl Fn() + Send + Sync + 'static) {
    let count = AtomicUsize::new(0);
    mock.set_faults(move |_| {
        (count.fetch_add(1, SeqCst) == number).then(&act);
        None
    });
}

#[test]
fn a_copy_of_a_model_that_is_killed_at_any_request_leaves_the_old_one_or_the_new() {
    for (form, is_upload) in FORMS.into_iter().flat_map(|form| [(form, true), (form, false)]) {
        for number in 0.. {
            let (on_server, on_disk) = if is_upload { (1, 2) } else { (2, 1) };
            let (mock, user) = mock_with(&checkpoint(form, on_server));
            user.write("disk", &checkpoint(form, on_disk));
            let copy = if is_upload { "cp disk/m/. $P/m" } else { "cp $P/m/. disk/m" };
            let target = || if is_upload { stored(&mock) } else { user.files("disk") };
            let pid = user.folder.path().join("pid");
            at_request(&mock, number, move || {
                let pid = fs::read_to_string(&pid).unwrap().trim().parse().unwrap();
                kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
            });
            let has_ended =
                user.run(&format!("echo $$ > pid; exec \"$0\" {copy}")).status.success();
            let steps = steps_in(&target(), form[0]);
            assert!(steps == [2, 2] || (steps == [1, 1] && !has_ended), "{form:?} at {number}");

            user.works(&format!("hipfile {copy}"));
            assert_eq!(steps_in(&target(), form[0]), [2, 2]);
            assert!(is_upload || target().len() == 3, "{:?}", target().keys());
            if has_ended {
                break;
            }
        }
    }
}

#[test]
fn a_copy_of_a_model_is_whole_although_a_save_replaces_its_source() {
    let (mock, user) = mock_with(&checkpoint(FORMS[0], 1));
    user.write("", &checkpoint(FORMS[0], 2));
    let source = user.folder.path().join("m");
    at_request(&mock, 0, move || {
        FORMS[0].iter().for_each(|name| fs::remove_file(source.join(name)).unwrap());
    });
    user.works("hipfile cp --verify m/. $P/m");
    assert_eq!(steps_in(&stored(&mock), INDEX), [2, 2]);
    // The old shards are still there for their readers, and are not copied.
    assert_eq!(stored(&mock).len(), 5);
    user.works("hipfile cp $P/m/. back/");
    assert_eq!(user.files("back").len(), 3);
}

#[test]
fn cp_keeps_a_new_models_names_and_refuses_one_that_is_not_whole() {
    for form in FORMS {
        let (mock, user) = mock_with(&Objects::new());
        let model = checkpoint(form, 1);
        user.write("", &model);
        user.works("hipfile cp m $P/; mkdir disk; hipfile cp $P/m disk");
        assert!(stored(&mock) == model && user.files("disk") == model, "{form:?}");
        user.fails(&format!("rm m/{}; hipfile cp m disk", form[2]), "a file is missing");
        mock.delete(&format!("bucket/m/{}", form[2]));
        user.fails("hipfile cp $P/m disk", "a file is missing");
        user.write("one", &objects(&[("model.safetensors", 5)]));
        user.works("hipfile cp one/. disk/m");
        assert!(user.files("disk/m") == user.files("one"), "the old record would hide the copy");
    }
}

#[test]
fn cp_verify_reads_both_a_source_object_and_an_upload_again() {
    let original = objects(&[("in", 9 * MIB)]);
    let mut spoiled = original["in"].clone();
    spoiled[5_000_000] ^= 1;
    let (mock, user) = mock_with(&Objects::new());
    user.write("", &original);
    let opens = |request: &Request| request.range == Some(0..1);
    replace_before(&mock, opens, "bucket/up", spoiled);
    user.fails("hipfile cp --verify in $P/up", "they differ at offset 5000000");

    // The request to open it comes first, and the one that copies it second.
    let (mock, user) = mock_with(&objects(&[("a", 100)]));
    mock.set_faults(|request| (request.number > 1).then_some(DENIED));
    user.fails("echo kept > old; hipfile cp --verify $P/a old", "cannot verify");
    assert_eq!(user.files(""), Objects::from([("old".into(), b"kept\n".into())]));
}

/// Holds requests until enough different ones have come, which a client that waits for each answer
/// never brings about.
struct Gate {
    enough: usize,
    seen: Mutex<BTreeSet<String>>,
    grown: Condvar,
}

impl Gate {
    fn new(enough: usize) -> Self {
        Self { enough, seen: Mutex::default(), grown: Condvar::new() }
    }

    fn hold(&self, request: &Request) -> Option<Fault> {
        let mut seen = self.seen.lock();
        seen.insert(format!("{}?{} {:?}", request.path, request.query, request.range));
        self.grown.notify_all();
        // The limit only keeps a failing test from hanging.
        let limit = Duration::from_secs(50);
        self.grown.wait_while_for(&mut seen, |seen| seen.len() < self.enough, limit);
        (seen.len() < self.enough).then_some(DENIED)
    }
}

#[test]
fn cp_has_many_files_and_many_chunks_in_flight() {
    let small: Objects = (0..40).map(|index| (format!("m/{index}"), pattern(9, index))).collect();
    for model in [small.clone(), objects(&[("m/large", 80 * MIB)])] {
        let (mock, user) = mock_with(&model);
        let gate = Gate::new(16);
        mock.set_faults(move |request| if is_read(request) { gate.hold(request) } else { None });
        user.works("hipfile cp $P/m .");
        assert!(user.files("") == model);
    }

    let (mock, user) = mock_with(&Objects::new());
    let gate = Gate::new(16);
    mock.set_faults(move |request| gate.hold(request));
    user.write("", &small);
    user.works("hipfile cp m $P");
    assert_eq!(stored(&mock), small);

    let large = objects(&[("large", 40 * MIB)]);
    let gate = Gate::new(4);
    mock.set_faults(move |request| if request.method == "PUT" { gate.hold(request) } else { None });
    user.write("", &large);
    user.works("hipfile cp large $P");
    assert!(stored(&mock)["large"] == large["large"]);
}

#[test]
fn a_signed_url_works_and_no_output_has_its_signature() {
    let original = objects(&[("a b", 5000)]);
    let (mock, user) = mock_with(&original);
    mock.set_faults(|request| (request.query != format!("sig={SECRET}")).then_some(DENIED));
    let bucket = mock.url().replace("//", &format!("//me:{SECRET}@")) + "/bucket";
    let signed = format!("'{bucket}/a%20b?sig={SECRET}'");
    user.works(&format!("hipfile cp --verify {signed} .; hipfile check {signed}"));
    assert_eq!(user.files(""), original);

    let wrong = format!("'{bucket}/a%20b?sig={SECRET}0'");
    for (arguments, words) in [
        (format!("cp {wrong} out"), "403"),
        (format!("check {wrong}"), "403"),
        (format!("check --json {wrong}"), "403"),
        (format!("cp 'a b' {signed}"), "/bucket/a%20b"),
        (format!("cp '{bucket}/?sig={SECRET}' out"), "list"),
        (format!("check --json '{bucket}/?sig={SECRET}'"), "list"),
        (format!("cp in out {signed}"), "unexpected argument"),
        (format!("cp 'a b' s3://id:{SECRET}@bucket/"), "key"),
    ] {
        user.fails(&format!("hipfile {arguments}"), words);
    }
}

#[test]
fn check_only_reads_an_object() {
    let (mock, user) = mock_with(&objects(&[("object", 5000), ("empty", 0)]));
    let report = parse(&user.works("hipfile check --json $P/object"));
    assert_eq!(steps(&report), json!([["open", null]]));
    assert_eq!((&report["verified_bytes"], &report["error"]), (&json!(5000), &Value::Null));
    assert!(user.works("hipfile check $P/empty").contains(" 0 bytes verified"));
    assert!(mock.requests().iter().all(|request| matches!(&*request.method, "GET" | "HEAD")));
    assert!(!user.works("hipfile check $P/object").contains("remedy"));
}

#[test]
fn check_names_the_object_that_it_cannot_remove() {
    let (mock, user) = mock_with(&Objects::new());
    mock.set_faults(|request| (request.method == "DELETE").then_some(DENIED));
    let report = parse(&user.fails("hipfile check --json $P/p/", "s3://bucket/p/.hipfile-"));
    assert!(report["error"].as_str().unwrap().contains(&mock.keys()[0]), "{report}");
    let all = json!([["list", null], ["upload", null], ["open", null], ["remove", 403]]);
    assert_eq!((steps(&report), &report["verified_bytes"]), (all, &json!(8 * MIB)));
}

#[test]
fn check_has_nothing_to_remove_after_a_refused_commit() {
    let (mock, user) = mock_with(&Objects::new());
    let is_commit = |it: &Request| it.method == "POST" && it.parameter("uploadId").is_some();
    mock.set_faults(move |request| is_commit(request).then_some(DENIED));
    let report = parse(&user.fails("hipfile check --json $P/p/", "403"));
    assert_eq!(steps(&report), json!([["list", null], ["upload", 403]]));
    assert!(mock.keys().is_empty() && mock.unfinished_uploads() == 0);
}

#[test]
fn check_removes_its_object_when_it_cannot_read_it() {
    let (mock, user) = mock_with(&Objects::new());
    mock.set_faults(|request| is_read(request).then_some(DENIED));
    let text = user.fails("hipfile check $P", "403");
    assert!(text.contains("the blocking round trip failed") && text.contains("remove       works"));
    assert!(mock.keys().is_empty() && mock.unfinished_uploads() == 0);
}

#[test]
fn a_scheme_that_is_not_known_is_never_taken_for_a_path() {
    let (_mock, user) = mock_with(&Objects::new());
    // With these, each command would work if it took its URL for a path.
    assert!(
        user.run("mkdir -p r2:/bucket s3:/bucket hf:/model; echo a > hf:/model/a").status.success()
    );
    for arguments in ["cp hf://model/a out", "cp ./hf://model/a r2://bucket/", "check r2://bucket"]
    {
        user.fails(&format!("hipfile {arguments}"), "is not a kind of URL");
    }
    user.fails(&format!("hipfile check r2://id:{SECRET}@bucket"), "r2://");
    user.fails("hipfile bench s3://bucket", "only local paths");
    assert!(user.files("").keys().eq(["hf:/model/a"]));
}

#[test]
fn cp_makes_its_parts_large_enough_to_be_equal() {
    let (mock, user) = mock_with(&Objects::new());
    mock.set_faults(|request| request.parameter("partNumber").map(|_| DENIED));
    user.fails("truncate -s 100G large; hipfile cp large $P/", "403");
    let parts = mock.requests().into_iter().filter(|it| it.parameter("partNumber").is_some());
    let sizes: BTreeSet<_> =
        parts.map(|it| it.header("content-length").unwrap().to_owned()).collect();
    assert_eq!(sizes, [(13 * MIB).to_string()].into());
}

#[test]
fn with_no_keys_the_error_says_how_to_export_them() {
    let (mock, mut user) = mock_with(&Objects::new());
    user.variables.retain(|name, _| !name.contains("KEY"));
    user.variables.insert("AWS_METADATA_ENDPOINT", mock.url());
    for setting in ["AWS_PROFILE=work", "AWS_EC2_METADATA_DISABLED=true"] {
        mock.clear_requests();
        user.fails(&format!("{setting} hipfile cp $P/a out"), "aws configure export-credentials");
        assert_eq!(mock.requests().is_empty(), setting.contains("DISABLED"));
    }
}

#[test]
fn a_private_authority_is_trusted_through_aws_ca_bundle() {
    let (_, mut user) = mock_with(&Objects::new());
    let server = Server::start_untrusted_tls();
    server.put("bucket/a", b"private");
    user.variables.insert("AWS_ENDPOINT_URL", server.url());
    user.write("", &Objects::from([("ca.pem".into(), server.certificate().into())]));
    user.fails("hipfile cp $P/a out", "certificate");
    user.fails("AWS_CA_BUNDLE=absent.pem hipfile cp $P/a out", "AWS_CA_BUNDLE");
    for (index, setting) in
        ["AWS_CA_BUNDLE=ca.pem", "SSL_CERT_FILE=ca.pem", "AWS_ALLOW_INVALID_CERTIFICATES=1"]
            .iter()
            .enumerate()
    {
        user.works(&format!("{setting} hipfile cp $P/a $P/{index}"));
        assert_eq!(server.get(&format!("bucket/{index}")).unwrap(), b"private");
    }
}

#[test]
#[ignore = "needs a server; run `cargo xtask stores`"]
fn cp_skips_a_whole_checkpoint_that_is_there_under_any_names() {
    for form in FORMS {
        let (_prefix, user) = new_prefix("skip");
        let skips = |ends: &str| {
            let output = user.run(&format!("hipfile cp --skip-existing {ends}"));
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stderr).unwrap().contains("copied 0 files")
        };
        // The second one has the first's lengths and times, and gets new names.
        for step in [1, 2] {
            user.write("", &checkpoint(form, step));
            user.run("touch -d 2001-01-01 m/*");
            for ends in ["m/. $P/m/", "$P/m/. disk/m"] {
                user.run("mkdir -p disk");
                assert_eq!([skips(ends), skips(ends)], [false, true], "{form:?}: {ends}");
            }
            assert_eq!(steps_in(&user.files("disk"), form[0]), [step, step]);
        }
    }
}
