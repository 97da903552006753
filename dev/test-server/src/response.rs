//! An answer, before it is sent.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use crate::objects::Object;
use crate::{Request, xml};

pub(crate) enum Body {
    Text(String),
    Object {
        object: Arc<Object>,
        range: Range<u64>,
    },
    /// An object's bytes, each inverted, as a stand-in for a compressed body.
    Inverted {
        object: Arc<Object>,
        range: Range<u64>,
    },
}

impl Body {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Text(text) => text.len() as u64,
            Self::Object { range, .. } | Self::Inverted { range, .. } => range.end - range.start,
        }
    }
}

pub(crate) struct Response {
    status: u16,
    headers: String,
    pub(crate) body: Body,
}

impl Response {
    pub(crate) fn new(status: u16, body: Body) -> Self {
        Self { status, headers: String::new(), body }
    }

    pub(crate) fn empty(status: u16) -> Self {
        Self::new(status, Body::Text(String::new()))
    }

    pub(crate) fn xml(status: u16, root: &str, markup: &str) -> Self {
        let root = xml::element(root, markup);
        let text = format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{root}");
        Self::new(status, Body::Text(text)).header("Content-Type", "application/xml")
    }

    /// An S3 error. It echoes the request's secrets, so that a test can see a client pass them on.
    pub(crate) fn error(status: u16, code: &str, request: &Request) -> Self {
        let fields = xml::fields(&[
            ("Code", code),
            ("Message", "The request was refused."),
            ("Resource", &request.path),
            ("Authorization", request.header("authorization").unwrap_or_default()),
            ("Query", &request.query),
        ]);
        Self::xml(status, "Error", &fields)
    }

    pub(crate) fn header(mut self, name: &str, value: impl Display) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    pub(crate) fn head(&self) -> String {
        let Self { status, headers, body } = self;
        let reason = if *status < 300 { "OK" } else { "Not OK" };
        format!("HTTP/1.1 {status} {reason}\r\n{headers}Content-Length: {}\r\n\r\n", body.len())
    }
}
