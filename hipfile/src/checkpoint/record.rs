//! The file that commits a checkpoint by naming its other files. Only this module knows its fields.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use hipfile_core::base::{error, heap};
use serde_json::{Map, Value, json};

use super::layout::random_id;
use super::{Directory, Layout, Names};
use crate::{Error, Result};

/// Readers take no larger index.
const MAX_BYTES: usize = 100_000_000;

const MANIFEST_VERSION: u64 = 1;

/// Each further attempt means that another process has committed in between.
pub(crate) const MOST_ATTEMPTS: usize = 20;

/// When each file that is no longer a part of the checkpoint may be deleted, in seconds since 1970.
pub(super) type Expiries = BTreeMap<String, u64>;

/// An index or a manifest. It keeps the fields that it does not know.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    fields: Map<String, Value>,
    /// The field that has the files' names, as its elements or as its values.
    list: &'static str,
    /// Its bytes, if it has been read and not changed. A copy is then exact.
    original: Option<Vec<u8>>,
}

impl Record {
    fn new<const N: usize>(list: &'static str, fields: [(&str, Value); N]) -> Self {
        let fields = fields.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Self { fields, list, original: None }
    }

    /// An index that gives each tensor's shard. Its tensors have `total_size` bytes.
    pub(crate) fn index(weight_map: &BTreeMap<String, String>, total_size: u64) -> Self {
        let metadata = json!({"total_size": total_size});
        Self::new("weight_map", [("metadata", metadata), ("weight_map", json!(weight_map))])
    }

    pub(super) fn manifest(files: &[String]) -> Self {
        let version = ("version", json!(MANIFEST_VERSION));
        Self::new("files", [version, ("save", json!(random_id())), ("files", json!(files))])
    }

    /// The directory's record, if it has one. A damaged one is an [`Error::Invalid`].
    pub fn read(directory: &dyn Directory, layout: &Layout) -> Result<Option<Self>> {
        let bytes = directory.read(layout.record(), MAX_BYTES + 1)?;
        bytes.map(|bytes| Self::parse(bytes, layout)).transpose()
    }

    /// The same, except that a damaged one counts as none.
    pub fn read_sound(directory: &dyn Directory, layout: &Layout) -> Result<Option<Self>> {
        match Self::read(directory, layout) {
            Err(Error::Invalid { is_file_content: true, .. }) => Ok(None),
            other => other,
        }
    }

    fn parse(bytes: Vec<u8>, layout: &Layout) -> Result<Self> {
        /// Two bytes of a list become a value of 32, in a vector that grows by doubling.
        const MEMORY_PER_BYTE: usize = 32;
        let refuse = |reason: &dyn Display| {
            error::corrupt("checkpoint", format!("{} {reason}", layout.record()))
        };
        if bytes.len() > MAX_BYTES {
            return Err(refuse(&"is past the limit of 100 MB"));
        }
        heap::check_room(bytes.len() * MEMORY_PER_BYTE, "parse the file's JSON")?;
        let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
        let parsed = serde_json::from_slice(text);
        let fields = parsed.map_err(|cause| refuse(&format_args!("is damaged: {cause}")))?;
        let is_manifest = *layout == Layout::Manifest;
        let list = if is_manifest { "files" } else { "weight_map" };
        let record = Self { fields, list, original: Some(bytes) };

        let version = record.fields.get("version").filter(|_| is_manifest);
        if let Some(version) = version.filter(|version| **version != MANIFEST_VERSION) {
            // This is no damage, so no save may take it for a record that names nothing.
            let reason =
                format!("{} has version {version}, which needs a later hipfile", layout.record());
            return Err(error::invalid("checkpoint", reason));
        }
        if !record.entries().is_some_and(|entries| entries.into_iter().all(Value::is_string)) {
            return Err(refuse(&"is damaged: it has no list of files"));
        }
        match record.foreign_file().filter(|_| is_manifest) {
            Some(name) => Err(refuse(&format_args!("names {name:?}, which is outside it"))),
            None => Ok(record),
        }
    }

