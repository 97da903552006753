//! What a user can set for a device, in code or in the environment.

use std::sync::Arc;

use crate::backend::{DirectMode, DirectSettings, Lending, LentSettings};
use crate::base::error::{self, Result};
use crate::base::{Runtime, memory_limit, thread};
use crate::device::host::Limits;
use crate::device::{self, Driver, Quirks};
use crate::pool::{DEFAULT_PINNED_LIMIT, MIN_PINNED_LIMIT, MOST_DEPTH};
use crate::store::CachePolicy;

/// Past this, threads only cost memory.
pub const MAX_WORKERS: usize = 256;

/// The default bound on lent bytes, where the process has plenty of memory.
const DEFAULT_LENT_LIMIT: u64 = 4 << 30;

/// Lent pages cannot be reclaimed, so by default they are at most this share of its memory.
const LENT_SHARE: u64 = 8;

/// The settings of one engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// The runtime to use, or `None` for whichever has a GPU.
    pub runtime: Option<Runtime>,
    /// The device's index in that runtime.
    pub index: usize,
    /// The most disk workers to use at once, or `None` to follow the CPUs and the storage.
    pub workers: Option<usize>,
    /// The most pinned memory that the engine may hold, in bytes.
    pub pinned_limit: usize,
    /// When to use the direct path.
    pub direct: DirectMode,
    /// Try the direct path on file systems that are not known to support it.
    pub any_file_system: bool,
    /// The most bytes in one direct call, before rounding up to whole blocks.
    pub largest_direct_call: usize,
    /// When to lend the page cache.
    pub lending: Lending,
    /// The most bytes that are lent at once, or `None` to follow the process's memory.
    pub lent_limit: Option<usize>,
    /// The cache policy that replaces `Auto`.
    pub cache: CachePolicy,
    /// Keep counters.
    pub stats: bool,
    /// Which of a GPU driver's limits the host device imitates.
    pub host_limits: Limits,
    /// Order streams with host callbacks even where the runtime has stream memory operations.
    pub force_callbacks: bool,
    /// Use cuFile for the direct path, whatever the runtime and the kernel have.
    pub force_cufile: bool,
    /// Lend by default, whatever the runtime.
    pub lends_on_any_runtime: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            runtime: None,
            index: 0,
            workers: None,
            pinned_limit: DEFAULT_PINNED_LIMIT,
            direct: DirectMode::Auto,
            any_file_system: false,
            // Longer calls would keep an urgent request waiting.
            largest_direct_call: 16 << 20,
            lending: Lending::Auto,
            lent_limit: None,
            cache: CachePolicy::Auto,
            stats: true,
            host_limits: Limits::NONE,
            force_callbacks: false,
            force_cufile: false,
            lends_on_any_runtime: false,
        }
    }
}

