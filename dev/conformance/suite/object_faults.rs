//! Reads from a server that misbehaves.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use hipfile::remote::Bucket;
use hipfile::safetensors::{Checkpoint, Dtype, Model, Target};
use hipfile::{Draft, Error, ReadBatch, RegisteredFile};
use hipfile_conformance::observe_tracing;
use hipfile_test_server::{Fault, Request, Server};

use crate::support::served::{
    self, FOR_EVER, PROTOCOLS, Protocol, SECRET_KEY, SHORT_DEADLINE, Served,
};
use crate::support::*;

fn status(status: u16, code: &'static str) -> Fault {
    Fault::Status { status, code }
}

pub fn cuts_stalls_and_busy_servers_are_retried(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let data = pattern(1, 3 * MIB + 1);
    let faults = [
        Fault::CutAfter(0),
        Fault::CutAfter(300 * KIB),
        Fault::StallAfter { bytes: 0, time: FOR_EVER },
        Fault::StallAfter { bytes: 300 * KIB, time: FOR_EVER },
        status(429, "TooManyRequests"),
        status(500, "InternalError"),
        status(502, ""),
        status(503, "SlowDown"),
    ];
    for (protocol, fault) in pairs(PROTOCOLS, faults) {
        let served = Served::new()?;
        let file = served.open(protocol, &data)?;
        for way in WAYS {
            served.at_first(fault.clone());
            served.server.clear_requests();
            let buffer = fx.buffer(data.len())?;
            assert_eq!(way.read(fx, &file, &buffer, 0)?, data.len());
            assert_same(&buffer.to_vec()?, &data);
            assert!(served.server.requests().len() >= 6, "{fault:?} was never met");
        }
        assert_eq!(RegisteredFile::open(served.url(protocol, "data"))?.len()?, file.len()?);
    }
    Ok(())
}

pub fn a_cut_request_goes_on_from_its_last_byte(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let data = pattern(2, 700 * KIB);
    for protocol in PROTOCOLS {
        let file = served.open(protocol, &data)?;
        served.always(Fault::CutAfter(200 * KIB));
        assert_reads(&file, &fx.buffer(data.len())?, &data)?;
    }
    Ok(())
}

pub fn one_request_that_crawls_or_stalls_holds_up_nothing(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let data = pattern(3, 40 * MIB);
    let file = served.open(Protocol::Web, &data)?;
    let buffer = fx.buffer(data.len())?;
    // This shows how fast a request should be.
    file.read_exact_at(&buffer, 0)?;
    // The crawl would take a quarter of an hour, and is never silent for long.
    for fault in
        [Fault::Trickle { bytes_per_second: 1000 }, Fault::StallAfter { bytes: 9, time: FOR_EVER }]
    {
        let count = AtomicUsize::new(0);
        served.server.set_faults(move |_| (count.fetch_add(1, SeqCst) == 3).then(|| fault.clone()));
        assert_reads(&file, &buffer, &data)?;
    }
    Ok(())
}

pub fn the_rest_of_a_long_request_that_stalls_is_divided(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let data = pattern(11, 96 * MIB);
    let file = served.open(Protocol::Web, &data)?;
    // Requests are long once the server is known to be quick, and if it allows few of them.
    served.at_first(Fault::Status { status: 503, code: "SlowDown" });
    file.read_exact_at(&fx.buffer(12 * MIB)?, 0)?;
    served.server.clear_requests();
    let is_first = |request: &Request| request.range.as_ref().is_some_and(|it| it.start == 0);
    let has_stalled = AtomicBool::new(false);
    served.server.set_faults(move |request| {
        let stalls = is_first(request) && !has_stalled.swap(true, SeqCst);
        stalls.then_some(Fault::StallAfter { bytes: 0, time: FOR_EVER })
    });
    assert_reads(&file, &fx.buffer(data.len())?, &data)?;
    let attempts = served.server.requests().into_iter().filter(is_first);
    let ends: Vec<_> = attempts.filter_map(|request| Some(request.range?.end)).collect();
    assert!(ends[1] < ends[0], "{ends:?}");
    Ok(())
}

