//! The plain downloader: a thread and a blocking socket for each connection, and ranged GETs.
//!
//! It is the yardstick, so it has every advantage. Its memory is allocated and faulted in before
//! the clock starts. It opens the model with one listing, signs nothing, reads no header, and
//! receives straight into its destination.

use std::fmt;
use std::io::{BufRead, BufReader, Read, Take, Write};
use std::net::TcpStream;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hipfile::{Device, DeviceBuffer, PinnedBuffer, Stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::client::{Checked, Job, Loader};
use crate::content::{self, Loaded};
use crate::layout::{BUCKET, PREFIX, Shard};

/// A request is a whole number of blocks, and a block goes to the device as soon as it is full.
const BLOCK_BYTES: usize = 2 << 20;
/// It holds a response's head. Larger reads bypass it.
const HEAD_BUFFER_BYTES: usize = 1024;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Destination {
    Host,
    Device,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Tuning {
    pub(crate) connections: usize,
    pub(crate) request_bytes: usize,
}

impl fmt::Display for Tuning {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} x {} MiB", self.connections, self.request_bytes >> 20)
    }
}

enum Memory {
    Pageable(Vec<u8>),
    Pinned(PinnedBuffer<u8>),
}

struct Block {
    offset: usize,
    len: usize,
    memory: Memory,
}

impl Block {
    fn bytes(&mut self) -> Result<&mut [u8]> {
        match &mut self.memory {
            Memory::Pageable(bytes) => Ok(bytes),
            Memory::Pinned(buffer) => Ok(buffer.as_mut_slice()?),
        }
    }
}

/// The room for one shard.
struct Download<'a> {
    shard: &'a Shard,
    blocks: Vec<Block>,
    on_device: Option<DeviceBuffer<u8>>,
}

impl<'a> Download<'a> {
    fn new(device: &Device, shard: &'a Shard, destination: Destination) -> Result<Self> {
        let offsets = (0..shard.bytes).step_by(BLOCK_BYTES);
        let len_at = |offset| BLOCK_BYTES.min(shard.bytes - offset);
        let memories: Vec<_> = match destination {
            // Filling with other than zeros makes the kernel provide the pages.
            Destination::Host => {
                offsets.clone().map(|offset| Memory::Pageable(vec![1; len_at(offset)])).collect()
            }
            Destination::Device => {
                let blocks = device.alloc_pinned(shard.bytes)?.into_blocks(BLOCK_BYTES)?;
                blocks.into_iter().map(Memory::Pinned).collect()
            }
        };
        let on_device = match destination {
            Destination::Host => None,
            Destination::Device => Some(device.alloc(shard.bytes)?),
        };
        let blocks = offsets.zip(memories);
        let blocks = blocks.map(|(offset, memory)| Block { offset, len: len_at(offset), memory });
        Ok(Self { shard, blocks: blocks.collect(), on_device })
    }

    fn check_and_erase(&mut self) -> Result<()> {
        if let Some(buffer) = &self.on_device {
            let loaded = Loaded { data: buffer.as_bytes(), shard: self.shard, offset: 0 };
            content::check_and_erase(&[loaded])?;
        }
        for block in &mut self.blocks {
            let offset = block.offset;
            let bytes = block.bytes()?;
            if self.on_device.is_none() {
                content::check(bytes, self.shard, offset)?;
            }
            bytes.fill(0);
        }
        Ok(())
    }
}

/// The blocks that one request fills.
struct Request<'a> {
    shard: &'a Shard,
    blocks: &'a mut [Block],
    on_device: Option<&'a DeviceBuffer<u8>>,
}

/// It connects when it is first used, and stays open from run to run.
struct Connection<'a> {
    address: &'a str,
    socket: Option<BufReader<TcpStream>>,
}

