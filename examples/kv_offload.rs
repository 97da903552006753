//! Offloads scattered pages of a KV cache to a file, and brings them back to other pages in another
//! order. Both run in the background, so no stream waits for the disk.

use std::time::Instant;

use anyhow::{Result, ensure};
use hipfile::{Device, Priority, ReadBatch, RegisteredFile, WriteBatch};

/// A block of 144 KiB, in 32-bit words.
const BLOCK: usize = 144 * 256;
const PAGES: usize = 1024;
const BLOCKS: usize = PAGES / 2;

fn main() -> Result<()> {
    let gpu = Device::auto()?;
    let cache = gpu.alloc::<u32>(PAGES * BLOCK)?;
    let page = |number: usize| cache.slice(number * BLOCK..(number + 1) * BLOCK);
    // Two scatterings of the blocks: over the even pages, and over the odd ones.
    let evicted = |block: usize| block * 37 % BLOCKS * 2;
    let restored = |block: usize| block * 101 % BLOCKS * 2 + 1;
    let offset = |block: usize| (block * BLOCK * 4) as u64;
    for block in 0..BLOCKS {
        page(evicted(block))?.fill(block as u32 + 1)?;
    }

    let (store, start) = (RegisteredFile::from_fd(tempfile::tempfile()?)?, Instant::now());
    let mut offload = WriteBatch::new(&gpu);
    offload.set_priority(Priority::Low);
    for block in 0..BLOCKS {
        offload.write_at(&store, page(evicted(block))?, offset(block));
    }
    let offload = offload.run_background()?;

    // This needs no wait first: it starts once the earlier writes to the same bytes have ended.
    let mut restore = ReadBatch::new(&gpu);
    restore.set_priority(Priority::High);
    for block in (0..BLOCKS).rev() {
        restore.read_exact_at(&store, page(restored(block))?, offset(block));
    }
    let restore = restore.run_background()?;
    let (written, read) = (offload.wait()?.total()?, restore.wait()?.total()?);
    let elapsed = start.elapsed();

    for block in 0..BLOCKS {
        ensure!(
            page(restored(block))?.to_vec()? == vec![block as u32 + 1; BLOCK],
            "block {block} differs"
        );
    }
    println!("OK  {BLOCKS} blocks: {written} bytes out and {read} back in {elapsed:.1?}, on {gpu}");
    Ok(())
}
