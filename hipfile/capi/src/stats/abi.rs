//! The names and layouts of hipFile's statistics. docs/migrating.md says what each figure counts.
#![allow(missing_docs, missing_debug_implementations)]

use std::ffi::c_char;

pub const HIPFILE_MAX_GPUS: usize = 16;
pub const HIPFILE_GPU_UUID_LEN: usize = 16;

/// How often something has worked, and how often it has failed.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct hipFileOpCounter_t {
    pub ok: u64,
    pub err: u64,
}

/// The whole process's counts, rates and latencies.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct hipFileStatsLevel1_t {
    pub read_ops: hipFileOpCounter_t,
    pub write_ops: hipFileOpCounter_t,
    pub hdl_register_ops: hipFileOpCounter_t,
    pub hdl_deregister_ops: hipFileOpCounter_t,
    pub buf_register_ops: hipFileOpCounter_t,
    pub buf_deregister_ops: hipFileOpCounter_t,
    pub read_bytes: u64,
    pub write_bytes: u64,
    pub read_bw_bytes_per_sec: u64,
    pub write_bw_bytes_per_sec: u64,
    pub read_lat_avg_us: u64,
    pub write_lat_avg_us: u64,
    pub read_ops_per_sec: u64,
    pub write_ops_per_sec: u64,
    pub read_lat_sum_us: u64,
    pub write_lat_sum_us: u64,
    pub batch_submit_ops: hipFileOpCounter_t,
    pub batch_complete_ops: hipFileOpCounter_t,
    pub batch_setup_ops: hipFileOpCounter_t,
    pub batch_cancel_ops: hipFileOpCounter_t,
    pub batch_destroy_ops: hipFileOpCounter_t,
    pub batch_enqueued_ops: hipFileOpCounter_t,
    pub batch_posix_enqueued_ops: hipFileOpCounter_t,
    pub batch_processed_ops: hipFileOpCounter_t,
    pub batch_posix_processed_ops: hipFileOpCounter_t,
    pub batch_nvfs_submit_ops: hipFileOpCounter_t,
    pub batch_p2p_submit_ops: hipFileOpCounter_t,
    pub batch_aio_submit_ops: hipFileOpCounter_t,
    pub batch_iouring_submit_ops: hipFileOpCounter_t,
    pub batch_mixed_io_submit_ops: hipFileOpCounter_t,
    pub batch_total_submit_ops: hipFileOpCounter_t,
    pub batch_read_bytes: u64,
    pub batch_write_bytes: u64,
    pub batch_read_bw_bytes: u64,
    pub batch_write_bw_bytes: u64,
    pub batch_submit_lat_avg_us: u64,
    pub batch_completion_lat_avg_us: u64,
    pub batch_submit_ops_per_sec: u64,
    pub batch_complete_ops_per_sec: u64,
    pub batch_submit_lat_sum_us: u64,
    pub batch_completion_lat_sum_us: u64,
    pub last_batch_read_bytes: u64,
    pub last_batch_write_bytes: u64,
}

/// The same, and how many transfers have had each size. Entry `i` counts those under `4 << i` KiB
/// that no earlier entry counts.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct hipFileStatsLevel2_t {
    pub basic: hipFileStatsLevel1_t,
    pub read_size_kb_hist: [u64; 32],
    pub write_size_kb_hist: [u64; 32],
}

/// The figures of one GPU's memory. `nvfs` is the direct path, and `posix` the one through host memory.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct hipFilePerGpuStats_t {
    pub uuid: [c_char; HIPFILE_GPU_UUID_LEN],
    pub read_bytes: u64,
    pub read_bw_bytes_per_sec: u64,
    pub read_utilization: u64,
    pub read_duration_us: u64,
    pub n_total_reads: u64,
    pub n_p2p_reads: u64,
    pub n_nvfs_reads: u64,
    pub n_posix_reads: u64,
    pub n_unaligned_reads: u64,
    pub n_dr_reads: u64,
    pub n_sparse_regions: u64,
    pub n_inline_regions: u64,
    pub n_reads_err: u64,
    pub write_bytes: u64,
    pub write_bw_bytes_per_sec: u64,
    pub write_utilization: u64,
    pub write_duration_us: u64,
    pub n_total_writes: u64,
    pub n_p2p_writes: u64,
    pub n_nvfs_writes: u64,
    pub n_posix_writes: u64,
    pub n_unaligned_writes: u64,
    pub n_dr_writes: u64,
    pub n_writes_err: u64,
    pub n_mmap: u64,
    pub n_mmap_ok: u64,
    pub n_mmap_err: u64,
    pub n_mmap_free: u64,
    pub reg_bytes: u64,
}

/// Every figure. Each GPU's are at its own index, and `num_gpus` counts those that have been used.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct hipFileStatsLevel3_t {
    pub detailed: hipFileStatsLevel2_t,
    pub num_gpus: u32,
    pub per_gpu_stats: [hipFilePerGpuStats_t; HIPFILE_MAX_GPUS],
}
