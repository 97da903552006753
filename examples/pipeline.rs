//! Read, compute and write, chunk by chunk over several streams, so that the three overlap. It
//! times each stage alone and then all together, and checks the output.
//!
//! Usage: `pipeline [MIB [ROUNDS]]`: the file's size, and how much work the kernel does on a value.
#![allow(unsafe_code)]

mod kernels;

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hipfile::{
    CachePolicy, Device, DeviceBuffer, Function, Launch, RegisteredFile, Runtime, Stream,
};

const STREAMS: usize = 4;
const CHUNKS: usize = 32;

struct Pipeline {
    input: RegisteredFile,
    output: RegisteredFile,
    stir: Function,
    rounds: u64,
    /// Each stream reuses its one buffer: stream order keeps a chunk from overtaking the last.
    lanes: Vec<(Stream, DeviceBuffer<u32>)>,
}

impl Pipeline {
    fn run(&self, [read, compute, write]: [bool; 3]) -> Result<Duration> {
        let start = Instant::now();
        for (chunk, (stream, buffer)) in (0..CHUNKS).zip(self.lanes.iter().cycle()) {
            let offset = (chunk * buffer.len() * 4) as u64;
            if read {
                self.input.read_exact_at_async(buffer, offset, stream)?;
            }
            if compute {
                // SAFETY: these are the kernel's parameters, and it stays inside the buffer.
                unsafe {
                    self.stir.launch(
                        stream,
                        Launch::new(1024, 256),
                        (buffer, buffer.len(), self.rounds),
                    )
                }?;
            }
            if write {
                self.output.write_at_async(buffer, offset, stream)?;
            }
        }
        self.lanes.iter().try_for_each(|(stream, _)| stream.synchronize())?;
        Ok(start.elapsed())
    }

    fn median(&self, stages: [bool; 3]) -> Result<Duration> {
        let mut times = [self.run(stages)?, self.run(stages)?, self.run(stages)?];
        times.sort();
        Ok(times[1])
    }
}

fn main() -> Result<()> {
    let gpu = Device::auto()?;
    let argument =
        |index, default| std::env::args().nth(index).map_or(Ok(default), |text| text.parse());
    let defaults = if gpu.runtime() == Runtime::Host { (16, 4) } else { (1024, 4000) };
    let (mib, rounds) = (argument(1, defaults.0), argument(2, defaults.1));
    let (mib, rounds): (u32, u32) = mib
        .ok()
        .filter(|mib| *mib > 0)
        .zip(rounds.ok())
        .context("usage: pipeline [MIB [ROUNDS]]")?;
    let chunk_len = ((mib as usize) << 18) / CHUNKS;
    let values =
        |chunk: usize| (chunk * chunk_len..(chunk + 1) * chunk_len).map(|index| index as u32);

    let (input, output) = (tempfile::tempfile()?, tempfile::tempfile()?);
    for chunk in 0..CHUNKS {
        let bytes: Vec<u8> = values(chunk).flat_map(u32::to_le_bytes).collect();
        input.write_all_at(&bytes, (chunk * bytes.len()) as u64)?;
    }
    input.sync_data()?;
    let pipeline = Pipeline {
        input: RegisteredFile::from_fd(input)?,
        output: RegisteredFile::duplicate(&output)?.with_cache_policy(CachePolicy::Use),
        stir: kernels::load(&gpu)?.function("stir")?,
        rounds: rounds.into(),
        lanes: (0..STREAMS)
            .map(|_| Ok((gpu.stream()?, gpu.alloc(chunk_len)?)))
            .collect::<Result<_>>()?,
    };

    let mut slowest = Duration::ZERO;
    for (stage, name) in ["read", "kernel", "write"].into_iter().enumerate() {
        let time = pipeline.median([0, 1, 2].map(|other| other == stage))?;
        println!("{name:>8} alone: {time:.1?}");
        slowest = slowest.max(time);
    }
    let together = pipeline.median([true; 3])?;
    println!(
        "all together: {together:.1?}, {:.2} x the slowest stage",
        together.div_duration_f64(slowest)
    );

    // The CPU would take minutes to repeat a GPU's work, so it checks a stride that visits every page.
    let mut bytes = vec![0; chunk_len * 4];
    let stride = if rounds > 16 { 1021 } else { 1 };
    for chunk in 0..CHUNKS {
        output.read_exact_at(&mut bytes, (chunk * chunk_len * 4) as u64)?;
        let mut pairs = values(chunk).zip(bytes.as_chunks().0).step_by(stride);
        ensure!(
            pairs.all(
                |(value, found)| kernels::stirred(value, rounds.into()).to_le_bytes() == *found
            ),
            "chunk {chunk} is wrong"
        );
    }
    println!("OK  {mib} MiB on {gpu}");
    Ok(())
}
