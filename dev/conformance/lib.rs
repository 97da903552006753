//! What the test programs share. Its doctests are the manual's examples.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::ptr::null_mut;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// How many of a file's pages the page cache holds.
pub fn cached_pages(file: &File) -> usize {
    let len = file.metadata().unwrap().len() as usize;
    let mut states = vec![0; len.div_ceil(rustix::param::page_size())];
    // SAFETY: the mapping is new, and only `mincore` uses it, with a byte for each of its pages.
    unsafe {
        let mapping = mmap(null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0).unwrap();
        assert_eq!(libc::mincore(mapping, len, states.as_mut_ptr()), 0);
        munmap(mapping, len).unwrap();
    }
    states.iter().filter(|state| *state & 1 != 0).count()
}

/// The bytes that this process has had disks read for it.
pub fn bytes_from_disk() -> usize {
    let counts = fs::read_to_string("/proc/self/io").unwrap();
    counts.lines().find_map(|line| line.strip_prefix("read_bytes: ")).unwrap().parse().unwrap()
}

/// Sets the process's `tracing` subscriber, which gives `observe` a line for each of its calls.
pub fn observe_tracing(observe: impl Fn(String) + Send + Sync + 'static) {
    tracing::subscriber::set_global_default(Observer(observe)).expect("it is the first");
}

struct Observer<F>(F);

impl<F: Fn(String) + 'static> Subscriber for Observer<F> {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.0(format!("span {} {}", span.metadata().name(), span.values()));
        Id::from_u64(1)
    }

    fn event(&self, event: &Event<'_>) {
        self.0(format!("event {event:?}"));
    }

    fn record(&self, _: &Id, values: &Record<'_>) {
        self.0(format!("record {values:?}"));
    }

    fn enter(&self, _: &Id) {
        self.0("enter".into());
    }

    fn exit(&self, _: &Id) {
        self.0("exit".into());
    }

    fn try_close(&self, _: Id) -> bool {
        self.0("close".into());
        true
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/remote.md")]
struct Remote;

#[cfg(doctest)]
#[doc = include_str!("../../docs/packing.md")]
struct Packing;
