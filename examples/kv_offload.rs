//! A KV cache service in small, on tokio. It offloads finished pages to one file for each key, and
//! restores them to other pages. Requests may time out, and a restart finds the files again.
//!
//! Nothing here blocks the executor's one thread on the disk, and no stream waits for the disk.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hipfile::{Device, DeviceBuffer, Event, Priority, ReadBatch, Stream, WriteBatch};
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;

/// A page of 64 KiB, in 32-bit words.
const PAGE_WORDS: usize = 16 << 10;
const PAGE_BYTES: u64 = 4 * PAGE_WORDS as u64;
const PAGES: usize = 64;
const PAGES_PER_KEY: usize = 8;
const KEYS: u32 = 32;
const RESTORE_TIMEOUT: Duration = Duration::from_secs(60);

/// The right to use some pages. They go back to the pool with the last reference, and each request
/// holds one, so a page is never reused while its bytes can still move.
struct Lease {
    pages: Vec<usize>,
    pool: mpsc::UnboundedSender<usize>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        for page in &self.pages {
            // The pool may have gone already.
            let _ = self.pool.send(*page);
        }
    }
}

struct Service {
    gpu: Device,
    cache: DeviceBuffer<u32>,
    folder: PathBuf,
    returns: mpsc::UnboundedSender<usize>,
    free_pages: Mutex<mpsc::UnboundedReceiver<usize>>,
}

impl Service {
    fn start(folder: &Path) -> Result<Arc<Self>> {
        let gpu = Device::auto()?;
        let cache = gpu.alloc(PAGES * PAGE_WORDS)?;
        let (returns, free_pages) = mpsc::unbounded_channel();
        // An odd step scatters each lease's pages.
        (0..PAGES).try_for_each(|number| returns.send(number * 37 % PAGES))?;
        Ok(Arc::new(Self {
            gpu,
            cache,
            folder: folder.into(),
            returns,
            free_pages: Mutex::new(free_pages),
        }))
    }

    async fn lease(&self) -> Result<Arc<Lease>> {
        let mut free_pages = self.free_pages.lock().await;
        let mut lease = Lease { pages: Vec::new(), pool: self.returns.clone() };
        while lease.pages.len() < PAGES_PER_KEY {
            lease.pages.push(free_pages.recv().await.context("the pool has closed")?);
        }
        Ok(Arc::new(lease))
    }

    fn path(&self, key: u32) -> PathBuf {
        self.folder.join(format!("{:02x}/{key:08x}.bin", key % 16))
    }

    /// Each of a lease's pages, and its offset in a key's file.
    fn ranges(&self, lease: &Lease) -> Result<Vec<(DeviceBuffer<u32>, u64)>> {
        let page = |number: usize| self.cache.share(number * PAGE_WORDS..(number + 1) * PAGE_WORDS);
        let offsets = (0..).map(|index| index * PAGE_BYTES);
        lease
            .pages
            .iter()
            .zip(offsets)
            .map(|(number, offset)| Ok((page(*number)?, offset)))
            .collect()
    }

    /// Stands for the kernels that compute a key's pages. The event follows them.
    fn prefill(&self, key: u32, lease: &Lease, stream: &Stream) -> Result<Event> {
        for (page, offset) in self.ranges(lease)? {
            page.fill_async(content(key, offset), stream)?;
        }
        let computed = self.gpu.event()?;
        computed.record(stream)?;
        Ok(computed)
    }

    /// Writes the pages once they are `computed`, whatever the stream does after that.
    async fn offload(self: Arc<Self>, key: u32, lease: Arc<Lease>, computed: Event) -> Result<()> {
        let mut batch = WriteBatch::new(&self.gpu);
        batch.set_priority(Priority::Low);
        batch.start_after(&computed)?;
        batch.write_file(self.path(key), self.ranges(&lease)?);
        batch.run_background()?.hold(lease).await?.total()?;
        Ok(())
    }

    /// A key's pages, or `None` if it is not stored or does not arrive within `limit`.
    async fn restore(&self, key: u32, limit: Duration) -> Result<Option<Arc<Lease>>> {
        let lease = self.lease().await?;
        let mut batch = ReadBatch::new(&self.gpu);
        batch.set_priority(Priority::High);
        batch.read_file(self.path(key), self.ranges(&lease)?);
        // A timeout drops the completion. That cancels the read, and the read keeps the lease.
        let read = batch.run_background()?.hold(Arc::clone(&lease)).cancel_on_drop();
        let Ok(results) = timeout(limit, read).await else { return Ok(None) };
        match results?.total() {
            Ok(_) => Ok(Some(lease)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn check(&self, key: u32, lease: &Lease, stream: &Stream) -> Result<()> {
        for (page, offset) in self.ranges(lease)? {
            let words = page.to_vec_async(stream)?.await?;
            ensure!(words == [content(key, offset); PAGE_WORDS], "key {key} differs at {offset}");
        }
        Ok(())
    }
}

/// The word that fills the page at `offset` of a key's file.
fn content(key: u32, offset: u64) -> u32 {
    (key + 1) << 16 | (offset / PAGE_BYTES) as u32
}

async fn compute_and_offload(folder: &Path) -> Result<()> {
    let service = Service::start(folder)?;
    let stream = service.gpu.stream()?;
    let mut offloads = Vec::new();
    for key in 0..KEYS {
        // There are four times as many keys as fit, so this waits for earlier offloads.
        let lease = service.lease().await?;
        let computed = service.prefill(key, &lease, &stream)?;
        offloads.push(tokio::spawn(Arc::clone(&service).offload(key, lease, computed)));
    }
    for offload in offloads {
        offload.await??;
    }
    Ok(())
}

/// Starts again with nothing but the folder. Returns the device.
async fn restart_and_restore(folder: &Path) -> Result<Device> {
    let service = Service::start(folder)?;
    let stream = service.gpu.stream()?;
    for key in 0..KEYS {
        // An impatient client gives up, and its pages are soon someone else's.
        service.restore((key + 1) % KEYS, Duration::ZERO).await?;
        let lease =
            service.restore(key, RESTORE_TIMEOUT).await?.context("a stored key was not found")?;
        service.check(key, &lease, &stream).await?;
    }
    ensure!(
        service.restore(KEYS, RESTORE_TIMEOUT).await?.is_none(),
        "a key that was never stored was found"
    );
    Ok(service.gpu.clone())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    compute_and_offload(folder.path()).await?;
    let gpu = restart_and_restore(folder.path()).await?;
    let restores = gpu.stats().queue(Priority::High);
    let slowest = restores.latency.quantile(0.99).unwrap_or_default();
    println!(
        "OK  {KEYS} keys offloaded and found after a restart, on {gpu}; {} reads cancelled, 99 % under {slowest:?}",
        restores.cancelled
    );
    Ok(())
}