impl Connection<'_> {
    /// Sends a GET, and returns its body.
    fn get(&mut self, target: &str, headers: &str) -> Result<Take<&mut BufReader<TcpStream>>> {
        let socket = match &mut self.socket {
            Some(socket) => socket,
            none => {
                let socket = TcpStream::connect(self.address)?;
                socket.set_nodelay(true)?;
                none.insert(BufReader::with_capacity(HEAD_BUFFER_BYTES, socket))
            }
        };
        let request = format!("GET /{target} HTTP/1.1\r\nHost: {}\r\n{headers}\r\n", self.address);
        socket.get_mut().write_all(request.as_bytes())?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(socket.read_line(&mut head)? > 0, "the server closed the connection");
        }
        ensure!(head.starts_with("HTTP/1.1 20"), "the server answered {head:?}");
        let len = head.lines().find_map(|line| line.strip_prefix("Content-Length: "));
        Ok(socket.take(len.context("the answer has no length")?.parse()?))
    }

    fn fetch(
        &mut self,
        Request { shard, blocks, on_device }: Request<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let first = blocks[0].offset;
        let last = first + blocks.iter().map(|block| block.len).sum::<usize>() - 1;
        let mut body = self.get(&shard.path(), &format!("Range: bytes={first}-{last}\r\n"))?;
        for block in blocks {
            body.read_exact(block.bytes()?)?;
            if let (Some(buffer), Memory::Pinned(pinned)) = (on_device, &block.memory) {
                buffer
                    .slice(block.offset..block.offset + block.len)?
                    .copy_from_async(pinned, stream)?;
            }
        }
        Ok(())
    }
}

pub(crate) struct Plain<'a> {
    address: &'a str,
    stream: Stream,
    downloads: Vec<Download<'a>>,
    connections: Vec<Connection<'a>>,
    request_bytes: usize,
    opening_seconds: Option<f64>,
}

impl<'a> Plain<'a> {
    pub(crate) fn new(device: &Device, job: &'a Job, destination: Destination) -> Result<Self> {
        let downloads =
            job.layout.shards.iter().map(|shard| Download::new(device, shard, destination));
        Ok(Self {
            address: job.endpoint.trim_start_matches("http://"),
            stream: device.stream()?,
            downloads: downloads.collect::<Result<_>>()?,
            connections: Vec::new(),
            request_bytes: BLOCK_BYTES,
            opening_seconds: None,
        })
    }

    /// Any downloader needs one round trip to learn the shards' sizes.
    fn open(&mut self) -> Result<()> {
        let connection = self.connections.first_mut().context("the downloader was not tuned")?;
        let body = connection.get(&format!("{BUCKET}?list-type=2&prefix={PREFIX}/"), "")?;
        let listing = std::io::read_to_string(body)?;
        for Download { shard, .. } in &self.downloads {
            let is_listed = listing.contains(&format!("<Size>{}</Size>", shard.bytes));
            ensure!(is_listed, "the server lists nothing of the size of {}", shard.name);
        }
        Ok(())
    }
}

impl Loader for Plain<'_> {
    fn tune(&mut self, tuning: Tuning) -> Result<()> {
        let address = self.address;
        self.connections.resize_with(tuning.connections, || Connection { address, socket: None });
        self.request_bytes = tuning.request_bytes;
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        let began = Instant::now();
        self.open()?;
        self.opening_seconds = Some(began.elapsed().as_secs_f64());
        let blocks_each = self.request_bytes / BLOCK_BYTES;
        let requests =
            self.downloads.iter_mut().flat_map(|Download { shard, blocks, on_device }| {
                let on_device = on_device.as_ref();
                blocks.chunks_mut(blocks_each).map(move |blocks| Request {
                    shard,
                    blocks,
                    on_device,
                })
            });
        let requests = Mutex::new(requests);
        let next_request = || requests.lock().next();
        content::in_parallel(&mut self.connections, |connection| {
            while let Some(request) = next_request() {
                connection.fetch(request, &self.stream)?;
            }
            Ok(())
        })?;
        Ok(self.stream.synchronize()?)
    }

    fn check(&mut self) -> Result<Checked> {
        content::in_parallel(&mut self.downloads, Download::check_and_erase)?;
        self.stream.device().synchronize()?;
        let bytes = self.downloads.iter().map(|download| download.shard.bytes).sum();
        Ok(Checked { bytes, opening_seconds: self.opening_seconds, memory: None })
    }
}
