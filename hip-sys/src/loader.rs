//! Finds a vendor's shared library and its symbols. A library is never unloaded: it owns threads.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::dl_phdr_info;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// Why a vendor's library cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The dynamic loader refused each name.
    #[error("cannot load {} ({reason})", names.join(" or "))]
    NotFound {
        /// The names tried.
        names: &'static [&'static str],
        /// The loader's most telling message, and the places that were searched.
        reason: String,
    },
    /// The library is older than the oldest that we support.
    #[error("found version {found}, and need {needed} or later")]
    TooOld {
        /// The library's version.
        found: String,
        /// The oldest version supported.
        needed: &'static str,
    },
    /// The library loaded, and its first call failed.
    #[error(transparent)]
    Call(#[from] Failure),
}

/// A call that did not return success.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed with code {code}")]
pub struct Failure {
    /// The C function.
    pub call: &'static str,
    /// Its status, or [`Failure::MISSING`].
    pub code: u32,
}

impl Failure {
    /// The code for a function that the library lacks: "not supported" in both HIP and CUDA.
    pub const MISSING: u32 = 801;
}

/// No runtime's soname has come near this number.
const HIGHEST_SONAME: u32 = 16;

/// Places off the library path in which a library may be installed.
#[derive(Debug, Default)]
pub(crate) struct Installed {
    /// The copies that are there, the most preferred first.
    pub(crate) files: Vec<PathBuf>,
    /// The places that were searched, for the message if none loads.
    pub(crate) searched: Vec<String>,
}

/// Opens the first of `names` that the process already holds, or else the first that loads.
///
/// A second copy of a runtime would know none of the first one's pointers.
pub(crate) fn open(names: &'static [&'static str]) -> Result<&'static Library, LoadError> {
    match names.iter().find_map(held) {
        Some(library) => Ok(library),
        None => load(names, &Installed::default()),
    }
}

/// Loads the first of `names` that is on the library path, or else the first installed copy.
pub(crate) fn load(
    names: &'static [&'static str],
    installed: &Installed,
) -> Result<&'static Library, LoadError> {
    let files = installed.files.iter().map(PathBuf::as_path);
    let mut first_broken = None;
    for file in names.iter().map(Path::new).chain(files) {
        let error = match dlopen(file.as_os_str(), 0) {
            Ok(library) => return Ok(library),
            Err(error) => error,
        };
        let message = std::error::Error::source(&error)
            .map_or_else(|| error.to_string(), ToString::to_string);
        // A library that is there and broken says more than one that is absent.
        let name = file.display().to_string();
        let is_bare = !name.contains('/');
        let is_absent = is_bare && message.starts_with(&format!("{name}: cannot open"));
        if !is_absent {
            let names_file = message.contains(&name);
            first_broken.get_or_insert(if names_file { message } else { name + ": " + &message });
        }
    }
    let searched = match installed.searched.join(", ") {
        places if places.is_empty() => "on the library path".to_owned(),
        places => format!("on the library path or in {places}"),
    };
    let reason = match first_broken {
        Some(message) => format!("{message}; no working copy {searched}"),
        None => format!("not {searched}"),
    };
    Err(LoadError::NotFound { names, reason })
}

/// The copy of a library that the process already holds, whatever its version or folder. Nothing
/// is loaded. `stem` is the file's name with no version, such as `libamdhip64.so`.
pub(crate) fn loaded(stem: &str) -> Option<&'static Library> {
    let by_file = held_files().into_iter().filter(|file| is_copy_of(stem, file)).find_map(held);
    // A file of another name can still have the soname, or be the target of a link that has it.
    let mut sonames = (1..=HIGHEST_SONAME).rev().map(|number| format!("{stem}.{number}"));
    by_file.or_else(|| sonames.find_map(held)).or_else(|| held(stem))
}

/// Whether `file` is named as the library `stem` is. A version may follow, and a Python wheel may
/// have put a hash before the `.so`.
fn is_copy_of(stem: &str, file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let rest = name.strip_prefix(stem.trim_end_matches(".so"));
    let Some((tag, version)) = rest.and_then(|rest| rest.split_once(".so")) else { return false };
    let is_hash = |text: &str| text.chars().all(|letter| letter.is_ascii_hexdigit());
    let tag_fits = tag.is_empty() || tag.strip_prefix('-').is_some_and(is_hash);
    tag_fits && (version.is_empty() || version.starts_with('.'))
}

/// The file of each shared object in the process, in the order in which they were loaded.
fn held_files() -> Vec<PathBuf> {
    unsafe extern "C" fn note(object: *mut dl_phdr_info, _: usize, files: *mut c_void) -> c_int {
        // SAFETY: the dynamic loader passes a live description.
        let name = unsafe { (*object).dlpi_name };
        if !name.is_null() {
            // SAFETY: the name is C text, which lives as long as its object.
            let name = unsafe { CStr::from_ptr(name) };
            // SAFETY: this is the list that `held_files` passed, and nothing else uses it now.
            let files = unsafe { &mut *files.cast::<Vec<PathBuf>>() };
            files.push(OsStr::from_bytes(name.to_bytes()).into());
        }
        0
    }

    let mut files = Vec::<PathBuf>::new();
    // SAFETY: `note` takes its last argument as this list, and does not call the dynamic loader.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut files).cast()) };
    files
}

/// The library of that name or path, if the process holds it.
fn held(name: impl AsRef<OsStr>) -> Option<&'static Library> {
    dlopen(name.as_ref(), libc::RTLD_NOLOAD).ok()
}

fn dlopen(name: &OsStr, flags: c_int) -> Result<&'static Library, libloading::Error> {
    // SAFETY: these are the vendors' runtimes, whose initialisers have no preconditions.
    let library = unsafe { Library::open(Some(name), flags | RTLD_NOW | RTLD_LOCAL) }?;
    Ok(Box::leak(Box::new(library)))
}

/// Looks up a function.
///
/// # Safety
/// `F` must be the function's pointer type.
pub(crate) unsafe fn symbol<F: Copy>(library: &'static Library, name: &str) -> Option<F> {
    // SAFETY: the caller vouches for the type, and the library stays loaded.
    unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol)
}

#[test]
fn a_copy_is_known_by_its_name_with_any_version_or_wheel_hash() {
    let is_hip = |file| is_copy_of("libamdhip64.so", Path::new(file));
    assert!(is_hip("/torch/lib/libamdhip64.so"));
    assert!(is_hip("libamdhip64.so.8.0.80000"));
    assert!(is_hip("/wheel.libs/libamdhip64-1a2b3c4d.so.6.3"));
    assert!(!is_hip("libamdhip64-tracer.so"));
    assert!(!is_hip("libamdhip64.socket"));
    assert!(!is_hip("/libamdhip64.so/libc.so.6"));
    assert!(!is_hip(""));
}
