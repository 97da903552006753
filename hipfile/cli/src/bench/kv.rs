//! A KV cache's restore: many small files, named by path, to shuffled pages of the device.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use hipfile::{BatchResults, Completion, ReadBatch};

use super::Bench;
use crate::harness::Target::{AtLeast, AtMost};
use crate::harness::{Row, each_block, gigabytes, shuffled, time};

const BLOCK: usize = 64 << 10;
const BLOCKS_IN_A_FILE: usize = 32;
const FILE_BYTES: usize = BLOCKS_IN_A_FILE * BLOCK;

/// How many files there are at the default size.
const FILES: usize = 2000;

/// How many folders they are spread over, as by the first byte of a hash.
const FOLDERS: usize = 256;

/// The files, which together hold the start of the input, and the page that each block goes to.
struct Cache {
    paths: Vec<PathBuf>,
    pages: Vec<usize>,
}

impl Bench<'_> {
    /// Writes the files as `kv/FOLDER/NUMBER.bin`. They are left there for the peers to read.
    fn write_cache(&self) -> Result<Cache> {
        let count = FILES * (self.size >> 20) / 4096;
        let path = |file| self.folder.join(format!("kv/{:02x}/{file}.bin", file % FOLDERS));
        let paths: Vec<_> = (0..count).map(path).collect();
        each_block(count * FILE_BYTES, FILE_BYTES, |bytes, offset| {
            let path = &paths[offset / FILE_BYTES];
            self.input.fill(offset, bytes);
            fs::create_dir_all(path.parent().context("a file has no folder")?)?;
            Ok(fs::write(path, bytes)?)
        })?;
        // Writing back would otherwise compete with the reads.
        rustix::fs::syncfs(File::open(self.folder)?)?;

        let mut pages = shuffled(self.size / BLOCK, 4);
        pages.truncate(count * BLOCKS_IN_A_FILE);
        Ok(Cache { paths, pages })
    }

    /// Builds the batch that reads every file, and starts it.
    fn submit_restore(&self, cache: &Cache) -> hipfile::Result<Completion<BatchResults>> {
        let mut batch = ReadBatch::new(&self.gpu);
        let mut ranges = Vec::new();
        for (path, pages) in cache.paths.iter().zip(cache.pages.chunks(BLOCKS_IN_A_FILE)) {
            for (block, page) in pages.iter().enumerate() {
                let target = self.buffer.slice(page * BLOCK..(page + 1) * BLOCK)?;
                ranges.push((target, (block * BLOCK) as u64));
            }
            batch.read_file(path, ranges.drain(..));
        }
        batch.run_background()
    }

    /// The seconds of a whole restore, and of its submission.
    fn restore(&self, cache: &Cache) -> Result<[f64; 2]> {
        self.buffer.fill(0)?;
        let start = Instant::now();
        let completion = self.submit_restore(cache)?;
        let submitting = start.elapsed().as_secs_f64();
        let waiting = time(|| completion.wait()?.total())?;
        Ok([submitting + waiting, submitting])
    }

    pub(super) fn kv_cache(&self) -> Result<Vec<Row>> {
        self.gpu.load_copy_kernel();
        // This comes first, so that its files have gone before the cache's need the room.
        let urgent = self.urgent_in_a_busy_server()?;

        let cache = self.write_cache()?;
        let mut race = self.peers.race("kv_files");
        let [whole, submitting, link] = self.cached_medians(&mut race, || {
            let [whole, submitting] = self.restore(&cache)?;
            Ok([whole, submitting, self.link.rate()?])
        })?;
        self.check_scattered(BLOCK, cache.pages.iter().copied().enumerate())?;

        let count = cache.paths.len();
        let workload = format!("{count} cached files of 32 x 64 KiB, by path");
        let rate = gigabytes(count * FILE_BYTES) / whole;
        Ok(vec![
            Row::rate("kv_files", &workload, rate)
                .against("link", link, AtLeast(0.7))
                .against_peers(&race.standings(), AtLeast(2.5)),
            Row::new("kv_submit", "Building and submitting that batch", submitting * 1e3, "ms")
                .against("the whole batch", whole * 1e3, AtMost(0.1)),
            urgent,
        ])
    }
}
