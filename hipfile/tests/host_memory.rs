//! What a batch costs in host memory. This has a process to itself, to count every allocation.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hipfile::{Device, ReadBatch, RegisteredFile};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: each call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_batch_takes_at_most_256_bytes_for_each_entry() -> anyhow::Result<()> {
    // Just past a power of two, where a vector that doubles wastes most.
    const ENTRIES: usize = (1 << 16) + 1;
    let (gpu, file) = (Device::host()?, RegisteredFile::from_fd(tempfile::tempfile()?)?);
    let (buffer, stream) = (gpu.alloc::<u8>(ENTRIES * 32)?, gpu.stream()?);
    file.set_len(buffer.len() as u64)?;
    for way in ["blocking", "background", "ordered"] {
        let before = LIVE.load(Relaxed);
        PEAK.store(before, Relaxed);
        let mut batch = ReadBatch::new(&gpu);
        for entry in 0..ENTRIES {
            let [to, from] = [7919, 104_729].map(|step| entry * step % ENTRIES * 32);
            batch.read_exact_at(&file, buffer.slice(to..to + 16)?, from as u64);
        }
        let results = match way {
            "blocking" => batch.run(),
            "background" => batch.run_background()?.wait(),
            _ => batch.run_async(&stream)?.wait(),
        };
        assert_eq!(results?.total()?, ENTRIES * 16);
        let each = (PEAK.load(Relaxed) - before) / ENTRIES;
        println!("{way}: {each} bytes for each entry");
        assert!(each <= 256, "{way}: {each} bytes for each entry");
    }
    Ok(())
}
