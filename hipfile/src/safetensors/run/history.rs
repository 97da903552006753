//! A run's own file, which says what it has written. docs/formats.md specifies it.

use std::collections::BTreeMap;

use hipfile_core::base::{Use, error};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{Directory, MOST_ATTEMPTS};
use crate::{Draft, Result};

pub(super) const NAME: &str = ".run.json";

const VERSION: u64 = 1;

/// It has room for a million steps.
const MAX_BYTES: usize = 100_000_000;

#[derive(Debug, Default, Deserialize, Serialize)]
pub(super) struct History {
    version: u64,
    /// The id of each step's save, or `None` for one that has begun and is not known to have ended.
    #[serde(default)]
    pub(super) steps: BTreeMap<u64, Option<String>>,
    /// The id of each step's save that has failed a load.
    #[serde(default)]
    pub(super) damaged: BTreeMap<u64, String>,
}

impl History {
    /// One that is absent or damaged says nothing, so no step is then taken for the run's own.
    pub(super) fn read(directory: &dyn Directory) -> Result<Self> {
        let bytes = directory.read(NAME, MAX_BYTES)?.unwrap_or_default();
        let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
        let fields: serde_json::Value = serde_json::from_slice(text).unwrap_or_default();
        if let Some(version) = fields["version"].as_u64().filter(|version| *version != VERSION) {
            let reason = format!("{NAME} has version {version}, which needs a later hipfile");
            return Err(error::invalid("run", reason));
        }
        Ok(Self { version: VERSION, ..serde_json::from_value(fields).unwrap_or_default() })
    }

    /// Changes the stored one, durably. `change` runs again if a rival has changed it meanwhile.
    pub(super) fn update(directory: &dyn Directory, change: impl Fn(&mut Self)) -> Result<()> {
        let _lock = directory.lock(Use::Exclusive)?;
        let mut content = || {
            let mut history = Self::read(directory)?;
            change(&mut history);
            Ok(format!("{:#}\n", serde_json::json!(history)).into_bytes())
        };
        for _ in 0..MOST_ATTEMPTS {
            if directory.replace(NAME, &Draft::builder(), &mut content)? {
                return Ok(());
            }
        }
        Err(error::invalid(
            "run",
            format!("{NAME} keeps changing; another process is saving there"),
        ))
    }
}
