//! A `tracing` subscriber that panics. This has a process to itself, to set the global one.

use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::SeqCst;

use hipfile::{Device, Error, RegisteredFile};
use hipfile_conformance::observe_tracing;

const LEN: usize = 1 << 20;

/// How many more of the subscriber's calls pass before one panics.
static CALLS_LEFT: AtomicIsize = AtomicIsize::new(isize::MAX);

fn count_call() {
    if CALLS_LEFT.fetch_sub(1, SeqCst) == 0 {
        // Unlike `panic!`, this prints nothing.
        std::panic::resume_unwind(Box::new("a planted panic"));
    }
}

#[test]
fn a_panicking_subscriber_leaves_no_stream_held() -> anyhow::Result<()> {
    observe_tracing(|_| count_call());
    let gpu = Device::host()?;
    let stream = gpu.stream()?;
    let file = RegisteredFile::from_fd(tempfile::tempfile()?)?;
    let found = gpu.alloc::<u8>(LEN)?;

    for call in 0..=u8::MAX {
        let data = gpu.alloc_from(&vec![call; LEN])?;
        CALLS_LEFT.store(call.into(), SeqCst);
        let write = file.write_at_async(&data, 0, &stream)?;
        let read = file.read_exact_at_async(&found, 0, &stream)?;
        // A failure is traced as an event.
        let past_end = file.read_exact_at_async(&data, 1, &stream)?;
        let reported = stream.synchronize().unwrap_err();
        file.read_exact_at(found.slice(..4096)?, 0)?;

        assert!(matches!(reported.root_cause(), Error::UnexpectedEof), "at {call}: {reported}");
        assert_eq!([write.wait()?, read.wait()?], [LEN; 2]);
        assert!(past_end.wait().is_err());
        let has_panicked = CALLS_LEFT.swap(isize::MAX, SeqCst) < 0;
        assert!(found.to_vec()?.iter().all(|byte| *byte == call), "at {call}");
        if !has_panicked {
            assert!(call > 20, "the subscriber was hardly called");
            return Ok(());
        }
    }
    anyhow::bail!("some calls were never made to panic")
}