pub fn past_the_deadline_the_error_names_all_and_the_stream_is_free(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let data = pattern(4, 2 * KIB);
    for (protocol, fault, words) in [
        (Protocol::S3, status(503, "SlowDown"), "status 503, SlowDown"),
        (Protocol::Web, Fault::StallAfter { bytes: 0, time: FOR_EVER }, "stalled"),
        (Protocol::S3, Fault::CutAfter(0), "connection was cut"),
    ] {
        let served = Served::on(Server::start(), SHORT_DEADLINE)?;
        let file = served.open(protocol, &data)?;
        served.always(fault);
        let [buffer, later] = [fx.buffer(KIB)?, fx.buffer(8)?];
        let read = file.read_exact_at_async(&buffer, 100, &fx.stream)?;
        later.fill_async(1, &fx.stream)?;
        let url = served.url(protocol, "data");
        let error =
            assert_fails!(read.wait(), Error::Remote { .. }, &url, "100..1124", words, "2s");
        let has_status = matches!(error.root_cause(), Error::Remote { status: Some(503), .. });
        assert_eq!(has_status, words.contains("503"));
        assert_fails!(fx.stream.synchronize(), Error::Remote { .. });
        assert_eq!(later.to_vec()?, [1; 8]);
        // With no back-off there would be thousands.
        assert!((2..20).contains(&served.server.requests().len()));
    }
    Ok(())
}

pub fn a_dead_server_costs_one_deadline_and_no_other_object(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let [dead, sound] = [Served::on(Server::start(), SHORT_DEADLINE)?, Served::new()?];
    let data = pattern(5, KIB);
    let [lost, kept] = [dead.open(Protocol::Web, &data)?, sound.open(Protocol::Web, &data)?];
    dead.always(status(503, "SlowDown"));
    let buffer = fx.buffer(4 * KIB)?;
    // The server's pleas leave one connection, and a deadline for each would take half an hour.
    let start = |index| lost.read_exact_at_background(buffer.slice(index..index + 1)?, 0);
    let reads = (0..KIB).map(start).collect::<hipfile::Result<Vec<_>>>()?;
    let mut batch = ReadBatch::new(&fx.gpu);
    let failing = batch.read_exact_at(&lost, buffer.slice(KIB..2 * KIB)?, 0);
    let arriving = batch.read_exact_at(&kept, buffer.slice(2 * KIB..3 * KIB)?, 0);
    let results = batch.run()?;
    assert_fails!(results.total_of(failing..failing + 1), Error::Remote { .. }, "503");
    assert_eq!(results.total_of(arriving..arriving + 1)?, KIB);
    assert_same(&buffer.slice(2 * KIB..3 * KIB)?.to_vec()?, &data);
    assert!(reads.into_iter().all(|read| read.wait().is_err()));
    Ok(())
}

pub fn a_replaced_object_is_an_error_and_never_a_mix(fx: &Fixture) -> Outcome {
    let old = pattern(6, 4 * MIB);
    let buffer = fx.buffer(old.len())?;
    for protocol in PROTOCOLS {
        // The first half has arrived when the object is replaced by one of the same length.
        let served = Served::new()?;
        let file = served.open(protocol, &old)?;
        let half = 2 * MIB as u64;
        let hold =
            served.hold(move |request| request.range.as_ref().is_some_and(|it| it.end > half));
        let read = file.read_exact_at_background(&buffer, 0)?;
        eventually("a part has been sent", || served.server.bytes_sent() >= MIB as u64)?;
        served.put("data", &pattern(7, old.len()));
        drop(hold);
        assert_fails!(read.wait(), Error::Replaced, &served.url(protocol, "data"));

        served.always(Fault::IgnoreIfMatch);
        for len in [old.len(), 2 * old.len(), 1, 0] {
            served.put("data", &pattern(8, len));
            assert_fails!(file.read_at(buffer.slice(..9)?, 50), Error::Replaced);
        }
        served.server.delete(&served.path("data"));
        assert_eq!(file.read_at(&buffer, 0).unwrap_err().kind(), ErrorKind::NotFound);
    }
    Ok(())
}

