//! Reads a request from a connection.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use percent_encoding::percent_decode_str;

/// No client of S3 sends nearly so many.
const MAX_HEADERS: usize = 100;

/// A request as it arrived, without its body.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its place in the order of arrival, from 0.
    pub number: usize,
    /// Such as `GET`.
    pub method: String,
    /// Decoded, and with no leading slash: `bucket/key`.
    pub path: String,
    /// As it was sent, without the question mark.
    pub query: String,
    /// What a `Range` header asks for. An open end is `u64::MAX`. A suffix (`bytes=-8`) gives
    /// `None` here, though it is served.
    pub range: Option<Range<u64>>,
    headers: Vec<(String, String)>,
}

impl Request {
    /// A header's value. The case of `name` does not matter.
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value)
    }

    /// A parameter of the query, decoded. One that has no value gives the empty string.
    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs =
            self.query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        let (_, value) = pairs.find(|(key, _)| *key == name)?;
        Some(decode(&value.replace('+', " ")))
    }

    /// How many of the object's last bytes a `Range` header asks for.
    pub(crate) fn suffix(&self) -> Option<u64> {
        self.header("range")?.strip_prefix("bytes=-")?.parse().ok()
    }

    pub(crate) fn read_head(reader: &mut impl BufRead) -> io::Result<Self> {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            if reader.read_until(b'\n', &mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        parsed.parse(&head).map_err(io::Error::other)?;
        let target = without_origin(parsed.path.unwrap_or_default());
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let headers = parsed.headers.iter().map(|header| {
            (header.name.to_owned(), String::from_utf8_lossy(header.value).into_owned())
        });
        let mut request = Self {
            number: 0,
            method: parsed.method.unwrap_or_default().to_owned(),
            path: decode(path.strip_prefix('/').unwrap_or(path)),
            query: query.to_owned(),
            range: None,
            headers: headers.collect(),
        };
        request.range = request.header("range").and_then(parse_range);
        Ok(request)
    }

    pub(crate) fn read_body(&self, reader: &mut impl BufRead) -> io::Result<Vec<u8>> {
        let body = if self.header("transfer-encoding") == Some("chunked") {
            read_chunks(reader)?
        } else {
            let len = self.header("content-length").unwrap_or("0");
            read_exactly(reader, len.parse().map_err(io::Error::other)?)?
        };
        // Amazon's SDKs frame the payload once more, to put a checksum after it.
        if self.header("content-encoding").is_some_and(|coding| coding.contains("aws-chunked")) {
            return read_chunks(&mut body.as_slice());
        }
        Ok(body)
    }
}

/// A request may name a whole URL, and those of Amazon's C runtime do.
fn without_origin(target: &str) -> &str {
    match target.strip_prefix("http://") {
        Some(rest) => rest.find('/').map_or("", |start| &rest[start..]),
        None => target,
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn parse_range(header: &str) -> Option<Range<u64>> {
    let (first, last) = header.strip_prefix("bytes=")?.split_once('-')?;
    let end = match last {
        "" => u64::MAX,
        last => last.parse::<u64>().ok()?.saturating_add(1),
    };
    Some(first.parse().ok()?..end)
}

fn read_exactly(reader: &mut impl BufRead, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len)?;
    if reader.take(len as u64).read_to_end(&mut bytes)? < len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(bytes)
}

fn read_chunks(reader: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let line = read_line(reader)?;
        let digits = line.split(';').next().unwrap_or_default();
        let len = usize::from_str_radix(digits, 16).map_err(io::Error::other)?;
        if len == 0 {
            break;
        }
        body.append(&mut read_exactly(reader, len)?);
        read_line(reader)?;
    }
    // Trailers follow, up to an empty line.
    while !read_line(reader)?.is_empty() {}
    Ok(body)
}

fn read_line(reader: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    reader.read_line(&mut line)?;
    Ok(line.trim_end().to_owned())
}
