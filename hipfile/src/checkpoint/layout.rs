//! What a checkpoint's files are called.
//!
//! No two saves give a file the same name. So a record never names a file that another save writes,
//! and replacing the record changes all the files at once.

use std::hash::{BuildHasher, RandomState};

use super::new_file::{marker_for, unmarked};

const MANIFEST: &str = ".manifest.json";

/// A kind of checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Shards and their index. Each shard's name has its save's generation, which only grows.
    Index {
        /// Such as `model.safetensors.index.json`.
        record: String,
        /// Such as `model`, or `model.fp16`.
        stem: String,
        /// Such as `safetensors`.
        extension: String,
    },
    /// The files of PyTorch's distributed checkpoints and our manifest. Each name has a random part.
    Manifest,
}

/// Reads as `model-g7-00001-of-00004.safetensors`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shard {
    pub(crate) generation: u64,
    /// From 0, though the name counts from 1.
    pub(crate) index: usize,
    pub(crate) count: usize,
}

impl Layout {
    /// The shards that we save.
    pub(crate) fn model() -> Self {
        let record = "model.safetensors.index.json".into();
        Self::Index { record, stem: "model".into(), extension: "safetensors".into() }
    }

    /// The kind of checkpoint that a file with this name would be the record of.
    pub fn of_record(name: &str) -> Option<Self> {
        if name == MANIFEST {
            return Some(Self::Manifest);
        }
        let (whole, variant) = name.strip_suffix(".json")?.split_once(".index")?;
        let (stem, extension) = whole.rsplit_once('.')?;
        let stem = format!("{stem}{variant}");
        Some(Self::Index { record: name.into(), stem, extension: extension.into() })
    }

    /// The name of its record.
    pub fn record(&self) -> &str {
        match self {
            Self::Index { record, .. } => record,
            Self::Manifest => MANIFEST,
        }
    }

    pub(super) fn extension(&self) -> &str {
        match self {
            Self::Index { extension, .. } => extension,
            Self::Manifest => "safetensors",
        }
    }

    /// A name that no other save can have. A manifest's file keeps what it can of its `usual` name.
    pub(super) fn unique_name(&self, shard: Shard, usual: &str) -> String {
        match self {
            Self::Index { .. } => self.shard_name(shard),
            Self::Manifest => with_random_part(usual),
        }
    }

    pub(crate) fn shard_name(&self, Shard { generation, index, count }: Shard) -> String {
        let stem = if let Self::Index { stem, .. } = self { stem } else { "manifest" };
        format!("{stem}-g{generation}-{:05}-of-{count:05}.{}", index + 1, self.extension())
    }

    /// The shard that a file is, or is the marker of.
    pub(crate) fn shard_of(&self, name: &str) -> Option<Shard> {
        let name = unmarked(name);
        let (_, numbers) = name.rsplit_once("-g")?;
        let (generation, place) = numbers.split_once('.')?.0.split_once('-')?;
        let (number, count) = place.split_once("-of-")?;
        let shard = Shard {
            generation: generation.parse().ok()?,
            index: number.parse::<usize>().ok()?.checked_sub(1)?,
            count: count.parse().ok()?,
        };
        (self.shard_name(shard) == name).then_some(shard)
    }

    /// The highest generation that any of these files has.
    pub(crate) fn newest<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Option<u64> {
        names.into_iter().filter_map(|name| self.shard_of(name)).map(|it| it.generation).max()
    }

    /// The file that claims a generation. It is the marker of a shard that no checkpoint has.
    pub(super) fn claim(&self, generation: u64) -> String {
        marker_for(&self.shard_name(Shard { generation, index: 0, count: 0 }))
    }

    /// Whether only a transaction can have made this name. Such a file means nothing unless a record
    /// names it.
    pub fn is_generated(&self, name: &str) -> bool {
        let is_random = *self == Self::Manifest && without_random_part(unmarked(name)).is_some();
        is_random || self.shard_of(name).is_some()
    }

    /// Whether one of our own saves has made this name.
    pub fn is_ours(name: &str) -> bool {
        [Self::model(), Self::Manifest].iter().any(|layout| layout.is_generated(name))
    }

    /// Whether a reader could take this file for the checkpoint, or a part of it, with no record.
    pub fn is_other_form(&self, name: &str) -> bool {
        match self {
            Self::Index { stem, extension, .. } => name == format!("{stem}.{extension}"),
            Self::Manifest => {
                let is_pickled = name == ".metadata" || name.ends_with(".distcp");
                is_pickled || name == LONE_FILE || is_rank_file(name)
            }
        }
    }

    /// Whether readers refuse a folder that has both this file and a record that does not name it.
    pub(super) fn is_ambiguous_with(&self, name: &str) -> bool {
        *self != Self::Manifest && self.is_other_form(name)
    }
}

/// A distributed checkpoint of one file is an ordinary model.
pub(super) const LONE_FILE: &str = "model.safetensors";

/// The name that PyTorch's Hugging Face writer gives one of a rank's files. Both numbers count from 0.
pub(super) fn rank_file(rank: usize, index: usize, count: usize) -> String {
    format!("shard-{:05}-model-{:05}-of-{count:05}.safetensors", rank + 1, index + 1)
}

pub(super) fn is_rank_file(name: &str) -> bool {
    let numbers = name.strip_prefix("shard-").and_then(|rest| rest.strip_suffix(".safetensors"));
    let has_parts = |numbers: &str| numbers.contains("-model-") && numbers.contains("-of-");
    numbers.is_some_and(|numbers| has_parts(numbers) && !numbers.contains('.'))
}

/// 32 hexadecimal digits.
pub(super) fn random_id() -> String {
    // The keys of a `RandomState` survive a fork, so the process and the time are mixed in.
    let unique = (std::process::id(), std::time::SystemTime::now());
    let [high, low] = [(); 2].map(|()| RandomState::new().hash_one(unique));
    format!("{high:016x}{low:016x}")
}

pub(super) fn with_random_part(name: &str) -> String {
    let usual = without_random_part(name).unwrap_or_else(|| name.into());
    format!("{}.{}.safetensors", usual.trim_end_matches(".safetensors"), random_id())
}

/// The usual name of a file, if this one has a random part.
fn without_random_part(name: &str) -> Option<String> {
    let (stem, id) = name.strip_suffix(".safetensors")?.rsplit_once('.')?;
    let usual = format!("{stem}.safetensors");
    let is_id = id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    (is_id && (usual == LONE_FILE || is_rank_file(&usual))).then_some(usual)
}