pub fn an_object_whose_versions_cannot_be_told_apart_is_refused(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let url = served.url(Protocol::Web, "data");
    served.put("data", b"old");
    served.always(Fault::NoValidators);
    assert_fails!(RegisteredFile::open(&url), Error::Remote { .. }, "neither an ETag");

    // A date will do, as far as its seconds go.
    served.always(Fault::NoETag);
    let file = RegisteredFile::open(&url)?;
    let buffer = fx.buffer(3)?;
    assert_reads(&file, &buffer, b"old")?;
    eventually("the date has changed", || {
        served.put("data", b"new");
        matches!(file.read_at(&buffer, 0), Err(error) if matches!(error.root_cause(), Error::Replaced))
    })
}

pub fn a_wrong_range_or_encoding_gives_the_right_bytes_or_an_error(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let data = pattern(9, 4 * MIB);
    let wanted = 2 * MIB..2 * MIB + 1000;
    let answer = |start: usize, end: usize| Fault::AnswerRange(start as u64..end as u64);
    let buffer = fx.buffer(wanted.len())?;
    for protocol in PROTOCOLS {
        let file = served.open(protocol, &data)?;
        for (fault, words) in [
            (Fault::IgnoreRange, "ignores the Range"),
            (answer(wanted.start + 1, wanted.end + 1), "another range"),
            (answer(0, 1000), "another range"),
            (Fault::Gzip, "compressed"),
        ] {
            served.always(fault);
            let read = file.read_exact_at(&buffer, wanted.start as u64);
            assert_fails!(read, Error::Remote { .. }, words);
            assert_same(&buffer.to_vec()?, &[UNTOUCHED; 1000]);
        }
        for (fault, words) in
            [(Fault::IgnoreRange, "ignores the Range"), (Fault::Gzip, "compressed")]
        {
            served.always(fault);
            let opened = RegisteredFile::open(served.url(protocol, "data"));
            assert_fails!(opened, Error::Remote { .. }, words);
        }
    }

    // On the web, an answer is used as far as it has the wanted bytes.
    let file = served.open(Protocol::Web, &data)?;
    for fault in [answer(wanted.start - 7, wanted.end + 7), answer(wanted.start, wanted.start + 7)]
    {
        served.at_first(fault);
        buffer.fill(0)?;
        file.read_exact_at(&buffer, wanted.start as u64)?;
        assert_same(&buffer.to_vec()?, &data[wanted.clone()]);
    }
    served.put("small", &data[..5000]);
    served.always(Fault::IgnoreRange);
    RegisteredFile::open(served.url(Protocol::Web, "small"))?.read_exact_at(&buffer, 3000)?;
    assert_same(&buffer.to_vec()?, &data[3000..4000]);
    Ok(())
}

pub fn redirects_and_signed_urls_are_followed(fx: &Fixture) -> Outcome {
    let [hub, mirror] = [Served::new()?, Served::new()?];
    let data = pattern(10, 3 * MIB);
    mirror.put("a:b=c", &data);
    let signed = |ticket: u32| format!("z=%2f+/&Signature=ticket{ticket}");
    let sign = |ticket| {
        let url = mirror.url(Protocol::Web, "a%3Ab=c");
        hub.always(Fault::Redirect(format!("{url}?{}", signed(ticket))));
        let is_wrong = move |request: &Request| {
            request.query != signed(ticket)
                || request.method != "GET"
                || request.header("referer").is_some()
        };
        mirror
            .server
            .set_faults(move |request| is_wrong(request).then(|| status(403, "AccessDenied")));
    };
    sign(1);
    let file = RegisteredFile::open(hub.url(Protocol::Web, "model?token=1"))?;
    let buffer = fx.buffer(data.len())?;
    // The second signature takes over when the first has expired.
    for ticket in [1, 2] {
        sign(ticket);
        hub.server.clear_requests();
        assert_reads(&file, &buffer, &data)?;
        assert_eq!(hub.server.requests().is_empty(), ticket == 1);
    }
    let circle = hub.url(Protocol::Web, "circle");
    hub.always(Fault::Redirect(circle.clone()));
    assert_fails!(RegisteredFile::open(circle), Error::Remote { .. }, "too many redirects");
    let in_bucket = hub.url(Protocol::S3, "circle");
    assert_fails!(RegisteredFile::open(in_bucket), Error::Remote { .. }, "redirect");
    Ok(())
}

