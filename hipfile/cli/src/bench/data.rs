//! The benchmark's one input: a safetensors file in which every word follows from its offset.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use hipfile::DeviceSlice;
use rustix::fs::{Advice, fadvise};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use serde_json::json;

/// One layer of a model with 8 billion parameters, in two-byte elements. Ten make 4.36 GB.
const LAYER: [(&str, usize, usize); 9] = [
    ("q", 4096, 4096),
    ("k", 1024, 4096),
    ("v", 1024, 4096),
    ("o", 4096, 4096),
    ("gate", 14336, 4096),
    ("up", 14336, 4096),
    ("down", 4096, 14336),
    ("input_norm", 1, 4096),
    ("post_norm", 1, 4096),
];

const BLOCK: usize = 4 << 20;

pub(super) fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

/// Runs `work` on each index under `count`, on `threads` threads that each have a state.
pub(super) fn in_parallel<S>(
    threads: usize,
    count: usize,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, usize) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let run = || {
        let mut state = state()?;
        let mut indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|index| *index < count);
        indexes.try_for_each(|index| work(&mut state, index))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(run)).collect();
        threads.into_iter().try_for_each(|thread| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

/// A fixed permutation of the numbers under `count`.
pub(super) fn shuffled(count: usize, seed: u64) -> Vec<usize> {
    let mut numbers: Vec<_> = (0..count).collect();
    numbers.sort_by_cached_key(|number| word(*number as u64 ^ seed << 40));
    numbers
}

/// SplitMix64's output function.
fn word(index: u64) -> u64 {
    let mut mixed = index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed ^ mixed >> 27
}

pub(super) struct Tensor {
    pub(super) name: String,
    /// In the file.
    pub(super) offset: usize,
    pub(super) shape: [usize; 2],
}

impl Tensor {
    pub(super) fn bytes(&self) -> usize {
        self.shape[0] * self.shape[1] * 2
    }
}

pub(super) struct Data {
    path: PathBuf,
    /// A multiple of 8 bytes, as real ones are, and not of a page.
    header: Vec<u8>,
    pub(super) tensors: Vec<Tensor>,
    pub(super) len: usize,
}

impl Data {
    /// The file of a little over `size` bytes that `create` makes.
    pub(super) fn describe(path: &Path, size: usize) -> Self {
        let (mut entries, mut tensors, mut end) = (serde_json::Map::new(), Vec::new(), 0);
        for (layer, (name, rows, columns)) in
            (0..10).flat_map(|layer| LAYER.map(|tensor| (layer, tensor)))
        {
            let (name, rows) =
                (format!("layers.{layer}.{name}"), (rows * (size >> 20)).div_ceil(4096));
            let offsets = [end, end + rows * columns * 2];
            entries.insert(
                name.clone(),
                json!({"dtype": "BF16", "shape": [rows, columns], "data_offsets": offsets}),
            );
            tensors.push(Tensor { name, offset: end, shape: [rows, columns] });
            end = offsets[1];
        }
        let mut json = serde_json::Value::Object(entries).to_string().into_bytes();
        json.resize(json.len().next_multiple_of(8), b' ');
        let header = [&(json.len() as u64).to_le_bytes()[..], &json].concat();
        tensors.iter_mut().for_each(|tensor| tensor.offset += header.len());
        Self { path: path.into(), len: header.len() + end, header, tensors }
    }

    pub(super) fn create(path: &Path, size: usize) -> Result<Self> {
        let (data, file) = (Self::describe(path, size), File::create_new(path)?);
        data.each_block(data.len, |block, offset| {
            data.fill(offset, block);
            Ok(file.write_all_at(block, offset as u64)?)
        })?;
        file.sync_data()?;
        Ok(data)
    }

    /// Uses the file that an earlier run has left at `path`, or else makes it.
    pub(super) fn reuse(path: &Path, size: usize) -> Result<Self> {
        let Ok(found) = path.metadata() else {
            return Self::create(path, size).with_context(|| format!("cannot make {path:?}"));
        };
        let data = Self::describe(path, size);
        let mut header = vec![0; data.header.len()];
        if found.is_file() && found.len() == data.len as u64 {
            File::open(path)?.read_exact_at(&mut header, 0)?;
        }
        ensure!(
            header == data.header,
            "{path:?} is not the input for this --size, and is never written over"
        );
        Ok(data)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    fn each_block(
        &self,
        len: usize,
        work: impl Fn(&mut [u8], usize) -> Result<()> + Sync,
    ) -> Result<()> {
        let block = |scratch: &mut Vec<u8>, index: usize| {
            work(&mut scratch[..BLOCK.min(len - index * BLOCK)], index * BLOCK)
        };
        in_parallel(
            cpus().min(len.div_ceil(BLOCK)),
            len.div_ceil(BLOCK),
            || Ok(vec![0; BLOCK]),
            block,
        )
    }

    /// The file's bytes from `offset` on. That and their count are multiples of 8.
    pub(super) fn fill(&self, offset: usize, bytes: &mut [u8]) {
        for (index, to) in (offset as u64 / 8..).zip(bytes.as_chunks_mut().0) {
            *to = word(index).to_le_bytes();
        }
        bytes.iter_mut().zip(self.header.iter().skip(offset)).for_each(|(to, from)| *to = *from);
    }

    pub(super) fn check_bytes(&self, offset: usize, found: &[u8]) -> Result<()> {
        let mut expected = vec![0; found.len()];
        self.fill(offset, &mut expected);
        ensure!(found == expected, "WRONG BYTES in the {} from offset {offset}", found.len());
        Ok(())
    }

    /// Fills device memory with the file's bytes from `offset` on, and does not read the file.
    pub(super) fn upload(&self, slice: DeviceSlice<'_, u8>, offset: usize) -> Result<()> {
        self.each_block(slice.len(), |block, at| {
            self.fill(offset + at, block);
            Ok(slice.slice(at..at + block.len())?.upload(block)?)
        })
    }

    /// Checks that device memory holds the file's bytes from `offset` on.
    pub(super) fn check(&self, slice: DeviceSlice<'_, u8>, offset: usize) -> Result<()> {
        self.each_block(slice.len(), |block, at| {
            slice.slice(at..at + block.len())?.download(block)?;
            self.check_bytes(offset + at, block)
        })
    }

    /// Checks both ends, and a page in each block, at other places with each call. On one CPU, a
    /// check of every byte would take many times as long as the transfer.
    pub(super) fn check_samples(&self, slice: DeviceSlice<'_, u8>, offset: usize) -> Result<()> {
        static DRAWS: AtomicU64 = AtomicU64::new(0);
        let mut page = vec![0; slice.len().min(4096)];
        let last = slice.len() - page.len();
        let within = |block: usize| {
            let draw = word(DRAWS.fetch_add(1, Ordering::Relaxed)) as usize;
            (block + draw % BLOCK / 8 * 8).min(last)
        };
        for at in (0..last).step_by(BLOCK).map(within).chain([0, last]) {
            slice.slice(at..at + page.len())?.download(&mut page)?;
            self.check_bytes(offset + at, &page)?;
        }
        Ok(())
    }

    /// Checks that another file is the first `len` bytes of this one.
    pub(super) fn check_copy(&self, path: &Path, len: usize) -> Result<()> {
        let file = File::open(path)?;
        ensure!(file.metadata()?.len() == len as u64, "WRONG LENGTH of {path:?}");
        self.each_block(len, |block, at| {
            file.read_exact_at(block, at as u64)?;
            self.check_bytes(at, block)
        })
    }

    /// Brings the whole file into the page cache.
    pub(super) fn warm(&self) -> Result<()> {
        let file = File::open(&self.path)?;
        self.each_block(self.len, |block, at| Ok(file.read_exact_at(block, at as u64)?))
    }

    /// Drops the file from the page cache. It is an error if that does not work, as when some
    /// process has it mapped, since cached reads would then pass for cold ones.
    pub(super) fn evict(&self) -> Result<()> {
        const TMPFS: u64 = 0x0102_1994;
        let file = File::open(&self.path)?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
        let has_no_disk = rustix::fs::fstatfs(&file)?.f_type as u64 == TMPFS;
        ensure!(has_no_disk || self.cached_share()? < 0.5, "the input stays in the page cache");
        Ok(())
    }

    /// The share of the file that the page cache has. Asking changes nothing.
    #[allow(unsafe_code)]
    pub(super) fn cached_share(&self) -> Result<f64> {
        let file = File::open(&self.path)?;
        let mut states = vec![0u8; self.len.div_ceil(rustix::param::page_size())];
        // SAFETY: the mapping is new and never touched, and there is a state for each of its pages.
        unsafe {
            let mapping = mmap(null_mut(), self.len, ProtFlags::READ, MapFlags::SHARED, file, 0)?;
            let status = libc::mincore(mapping, self.len, states.as_mut_ptr());
            munmap(mapping, self.len)?;
            ensure!(status == 0, "cannot ask what the page cache has");
        }
        Ok(states.iter().filter(|state| *state & 1 != 0).count() as f64 / states.len() as f64)
    }
}
