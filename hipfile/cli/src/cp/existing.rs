//! Whether a file's copy is there already. Any doubt means that it is copied again.

use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use hipfile::{Device, ReadBatch, RegisteredFile, internals};

use super::copier::{Copier, status_of};
use super::plan::Item;
use super::verify;

/// This many ranges are compared, from a file's start to its end. A model's checkpoints all have one
/// length, and an older one may be copied over a newer one, so lengths and times do not suffice.
const SAMPLES: u64 = 128;
const SAMPLE_BYTES: u64 = 16 << 10;

impl Copier<'_> {
    /// Whether `dst` has the item's length, is no older, and has its bytes wherever they are compared.
    pub(super) fn has_copy(&self, item: &Item, dst: &Path) -> bool {
        let compare = || -> Result<bool> {
            let copy = RegisteredFile::open(dst)?;
            let source = item.open()?;
            if copy.len()? != source.len()? {
                return Ok(false);
            }
            if self.args.verify {
                verify::compare(self.reader(&item.src, &source)?, self.reader(dst, &copy)?)?;
                return Ok(true);
            }
            let times = modified(&item.src, &source).zip(modified(dst, &copy));
            let is_no_older = times.is_some_and(|(source, copy)| copy >= source);
            Ok(is_no_older && samples(&self.gpu, &source)? == samples(&self.gpu, &copy)?)
        };
        compare().unwrap_or(false)
    }
}

fn modified(path: &Path, file: &RegisteredFile) -> Option<SystemTime> {
    internals::object_modified(file).or_else(|| status_of(path, file)?.modified().ok())
}

/// They are all of a file that is no longer than they are together.
fn samples(gpu: &Device, file: &RegisteredFile) -> Result<Vec<u8>> {
    let len = file.len()?;
    let size = SAMPLE_BYTES.min(len);
    let count = SAMPLES.min(len.div_ceil(SAMPLE_BYTES));
    let mut bytes = gpu.alloc_host::<u8>((count * size) as usize)?;
    let all = bytes.slice_mut(..)?;
    let mut batch = ReadBatch::new(gpu);
    for index in 0..count {
        let offset = u128::from(len - size) * u128::from(index) / u128::from(count - 1).max(1);
        let place = (index * size) as usize..((index + 1) * size) as usize;
        batch.read_exact_at(file, all.slice(place)?, offset as u64);
    }
    batch.run()?.total()?;
    Ok(bytes.as_slice()?.to_vec())
}