/// The deadline is an hour, so a case that waited for it would hang.
pub fn what_cannot_work_fails_at_once_and_says_why(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let fails = |url: &str, kind: ErrorKind, words: &str| {
        let error = assert_fails!(RegisteredFile::open(url), Error::Remote { .. }, url, words);
        assert_eq!(error.kind(), kind, "{error}");
    };
    let served = Served::new()?;
    let untrusted = Served::on(Server::start_untrusted_tls(), FOR_EVER)?;
    for protocol in PROTOCOLS {
        let url = served.url(protocol, "data");
        served.behave();
        fails(&url, ErrorKind::NotFound, "no such object");
        for (code, words) in
            [("InvalidAccessKeyId", "access key"), ("SignatureDoesNotMatch", "secret key")]
        {
            served.always(status(403, code));
            fails(&url, ErrorKind::PermissionDenied, words);
        }
        fails(&untrusted.url(protocol, "data"), ErrorKind::InvalidData, "certificate");
    }
    let draft = Draft::new(untrusted.url(Protocol::S3, "data"))?;
    assert_fails!(draft.commit(), Error::Remote { .. }, "certificate");
    served.always(status(301, "PermanentRedirect"));
    fails(&served.url(Protocol::S3, "data"), ErrorKind::Other, "region");

    served.behave();
    let bucket = format!("absent-{}", fx.target.name);
    served::register(&bucket, &served.server.url(), FOR_EVER)?;
    fails(&format!("s3://{bucket}/data"), ErrorKind::NotFound, "no such bucket");

    // Nothing listens on this port at another address of the loopback.
    let taken = TcpListener::bind("127.0.0.1:0")?;
    served::register(
        &bucket,
        &format!("http://127.0.0.2:{}", taken.local_addr()?.port()),
        FOR_EVER,
    )?;
    fails(&format!("s3://{bucket}/data"), ErrorKind::ConnectionRefused, "cannot be reached");
    Ok(())
}

static TRACED: Mutex<String> = Mutex::new(String::new());

pub fn no_key_or_signature_is_ever_shown(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    run_alone(fx)?;
    observe_tracing(|line| *TRACED.lock().unwrap() += &(line + "\n"));
    let served = Served::new()?;
    let buffer = fx.buffer(8)?;
    let mut checkpoint = Checkpoint::new(&fx.gpu);
    checkpoint.add("weight", Dtype::U8, &[8], &buffer)?;
    let in_bucket = served.url(Protocol::S3, "model.safetensors");
    checkpoint.save(&in_bucket)?;
    let on_the_web = served.url(Protocol::Web, "model.safetensors?Signature=CONFIDENTIAL");
    let with_password = on_the_web.replace("://", "://me:CONFIDENTIAL@");
    let mut shown = format!("{:?}", Bucket::new(&with_password).option("token", SECRET_KEY));
    let mut show = |value: &dyn std::fmt::Debug| shown += &format!("{value:?}\n");
    for url in [&in_bucket, &on_the_web, &with_password] {
        served.at_first(status(500, "InternalError"));
        let file = RegisteredFile::open(url)?;
        let model = Model::open(url)?;
        show(&(&file, &model, Target::file(url), Draft::new(url), RegisteredFile::create(url)));
        // These pages repeat the request's Authorization header, and its query.
        for fault in [
            status(403, "SignatureDoesNotMatch"),
            status(400, "Odd"),
            Fault::Redirect(on_the_web.clone()),
        ] {
            served.always(fault);
            let errors = [
                file.read_at(&buffer, 0).map(drop),
                model.load(&fx.gpu).map(drop),
                Model::open(url).map(drop),
                checkpoint.save(url),
                hipfile::remote::remove(url),
                hipfile::remote::list(url).map(drop),
            ];
            errors
                .map(Result::unwrap_err)
                .iter()
                .for_each(|error| show(&(error, error.to_string())));
        }
    }
    show(&RegisteredFile::open(in_bucket.replace("://", "://id:CONFIDENTIAL/KEY@")).unwrap_err());
    let traced = TRACED.lock().unwrap();
    assert!(traced.contains("tried again") && traced.contains("request failed"));
    for line in shown.lines().chain(traced.lines()) {
        assert!(!line.contains("CONFIDENTIAL") && !line.contains("Signature="), "{line}");
    }
    Ok(())
}