impl Config {
    /// The defaults, as the environment changes them.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| {
            std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
        })
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        fn read<T>(
            lookup: impl Fn(&str) -> Option<String>,
            name: &'static str,
            expected: &str,
            parse: impl Fn(&str) -> Option<T>,
        ) -> Result<Option<T>> {
            let Some(value) = lookup(name).filter(|value| !value.trim().is_empty()) else {
                return Ok(None);
            };
            let refuse = || error::invalid(name, format!("{value:?} is not {expected}"));
            parse(&value.trim().to_ascii_lowercase()).map(Some).ok_or_else(refuse)
        }
        let boolean = |name| {
            read(&lookup, name, "true, false, 1, 0, on, off, yes or no", |value| match value {
                "true" | "1" | "on" | "yes" => Some(true),
                "false" | "0" | "off" | "no" => Some(false),
                _ => None,
            })
        };
        let direct =
            match (boolean("HIPFILE_FORCE_COMPAT_MODE")?, boolean("HIPFILE_ALLOW_COMPAT_MODE")?) {
                (Some(true), Some(false)) => {
                    let reason =
                        "it is true and HIPFILE_ALLOW_COMPAT_MODE is false, which leaves no path";
                    return Err(error::invalid("HIPFILE_FORCE_COMPAT_MODE", reason));
                }
                (Some(true), _) => DirectMode::Off,
                (_, Some(false)) => DirectMode::Strict,
                _ => DirectMode::Auto,
            };
        let runtime =
            |value: &str| Runtime::ALL.into_iter().find(|runtime| runtime.to_string() == value);
        let level = |value: &str| value.parse::<u32>().ok();
        let workers =
            |value: &str| value.parse().ok().filter(|count| (1..=MAX_WORKERS).contains(count));
        let workers_expected = format!("a whole number from 1 to {MAX_WORKERS}");
        let limit = |value: &str| parse_size(value).filter(|bytes| *bytes >= MIN_PINNED_LIMIT);
        let limit_expected = "a size of 8 MiB or more, such as 64M, 64MiB or 0.5 GB";
        let lending = |value: &str| match value {
            "auto" => Some(Lending::Auto),
            "off" => Some(Lending::Off),
            "always" => Some(Lending::Always),
            _ => None,
        };
        let cache = |value: &str| value.parse().ok();
        Ok(Self {
            runtime: read(&lookup, "HIPFILE_RUNTIME", "hip, cuda or host", runtime)?,
            workers: read(&lookup, "HIPFILE_WORKERS", &workers_expected, workers)?,
            pinned_limit: read(&lookup, "HIPFILE_PINNED_LIMIT", limit_expected, limit)?
                .unwrap_or(DEFAULT_PINNED_LIMIT),
            direct,
            any_file_system: boolean("HIPFILE_UNSUPPORTED_FILE_SYSTEMS")? == Some(true),
            lending: read(&lookup, "HIPFILE_LENDING", "auto, off or always", lending)?
                .unwrap_or_default(),
            lent_limit: read(&lookup, "HIPFILE_LENT_LIMIT", "a size, such as 2G", parse_size)?,
            cache: read(&lookup, "HIPFILE_CACHE", "auto, use, bypass or noreuse", cache)?
                .unwrap_or_default(),
            stats: read(&lookup, "HIPFILE_STATS_LEVEL", "a whole number", level)? != Some(0),
            ..Self::default()
        })
    }

    /// Refuses settings that are out of range.
    pub fn validate(&self) -> Result<()> {
        if self.workers.is_some_and(|workers| !(1..=MAX_WORKERS).contains(&workers)) {
            return Err(error::invalid("workers", format!("it must be from 1 to {MAX_WORKERS}")));
        }
        if self.pinned_limit < MIN_PINNED_LIMIT {
            let reason = format!("{} bytes is under the minimum of 8 MiB", self.pinned_limit);
            return Err(error::invalid("pinned_limit", reason));
        }
        Ok(())
    }

    /// The most disk workers that the device uses at once.
    pub fn worker_count(&self) -> usize {
        self.workers.unwrap_or(MOST_DEPTH)
    }

    /// The most bytes of the page cache that are lent at once.
    pub fn most_lent_bytes(&self) -> usize {
        let default = || DEFAULT_LENT_LIMIT.min(memory_limit::bytes() / LENT_SHARE) as usize;
        self.lent_limit.unwrap_or_else(default)
    }

    /// Opens the device that the settings name, unless one of them is out of range.
    pub fn open_driver(&self) -> Result<Arc<dyn Driver>> {
        self.validate()?;
        device::open(self.runtime, self.index, self.host_limits)
    }

    pub(super) fn lent_settings(&self, quirks: Quirks) -> LentSettings {
        let is_proven = self.runtime == Some(Runtime::Cuda) && !quirks.pins_hold_no_pages;
        LentSettings {
            lending: self.lending,
            limit: self.most_lent_bytes(),
            direct_mode: self.direct,
            is_proven: is_proven || self.lends_on_any_runtime,
        }
    }

    pub(super) fn direct_settings(&self) -> DirectSettings {
        DirectSettings {
            mode: self.direct,
            any_file_system: self.any_file_system,
            largest_call: self.largest_direct_call,
            force_cufile: self.force_cufile,
            workers: self.workers.unwrap_or_else(thread::default_workers),
        }
    }
}

