//! The slowest of many urgent reads, while a server does all that might get in their way.
#![allow(unsafe_code)]

use std::thread;
use std::time::Duration;

use anyhow::Result;
use hipfile::{DeviceBuffer, Function, Launch, Priority, ReadBatch, Runtime, Stream, WriteBatch};

use super::Bench;
use super::limits::PAGE;
use crate::harness::Target::AtMost;
use crate::harness::{Row, shuffled, time, under_load};

const MIB: usize = 1 << 20;

/// With the default rounds, the 99th percentile has nine slower reads above it.
const READS_IN_A_ROUND: usize = 300;

/// The pause between urgent reads, so that the workers do not stay awake for the next.
const PAUSE: Duration = Duration::from_millis(2);

/// It is hundreds of times as long as an urgent read, so a read that waits for it stands out.
const KERNEL_TIME: Duration = Duration::from_millis(200);

/// How many buffers of each kind are dropped while one kernel runs.
const DROPS: usize = 8;

/// Spins for as many nanoseconds as its argument says.
const SPIN: &str = ".version 6.0\n.target sm_52\n.address_size 64
    .visible .entry spin(.param .u64 nanoseconds) {
        .reg .u64 %end, %now;
        .reg .pred %early;
        ld.param.u64 %end, [nanoseconds];
        mov.u64 %now, %globaltimer;
        add.u64 %end, %end, %now;
    again:
        mov.u64 %now, %globaltimer;
        setp.lt.u64 %early, %now, %end;
        @%early bra again;
        ret;
    }\0";

impl Bench<'_> {
    /// The 99th percentile of urgent reads into `target`, in microseconds.
    fn urgent_tail(&self, target: &DeviceBuffer<u8>) -> Result<f64> {
        let file = self.file.with_priority(Priority::High);
        let read = |_| {
            thread::sleep(PAUSE);
            time(|| file.read_exact_at_background(target, 0)?.wait())
        };
        target.fill(0)?;
        let reads = 0..READS_IN_A_ROUND * self.rounds;
        let mut seconds = reads.map(read).collect::<Result<Vec<_>>>()?;
        self.input.check(target.as_bytes(), 0)?;
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[(seconds.len() * 99).div_ceil(100) - 1] * 1e6)
    }

    /// Writes the link's buffer to new files of 2 MiB, at low priority, and removes them.
    fn offload(&self) -> Result<()> {
        let folder = self.folder.join("offload");
        let mut batch = WriteBatch::new(&self.gpu);
        batch.set_priority(Priority::Low);
        for file in 0..self.link.device.len() / (2 * MIB) {
            let source = self.link.device.slice(2 * MIB * file..2 * MIB * (file + 1))?;
            batch.write_file(folder.join(file.to_string()), [(source, 0)]);
        }
        batch.run_background()?.wait()?.total()?;
        Ok(std::fs::remove_dir_all(folder)?)
    }

    /// Reads these pages at low priority. The batch must first wait for a fill of its buffer, so
    /// it cannot be planned by the thread that submits it.
    fn prefetch(&self, pages: &[usize], stream: &Stream) -> Result<()> {
        let mut batch = ReadBatch::new(&self.gpu);
        batch.set_priority(Priority::Low);
        for (position, page) in pages.iter().enumerate() {
            let target = self.buffer.slice(position * PAGE..(position + 1) * PAGE)?;
            batch.read_exact_at(&self.file, target, (page * PAGE) as u64);
        }
        self.buffer.slice(..pages.len() * PAGE)?.fill_async(0, stream)?;
        batch.run_background()?.wait()?.total()?;
        Ok(())
    }

    /// A kernel that only takes time. There is one for CUDA alone.
    fn long_kernel(&self) -> Result<Option<Function>> {
        if self.gpu.runtime() != Runtime::Cuda {
            return Ok(None);
        }
        // SAFETY: the image is valid PTX, and loading it runs nothing.
        let module = unsafe { self.gpu.load_module(SPIN.as_bytes()) }?;
        Ok(Some(module.function("spin")?))
    }

    /// Drops device and pinned buffers, one after another, while `kernel` runs.
    fn drop_buffers(&self, kernel: Option<&Function>, stream: &Stream) -> Result<()> {
        let allocate = |_| Ok((self.gpu.alloc::<u8>(4 * MIB)?, self.gpu.alloc_pinned::<u8>(MIB)?));
        let buffers = (0..DROPS).map(allocate).collect::<Result<Vec<_>>>()?;
        if let Some(kernel) = kernel {
            let nanoseconds = KERNEL_TIME.as_nanos() as u64;
            // SAFETY: the kernel takes one 64-bit number, and touches no memory.
            unsafe { kernel.launch(stream, Launch::new(1, 1), (nanoseconds,)) }?;
        }
        for pair in buffers {
            drop(pair);
            thread::sleep(KERNEL_TIME / DROPS as u32);
        }
        Ok(stream.synchronize()?)
    }

    pub(super) fn urgent_in_a_busy_server(&self) -> Result<Row> {
        let target = self.gpu.alloc::<u8>(MIB)?;
        let kernel = self.long_kernel()?;
        let kernel_stream = self.gpu.stream()?;
        let fill_stream = self.gpu.stream()?;
        // At the default size these are the 262,144 ranges of the `ranges` group.
        let mut pages = shuffled(self.size / PAGE, 5);
        pages.truncate(pages.len() / 4);

        let offload = || self.offload();
        let prefetch = || self.prefetch(&pages, &fill_stream);
        let drop_buffers = || self.drop_buffers(kernel.as_ref(), &kernel_stream);
        let tasks: [&(dyn Fn() -> Result<()> + Sync); 3] = [&offload, &prefetch, &drop_buffers];
        // A server has started its threads and pinned its slots long before.
        tasks.iter().try_for_each(|task| task())?;
        let alone = self.urgent_tail(&target)?;
        let busy = under_load(&tasks, Ok, || self.urgent_tail(&target))?;
        let row = Row::new("kv_urgent", "Urgent 1 MiB read in a busy server, p99", busy, "us");
        Ok(row.against("alone", alone, AtMost(3.0)))
    }
}
