//! The plain downloader: a thread and a blocking socket for each connection, and ranged GETs.
//!
//! It is the yardstick, so it has every advantage. Its memory is allocated and faulted in before
//! the clock starts. It opens the model with one listing, signs nothing, reads no header, and
//! receives straight into its destination.

use std::io::{BufRead, BufReader, Read, Take, Write};
use std::net::TcpStream;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use hipfile::{Device, DeviceBuffer, PinnedBuffer, Stream};
use hipfile_cli::harness::{Input, Tuning, blocks, in_parallel, on_threads, time};

use super::Work;
use super::client::{Job, Loader, check_and_erase};
use super::server::FOLDER;

/// A request is a whole number of blocks, and a block goes to the device as soon as it is full.
const BLOCK_BYTES: usize = 2 << 20;
/// It holds a response's head. Larger reads bypass it.
const HEAD_BUFFER_BYTES: usize = 1024;

enum Memory {
    Pageable(Vec<u8>),
    /// With the device memory that it is copied to.
    Pinned(PinnedBuffer<u8>, DeviceBuffer<u8>),
}

/// A range of a shard, and the memory that receives it.
pub(super) struct Block<'a> {
    shard: &'a Input,
    range: Range<usize>,
    memory: Memory,
}

impl<'a> Block<'a> {
    fn all_of(shard: &'a Input, device: &Device, work: Work) -> Result<Vec<Self>> {
        let ranges = blocks(shard.len, BLOCK_BYTES);
        if work != Work::PlainGpu {
            // Filling with other than zeros makes the kernel provide the pages.
            let block = |range: Range<usize>| Self {
                shard,
                memory: Memory::Pageable(vec![1; range.len()]),
                range,
            };
            return Ok(ranges.map(block).collect());
        }
        let pinned = device.alloc_pinned(shard.len)?.into_blocks(BLOCK_BYTES)?;
        let on_device = device.alloc(shard.len)?;
        let block = |(range, pinned): (Range<usize>, _)| {
            let memory = Memory::Pinned(pinned, on_device.share(range.clone())?);
            Ok(Self { shard, range, memory })
        };
        ranges.zip(pinned).map(block).collect()
    }

    /// The name of its shard in a folder.
    pub(super) fn object_in(&self, folder: &str) -> String {
        format!("{folder}/{}", self.shard.path.display())
    }

    pub(super) fn bytes(&self) -> Result<&[u8]> {
        match &self.memory {
            Memory::Pageable(bytes) => Ok(bytes),
            Memory::Pinned(pinned, _) => Ok(pinned.as_slice()?),
        }
    }

    fn check_and_erase(&mut self) -> Result<()> {
        match &mut self.memory {
            Memory::Pageable(bytes) => {
                self.shard.check_bytes(self.range.start, bytes).map(|()| bytes.fill(0))
            }
            Memory::Pinned(pinned, on_device) => {
                pinned.as_mut_slice()?.fill(0);
                check_and_erase(self.shard, on_device.as_bytes(), self.range.start)
            }
        }
    }
}

/// It connects when it is first used, and stays open from run to run.
pub(super) struct Connection<'a> {
    address: &'a str,
    socket: Option<BufReader<TcpStream>>,
}

