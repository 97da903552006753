//! Lists a checkpoint's files and tensors. It reads only their headers.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use hipfile::internals::{Catalog, Stored, Value};
use indicatif::HumanBytes;
use serde::Serialize;

use super::shown;

/// A value of the metadata is cut to this many characters, except in JSON.
const LONGEST_VALUE: usize = 100;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file, a model's folder or index, a distributed checkpoint, or a run for its newest step. It
    /// may be a URL
    path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct File {
    path: String,
    tensors: usize,
    /// Those of its tensors.
    bytes: u64,
    is_packed: bool,
}

#[derive(Serialize)]
struct Chunk {
    file: String,
    /// Of its first byte in that file, unless it is packed.
    file_offset: Option<u64>,
    /// Its first index on each axis.
    offsets: Vec<usize>,
    shape: Vec<usize>,
}

#[derive(Serialize)]
struct Tensor {
    name: String,
    /// It is "object" for a value that is pickled.
    dtype: String,
    shape: Vec<usize>,
    bytes: u64,
    has_checksums: bool,
    chunks: Vec<Chunk>,
}

impl Tensor {
    fn new(name: &str, value: &Value<'_>) -> Self {
        let infos = || value.chunks.iter().map(|(stored, _)| stored.info);
        let chunk = |(Stored { info, .. }, offsets): &(Stored<'_>, Vec<usize>)| Chunk {
            file: shown(info.path()),
            file_offset: (!info.is_packed()).then(|| info.offset()),
            offsets: offsets.clone(),
            shape: info.shape().into(),
        };
        Self {
            name: name.into(),
            dtype: if value.is_object { "object".into() } else { value.dtype.to_string() },
            shape: value.shape.clone(),
            bytes: infos().map(|info| info.bytes() as u64).sum(),
            has_checksums: infos().all(|info| info.has_checksums()),
            chunks: value.chunks.iter().map(chunk).collect(),
        }
    }
}

#[derive(Serialize)]
struct Report {
    path: String,
    bytes: u64,
    /// A distributed checkpoint has only PyTorch's and ours, which the tensors show.
    metadata: BTreeMap<String, String>,
    files: Vec<File>,
    tensors: Vec<Tensor>,
}

impl Report {
    fn new(path: &Path, catalog: &Catalog) -> hipfile::Result<Self> {
        let mut files = BTreeMap::<_, File>::new();
        for Stored { info, .. } in catalog.stored() {
            let new = || File {
                path: shown(info.path()),
                is_packed: info.is_packed(),
                ..File::default()
            };
            let file = files.entry(info.path()).or_insert_with(new);
            file.tensors += 1;
            file.bytes += info.bytes() as u64;
        }
        let (values, metadata) = match catalog.is_distributed {
            true => (catalog.values()?, BTreeMap::new()),
            false => {
                let values =
                    catalog.stored().map(|it| (it.info.name(), Value::whole(it))).collect();
                (values, catalog.models[0].metadata().clone())
            }
        };
        Ok(Self {
            path: shown(path),
            bytes: files.values().map(|file| file.bytes).sum(),
            metadata,
            files: files.into_values().collect(),
            tensors: values.iter().map(|(name, value)| Tensor::new(name, value)).collect(),
        })
    }
}

/// Names come from the file, so whatever a terminal would act on is escaped.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, files, tensors, .. } = self;
        let checked = tensors.iter().filter(|tensor| tensor.has_checksums).count();
        writeln!(f, "{path}: {}", HumanBytes(self.bytes))?;
        for (key, value) in &self.metadata {
            let start: String = value.chars().take(LONGEST_VALUE).collect();
            let more = if start.len() < value.len() { "..." } else { "" };
            writeln!(f, "  {} = {}{more}", key.escape_debug(), start.escape_debug())?;
        }
        writeln!(f, "\nFiles: {}", files.len())?;
        for File { path, bytes, is_packed, .. } in files {
            let form = if *is_packed { " (before packing)" } else { "" };
            writeln!(f, "{:>12}  {}{form}", HumanBytes(*bytes).to_string(), path.escape_debug())?;
        }
        writeln!(f, "\nTensors: {}, of which {checked} have checksums", tensors.len())?;
        for Tensor { name, dtype, shape, bytes, chunks, .. } in tensors {
            let (bytes, shape) = (HumanBytes(*bytes).to_string(), format!("{shape:?}"));
            write!(f, "{bytes:>12}  {dtype:<8} {shape:<20} {}", name.escape_debug())?;
            match chunks.len() {
                1 => writeln!(f)?,
                count => writeln!(f, " ({count} chunks)")?,
            }
        }
        Ok(())
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let report = super::read_newest(&args.path, |path, catalog| Report::new(&path, catalog))?;
    crate::print(&report, args.json)
}
