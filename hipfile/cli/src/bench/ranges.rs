//! Batches of equal blocks, from shuffled places in the file to shuffled places on the device.

use anyhow::Result;
use hipfile::ReadBatch;

use super::data::{cpus, in_parallel, shuffled};
use super::limits::PageReader;
use super::report::Row;
use super::report::Target::{AtLeast, AtMost};
use super::runs::await_release;
use super::{Bench, CACHED_FACTOR, gigabytes, limits, medians, time};

const PAGE: usize = 4096;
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
                batch.read_exact_at(
                    &self.file,
                    self.buffer.slice(target * block..(target + 1) * block)?,
                    (source * block) as u64,
                );
            }
            batch.run()?.total()
        })?;
        await_release(&self.gpu).map(|()| seconds)
    }

    fn check(&self, Scatter { block, sources, targets }: &Scatter) -> Result<()> {
        let found = self.buffer.to_vec()?;
        let check = |(): &mut (), index: usize| {
            self.data
                .check_bytes(sources[index] * block, &found[targets[index] * block..][..*block])
        };
        in_parallel(cpus(), sources.len(), || Ok(()), check)
    }

    pub(super) fn cached_ranges(&self) -> Result<Vec<Row>> {
        self.gpu.load_copy_kernel();
        let blocks = self.scatter(KV_BLOCK, 23_829);
        let block_bytes = gigabytes(blocks.sources.len() * KV_BLOCK);
        let mut block_race = self.peers.race("blocks").every(CACHED_FACTOR);
        let [rate, link] = medians(self.cached_rounds(), || {
            block_race.round();
            Ok([block_bytes / self.read(&blocks)?, self.link.rate()?])
        })?;
        self.check(&blocks)?;

        let (pages, tenth) = (self.scatter(PAGE, 262_144), self.scatter(PAGE, 26_214));
        let preads = |reader| limits::page_reads(self.data.path(), &pages.sources, reader);
        let mut page_race = self.peers.race("pages").every(CACHED_FACTOR);
        let [few, shared, separate, many] = medians(self.cached_rounds(), || {
            page_race.round();
            Ok([
                self.read(&tenth)?,
                preads(PageReader::Shared)?,
                preads(PageReader::Separate)?,
                self.read(&pages)?,
            ])
        })?;
        self.check(&pages)?;
        let count = pages.sources.len();
        let thousands = count as f64 / 1e3;
        let mut page_peers = page_race.standings();
        for standing in &mut page_peers {
            standing.value /= gigabytes(1000 * PAGE);
        }
        Ok(vec![
            Row::new(
                "blocks",
                format!("{} cached, shuffled blocks of 144 KiB", blocks.sources.len()),
                rate,
                "GB/s",
            )
            .against("link", link, AtLeast(0.8))
            .against_peers(&block_race.standings(), AtLeast(2.5)),
            Row::new(
                "pages",
                format!("{count} cached, random 4 KiB ranges"),
                thousands / many,
                "k/s",
            )
            .against("pread on every CPU, one descriptor", thousands / shared, AtLeast(0.7))
            .against("the same, a descriptor for each", thousands / separate, AtLeast(0.5))
            .against_peers(&page_peers, AtLeast(25.0)),
            Row::new("scaling", "The time of that batch", many * 1e3, "ms").against(
                "a tenth of the entries",
                few * 1e3,
                AtMost(11.0),
            ),
        ])
    }

    pub(super) fn cold_ranges(&self) -> Result<Vec<Row>> {
        self.gpu.load_copy_kernel();
        let pages = self.scatter(PAGE, 65_536);
        let disk = |threads| {
            limits::page_reads(self.data.path(), &pages.sources, PageReader::Direct(threads))
        };
        let seconds = medians(self.rounds, || {
            self.data.evict()?;
            Ok([disk(64)?, disk(256)?, self.read(&pages)?])
        })?;
        self.check(&pages)?;
        let [some, many, ours] = seconds.map(|seconds| pages.sources.len() as f64 / 1e3 / seconds);
        Ok(vec![Row::new("cold_pages", "Cold random 4 KiB ranges", ours, "k/s").against(
            "disk",
            some.max(many),
            AtLeast(0.9),
        )])
    }
}
