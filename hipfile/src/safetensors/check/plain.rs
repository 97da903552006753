//! A checked read that uses no device, no thread and no lock, so that a forked child can make it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use hipfile_core::base::crc::{self, BLOCK};
use hipfile_core::base::error;

use crate::safetensors::options::absence;
use crate::safetensors::pack::tiled::{Tiled, Window};
use crate::safetensors::slice::cut_at;
use crate::safetensors::{Checking, Model};
use crate::{Error, Result};

impl Model {
    /// Fills `bytes` from a tensor of a local model, from its byte `start` on.
    #[doc(hidden)]
    pub fn read_plain(
        &self,
        name: &str,
        start: usize,
        bytes: &mut [u8],
        checking: Checking,
    ) -> Result<()> {
        let info = self.get(name).ok_or_else(|| absence(self, name))?;
        let end = start.saturating_add(bytes.len());
        if end > info.bytes() {
            return Err(error::out_of_range(start as u128, end as u128, info.bytes()));
        }
        if info.is_packed() {
            let checked = if checking == Checking::Off { 0 } else { bytes.len() as u64 };
            let take = |place: Range<usize>, plain: &[u8]| bytes[place].copy_from_slice(plain);
            let read =
                Tiled::of(self, info, checking)?.read(start..end, &mut Window::default(), take);
            read.map_err(|cause| error::file("load", info.path(), cause))?;
            self.checked.fetch_add(checked, Relaxed);
            return Ok(());
        }
        let file = self.file(info.shard)?;
        let local = file.local().ok_or_else(|| error::invalid("model", "it is not local"))?;
        let read = |start: usize, bytes: &mut [u8]| {
            let len = bytes.len();
            let count = local.read_plain(bytes.into(), info.offset() + start as u64);
            let whole = count.and_then(|it| (it == len).then_some(()).ok_or(Error::UnexpectedEof));
            whole.map_err(|cause| error::file("load", info.path(), cause))
        };
        read(start, bytes)?;
        let Some(checksums) = info.checksums(checking)? else { return Ok(()) };
        let check = |number: usize, block: &mut [u8]| {
            if crc::of(block) != checksums[number] {
                read(number * BLOCK, block)?;
                if crc::of(block) != checksums[number] {
                    return Err(info.mismatch(number));
                }
            }
            Ok(())
        };

        for share in cut_at(BLOCK, start..end) {
            let number = share.start / BLOCK;
            let block_len = BLOCK.min(info.bytes() - number * BLOCK);
            let landed = &mut bytes[share.start - start..share.end - start];
            if share.len() == block_len {
                check(number, landed)?;
            } else if checking == Checking::All {
                let mut block = vec![0; block_len];
                read(number * BLOCK, &mut block)?;
                check(number, &mut block)?;
                landed.copy_from_slice(&block[share.start % BLOCK..][..share.len()]);
            } else {
                continue;
            }
            self.checked.fetch_add(share.len() as u64, Relaxed);
        }
        Ok(())
    }
}
