//! The server as a client sees it. hipfile's fault tests prove nothing unless its faults are real.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use hipfile_test_server::{Fault, Server};

fn send(server: &Server, line: &str, headers: &str, body: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(server.url().trim_start_matches("http://")).unwrap();
    let len = body.len();
    write!(socket, "{line} HTTP/1.1\r\n{headers}Content-Length: {len}\r\n").unwrap();
    socket.write_all(b"Connection: close\r\n\r\n").unwrap();
    socket.write_all(body).unwrap();
    socket
}

fn ask(server: &Server, line: &str, headers: &str, body: &[u8]) -> String {
    let mut answer = Vec::new();
    send(server, line, headers, body).read_to_end(&mut answer).unwrap();
    String::from_utf8_lossy(&answer).into_owned()
}

fn between<'a>(text: &'a str, before: &str, after: &str) -> &'a str {
    text.split_once(before).unwrap().1.split_once(after).unwrap().0
}

fn with_digits() -> Server {
    let server = Server::start();
    server.put("b/a key", "0123456789");
    server
}

#[test]
fn ranges_are_served_and_logged() {
    let server = with_digits();
    let get = |range| ask(&server, "GET /b/a%20key?x=1", &format!("Range: bytes={range}\r\n"), b"");
    assert!(get("2-4").ends_with("\r\n\r\n234"));
    assert!(get("8-99").contains("Content-Range: bytes 8-9/10"));
    assert!(get("-1").ends_with("\r\n\r\n9"));
    assert!(get("10-").contains("Content-Range: bytes */10"));
    let first = &server.requests()[0];
    assert_eq!(first.path, "b/a key");
    assert_eq!(first.query, "x=1");
    assert_eq!(first.range, Some(2..5));
    assert_eq!(server.bytes_sent(), 6);
    assert_eq!(server.most_at_once(), 1);
}

#[test]
fn a_put_fails_the_old_versions_conditions() {
    let server = with_digits();
    let head = ask(&server, "HEAD /b/a%20key", "", b"");
    let conditions = [
        format!("If-Match: {}\r\n", between(&head, "ETag: ", "\r")),
        format!("If-Unmodified-Since: {}\r\n", between(&head, "Last-Modified: ", "\r")),
    ];
    let statuses =
        || conditions.each_ref().map(|header| ask(&server, "GET /b/a%20key", header, b""));
    assert!(statuses().iter().all(|answer| answer.starts_with("HTTP/1.1 200")));
    server.put("b/a key", "0123456789");
    assert!(statuses().iter().all(|answer| answer.starts_with("HTTP/1.1 412")));
}

#[test]
fn a_request_may_name_a_whole_url() {
    let server = with_digits();
    let line = format!("GET {}/b/a%20key", server.url());
    assert!(ask(&server, &line, "", b"").ends_with("0123456789"));
}

#[test]
fn errors_say_what_is_missing() {
    let server = with_digits();
    assert!(ask(&server, "GET /b/other", "", b"").contains("NoSuchKey"));
    assert!(ask(&server, "GET /other/key", "", b"").contains("NoSuchBucket"));
}

#[test]
fn listings_fold_and_page() {
    let server = Server::start();
    for path in ["b/m/a", "b/m/d/1", "b/m/d/2", "b/m/z", "b/n"] {
        server.put(path, "x");
    }
    let line = "GET /b?list-type=2&prefix=m%2F&delimiter=%2F&max-keys=2";
    let first = ask(&server, line, "", b"");
    assert!(first.contains("<Key>m/a</Key>"));
    assert!(first.contains("<CommonPrefixes><Prefix>m/d/</Prefix>"));
    let token = between(&first, "<NextContinuationToken>", "<");
    let second = ask(&server, &format!("{line}&continuation-token={token}"), "", b"");
    assert!(second.contains("<KeyCount>1</KeyCount><IsTruncated>false"));
    assert!(second.contains("<Key>m/z</Key>"));
}

#[test]
fn an_upload_appears_when_it_is_completed() {
    let server = Server::start();
    server.create_bucket("b");
    let begun = ask(&server, "POST /b/k?uploads", "", b"");
    let target = format!("/b/k?uploadId={}", between(&begun, "<UploadId>", "<"));
    let parts = [vec![b'a'; 5 << 20], b"bc".to_vec()];
    let mut list = String::new();
    for (number, part) in (1..).zip(&parts) {
        let answer = ask(&server, &format!("PUT {target}&partNumber={number}"), "", part);
        let etag = between(&answer, "ETag: ", "\r");
        list += &format!("<Part><ETag>{etag}</ETag><PartNumber>{number}</PartNumber></Part>");
    }
    assert_eq!(server.unfinished_uploads(), 1);
    assert!(server.keys().is_empty());
    ask(&server, &format!("POST {target}"), "", list.as_bytes());
    assert_eq!(server.unfinished_uploads(), 0);
    assert!(server.get("b/k") == Some(parts.concat()));
    assert!(ask(&server, "GET /b/k", "Range: bytes=-3\r\n", b"").ends_with("\r\nabc"));
    ask(&server, "DELETE /b/k", "", b"");
    assert!(server.keys().is_empty());
}

#[test]
fn faults_change_the_answer() {
    let server = with_digits();
    let get = |fault: Fault| {
        server.set_faults(move |_| Some(fault.clone()));
        ask(&server, "GET /b/a%20key?sig=1", "Range: bytes=2-5\r\nAuthorization: secret\r\n", b"")
    };
    let refused = get(Fault::Status { status: 503, code: "SlowDown" });
    assert!(["503", "SlowDown", "secret", "sig=1"].iter().all(|word| refused.contains(word)));
    assert_eq!(get(Fault::CutAfter(0)), "");
    assert!(get(Fault::CutAfter(1)).ends_with("Content-Length: 4\r\n\r\n2"));
    assert!(get(Fault::IgnoreRange).ends_with("\r\n0123456789"));
    assert!(get(Fault::AnswerRange(0..2)).contains("bytes 0-1/10"));
    assert!(!get(Fault::Gzip).ends_with("2345"));
    assert!(get(Fault::Redirect("/b/c".into())).contains("Location: /b/c"));
    assert!(!get(Fault::NoETag).contains("ETag"));
    assert!(!get(Fault::NoValidators).contains("Last-Modified"));
}

#[test]
fn the_pace_delays_the_head_and_the_body() {
    let server = with_digits();
    server.set_pace(Duration::from_millis(50), 100);
    let began = Instant::now();
    assert!(ask(&server, "GET /b/a%20key", "", b"").ends_with("0123456789"));
    assert!(began.elapsed() >= Duration::from_millis(150));
}

#[test]
fn dropping_the_server_ends_a_stall() {
    let server = with_digits();
    server.set_faults(|_| Some(Fault::StallAfter { bytes: 3, time: Duration::MAX }));
    let mut socket = send(&server, "GET /b/a%20key", "", b"");
    let mut answer = Vec::new();
    while !answer.ends_with(b"\r\n012") {
        let mut byte = [0];
        socket.read_exact(&mut byte).unwrap();
        answer.extend(byte);
    }
    drop(server);
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}
