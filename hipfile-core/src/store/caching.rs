//! The words for a transfer's use of the page cache: what was asked for, and what was decided.

use std::fmt;

/// Whether transfers use the kernel's page cache.
///
/// The bytes are the same either way. The unaligned edges of a write, or of a lone read, always use
/// the cache, and so does everything on a file system that refuses `O_DIRECT`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CachePolicy {
    /// Whatever is fastest over the file's life. Cached data is read from the cache, and small
    /// transfers go through it. A model or a whole file that is read, and a model that is saved, is
    /// left there if it fits. Other large transfers go around it. [`Caching`] lists the cases.
    #[default]
    Auto,
    /// Everything goes through the cache, and stays there.
    Use,
    /// Everything that can go around the cache does, even if the cache has it.
    Bypass,
    /// The bytes are not expected to be read again. Cached data is read from the cache, and other
    /// ranges of 64 KiB or more go around it.
    NoReuse,
}

impl CachePolicy {
    /// The policy in effect on a device with this setting, which replaces only `Auto`.
    #[inline]
    pub(crate) fn under(self, setting: Self) -> Self {
        match (self, setting) {
            (_, Self::Auto) | (Self::Use | Self::Bypass, _) => self,
            (Self::Auto | Self::NoReuse, _) => setting,
        }
    }

    /// Whether a read takes cached data from the cache, and may take the rest from the disk.
    #[inline]
    pub(crate) fn is_adaptive(self) -> bool {
        matches!(self, Self::Auto | Self::NoReuse)
    }
}

/// Takes `auto`, `use`, `bypass` and `noreuse`.
impl std::str::FromStr for CachePolicy {
    type Err = crate::base::error::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "use" => Ok(Self::Use),
            "bypass" => Ok(Self::Bypass),
            "noreuse" => Ok(Self::NoReuse),
            _ => {
                let reason = format!("{name:?} is not auto, use, bypass or noreuse");
                Err(crate::base::error::invalid("cache policy", reason))
            }
        }
    }
}

macro_rules! cases {
    (through: { $($through:ident: $through_text:literal,)* }
     around: { $($around:ident: $around_text:literal,)* }) => {
        /// Why a transfer goes through the page cache, or around it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Caching {
            $(#[doc = concat!("Through it, because ", $through_text, ".")] $through,)*
            $(#[doc = concat!("Around it, because ", $around_text, ".")] $around,)*
        }

        impl Caching {
            /// Whether the bytes go through the cache, and so are there afterwards.
            #[inline]
            pub fn uses_cache(self) -> bool {
                matches!(self, $(Self::$through)|*)
            }
        }

        impl fmt::Display for Caching {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$through => concat!("used, because ", $through_text),)*
                    $(Self::$around => concat!("bypassed, because ", $around_text),)*
                })
            }
        }
    };
}

cases! {
    through: {
        Cached: "the data is there already",
        Fits: "a model or a whole file is likely to be read again, and this one fits in memory",
        Small: "the transfer is small",
        UseRequested: "the cache policy asks for it",
        NoDirectDescriptor: "the file cannot be opened with O_DIRECT",
        Unknown: "the kernel will not say whether the data is there",
    }
    around: {
        TooLarge: "the model or the file would take over half of the available memory",
        FastStorage: "the storage is faster than the CPUs can fill the cache",
        Fuse: "a FUSE mount fills the cache at a fraction of its rate, and may empty it at each open",
        Partial: "the read is of neither a model nor a whole file",
        LargeWrite: "the write is large, and not a model's",
        NoReuse: "the bytes are not expected to be read again",
        BypassRequested: "the cache policy asks for that",
        OpenedDirect: "the file was opened with O_DIRECT",
        DirectPath: "the direct path carries the bytes",
    }
}

#[test]
fn a_devices_setting_yields_to_a_policy_that_names_one_way() {
    use CachePolicy::{Auto, Bypass, NoReuse, Use};
    let under = |setting| [Auto, NoReuse, Use, Bypass].map(|policy| policy.under(setting));
    assert_eq!(under(Auto), [Auto, NoReuse, Use, Bypass]);
    assert_eq!(under(NoReuse), [NoReuse, NoReuse, Use, Bypass]);
    assert_eq!(under(Use), [Use, Use, Use, Bypass]);
    assert_eq!(under(Bypass), [Bypass, Bypass, Use, Bypass]);
}
