//! What a check has asked of a server, and what to do about each thing that failed.

use std::fmt;
use std::io::ErrorKind;

use hipfile::{Error, Result};
use serde::Serialize;

use super::Why;

/// The things that a server may allow or refuse one by one.
#[derive(Clone, Copy)]
pub(super) enum Action {
    Open,
    List,
    Upload,
    Remove,
}

impl Action {
    fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::List => "list",
            Self::Upload => "upload",
            Self::Remove => "remove",
        }
    }

    fn remedy(self, error: &Error) -> Option<&'static str> {
        Some(match (self, error.kind()) {
            (Self::Remove, _) => "delete the temporary object with keys that may do so",
            (Self::Open, ErrorKind::NotFound) => {
                "check the bucket, the key and the endpoint; end a new prefix with a slash"
            }
            (_, ErrorKind::NotFound) => "check the bucket's name and the endpoint",
            (Self::Upload, ErrorKind::PermissionDenied) => {
                "check the keys, and that they may write here; to check only reading, name an object"
            }
            (_, ErrorKind::PermissionDenied) => {
                "check the keys, the region and the clock, and that a signed URL has not expired"
            }
            (_, ErrorKind::ConnectionRefused | ErrorKind::TimedOut) => {
                "check the endpoint, the proxy variables and the network"
            }
            (Self::List, ErrorKind::Unsupported) => "name an object",
            _ => return None,
        })
    }
}

#[derive(Serialize)]
struct Step {
    action: &'static str,
    error: Option<String>,
    /// That of the server's refusal.
    status: Option<u16>,
    remedy: Option<&'static str>,
}

#[derive(Default, Serialize)]
pub(super) struct Steps(Vec<Step>);

impl Steps {
    /// Notes how an action went, and passes its result on.
    pub(super) fn note<T>(&mut self, action: Action, result: Result<T>) -> Result<T> {
        let error = result.as_ref().err();
        let status = match error.map(Error::root_cause) {
            Some(Error::Remote { status, .. }) => *status,
            _ => None,
        };
        self.0.push(Step {
            action: action.name(),
            error: error.map(Error::to_string),
            status,
            remedy: error.and_then(|error| action.remedy(error)),
        });
        result
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn obstacles(&self) -> impl Iterator<Item = Why> {
        self.0.iter().filter_map(|Step { action, remedy, .. }| {
            Some(Why { reason: format!("the attempt to {action} has failed"), remedy: (*remedy)? })
        })
    }

    pub(super) fn first_error(&self) -> Option<String> {
        self.0.iter().find_map(|step| step.error.clone())
    }
}

impl fmt::Display for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Step { action, error, .. } in &self.0 {
            match error {
                Some(error) => writeln!(f, "{action:<12} failed: {error}")?,
                None => writeln!(f, "{action:<12} works")?,
            }
        }
        Ok(())
    }
}
