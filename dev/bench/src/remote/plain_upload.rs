//! The plain uploader: a thread and a blocking socket for each connection, and a multipart upload for each
//! shard.
//!
//! It is the yardstick, so it has every advantage. Its bytes are in host memory before the clock starts,
//! and it sends them from there with no copy, signature or hash.

use anyhow::{Context, Result};
use hipfile::Device;
use hipfile_cli::harness::{Tuning, in_parallel};
use parking_lot::Mutex;

use super::client::{Job, Loader};
use super::plain::{Block, Connection, Downloader};
use super::server::FOLDER;

const UPLOADED: &str = "bench/uploaded";

/// It has its bytes, and its connections, from a downloader.
pub(super) struct Uploader<'a>(Downloader<'a>);

/// One shard's upload.
struct Upload {
    /// The object and the upload's id, as a request names them.
    target: String,
    /// Of each part that has been sent, its number and its ETag.
    parts: Mutex<Vec<(usize, String)>>,
}

impl Upload {
    fn begin(connection: &mut Connection<'_>, blocks: &[Block<'_>]) -> Result<Self> {
        let object = blocks[0].object_in(UPLOADED);
        let (_, body) = connection.send(&format!("POST /{object}?uploads"), "", &[])?;
        let page = std::io::read_to_string(body)?;
        let id = page.split_once("<UploadId>").and_then(|(_, rest)| rest.split_once('<'));
        let (id, _) = id.context("the upload has no id")?;
        Ok(Self { target: format!("/{object}?uploadId={id}"), parts: Mutex::default() })
    }

    fn send(
        &self,
        connection: &mut Connection<'_>,
        number: usize,
        blocks: &[Block<'_>],
    ) -> Result<()> {
        let bytes = blocks.iter().map(Block::bytes).collect::<Result<Vec<_>>>()?;
        let (head, _) =
            connection.send(&format!("PUT {}&partNumber={number}", self.target), "", &bytes)?;
        let tag = head.lines().find_map(|line| line.strip_prefix("ETag: "));
        self.parts.lock().push((number, tag.context("the part has no ETag")?.into()));
        Ok(())
    }

    fn complete(&self, connection: &mut Connection<'_>) -> Result<()> {
        let mut parts = self.parts.lock();
        parts.sort();
        let part = |(number, tag): &(usize, String)| {
            format!("<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>")
        };
        let list: String = parts.iter().map(part).collect();
        let (_, body) =
            connection.send(&format!("POST {}", self.target), "", &[list.as_bytes()])?;
        Ok(std::io::read_to_string(body).map(drop)?)
    }
}

impl<'a> Uploader<'a> {
    pub(super) fn new(device: &Device, job: &'a Job) -> Result<Self> {
        let mut downloader = Downloader::new(device, job)?;
        downloader.tune(Tuning { threads: 64, block: 16 << 20 });
        downloader.fetch_all(FOLDER)?;
        Ok(Self(downloader))
    }
}

impl Loader for Uploader<'_> {
    fn tune(&mut self, tuning: Tuning) {
        self.0.tune(tuning);
    }

    fn run(&mut self) -> Result<Option<f64>> {
        let Downloader { connections, shards, blocks_each, .. } = &mut self.0;
        let begun = Mutex::new(Vec::new());
        in_parallel(&mut connections[..shards.len()], shards.iter(), |connection, mut queue| {
            queue.try_for_each(|blocks| {
                let upload = Upload::begin(connection, blocks)?;
                begun.lock().push((upload, blocks));
                Ok(())
            })
        })?;
        let uploads = begun.into_inner();
        let parts = uploads.iter().flat_map(|(upload, blocks)| {
            (1..).zip(blocks.chunks(*blocks_each)).map(move |(number, part)| (upload, number, part))
        });
        in_parallel(&mut *connections, parts, |connection, mut queue| {
            queue.try_for_each(|(upload, number, part)| upload.send(connection, number, part))
        })?;
        in_parallel(&mut connections[..uploads.len()], uploads.iter(), |connection, mut queue| {
            queue.try_for_each(|(upload, _)| upload.complete(connection))
        })?;
        Ok(None)
    }

    /// It checks what the server gives back, which is then the next run's source.
    fn check(&mut self) -> Result<usize> {
        self.0.check()?;
        self.0.fetch_all(UPLOADED)?;
        let Downloader { connections, shards, .. } = &mut self.0;
        for blocks in shards.iter() {
            connections[0].send(&format!("DELETE /{}", blocks[0].object_in(UPLOADED)), "", &[])?;
        }
        self.0.check_without_erasing()
    }
}
