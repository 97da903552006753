//! Tries the copy kernel on a device before any user's bytes are trusted to it.
//!
//! The test copies between two pinned blocks. The CPU can check those directly, and no driver copy
//! is needed, which could be stuck behind a held stream.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::copier::shape_for;
use super::table::{Row, Table};
use super::{Gpu, Identity, OpenStream, RawFunction, Staging, Way};
use crate::base::error::{Error, Result};
use crate::base::{DeviceAddress, Runtime};

const BLOCK_BYTES: usize = 64 << 10;

/// What a destination holds before the copy. No source byte has this value.
const UNTOUCHED: u8 = 0xff;

/// One range to copy, by its offsets in the two blocks.
#[derive(Clone, Copy)]
struct Sample {
    device_at: usize,
    staged_at: usize,
    len: usize,
}

/// They use each width of load, with a head and a tail. The first spans several thread blocks.
const SAMPLES: [Sample; 4] = [
    Sample { device_at: 3, staged_at: 19, len: 20_001 },
    Sample { device_at: 24_001, staged_at: 24_005, len: 5_002 },
    Sample { device_at: 30_000, staged_at: 30_001, len: 1 },
    Sample { device_at: 32_002, staged_at: 32_001, len: 5_003 },
];

/// The late arguments that are tried: a shift, and an end inside the last sample.
const LATE_SHIFT: usize = 48;
const LATE_END: usize = 33_000;

/// The late words' place in the staged block, past every sample.
const LATE_WORDS_AT: usize = BLOCK_BYTES - 16;

#[derive(Clone, Copy)]
struct Trial {
    way: Way,
    is_late: bool,
}

const TRIALS: [Trial; 3] = [
    Trial { way: Way::ToDevice, is_late: false },
    Trial { way: Way::ToHost, is_late: false },
    Trial { way: Way::ToDevice, is_late: true },
];

/// Whether `kernel` copies rightly on this device. Each device is tested once in a process.
pub(super) fn passes(gpu: &Arc<Gpu>, kernel: RawFunction) -> bool {
    static VERDICTS: Mutex<Vec<((Runtime, usize), bool)>> = Mutex::new(Vec::new());
    let Identity { runtime, index, .. } = *gpu.driver().identity();
    let device = (runtime, index);
    if let Some((_, verdict)) = VERDICTS.lock().iter().find(|(known, _)| *known == device) {
        return *verdict;
    }
    // A test that could not be run says nothing of the kernel, so it is not remembered.
    let Ok(verdict) = run(gpu, kernel) else { return false };
    VERDICTS.lock().push((device, verdict));
    verdict
}

fn run(gpu: &Arc<Gpu>, kernel: RawFunction) -> Result<bool> {
    let stream = OpenStream::for_own_copies(gpu)?;
    let mut device = Staging::pinned(gpu, BLOCK_BYTES, 1)?;
    let mut staged = Staging::pinned(gpu, BLOCK_BYTES, 1)?;
    let (Some(DeviceAddress(device_view)), Some(DeviceAddress(staged_view))) =
        (device.view(), staged.view())
    else {
        return Err(Error::Internal("a pinned block has no device address".into()));
    };
    let source: Vec<u8> = (0..BLOCK_BYTES).map(|index| (index % 251) as u8).collect();
    for trial in TRIALS {
        let (from, to) = match trial.way {
            Way::ToDevice => (&mut staged, &mut device),
            Way::ToHost => (&mut device, &mut staged),
        };
        from.bytes_mut()[..BLOCK_BYTES].copy_from_slice(&source);
        to.bytes_mut().fill(UNTOUCHED);
        if trial.is_late {
            let words = [LATE_SHIFT as u64, (device_view + LATE_END) as u64];
            from.bytes_mut()[LATE_WORDS_AT..BLOCK_BYTES]
                .copy_from_slice(bytemuck::bytes_of(&words));
        }

        let table = trial.table(device_view, staged_view);
        let shape = shape_for(&table.rows[..SAMPLES.len()]);
        // SAFETY: the kernel takes a table. Its ranges are inside the two blocks, which we keep
        // until the stream has been waited for.
        stream.run(|live| unsafe {
            gpu.driver().launch(live.raw(), kernel, shape, bytemuck::bytes_of(&table))
        })?;
        if to.bytes_mut()[..BLOCK_BYTES] != trial.expected(&source) {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Trial {
    fn table(self, device_view: usize, staged_view: usize) -> Table {
        let mut table = Table {
            block: staged_view as u64,
            to_device: u64::from(self.way == Way::ToDevice),
            late: if self.is_late { (staged_view + LATE_WORDS_AT) as u64 } else { 0 },
            ..Zeroable::zeroed()
        };
        for (row, sample) in table.rows.iter_mut().zip(SAMPLES) {
            *row = Row {
                address: (device_view + sample.device_at) as u64,
                staged_at: sample.staged_at as u32,
                len: sample.len as u32,
            };
        }
        table
    }

    /// What the destination must hold afterwards.
    fn expected(self, source: &[u8]) -> Vec<u8> {
        let mut bytes = vec![UNTOUCHED; BLOCK_BYTES];
        for Sample { mut device_at, staged_at, mut len } in SAMPLES {
            if self.is_late {
                len = len.min(LATE_END - device_at);
                device_at += LATE_SHIFT;
            }
            let (from, to) = match self.way {
                Way::ToDevice => (staged_at, device_at),
                Way::ToHost => (device_at, staged_at),
            };
            bytes[to..to + len].copy_from_slice(&source[from..from + len]);
        }
        bytes
    }
}
