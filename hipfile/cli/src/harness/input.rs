//! The benchmarks' input: safetensors files in which every word follows from its offset, so that a
//! result can be checked with no copy to compare it with. dev/bench/peers/job.py has the formula too.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use hipfile::DeviceSlice;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::plain::blocks;
use super::threads::{cpu_count, in_parallel};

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

/// How much a thread makes, reads or checks at a time.
pub(super) const BLOCK: usize = 4 << 20;

/// A fixed permutation of the numbers under `count`.
pub fn shuffled(count: usize, seed: u64) -> Vec<usize> {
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

/// Writes the words from `offset` on. That and the count of bytes are multiples of 8.
pub fn fill_words(offset: usize, bytes: &mut [u8]) {
    for (index, to) in (offset as u64 / 8..).zip(bytes.as_chunks_mut().0) {
        *to = word(index).to_le_bytes();
    }
}

/// What the tensors hold.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Values {
    /// The words themselves.
    Noise,
    /// Each 16 bits of them choose a `BF16` from a normal distribution, whose exponents pack as real ones do.
    Weights,
    /// The same, where one in a hundred has become its neighbour.
    Stepped,
}

impl Values {
    /// Replaces the words from `offset` on.
    fn shape(self, offset: usize, bytes: &mut [u8]) {
        static WEIGHTS: LazyLock<Vec<u16>> = LazyLock::new(|| {
            let uniform = |index| (word(index) >> 40) as f32 / (1 << 24) as f32 - 0.5;
            let normal = |index: u64| (0..12).map(|term| uniform(12 * index + term)).sum::<f32>();
            (0..1 << 16).map(|index| ((0.02 * normal(index)).to_bits() >> 16) as u16).collect()
        });
        if self == Self::Noise {
            return;
        }
        let weights = &WEIGHTS[..];
        for (index, element) in (offset as u64 / 2..).zip(bytes.as_chunks_mut().0) {
            let is_changed = self == Self::Stepped && word(!index).is_multiple_of(100);
            let weight = weights[usize::from(u16::from_le_bytes(*element))];
            *element = (weight ^ u16::from(is_changed)).to_le_bytes();
        }
    }
}

/// Calls `work` on every CPU, with scratch memory for each block of `0..len`, and its offset.
pub fn each_block(
    len: usize,
    block: usize,
    work: impl Fn(&mut [u8], usize) -> Result<()> + Sync,
) -> Result<()> {
    in_parallel(0..cpu_count().min(len.div_ceil(block)), blocks(len, block), |_, mut queue| {
        let mut scratch = vec![0; block];
        queue.try_for_each(|range| work(&mut scratch[..range.len()], range.start))
    })
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Tensor {
    pub name: String,
    /// In the file.
    pub offset: usize,
    pub shape: [usize; 2],
}

impl Tensor {
    pub fn bytes(&self) -> usize {
        self.shape[0] * self.shape[1] * 2
    }
}

/// Ten layers, end to end, with as many rows as make them a little larger than `size`.
fn model(size: usize) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    let mut offset = 0;
    for layer in 0..10 {
        for (name, rows, columns) in LAYER {
            let shape = [(rows * (size >> 20)).div_ceil(4096), columns];
            let tensor = Tensor { name: format!("layers.{layer}.{name}"), offset, shape };
            offset += tensor.bytes();
            tensors.push(tensor);
        }
    }
    tensors
}

/// One file, which need not exist.
#[derive(Clone, Serialize, Deserialize)]
pub struct Input {
    pub path: PathBuf,
    /// A multiple of 8 bytes, as real ones are, and not of a page.
    header: Vec<u8>,
    pub tensors: Vec<Tensor>,
    pub len: usize,
    /// Added to each offset in the formula, so that no two shards are alike.
    base: usize,
    pub values: Values,
}

impl Input {
    /// The whole model in one file.
    pub fn new(path: &Path, size: usize) -> Self {
        Self::of(path.into(), model(size), 0)
    }

    /// The same model in `count` files of about equal size, whose paths are bare names.
    pub fn shards(size: usize, count: usize) -> Vec<Self> {
        let tensors = model(size);
        let share = tensors.iter().map(Tensor::bytes).sum::<usize>().div_ceil(count);
        let groups = tensors.chunk_by(|one, next| one.offset / share == next.offset / share);
        let shard = |(number, group): (usize, &[Tensor])| {
            let name = format!("model-{number:05}-of-{count:05}.safetensors");
            Self::of(name.into(), group.to_vec(), number << 40)
        };
        (1..).zip(groups).map(shard).collect()
    }

