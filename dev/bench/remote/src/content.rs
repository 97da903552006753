//! The model's bytes. Each word follows from its shard and its offset, so a result can be checked
//! with no copy to compare it with, and no two words are alike. `remote.py` has the same formula.

use std::thread;

use anyhow::{Result, ensure};
use hipfile::DeviceSlice;
use parking_lot::Mutex;

use crate::layout::Shard;

/// It is odd, so different words stay different, and it fits PyTorch's signed integers.
const MULTIPLIER: u64 = 0x5851_f42d_4c95_7f2d;
/// Checking holds one step for each CPU, which must not show in the memory row.
const CHECK_STEP_BYTES: usize = 1 << 20;

fn words(shard: &Shard, offset: usize) -> impl Iterator<Item = [u8; 8]> {
    let first = ((shard.number as u64) << 40) + offset as u64 / 8;
    (first..).map(|position| position.wrapping_mul(MULTIPLIER).to_le_bytes())
}

/// Writes the tensors' bytes at `offset` of the shard.
pub(crate) fn fill(bytes: &mut [u8], shard: &Shard, offset: usize) {
    for (place, word) in bytes.as_chunks_mut().0.iter_mut().zip(words(shard, offset)) {
        *place = word;
    }
}

/// Fails unless these are the bytes at `offset` of the shard's file.
pub(crate) fn check(bytes: &[u8], shard: &Shard, offset: usize) -> Result<()> {
    let in_head = shard.data_start().saturating_sub(offset).min(bytes.len());
    let (head, data) = bytes.split_at(in_head);
    let head_is_right = head.is_empty() || shard.head()[offset..].starts_with(head);
    let (found, rest) = data.as_chunks();
    let mut pairs = found.iter().zip(words(shard, offset + in_head));
    let data_is_right = rest.is_empty() && pairs.all(|(found, word)| *found == word);
    ensure!(head_is_right && data_is_right, "wrong bytes after offset {offset} of {}", shard.name);
    Ok(())
}

/// Device memory that should hold a part of a shard.
pub(crate) struct Loaded<'a> {
    pub(crate) data: DeviceSlice<'a, u8>,
    pub(crate) shard: &'a Shard,
    pub(crate) offset: usize,
}

/// Checks every byte and then erases it, since a later load may be given the same memory.
pub(crate) fn check_and_erase(parts: &[Loaded<'_>]) -> Result<()> {
    let steps = parts.iter().flat_map(|part| {
        (0..part.data.len()).step_by(CHECK_STEP_BYTES).map(move |start| (part, start))
    });
    let steps = Mutex::new(steps);
    let next_step = || steps.lock().next();
    let cpus = thread::available_parallelism()?.get();
    in_parallel(0..cpus, |_| {
        let mut buffer = vec![0; CHECK_STEP_BYTES];
        while let Some((part, start)) = next_step() {
            let bytes = &mut buffer[..CHECK_STEP_BYTES.min(part.data.len() - start)];
            part.data.slice(start..start + bytes.len())?.download(bytes)?;
            check(bytes, part.shard, part.offset + start)?;
        }
        Ok(())
    })?;
    Ok(parts.iter().try_for_each(|part| part.data.fill(0))?)
}

/// Does `work` on each item, each in a thread of its own.
pub(crate) fn in_parallel<T: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::Layout;

    #[test]
    fn wrong_or_misplaced_bytes_fail_the_check() {
        let layout = Layout::llama(1 << 20);
        let shard = &layout.shards[1];
        let start = shard.data_start();
        let mut file = shard.head();
        file.resize(start + 64, 0);
        fill(&mut file[start..], shard, start);
        assert!(check(&file, shard, 0).is_ok());
        assert!(check(&file[start..], shard, start + 8).is_err());
        assert!(check(&file[start..], &layout.shards[2], start).is_err());
        for position in [9, start + 63] {
            let mut changed = file.clone();
            changed[position] ^= 1;
            assert!(check(&changed, shard, 0).is_err());
        }
    }
}
