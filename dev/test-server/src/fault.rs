//! The ways in which the server can misbehave.

use std::ops::Range;
use std::time::Duration;

/// What goes wrong with one request. A fault that does not fit the request has no effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Answers with an S3 error, and does not do what was asked. As S3's errors do, the body echoes
    /// the `Authorization` header and the query.
    Status {
        /// The HTTP status.
        status: u16,
        /// S3's name for the error, such as `SlowDown`.
        code: &'static str,
    },
    /// Answers just so, and does not do what was asked.
    Answer {
        /// The HTTP status.
        status: u16,
        /// The names and values of the headers, apart from the length.
        headers: Vec<(&'static str, String)>,
        /// The body.
        body: String,
    },
    /// Sends white space for this long, before the XML of the answer.
    Blanks(Duration),
    /// Closes the connection after so many bytes of the body. With 0 it closes before the head, and
    /// does not do what was asked.
    CutAfter(usize),
    /// Goes silent for a time, and then carries on.
    StallAfter {
        /// The bytes of the body that come first. With 0 the stall is before the head, and before
        /// what was asked is done.
        bytes: usize,
        /// How long the silence lasts.
        time: Duration,
    },
    /// Sends the body slowly, in small steps.
    Trickle {
        /// The rate.
        bytes_per_second: u64,
    },
    /// Answers 200 with the whole object.
    IgnoreRange,
    /// Answers with an honest 206 for this other range.
    AnswerRange(Range<u64>),
    /// Claims `Content-Encoding: gzip`, and sends as many bytes as were asked for, each inverted.
    Gzip,
    /// Answers 307 with this `Location`, and does not do what was asked.
    Redirect(String),
    /// Serves the current version, whatever `If-Match` and `If-Unmodified-Since` say.
    IgnoreIfMatch,
    /// Sends `Last-Modified` and no `ETag`.
    NoETag,
    /// Sends neither `ETag` nor `Last-Modified`.
    NoValidators,
}
