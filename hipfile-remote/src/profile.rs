//! AWS's profiles and single sign-on, which a front end may have a library for. The Python package has
//! botocore.
//!
//! A profile is only looked for where the variables give no keys.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{Arc, OnceLock};
use std::{env, fmt};

use hipfile_core::base::error::{self, Result};
pub use object_store::aws::AwsCredential;
use parking_lot::Mutex;

/// Gives a profile's present keys, or the reason why it cannot. It may block while it renews them.
pub type KeySource = Box<dyn Fn() -> Result<AwsCredential, String> + Send + Sync>;

/// Gives the profile that the variables choose, if it has keys, or the reason why it is unusable.
pub type Finder = fn() -> Result<Option<Profile>, String>;

/// What AWS's own tools would use.
pub struct Profile {
    /// The bucket's likeliest region.
    pub region: Option<String>,
    /// Of a store that is not AWS's.
    pub endpoint: Option<String>,
    /// A file of certificate authorities.
    pub ca_bundle: Option<String>,
    /// Its keys.
    pub keys: KeySource,
}

static FINDER: OnceLock<Finder> = OnceLock::new();

/// Has `finder` look for profiles from now on. Only the first call counts.
pub fn set_finder(finder: Finder) {
    FINDER.get_or_init(|| finder);
}

/// The profile for the variables as they are now. It is looked for again once they have changed.
pub(crate) fn current() -> Result<Option<Arc<Profile>>> {
    struct Found {
        variables: Vec<(OsString, OsString)>,
        profile: Option<Arc<Profile>>,
    }
    static LAST: Mutex<Option<Found>> = Mutex::new(None);

    let Some(finder) = FINDER.get() else { return Ok(None) };
    let is_of_aws = |(name, _): &(OsString, _)| name.as_encoded_bytes().starts_with(b"AWS_");
    let variables: Vec<_> = env::vars_os().filter(is_of_aws).collect();
    if let Some(found) = LAST.lock().as_ref().filter(|found| found.variables == variables) {
        return Ok(found.profile.clone());
    }
    // The finder may wait for an interpreter's lock, whose holder may be calling us.
    let profile = finder().map_err(|reason| error::invalid("AWS profile", reason))?.map(Arc::new);
    let earlier = LAST.lock().replace(Found { variables, profile: profile.clone() });
    drop(earlier);
    Ok(profile)
}

impl Profile {
    /// Adds its settings to the variables', which take precedence.
    pub(crate) fn complete(&self, options: &mut BTreeMap<String, String>) {
        for (word, name, value) in [
            ("region", "aws_region", &self.region),
            ("aws_endpoint_url", "aws_endpoint_url", &self.endpoint),
            ("ca_bundle", "aws_ca_bundle", &self.ca_bundle),
        ] {
            if let Some(value) = value
                && !options.keys().any(|known| known.ends_with(word))
            {
                options.insert(name.into(), value.clone());
            }
        }
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile").field("region", &self.region).finish_non_exhaustive()
    }
}