    fn of(path: PathBuf, mut tensors: Vec<Tensor>, base: usize) -> Self {
        let mut entries = json!({});
        let mut end = 0;
        for tensor in &mut tensors {
            tensor.offset = end;
            end += tensor.bytes();
            entries[&tensor.name] = json!({"dtype": "BF16", "shape": tensor.shape, "data_offsets": [tensor.offset, end]});
        }
        let mut json = entries.to_string().into_bytes();
        json.resize(json.len().next_multiple_of(8), b' ');
        let header = [&(json.len() as u64).to_le_bytes()[..], &json].concat();
        tensors.iter_mut().for_each(|tensor| tensor.offset += header.len());
        Self { path, len: header.len() + end, header, tensors, base, values: Values::Noise }
    }

    /// The same tensors with other values.
    pub fn with(&self, values: Values) -> Self {
        Self { values, ..self.clone() }
    }

    pub fn write(&self, file: &File) -> Result<()> {
        each_block(self.len, BLOCK, |block, offset| {
            self.fill(offset, block);
            Ok(file.write_all_at(block, offset as u64)?)
        })?;
        Ok(file.sync_data()?)
    }

    pub fn create(path: &Path, size: usize) -> Result<Self> {
        let input = Self::new(path, size);
        input.write(&File::create_new(path)?).map(|()| input)
    }

    /// Uses the file that an earlier run has left at `path`, or else makes it.
    pub fn reuse(path: &Path, size: usize) -> Result<Self> {
        let Ok(found) = path.metadata() else {
            return Self::create(path, size).with_context(|| format!("cannot make {path:?}"));
        };
        let input = Self::new(path, size);
        let mut header = vec![0; input.header.len()];
        if found.is_file() && found.len() == input.len as u64 {
            File::open(path)?.read_exact_at(&mut header, 0)?;
        }
        ensure!(
            header == input.header,
            "{path:?} is not the input for this --size, and is never written over"
        );
        Ok(input)
    }

    /// The file's bytes from `offset` on. That and their count are multiples of 8.
    pub fn fill(&self, offset: usize, bytes: &mut [u8]) {
        fill_words(self.base + offset, bytes);
        self.values.shape(self.base + offset, bytes);
        bytes.iter_mut().zip(self.header.iter().skip(offset)).for_each(|(to, from)| *to = *from);
    }

    pub fn check_bytes(&self, offset: usize, found: &[u8]) -> Result<()> {
        let mut expected = vec![0; found.len()];
        self.fill(offset, &mut expected);
        ensure!(found == expected, "WRONG BYTES in the {} from offset {offset}", found.len());
        Ok(())
    }

    /// Fills device memory with the file's bytes from `offset` on, and does not read the file.
    pub fn upload(&self, slice: DeviceSlice<'_, u8>, offset: usize) -> Result<()> {
        each_block(slice.len(), BLOCK, |block, at| {
            self.fill(offset + at, block);
            Ok(slice.slice(at..at + block.len())?.upload(block)?)
        })
    }

    /// Checks that device memory holds the file's bytes from `offset` on.
    pub fn check(&self, slice: DeviceSlice<'_, u8>, offset: usize) -> Result<()> {
        self.check_in_blocks(slice, offset, BLOCK)
    }

    /// The same, with twice `block` of host memory for each CPU.
    pub fn check_in_blocks(
        &self,
        slice: DeviceSlice<'_, u8>,
        offset: usize,
        block: usize,
    ) -> Result<()> {
        each_block(slice.len(), block, |bytes, at| {
            slice.slice(at..at + bytes.len())?.download(bytes)?;
            self.check_bytes(offset + at, bytes)
        })
    }

    /// Checks both ends, and a page in each block, at other places with each call. On one CPU, a
    /// check of every byte would take many times as long as the transfer.
    pub fn check_samples(&self, slice: DeviceSlice<'_, u8>, offset: usize) -> Result<()> {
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
    pub fn check_copy(&self, path: &Path, len: usize) -> Result<()> {
        let file = File::open(path)?;
        ensure!(file.metadata()?.len() == len as u64, "WRONG LENGTH of {path:?}");
        each_block(len, BLOCK, |block, at| {
            file.read_exact_at(block, at as u64)?;
            self.check_bytes(at, block)
        })
    }
}

#[test]
fn wrong_or_misplaced_bytes_fail_the_check() {
    let shards = Input::shards(8 << 20, 4);
    assert_eq!(shards.len(), 4);
    let start = shards[1].tensors[0].offset;
    let mut file = vec![0; start + 64];
    shards[1].fill(0, &mut file);
    assert!(shards[1].check_bytes(0, &file).is_ok());
    assert!(shards[1].check_bytes(start + 8, &file[start..]).is_err());
    assert!(shards[2].check_bytes(start, &file[start..]).is_err());
    for position in [9, start + 63] {
        let mut changed = file.clone();
        changed[position] ^= 1;
        assert!(shards[1].check_bytes(0, &changed).is_err());
    }
}
