//! What a `tracing` subscriber sees. This has a process to itself, to set the global one.

use std::sync::Mutex;

use hipfile::{Device, RegisteredFile};
use hipfile_conformance::observe_tracing;

static SEEN: Mutex<Vec<String>> = Mutex::new(Vec::new());

#[test]
fn requests_pieces_and_failures_are_traced() -> anyhow::Result<()> {
    observe_tracing(|line| SEEN.lock().unwrap().push(line));
    let (buffer, file) =
        (Device::host()?.alloc::<u8>(1 << 20)?, RegisteredFile::from_fd(tempfile::tempfile()?)?);
    file.write_at(&buffer, 0)?;
    assert!(file.read_exact_at(&buffer, 1).is_err());

    let seen = SEEN.lock().unwrap();
    for words in [
        ["request", "write", "1048576"],
        ["piece", "backend", "staged"],
        ["request failed", "offset 1", "file ends"],
    ] {
        assert!(
            seen.iter().any(|line| words.iter().all(|word| line.contains(word))),
            "{words:?} in {seen:#?}"
        );
    }
    Ok(())
}