/// Takes `64m`, `64mi` and `64mib` as powers of 1024, and `64mb` as powers of 1000.
fn parse_size(lowercase: &str) -> Option<usize> {
    let units = parse_size::Config::new();
    let units = if lowercase.ends_with('b') { units.with_decimal() } else { units.with_binary() };
    units.parse_size(lowercase).ok()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> Result<Config> {
        Config::from_variables(|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).into())
        })
    }

    #[test]
    fn booleans_are_taken_as_people_type_them() {
        for yes in ["true", "1", "ON", " Yes\r"] {
            assert_eq!(
                with(&[("HIPFILE_FORCE_COMPAT_MODE", yes)]).unwrap().direct,
                DirectMode::Off
            );
            assert!(with(&[("HIPFILE_UNSUPPORTED_FILE_SYSTEMS", yes)]).unwrap().any_file_system);
        }
        for no in ["FALSE", "0", "off", "no"] {
            assert_eq!(
                with(&[("HIPFILE_ALLOW_COMPAT_MODE", no)]).unwrap().direct,
                DirectMode::Strict
            );
        }
        assert_eq!(with(&[("HIPFILE_ALLOW_COMPAT_MODE", "")]).unwrap(), Config::default());
        assert_eq!(with(&[("HIPFILE_RUNTIME", "CUDA")]).unwrap().runtime, Some(Runtime::Cuda));
        assert!(!with(&[("HIPFILE_STATS_LEVEL", "0")]).unwrap().stats);
        assert_eq!(with(&[("HIPFILE_LENDING", "Always")]).unwrap().lending, Lending::Always);
        assert_eq!(with(&[("HIPFILE_CACHE", "Bypass ")]).unwrap().cache, CachePolicy::Bypass);
    }

    #[test]
    fn a_gpu_that_pins_nothing_is_not_lent_to_by_default() {
        let config = Config { runtime: Some(Runtime::Cuda), ..Config::default() };
        assert!(config.lent_settings(Quirks::default()).is_proven);
        let quirks = Quirks { pins_hold_no_pages: true, ..Quirks::default() };
        assert!(!config.lent_settings(quirks).is_proven);
    }

    #[test]
    fn sizes_are_taken_as_people_type_them() {
        let limit = |text| with(&[("HIPFILE_PINNED_LIMIT", text)]).map(|found| found.pinned_limit);
        for text in ["64M", "64MiB", "64Mi", " 64 m\r", "65536k", "0.0625G", "67108864"] {
            assert_eq!(limit(text).unwrap(), 64 << 20, "{text}");
        }
        assert_eq!(limit("0.5 GB").unwrap(), 500_000_000);
        for text in ["64", "-64M", "64 furlongs", "1e30"] {
            assert!(
                limit(text).unwrap_err().to_string().contains("HIPFILE_PINNED_LIMIT"),
                "{text}"
            );
        }
        for text in ["0", "257", "-1", "1.5"] {
            assert!(with(&[("HIPFILE_WORKERS", text)]).is_err(), "{text}");
        }
    }

    #[test]
    fn a_bad_value_is_an_error_that_names_its_variable() {
        for name in [
            "RUNTIME",
            "ALLOW_COMPAT_MODE",
            "FORCE_COMPAT_MODE",
            "UNSUPPORTED_FILE_SYSTEMS",
            "STATS_LEVEL",
            "WORKERS",
            "PINNED_LIMIT",
            "LENDING",
            "LENT_LIMIT",
            "CACHE",
        ] {
            let name = format!("HIPFILE_{name}");
            let message = with(&[(&name, "maybe")]).unwrap_err().to_string();
            assert!(message.contains(&name) && message.contains("maybe"), "{message}");
        }
        assert!(
            with(&[("HIPFILE_FORCE_COMPAT_MODE", "1"), ("HIPFILE_ALLOW_COMPAT_MODE", "0")])
                .is_err()
        );
    }
}
