//! The calls that report statistics.

pub mod abi;
mod tally;

use hipfile::Direction::{Read, Write};

use self::abi::*;
pub(crate) use self::tally::{
    Call, Meter, Submitted, counted, note_deregistration, note_registration,
};
use self::tally::{GpuTally, Tally, Transfers};
use crate::abi::hipFileError_t;
use crate::abi::hipFileOpError_t::hipFileInvalidValue;
use crate::devices;
use crate::failure::{require, status};

fn microseconds(transfers: &Transfers) -> u64 {
    transfers.latency.as_micros() as u64
}

fn average(sum: u64, count: u64) -> u64 {
    sum.checked_div(count).unwrap_or(0)
}

fn level_1(tally: &Tally) -> hipFileStatsLevel1_t {
    let calls = |call| tally.calls.get(&call).copied().unwrap_or_default();
    let [reads, writes] = [Read, Write].map(|it| &tally.transfers[it as usize]);
    let [batch_reads, batch_writes] = [Read, Write].map(|it| &tally.batched[it as usize]);
    let entries = hipFileOpCounter_t {
        ok: batch_reads.ended.ok + batch_writes.ended.ok,
        err: batch_reads.ended.err + batch_writes.ended.err,
    };
    let entries_microseconds = microseconds(batch_reads) + microseconds(batch_writes);
    hipFileStatsLevel1_t {
        read_ops: reads.ended,
        write_ops: writes.ended,
        hdl_register_ops: calls(Call::HandleRegister),
        hdl_deregister_ops: calls(Call::HandleDeregister),
        buf_register_ops: calls(Call::BufRegister),
        buf_deregister_ops: calls(Call::BufDeregister),
        read_bytes: reads.bytes,
        write_bytes: writes.bytes,
        read_bw_bytes_per_sec: reads.rate_of(reads.bytes),
        write_bw_bytes_per_sec: writes.rate_of(writes.bytes),
        read_lat_avg_us: average(microseconds(reads), reads.ended.ok),
        write_lat_avg_us: average(microseconds(writes), writes.ended.ok),
        read_ops_per_sec: reads.rate_of(reads.ended.ok),
        write_ops_per_sec: writes.rate_of(writes.ended.ok),
        read_lat_sum_us: microseconds(reads),
        write_lat_sum_us: microseconds(writes),
        batch_submit_ops: calls(Call::BatchSubmit),
        batch_complete_ops: entries,
        batch_setup_ops: calls(Call::BatchSetUp),
        batch_cancel_ops: calls(Call::BatchCancel),
        batch_destroy_ops: calls(Call::BatchDestroy),
        batch_read_bytes: batch_reads.bytes,
        batch_write_bytes: batch_writes.bytes,
        batch_read_bw_bytes: batch_reads.rate_of(batch_reads.bytes),
        batch_write_bw_bytes: batch_writes.rate_of(batch_writes.bytes),
        batch_completion_lat_avg_us: average(entries_microseconds, entries.ok),
        batch_completion_lat_sum_us: entries_microseconds,
        ..Default::default()
    }
}

fn level_2(tally: &Tally) -> hipFileStatsLevel2_t {
    hipFileStatsLevel2_t {
        basic: level_1(tally),
        read_size_kb_hist: tally.transfers[Read as usize].by_size,
        write_size_kb_hist: tally.transfers[Write as usize].by_size,
    }
}

fn of_gpu(index: usize, tally: &GpuTally) -> hipFilePerGpuStats_t {
    let [reads, writes] = [Read, Write].map(|it| &tally.transfers[it as usize]);
    let history = devices::history_of(index);
    hipFilePerGpuStats_t {
        uuid: history.uuid.map(|byte| byte as _),
        read_bytes: reads.bytes,
        read_bw_bytes_per_sec: reads.rate_of(reads.bytes),
        read_duration_us: microseconds(reads),
        n_total_reads: reads.ended.ok,
        n_nvfs_reads: history.direct[Read as usize],
        n_posix_reads: history.through_host[Read as usize],
        n_unaligned_reads: reads.unaligned,
        n_reads_err: reads.ended.err,
        write_bytes: writes.bytes,
        write_bw_bytes_per_sec: writes.rate_of(writes.bytes),
        write_duration_us: microseconds(writes),
        n_total_writes: writes.ended.ok,
        n_nvfs_writes: history.direct[Write as usize],
        n_posix_writes: history.through_host[Write as usize],
        n_unaligned_writes: writes.unaligned,
        n_writes_err: writes.ended.err,
        n_mmap: tally.registrations.ok + tally.registrations.err,
        n_mmap_ok: tally.registrations.ok,
        n_mmap_err: tally.registrations.err,
        n_mmap_free: tally.deregistrations,
        reg_bytes: tally.registered_bytes,
        ..Default::default()
    }
}

fn level_3(tally: &Tally) -> hipFileStatsLevel3_t {
    let mut stats = hipFileStatsLevel3_t { detailed: level_2(tally), ..Default::default() };
    for (&index, gpu) in tally.gpus.range(..HIPFILE_MAX_GPUS) {
        stats.per_gpu_stats[index] = of_gpu(index, gpu);
        stats.num_gpus += 1;
    }
    stats
}

/// # Safety
/// `stats` is null, or can be written.
unsafe fn report<T>(stats: *mut T, level: fn(&Tally) -> T) -> hipFileError_t {
    status(|| {
        require(!stats.is_null(), hipFileInvalidValue)?;
        // SAFETY: it is not null, and so can be written.
        unsafe { stats.write(level(&tally::snapshot())) };
        Ok(())
    })
}

/// Gives the counts, rates and latencies since the process began. The driver may be closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileGetStatsL1(stats: *mut hipFileStatsLevel1_t) -> hipFileError_t {
    // SAFETY: the caller passes a writable struct, or null.
    unsafe { report(stats, level_1) }
}

/// Gives those, and the transfers' sizes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileGetStatsL2(stats: *mut hipFileStatsLevel2_t) -> hipFileError_t {
    // SAFETY: the caller passes a writable struct, or null.
    unsafe { report(stats, level_2) }
}

/// Gives those, and each GPU's figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileGetStatsL3(stats: *mut hipFileStatsLevel3_t) -> hipFileError_t {
    // SAFETY: the caller passes a writable struct, or null.
    unsafe { report(stats, level_3) }
}
