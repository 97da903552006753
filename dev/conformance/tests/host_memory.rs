//! What a batch costs in host memory. This has a process to itself, to count every allocation.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hipfile::{Device, DeviceBuffer, ReadBatch, RegisteredFile};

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

/// Just past a power of two, where a vector that doubles wastes most.
const ENTRIES: usize = (1 << 16) + 1;

fn shuffled_reads<'a>(
    gpu: &Device,
    file: &RegisteredFile,
    buffer: &'a DeviceBuffer<u8>,
) -> hipfile::Result<ReadBatch<'a>> {
    let mut batch = ReadBatch::new(gpu);
    for entry in 0..ENTRIES {
        let [to, from] = [7919, 104_729].map(|step| entry * step % ENTRIES * 32);
        batch.read_exact_at(file, buffer.slice(to..to + 16)?, from as u64);
    }
    Ok(batch)
}

#[test]
fn a_batch_takes_at_most_256_bytes_for_each_entry() -> anyhow::Result<()> {
    let (gpu, file) = (Device::host()?, RegisteredFile::from_fd(tempfile::tempfile()?)?);
    let (buffer, stream) = (gpu.alloc::<u8>(ENTRIES * 32)?, gpu.stream()?);
    file.set_len(buffer.len() as u64)?;
    let before = LIVE.load(Relaxed);

    // The first batch's list of entries is kept, and the next is built in it.
    drop(shuffled_reads(&gpu, &file, &buffer)?);
    let idle = LIVE.load(Relaxed);

    for way in ["blocking", "background", "ordered"] {
        PEAK.store(idle, Relaxed);
        let batch = shuffled_reads(&gpu, &file, &buffer)?;
        let built = LIVE.load(Relaxed).saturating_sub(idle) / ENTRIES;
        assert!(built <= 4, "{way}: building took {built} fresh bytes for each entry");
        let results = match way {
            "blocking" => batch.run(),
            "background" => batch.run_background()?.wait(),
            _ => batch.run_async(&stream)?.wait(),
        };
        assert_eq!(results?.total()?, ENTRIES * 16);
        let each = (PEAK.load(Relaxed) - before) / ENTRIES;
        println!("{way}: {each} bytes for each entry");
        assert!(each <= 256, "{way}: {each} bytes for each entry");

        // A batch is freed just after its outcome appears, and must not count towards the next.
        let deadline = Instant::now() + Duration::from_secs(60);
        while LIVE.load(Relaxed) > idle + 4 * ENTRIES {
            assert!(Instant::now() < deadline, "{way}: the batch's memory is not freed");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    Ok(())
}
