//! What a `tracing` subscriber sees. This has a process to itself, to set the global one.

use std::sync::Mutex;

use hipfile::{Device, RegisteredFile};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

static SEEN: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut seen = SEEN.lock().unwrap();
        seen.push(format!("{} {}", span.metadata().name(), span.values()));
        Id::from_u64(seen.len() as u64)
    }

    fn event(&self, event: &Event<'_>) {
        SEEN.lock().unwrap().push(format!("{event:?}"));
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn requests_pieces_and_failures_are_traced() -> anyhow::Result<()> {
    tracing::subscriber::set_global_default(Recorder)?;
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
