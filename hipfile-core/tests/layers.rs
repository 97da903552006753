//! The shape of the crate: its layers, and how much of it may use `unsafe`.

use std::fs;
use std::path::{Path, PathBuf};

/// Each may import only those before it.
const LAYERS: [&str; 8] = ["base", "device", "store", "order", "plan", "pool", "backend", "engine"];

struct Source {
    path: PathBuf,
    /// Without its comments, whose links may point upwards.
    code: String,
}

fn sources(folder: &Path) -> Vec<Source> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(sources(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            found.push(Source { path, code });
        }
    }
    found
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

#[test]
fn no_layer_imports_one_above_it() {
    for (rank, layer) in LAYERS.into_iter().enumerate() {
        for Source { path, code } in sources(&root().join(layer)) {
            // Either of these forms could hide an import from the check below.
            assert!(
                !code.contains("crate::{"),
                "{path:?} must name each layer in a line of its own"
            );
            for above in &LAYERS[rank + 1..] {
                for import in [format!("crate::{above}"), format!("super::super::{above}")] {
                    assert!(!code.contains(&import), "{path:?} uses {import}");
                }
            }
        }
    }
}

#[test]
fn every_file_is_in_a_layer() {
    let layered: usize = LAYERS.iter().map(|layer| sources(&root().join(layer)).len()).sum();
    assert_eq!(sources(&root()).len(), layered + 1, "only lib.rs is outside them");
}

#[test]
fn at_most_a_third_of_the_files_allow_unsafe() {
    let all = sources(&root());
    let allowing = all.iter().filter(|source| source.code.contains("unsafe ")).count();
    assert!(3 * allowing <= all.len(), "{allowing} of {} files do", all.len());
}
