//! The shape of the crate: its layers, and the files that may use `unsafe`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Each may import only those before it.
const LAYERS: [&str; 8] = ["base", "device", "store", "order", "plan", "pool", "backend", "engine"];

/// The files under `src` that may use `unsafe`.
const MAY_USE_UNSAFE: &str = "
    base/bytes.rs base/mapping.rs base/not_inherited.rs base/numa.rs base/process.rs
    base/region.rs base/signals.rs base/usage.rs
    device/cast_kernel.rs device/checksum_kernel.rs device/lazy_kernel.rs device/tile_kernels.rs
    device/copier.rs device/cuda.rs device/driver.rs device/event.rs device/hip.rs
    device/host/lent.rs device/host/mod.rs device/host/module.rs device/kernel_test.rs
    device/loan.rs device/memory.rs device/module.rs device/reaper.rs device/staging.rs
    device/stream.rs device/types.rs
    store/draft/mod.rs store/file/block_device.rs store/file/mapped.rs store/file/residency.rs
    store/file/row_map.rs store/file/session.rs store/file/uring.rs
    order/buffer.rs order/event/shared.rs order/stream.rs
    backend/direct/ais.rs backend/direct/cufile.rs
    engine/casts.rs engine/checksums.rs engine/copies.rs engine/ordered/call.rs
    engine/ordered/entries.rs engine/pump.rs engine/tiles/mod.rs engine/tiles/on_cpus.rs
    engine/unordered/small.rs
";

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
fn only_the_listed_files_use_unsafe() {
    // A module inherits its parent's `allow`, so the keyword counts too.
    let uses_unsafe =
        |source: &Source| ["unsafe ", "unsafe_code"].iter().any(|it| source.code.contains(it));
    let name = |source: Source| source.path.strip_prefix(root()).unwrap().display().to_string();
    let found: BTreeSet<_> = sources(&root()).into_iter().filter(uses_unsafe).map(name).collect();
    let listed: BTreeSet<_> = MAY_USE_UNSAFE.split_whitespace().map(String::from).collect();
    let (to_add, to_remove) = (&found - &listed, &listed - &found);
    assert!(
        found == listed,
        "in MAY_USE_UNSAFE of {}, add {to_add:?} and remove {to_remove:?}",
        file!()
    );
}
