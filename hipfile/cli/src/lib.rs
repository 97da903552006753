//! The `hipfile` tool, for its own program, the wheel and our other benchmarks. It is not a stable API.
#![doc(hidden)]
#![allow(missing_docs, missing_debug_implementations)]

mod bench;
mod check;
mod checkpoints;
mod command;
mod cp;
mod url;

pub use self::command::run;
use self::command::{DIRECT_BLOCK, open, open_with, print, print_text, progress_bar, tell};

/// What every benchmark is built from.
pub mod harness {
    pub mod child;
    mod input;
    mod page_cache;
    mod plain;
    mod table;
    mod threads;
    mod timing;
    mod units;

    pub use self::child::{Child, Lost, TIMEOUT, own_command, set_own_command};
    pub use self::{input::*, plain::*, table::*, threads::*, timing::*};
}

/// An error and its causes on one line. The library's errors already name their own causes.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        parts.push(cause.to_string());
        let inner = cause.downcast_ref().and_then(std::io::Error::get_ref);
        if cause.is::<hipfile::Error>() || inner.is_some_and(|it| it.is::<hipfile::Error>()) {
            break;
        }
    }
    parts.join(": ")
}

/// Takes `4G`, `4GiB` and `512k` as powers of 1024, and `4GB` as powers of 1000.
pub fn size(text: &str) -> Result<usize, String> {
    let unit = text.trim().trim_start_matches(|letter: char| !letter.is_ascii_alphabetic());
    let decimal = unit.len() == 2 && unit.ends_with(['b', 'B']);
    let config =
        if decimal { parse_size::Config::new() } else { parse_size::Config::new().with_binary() };
    let bytes = config.parse_size(text.trim()).ok().and_then(|bytes| usize::try_from(bytes).ok());
    bytes.ok_or_else(|| "expected a size such as 4G, 4GiB or 512k".into())
}

#[test]
fn sizes_are_taken_as_people_type_them() {
    for (text, bytes) in [
        ("4G", 4 << 30),
        ("4GiB", 4 << 30),
        ("512k", 512 << 10),
        (" 1.5 m ", 3 << 19),
        ("2MB", 2_000_000),
        ("77", 77),
    ] {
        assert_eq!(size(text), Ok(bytes), "{text}");
    }
    assert!(size("lots").is_err() && size("-1").is_err() && size("").is_err());
}
