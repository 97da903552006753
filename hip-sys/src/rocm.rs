//! Where AMD installs ROCm. Its packages put none of those folders on the library path.
#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use crate::loader::Installed;

/// Each names the root of an installation.
const VARIABLES: [&str; 2] = ["ROCM_PATH", "HIP_PATH"];

/// The installed copies of the library `stem`, such as `libamdhip64.so`.
pub(crate) fn installed(stem: &str) -> Installed {
    // A set-user-ID program must not load code from a folder that its caller names.
    // SAFETY: the call only reads what the kernel gave the process at its start.
    let is_privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    let named = VARIABLES.iter().filter(|_| !is_privileged).filter_map(std::env::var_os);
    let named = named.filter(|root| !root.is_empty()).map(PathBuf::from).collect();
    search(stem, named, Path::new("/opt"))
}

/// Looks under the roots that the user has `named`, and then under AMD's own in `opt`.
fn search(stem: &str, named: Vec<PathBuf>, opt: &Path) -> Installed {
    let default = opt.join("rocm");
    let mut roots = named;
    roots.push(default.clone());
    let mut searched = roots.clone();
    for (parent, prefix) in [(default.as_path(), "core-"), (opt, "rocm-")] {
        roots.extend(newest_first(parent, prefix));
        searched.push(parent.join(format!("{prefix}*")));
    }

    let mut files = Vec::new();
    for folder in roots.iter().map(|root| root.join("lib")) {
        files.extend(newest_first(&folder, &format!("{stem}.")));
        files.extend(Some(folder.join(stem)).filter(|file| file.exists()));
    }
    let searched = searched.iter().map(|root| root.join("lib").display().to_string()).collect();
    Installed { files, searched }
}

/// The entries of `folder` whose names start with `prefix`, by the numbers that follow it, highest
/// first: 10.0 comes before 7.14, and that before 7.2.
fn newest_first(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some(version) = name.to_str().and_then(|name| name.strip_prefix(prefix)) else {
            continue;
        };
        let numbers: Vec<u64> =
            version.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
        found.push((Reverse(numbers), entry.path()));
    }
    found.sort();
    found.into_iter().map(|(_, path)| path).collect()
}

#[test]
fn named_roots_come_first_and_then_amds_own_from_the_newest() {
    let preferred_first = [
        "named/lib/libx.so",
        "rocm/lib/libx.so.10",
        "rocm/lib/libx.so.7",
        "rocm/lib/libx.so",
        "rocm/core-7.14/lib/libx.so.7",
        "rocm/core-7.9/lib/libx.so.7",
        "rocm-10.0.0/lib/libx.so.8",
        "rocm-7.2.1/lib/libx.so.7",
        "rocm-6.4.3/lib/libx.so.6",
        "rocm-nightly/lib/libx.so.7",
    ];
    let ignored = ["other/lib/libx.so", "rocm/lib/libxy.so.7"];
    let opt = tempfile::tempdir().unwrap();
    let opt = opt.path();
    for file in preferred_first.iter().chain(&ignored).map(|file| opt.join(file)) {
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, "").unwrap();
    }
    let found = search("libx.so", vec![opt.join("absent"), opt.join("named")], opt);
    assert_eq!(found.files, preferred_first.map(|file| opt.join(file)));
}