    fn entries(&self) -> Option<Vec<&Value>> {
        match self.fields.get(self.list)? {
            Value::Array(names) => Some(names.iter().collect()),
            Value::Object(by_tensor) => Some(by_tensor.values().collect()),
            _ => None,
        }
    }

    /// The names of the checkpoint's other files.
    pub fn files(&self) -> Names {
        let names = self.entries().into_iter().flatten().filter_map(Value::as_str);
        names.map(String::from).collect()
    }

    /// A file that it names, and that is not right beside it.
    pub fn foreign_file(&self) -> Option<String> {
        self.files()
            .into_iter()
            .find(|name| matches!(&**name, "" | "." | "..") || name.contains('/'))
    }

    /// Tells a manifest's save from any other. Early manifests have only their files' random names.
    pub(crate) fn save_id(&self) -> Option<String> {
        let id = self.fields.get("save").and_then(Value::as_str).map(String::from);
        id.or_else(|| self.files().pop_first())
    }

    /// Gives the files the names that they have in `new_names`.
    pub fn rename(&mut self, new_names: &BTreeMap<String, String>) {
        let entries: Vec<&mut Value> = match self.fields.get_mut(self.list) {
            Some(Value::Array(names)) => names.iter_mut().collect(),
            Some(Value::Object(by_tensor)) => by_tensor.values_mut().collect(),
            _ => Vec::new(),
        };
        for entry in entries {
            let new = entry.as_str().and_then(|old| new_names.get(old));
            if let Some(new) = new.filter(|new| *entry != **new) {
                *entry = json!(new);
                self.original = None;
            }
        }
    }

    /// Whether it says what `other` does, apart from the files that earlier saves have left.
    #[cfg(feature = "__internals")]
    pub fn is_same_checkpoint(&self, other: &Self) -> bool {
        let own = |record: &Self| {
            let mut fields = record.fields.clone();
            fields.remove("expires");
            fields
        };
        own(self) == own(other)
    }

    /// The files that earlier checkpoints and failed saves have left.
    pub fn expiries(&self) -> Expiries {
        let entries = self.fields.get("expires").and_then(Value::as_object).into_iter().flatten();
        entries.filter_map(|(name, time)| Some((name.clone(), time.as_u64()?))).collect()
    }

    pub(super) fn set_expiries(&mut self, expiries: &Expiries) {
        if *expiries != self.expiries() {
            self.fields.insert("expires".into(), json!(expiries));
            self.fields.retain(|name, _| name != "expires" || !expiries.is_empty());
            self.original = None;
        }
    }

    /// Its bytes, unless readers would refuse them.
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let encode = || format!("{:#}\n", json!(self.fields)).into_bytes();
        let bytes = self.original.clone().unwrap_or_else(encode);
        if bytes.len() > MAX_BYTES {
            let reason = format!("its index has {} bytes, past the limit of 100 MB", bytes.len());
            return Err(error::invalid("checkpoint", reason));
        }
        Ok(bytes)
    }

    /// Has `open` open the files of one save, and starts again if another is committed meanwhile.
    /// Gives `None` if there is no record.
    pub fn open_files<T>(
        directory: &dyn Directory,
        layout: &Layout,
        open: impl Fn(&[PathBuf]) -> Result<T>,
    ) -> Result<Option<(Self, T)>> {
        let mut latest = Self::read(directory, layout)?;
        for _ in 0..MOST_ATTEMPTS {
            let Some(record) = latest else { return Ok(None) };
            let files = record.files();
            let paths: Result<Vec<_>> = files.iter().map(|name| directory.path_of(name)).collect();
            let opened = paths.and_then(|paths| open(&paths));
            let present = if opened.is_err() { directory.names()? } else { files.clone() };
            latest = Self::read(directory, layout)?;
            if latest.as_ref() != Some(&record) {
                continue;
            }
            if let Some(lost) = files.difference(&present).next() {
                let reason = format!("it is not whole: a file is missing, {lost:?}");
                return Err(error::corrupt("checkpoint", reason));
            }
            return Ok(Some((record, opened?)));
        }
        Err(error::invalid("checkpoint", "it is replaced each time that it is opened"))
    }
}