impl Connection<'_> {
    /// Sends a request, such as `GET /key`, and returns the head and the body of its answer.
    pub(super) fn send(
        &mut self,
        request: &str,
        headers: &str,
        body: &[&[u8]],
    ) -> Result<(String, Take<&mut BufReader<TcpStream>>)> {
        let socket = match &mut self.socket {
            Some(socket) => socket,
            none => {
                let socket = TcpStream::connect(self.address)?;
                socket.set_nodelay(true)?;
                none.insert(BufReader::with_capacity(HEAD_BUFFER_BYTES, socket))
            }
        };
        let len: usize = body.iter().map(|bytes| bytes.len()).sum();
        let headers = format!("Host: {}\r\nContent-Length: {len}\r\n{headers}", self.address);
        socket.get_mut().write_all(format!("{request} HTTP/1.1\r\n{headers}\r\n").as_bytes())?;
        body.iter().try_for_each(|bytes| socket.get_mut().write_all(bytes))?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(socket.read_line(&mut head)? > 0, "the server closed the connection");
        }
        ensure!(head.starts_with("HTTP/1.1 20"), "the server answered {head:?}");
        let len = head.lines().find_map(|line| line.strip_prefix("Content-Length: "));
        let len = len.context("the answer has no length")?.parse()?;
        Ok((head, socket.take(len)))
    }

    /// Fills blocks that follow one another in a shard, with one request.
    fn fetch(&mut self, folder: &str, blocks: &mut [Block<'_>], stream: &Stream) -> Result<()> {
        let (first, last) = (blocks[0].range.start, blocks[blocks.len() - 1].range.end - 1);
        let request = format!("GET /{}", blocks[0].object_in(folder));
        let (_, mut body) =
            self.send(&request, &format!("Range: bytes={first}-{last}\r\n"), &[])?;
        blocks.iter_mut().try_for_each(|block| match &mut block.memory {
            Memory::Pageable(bytes) => Ok(body.read_exact(bytes)?),
            Memory::Pinned(pinned, on_device) => {
                body.read_exact(pinned.as_mut_slice()?)?;
                Ok(on_device.copy_from_async(&*pinned, stream)?)
            }
        })
    }
}

pub(super) struct Downloader<'a> {
    address: &'a str,
    stream: Stream,
    pub(super) shards: Vec<Vec<Block<'a>>>,
    pub(super) connections: Vec<Connection<'a>>,
    /// How many blocks a request has.
    pub(super) blocks_each: usize,
}

impl<'a> Downloader<'a> {
    pub(super) fn new(device: &Device, job: &'a Job) -> Result<Self> {
        let shards = job.shards.iter().map(|shard| Block::all_of(shard, device, job.work));
        Ok(Self {
            address: job.endpoint.trim_start_matches("http://"),
            stream: device.stream()?,
            shards: shards.collect::<Result<_>>()?,
            connections: Vec::new(),
            blocks_each: 1,
        })
    }

    pub(super) fn fetch_all(&mut self, folder: &str) -> Result<()> {
        let blocks_each = self.blocks_each;
        let requests = self.shards.iter_mut().flat_map(|blocks| blocks.chunks_mut(blocks_each));
        in_parallel(&mut self.connections, requests, |connection, mut queue| {
            queue.try_for_each(|request| connection.fetch(folder, request, &self.stream))
        })?;
        Ok(self.stream.synchronize()?)
    }

    /// Checks the bytes in host memory, and counts them.
    pub(super) fn check_without_erasing(&self) -> Result<usize> {
        let check = |block: &Block<'_>| block.shard.check_bytes(block.range.start, block.bytes()?);
        on_threads(&self.shards, |blocks| blocks.iter().try_for_each(check))?;
        Ok(self.shards.iter().flatten().map(|block| block.range.len()).sum())
    }

    /// Any downloader needs one round trip to learn the shards' sizes.
    fn open(&mut self) -> Result<()> {
        let connection = self.connections.first_mut().context("the downloader was not tuned")?;
        let (bucket, prefix) = FOLDER.split_once('/').context("the folder has no prefix")?;
        let (_, body) =
            connection.send(&format!("GET /{bucket}?list-type=2&prefix={prefix}/"), "", &[])?;
        let listing = std::io::read_to_string(body)?;
        for shard in self.shards.iter().map(|blocks| blocks[0].shard) {
            let is_listed = listing.contains(&format!("<Size>{}</Size>", shard.len));
            ensure!(is_listed, "the server lists nothing of the size of {:?}", shard.path);
        }
        Ok(())
    }
}

impl Loader for Downloader<'_> {
    fn tune(&mut self, tuning: Tuning) {
        let address = self.address;
        self.connections.resize_with(tuning.threads, || Connection { address, socket: None });
        self.blocks_each = tuning.block / BLOCK_BYTES;
    }

    fn run(&mut self) -> Result<Option<f64>> {
        let opening_seconds = time(|| self.open())?;
        self.fetch_all(FOLDER)?;
        Ok(Some(opening_seconds))
    }

    fn check(&mut self) -> Result<usize> {
        on_threads(&mut self.shards, |blocks| {
            blocks.iter_mut().try_for_each(Block::check_and_erase)
        })?;
        self.stream.device().synchronize()?;
        Ok(self.shards.iter().flatten().map(|block| block.range.len()).sum())
    }
}
