//! The buckets, objects and unfinished uploads. An object never changes: a put replaces it, and an
//! answer that has begun keeps the version that it began with.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};

pub(crate) enum Content {
    Memory(Vec<u8>),
    File {
        file: File,
        len: u64,
    },
    /// The parts of an upload, left apart so that completing a large one takes no time.
    Parts(Vec<Vec<u8>>),
}

impl Content {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File { len, .. } => *len,
            Self::Parts(parts) => parts.iter().map(|part| part.len() as u64).sum(),
        }
    }

    pub(crate) fn read(&self, range: Range<u64>) -> io::Result<Cow<'_, [u8]>> {
        let start = range.start as usize;
        let len = (range.end - range.start) as usize;
        match self {
            Self::Memory(bytes) => Ok(Cow::Borrowed(&bytes[start..][..len])),
            Self::File { file, .. } => {
                let mut bytes = vec![0; len];
                file.read_exact_at(&mut bytes, range.start)?;
                Ok(Cow::Owned(bytes))
            }
            Self::Parts(parts) => {
                let mut bytes = Vec::with_capacity(len);
                let mut to_skip = start;
                for part in parts {
                    let rest = part.get(to_skip..).unwrap_or_default();
                    to_skip = to_skip.saturating_sub(part.len());
                    bytes.extend_from_slice(&rest[..rest.len().min(len - bytes.len())]);
                }
                Ok(Cow::Owned(bytes))
            }
        }
    }
}

pub(crate) struct Object {
    pub(crate) content: Content,
    pub(crate) etag: String,
    pub(crate) modified: DateTime<Utc>,
}

pub(crate) struct Part {
    pub(crate) bytes: Vec<u8>,
    pub(crate) etag: String,
}

/// An unfinished upload's parts, by their numbers.
pub(crate) type Upload = BTreeMap<u32, Part>;

#[derive(Default)]
pub(crate) struct Objects {
    buckets: BTreeSet<String>,
    by_path: BTreeMap<String, Arc<Object>>,
    uploads: HashMap<String, Upload>,
    last_id: u64,
}

impl Objects {
    pub(crate) fn create_bucket(&mut self, bucket: &str) {
        self.buckets.insert(bucket.to_owned());
    }

    pub(crate) fn has_bucket(&self, bucket: &str) -> bool {
        self.buckets.contains(bucket)
    }

    /// Stores an object, and returns its ETag.
    pub(crate) fn put(&mut self, path: &str, content: Content) -> String {
        let etag = self.new_etag();
        let mut modified = Utc::now().trunc_subsecs(0);
        // HTTP's dates count whole seconds, and a test replaces an object much sooner than that.
        if let Some(old) = self.by_path.get(path) {
            modified = modified.max(old.modified + TimeDelta::seconds(1));
        }
        let object = Object { content, etag: etag.clone(), modified };
        self.by_path.insert(path.to_owned(), Arc::new(object));
        etag
    }

    pub(crate) fn get(&self, path: &str) -> Option<Arc<Object>> {
        self.by_path.get(path).cloned()
    }

    pub(crate) fn delete(&mut self, path: &str) {
        self.by_path.remove(path);
    }

    /// The objects whose paths start with `prefix`, in order.
    pub(crate) fn under(&self, prefix: &str) -> impl Iterator<Item = (&str, &Object)> {
        let objects = self.by_path.iter().map(|(path, object)| (path.as_str(), &**object));
        objects.filter(move |(path, _)| path.starts_with(prefix))
    }

    /// Begins an upload, and returns its id.
    pub(crate) fn begin_upload(&mut self) -> String {
        let id = self.new_id();
        self.uploads.insert(id.clone(), Upload::new());
        id
    }

    pub(crate) fn upload(&mut self, id: &str) -> Option<&mut Upload> {
        self.uploads.get_mut(id)
    }

    pub(crate) fn end_upload(&mut self, id: &str) -> Option<Upload> {
        self.uploads.remove(id)
    }

    pub(crate) fn unfinished_uploads(&self) -> usize {
        self.uploads.len()
    }

    pub(crate) fn new_etag(&mut self) -> String {
        format!("\"{}\"", self.new_id())
    }

    fn new_id(&mut self) -> String {
        self.last_id += 1;
        format!("{:032x}", self.last_id)
    }
}
