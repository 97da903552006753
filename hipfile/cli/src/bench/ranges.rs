//! Batches of equal blocks, from shuffled places in the file to shuffled places on the device.

use anyhow::Result;
use hipfile::ReadBatch;

use super::limits::{PAGE, PageReader};
use super::{Bench, await_release};
use crate::harness::Target::{AtLeast, AtMost};
use crate::harness::{Row, cpu_count, gigabytes, in_parallel, medians, shuffled, time};

const KV_BLOCK: usize = 144 << 10;

/// Which block of the file goes to which block of the buffer.
struct Scatter {
    block: usize,
    sources: Vec<usize>,
    targets: Vec<usize>,
}

impl Bench<'_> {
    /// `count` is for the default size, and is scaled to the one in use.
    fn scatter(&self, block: usize, count: usize) -> Scatter {
        let count = (count * (self.size >> 20) / 4096).max(1);
        let places = |seed| shuffled(self.size / block, seed)[..count].to_vec();
        Scatter { block, sources: places(2), targets: places(3) }
    }

    /// The seconds to build the batch and run it.
    fn read(&self, Scatter { block, sources, targets }: &Scatter) -> Result<f64> {
        self.buffer.fill(0)?;
        let seconds = time(|| {
            let mut batch = ReadBatch::new(&self.gpu);
            for (source, target) in sources.iter().zip(targets) {
                let target = self.buffer.slice(target * block..(target + 1) * block)?;
                batch.read_exact_at(&self.file, target, (source * block) as u64);
            }
            batch.run()?.total()
        })?;
        await_release(&self.gpu).map(|()| seconds)
    }

    fn check(&self, Scatter { block, sources, targets }: &Scatter) -> Result<()> {
        self.check_scattered(*block, sources.iter().copied().zip(targets.iter().copied()))
    }

    /// Each pair numbers a block of the file, and the block of the buffer that should hold it.
    pub(super) fn check_scattered(
        &self,
        block: usize,
        pairs: impl Iterator<Item = (usize, usize)> + Send,
    ) -> Result<()> {
        let found = self.buffer.to_vec()?;
        in_parallel(0..cpu_count(), pairs, |_, mut queue| {
            queue.try_for_each(|(source, target)| {
                self.input.check_bytes(source * block, &found[target * block..][..block])
            })
        })
    }

    pub(super) fn cached_ranges(&self) -> Result<Vec<Row>> {
        self.gpu.load_copy_kernel();
        let blocks = self.scatter(KV_BLOCK, 23_829);
        let block_bytes = gigabytes(blocks.sources.len() * KV_BLOCK);
        let mut block_race = self.peers.race("blocks");
        let [rate, link] = self.cached_medians(&mut block_race, || {
            Ok([block_bytes / self.read(&blocks)?, self.link.rate()?])
        })?;
        self.check(&blocks)?;

        let (pages, tenth) = (self.scatter(PAGE, 262_144), self.scatter(PAGE, 26_214));
        let mut page_race = self.peers.race("pages");
        let [few, shared, separate, many] = self.cached_medians(&mut page_race, || {
            Ok([
                self.read(&tenth)?,
                self.page_reads(&pages.sources, PageReader::Shared)?,
                self.page_reads(&pages.sources, PageReader::Separate)?,
                self.read(&pages)?,
            ])
        })?;
        self.check(&pages)?;
        let thousands = pages.sources.len() as f64 / 1e3;
        let mut page_peers = page_race.standings();
        for standing in &mut page_peers {
            standing.value /= gigabytes(1000 * PAGE);
        }
        let of_blocks = format!("{} cached, shuffled blocks of 144 KiB", blocks.sources.len());
        let of_pages = format!("{} cached, random 4 KiB ranges", pages.sources.len());
        let scaling = Row::new("scaling", "The time of that batch", many * 1e3, "ms");
        Ok(vec![
            Row::rate("blocks", &of_blocks, rate)
                .against("link", link, AtLeast(0.8))
                .against_peers(&block_race.standings(), AtLeast(2.5)),
            Row::new("pages", &of_pages, thousands / many, "k/s")
                .against("pread on every CPU, one descriptor", thousands / shared, AtLeast(0.7))
                .against("the same, a descriptor for each", thousands / separate, AtLeast(0.5))
                .against_peers(&page_peers, AtLeast(25.0)),
            scaling.against("a tenth of the entries", few * 1e3, AtMost(11.0)),
        ])
    }

    /// Sets `read`, which gives the seconds of a small cold read in each page, against the disk.
    pub(super) fn cold_pages(
        &self,
        id: &str,
        workload: &str,
        pages: &[usize],
        read: impl Fn() -> Result<f64>,
    ) -> Result<Row> {
        let disk = |threads| self.page_reads(pages, PageReader::Direct(threads));
        let seconds = medians(self.rounds, || {
            self.input.evict()?;
            Ok([disk(64)?, disk(256)?, read()?])
        })?;
        let [some, many, ours] = seconds.map(|seconds| pages.len() as f64 / 1e3 / seconds);
        Ok(Row::new(id, workload, ours, "k/s").against("disk", some.max(many), AtLeast(0.9)))
    }

    pub(super) fn cold_ranges(&self) -> Result<Vec<Row>> {
        self.gpu.load_copy_kernel();
        let pages = self.scatter(PAGE, 65_536);
        let read = || self.read(&pages);
        let row =
            self.cold_pages("cold_pages", "Cold random 4 KiB ranges", &pages.sources, read)?;
        self.check(&pages).map(|()| vec![row])
    }
}
