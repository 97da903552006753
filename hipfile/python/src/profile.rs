//! Lets the library ask `hipfile_rs._profile` for what AWS's own tools would use.

use hipfile::internals::profile::{AwsCredential, Profile};
use pyo3::prelude::*;

/// Runs `call` on any thread, and gives an exception as its message.
fn in_python<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    let called = Python::try_attach(|py| call(py).map_err(|exception| exception.to_string()));
    called.unwrap_or_else(|| Err("Python is shutting down".into()))
}

pub(crate) fn find() -> Result<Option<Profile>, String> {
    in_python(|py| {
        let found = py.import("hipfile_rs._profile")?.call_method0("find")?;
        if found.is_none() {
            return Ok(None);
        }
        let source = found.getattr("keys")?.unbind();
        let keys = move || {
            let (key_id, secret_key, token) = in_python(|py| source.call0(py)?.extract(py))?;
            Ok(AwsCredential { key_id, secret_key, token })
        };
        Ok(Some(Profile {
            region: found.getattr("region")?.extract()?,
            endpoint: found.getattr("endpoint")?.extract()?,
            ca_bundle: found.getattr("ca_bundle")?.extract()?,
            keys: Box::new(keys),
        }))
    })
}
