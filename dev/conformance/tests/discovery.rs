//! How the HIP runtime is found. A process loads it once, so each test runs again as a child, in an
//! environment that holds the double in place of ROCm.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use hipfile::{Device, Runtime};

/// Gives a child the folder that its parent has filled.
const FOLDER: &str = "HIPFILE_TEST_FOLDER";

/// Runs the calling test as a child, once `prepare` has set it up. Only there does this give the
/// folder.
fn in_child(prepare: impl FnOnce(&Path, &mut Command)) -> Option<PathBuf> {
    if let Some(folder) = env::var_os(FOLDER) {
        return Some(folder.into());
    }
    let folder = tempfile::tempdir().unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    child.env_clear().env(FOLDER, folder.path());
    prepare(folder.path(), &mut child);
    let output = child.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{output:?}");
    for line in said.lines().filter(|line| line.contains("skipped")) {
        // The harness hides what `eprintln` says.
        let _ = writeln!(std::io::stderr(), "{line}");
    }
    None
}

/// Puts a copy of the double at `file`. To the dynamic loader, links would all be one library.
fn install(file: PathBuf) {
    let double = env::current_exe().unwrap().with_file_name("libhipfile_hip_double.so");
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::copy(double, file).unwrap();
}

/// The copies of HIP that this process has mapped.
fn mapped_runtimes() -> Vec<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let files = maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
    let mut runtimes: Vec<_> =
        files.filter(|file| file.contains("libamdhip64")).map(PathBuf::from).collect();
    runtimes.dedup();
    runtimes
}

/// Opens a HIP device, and gives the runtimes that are then mapped, unless the machine has one
/// that rightly comes before those in `folder`.
fn runtimes_after_opening(folder: &Path) -> Option<Vec<PathBuf>> {
    let opened = Device::builder().runtime(Runtime::Hip).open();
    let mapped = mapped_runtimes();
    if let Some(own) = mapped.iter().find(|file| !file.starts_with(folder)) {
        println!("skipped: this machine has {own:?}");
        return None;
    }
    assert_eq!(opened.unwrap().alloc_from(&[7u8]).unwrap().to_vec().unwrap(), [7]);
    Some(mapped)
}

#[test]
fn rocm_path_is_searched_before_hip_path() {
    let prepare = |folder: &Path, child: &mut Command| {
        install(folder.join("rocm/lib/libamdhip64.so.8"));
        install(folder.join("hip/lib/libamdhip64.so.7"));
        child.env("ROCM_PATH", folder.join("rocm")).env("HIP_PATH", folder.join("hip"));
    };
    let Some(folder) = in_child(prepare) else { return };
    let Some(mapped) = runtimes_after_opening(&folder) else { return };
    assert_eq!(mapped, [folder.join("rocm/lib/libamdhip64.so.8")]);
}

#[test]
fn a_broken_copy_is_passed_over() {
    let prepare = |folder: &Path, child: &mut Command| {
        fs::create_dir(folder.join("lib")).unwrap();
        fs::write(folder.join("lib/libamdhip64.so.7"), "no library").unwrap();
        install(folder.join("hip/lib/libamdhip64.so"));
        child.env("ROCM_PATH", folder).env("HIP_PATH", folder.join("hip"));
    };
    let Some(folder) = in_child(prepare) else { return };
    let Some(mapped) = runtimes_after_opening(&folder) else { return };
    assert_eq!(mapped, [folder.join("hip/lib/libamdhip64.so")]);
}

#[test]
fn the_library_path_comes_before_rocm_path() {
    let prepare = |folder: &Path, child: &mut Command| {
        install(folder.join("path/libamdhip64.so.7"));
        install(folder.join("lib/libamdhip64.so.7"));
        child.env("LD_LIBRARY_PATH", folder.join("path")).env("ROCM_PATH", folder);
    };
    let Some(folder) = in_child(prepare) else { return };
    assert_eq!(runtimes_after_opening(&folder).unwrap(), [folder.join("path/libamdhip64.so.7")]);
}

#[test]
fn a_loaded_copy_is_used_whatever_its_version_or_folder() {
    const BUNDLED: &str = "wheel.libs/libamdhip64-1a2b3c4d.so.99";
    let prepare = |folder: &Path, child: &mut Command| {
        install(folder.join(BUNDLED));
        install(folder.join("libamdhip64.so.7"));
        child.env("LD_LIBRARY_PATH", folder);
    };
    let Some(folder) = in_child(prepare) else { return };
    let name = CString::new(folder.join(BUNDLED).to_str().unwrap()).unwrap();
    // SAFETY: the name is C text, and the double has no initialisers.
    assert!(!unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) }.is_null());
    assert_eq!(runtimes_after_opening(&folder).unwrap(), [folder.join(BUNDLED)]);
}

#[test]
fn the_error_says_where_it_looked_and_what_was_broken() {
    let prepare = |folder: &Path, child: &mut Command| {
        fs::create_dir(folder.join("lib")).unwrap();
        fs::write(folder.join("lib/libamdhip64.so.7"), "no library").unwrap();
        child.env("ROCM_PATH", folder).env("HIP_PATH", folder.join("absent"));
    };
    let Some(folder) = in_child(prepare) else { return };
    let opened = Device::builder().runtime(Runtime::Hip).open();
    if let [own, ..] = &mapped_runtimes()[..] {
        return println!("skipped: this machine has {own:?}");
    }
    let message = opened.unwrap_err().to_string();
    let folder = folder.display();
    for part in [
        &format!("{folder}/lib/libamdhip64.so.7: "),
        "the library path",
        &format!("{folder}/lib, {folder}/absent/lib"),
        "/opt/rocm/lib, /opt/rocm/core-*/lib, /opt/rocm-*/lib",
    ] {
        assert!(message.contains(part), "{message}");
    }
}
