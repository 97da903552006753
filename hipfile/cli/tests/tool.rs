//! The tool as a user runs it, on the host device.

mod common;

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use serde_json::Value;

use self::common::{fails, shell, works};

fn folder_with_data() -> (tempfile::TempDir, Vec<u8>) {
    let folder = tempfile::tempdir().unwrap();
    let data: Vec<_> = (0..3_000_001u32).map(|index| (index % 253) as u8).collect();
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
fn cp_removes_an_old_set_of_shards_before_it_writes_one() {
    let (folder, _) = folder_with_data();
    let at = folder.path();
    let [first, second] = [1, 2].map(|number| format!("fp16-0000{number}-of-00002.safetensors"));
    let other = "old/fp8-00001-of-00002.safetensors";
    let old = format!("echo 1 | tee old/{first} old/{second} > {other}");
    let sets = format!("mkdir old new; {old}; echo 2 > new/{first}");
    let copy = "trap '' XFSZ; ulimit -f 100; hipfile cp new/. old";
    fails(at, &format!("{sets}; cp in new/{second}; {copy}"), "File too large");
    assert_eq!(fs::read(at.join("old").join(first)).unwrap(), b"2\n");
    assert!(!at.join("old").join(second).exists(), "it would pass for a part of the new set");
    assert!(at.join(other).exists());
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
    let text = works(folder.path(), "hipfile check --verbose");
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
    fails(folder.path(), "export HIPFILE_STATS_LEVEL=high; hipfile check", "HIPFILE_STATS_LEVEL");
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

fn mode_of(path: &Path) -> u32 {
    fs::symlink_metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn cp_copies_a_folder_of_links_as_a_folder_of_files() {
    let (folder, data) = folder_with_data();
    let at = folder.path();
    works(
        at,
        "umask 022; mkdir -p model/empty model/sub there merged; chmod 700 model/sub
        ln -s ../in model/weights; echo text > model/sub/config; ln -s sub model/alias
        ln -s model latest; echo kept > merged/other; echo old > merged/weights
        hipfile cp model new && hipfile cp --verify --chunk 1M model/ there &&
        hipfile cp --in-place --verify model/. merged && hipfile cp latest linked",
    );
    for copy in ["new", "there/model", "merged", "linked"].map(|name| at.join(name)) {
        assert!(fs::read(copy.join("weights")).unwrap() == data, "{copy:?}");
        assert!(!copy.join("weights").is_symlink() && !copy.join("alias").is_symlink());
        assert_eq!(fs::read(copy.join("sub/config")).unwrap(), b"text\n");
        assert_eq!(fs::read(copy.join("alias/config")).unwrap(), b"text\n");
        assert_eq!((mode_of(&copy.join("sub")), mode_of(&copy.join("empty"))), (0o700, 0o755));
    }
    assert_eq!(fs::read(at.join("merged/other")).unwrap(), b"kept\n");
    assert_eq!(fs::read_dir(at.join("new")).unwrap().count(), 4);
}

#[test]
fn cp_refuses_a_bad_folder_before_it_writes() {
    let (folder, data) = folder_with_data();
    let at = folder.path();
    shell(at, "mkdir -p model/sub out; cp in model/a; ln -s model/sub inside");
    for dst in ["model", "model/new", "model/sub", ".", "inside", "inside/new"] {
        fails(at, &format!("hipfile cp model {dst}"), "into itself");
    }
    let with = |odd: &str, words| {
        fails(at, &format!("rm -f model/z; {odd} model/z; hipfile cp model out"), words);
    };
    with("ln -s ../out", "into itself");
    with("ln -s nowhere", "model/z");
    with("ln -s .", "loop");
    with("mkfifo", "not a regular file");
    assert_eq!(fs::read_dir(at.join("out")).unwrap().count(), 0);

    // Writing `z` through this link would destroy another of the originals.
    let line = "rm model/z; echo z > model/z; ln -s ../model/a out/z; hipfile cp model/. out";
    fails(at, line, "the same file");
    assert!(fs::read(at.join("model/a")).unwrap() == data);
    assert_eq!(fs::read_dir(at.join("out")).unwrap().count(), 1);
    fs::write(at.join("model/model.bin.index.json"), r#"{"weight_map": {"w": "a"}}"#).unwrap();
    fails(at, "hipfile cp model/. out", "the same file");
}

#[test]
fn cp_writes_an_index_after_its_shards() {
    let (folder, _) = folder_with_data();
    let at = folder.path();
    shell(at, "mkdir model; echo {} > model/a.index.json; echo b > model/b; mv in model/c");
    fails(at, "trap '' XFSZ; ulimit -f 100; hipfile cp model out", "File too large");
    let names = fs::read_dir(at.join("out")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.collect::<Vec<_>>(), ["b"]);
}

#[test]
fn cp_in_place_writes_the_file_itself() {
    let (folder, data) = folder_with_data();
    let at = folder.path();
    let line = "head -c 4000000 /dev/zero > old; ln old same; ln -s old link
        hipfile cp --in-place --chunk 100k in link";
    works(at, line);
    assert!(fs::read(at.join("same")).unwrap() == data && at.join("link").is_symlink());
}

#[test]
fn cp_verify_keeps_the_old_file_if_the_copy_differs() {
    let (folder, _) = folder_with_data();
    let at = folder.path();
    fs::write(at.join("old"), "kept").unwrap();
    // The original's first bytes keep changing, so the copy is out of date when it is compared.
    let original = fs::File::options().write(true).open(at.join("in")).unwrap();
    original.set_len(32 << 20).unwrap();
    let output = std::thread::scope(|scope| {
        let copy = scope.spawn(|| shell(at, "hipfile cp --verify --chunk 64k in old"));
        for count in (0u64..).take_while(|_| !copy.is_finished()) {
            original.write_all_at(&count.to_le_bytes(), 0).unwrap();
            std::thread::yield_now();
        }
        copy.join().unwrap()
    });
    assert!(String::from_utf8_lossy(&output.stderr).contains("they differ at"), "{output:?}");
    assert!(!output.status.success());
    assert_eq!(fs::read(at.join("old")).unwrap(), b"kept");
}

#[test]
fn cp_skips_only_what_is_the_same_and_says_what_it_did() {
    let (folder, data) = folder_with_data();
    let at = folder.path();
    let summary = |options: &str| {
        let output = shell(at, &format!("hipfile cp {options} model/. out"));
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{said}");
        said.lines().last().unwrap().to_owned()
    };
    let expect = |options, copied: &str, skipped: &str| {
        let said = summary(options);
        assert!(said.contains(copied) && said.contains(skipped), "{said}");
        assert!(shell(at, "diff -r model out").status.success());
    };
    let shards = ["model/w-00001-of-00002.bin", "model/w-00002-of-00002.bin"];
    shell(
        at,
        &format!(
            "mkdir model; mv in model/big; touch model/empty; echo 1 | tee {}",
            shards.join(" ")
        ),
    );
    expect("--skip-existing", "copied 4 files", "/s");
    expect("", "copied 4 files", "/s");
    shell(at, &format!("rm out/{}", &shards[1]["model/".len()..]));
    expect("--skip-existing", "copied 1 file (2 B)", "skipped 3 files");

    // A set of shards is replaced together, even if the one that differs is the older.
    shell(at, &format!("echo 2 > {0}; touch -d yesterday {0}", shards[0]));
    expect("--skip-existing", "copied 2 files (4 B)", "skipped 2 files");
    // This byte is in none of the samples, so only its time or a whole comparison can tell.
    let mut changed = data;
    for (touch, options) in
        [("tomorrow", "--skip-existing"), ("yesterday", "--skip-existing --verify")]
    {
        changed[17_000] = changed[17_000].wrapping_add(1);
        fs::write(at.join("model/big"), &changed).unwrap();
        shell(at, &format!("touch -d {touch} model/big"));
        expect(options, "copied 1 file", "skipped 3 files");
    }
}
