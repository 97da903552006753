//! What real services do to their clients: slow links, rate limits, tokens, regions and narrow rights.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hipfile::internals::distributed;
use hipfile::remote::{self, Bucket};
use hipfile::safetensors::{Checkpoint, Dtype, Model, Target};
use hipfile::{Draft, Error, RegisteredFile};
use hipfile_test_server::{Fault, Request, Server};

use crate::support::served::{
    DENIED, FOR_EVER, PROTOCOLS, Protocol, SHORT_DEADLINE, Served, is_completion, is_part,
};
use crate::support::*;

/// It outlasts [`SHORT_DEADLINE`].
const LONG_WAIT: Duration = Duration::from_secs(3);

fn answer(status: u16, headers: &[(&'static str, &str)], body: &str) -> Fault {
    let headers = headers.iter().map(|(name, value)| (*name, value.to_string())).collect();
    Fault::Answer { status, headers, body: body.into() }
}

fn is_listing(request: &Request) -> bool {
    request.parameter("list-type").is_some()
}

fn count(served: &Served, picks: impl Fn(&Request) -> bool) -> usize {
    served.server.requests().iter().filter(|request| picks(request)).count()
}

fn upload(fx: &Fixture, served: &Served, data: &[u8]) -> Outcome {
    let draft = Draft::new(served.url(Protocol::S3, "data"))?;
    draft.file().write_all_at(fx.gpu.alloc_from(data)?, 0)?;
    draft.commit()?;
    assert_same(&served.get("data").expect("it was committed"), data);
    Ok(())
}

/// Saves two shards of this many bytes each.
fn save_model(fx: &Fixture, url: &str, len: usize) -> Outcome {
    let mut checkpoint = Checkpoint::new(&fx.gpu);
    for (seed, name) in ["a", "b"].into_iter().enumerate() {
        checkpoint.add_bytes(name, Dtype::U8, &[len], &pattern(seed, len))?;
    }
    Ok(checkpoint.save_to(&Target::shards(url, 1))?)
}

fn assert_loads(fx: &Fixture, url: &str, len: usize) -> Outcome {
    let tensors = Model::open(url)?.load(&fx.gpu)?;
    assert_same(&tensors["a"].data().to_vec()?, &pattern(0, len));
    assert_same(&tensors["b"].data().to_vec()?, &pattern(1, len));
    Ok(())
}

pub fn an_upload_may_take_longer_than_the_deadline_while_its_bytes_move(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::on(Server::start(), SHORT_DEADLINE)?;
    // The two parts share the link, and so each needs three seconds.
    served.server.set_link(16 * MIB as u64 / LONG_WAIT.as_secs());
    upload(fx, &served, &pattern(1, 16 * MIB))
}

pub fn more_parts_go_at_once_to_a_quick_server_and_fewer_to_a_busy_one(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    run_alone(fx)?;
    let data = pattern(2, 12 * 8 * MIB);
    // Says how many parts are sent while none is answered.
    let window_of = |served: &Served, expected: usize| {
        let hold = served.hold(is_part);
        served.server.clear_requests();
        let seen = || {
            let requests = served.server.requests();
            requests
                .iter()
                .filter_map(|it| it.parameter("partNumber"))
                .collect::<BTreeSet<_>>()
                .len()
        };
        std::thread::scope(|scope| {
            let uploader = scope.spawn(|| upload(fx, served, &data));
            let is_full = eventually("the window is full", || seen() >= expected);
            std::thread::sleep(Duration::from_millis(200));
            let window = seen();
            drop(hold);
            uploader.join().expect("the uploader does not panic").and(is_full).map(|()| window)
        })
    };
    let quick = Served::new()?;
    assert_eq!(window_of(&quick, 8)?, 8);
    upload(fx, &quick, &data)?;
    assert_eq!(window_of(&quick, 12)?, 12);

    let busy = Served::new()?;
    busy.at_first(Fault::Status { status: 503, code: "SlowDown" });
    remote::remove(busy.url(Protocol::S3, "data"))?;
    assert_eq!(window_of(&busy, 4)?, 4);
    Ok(())
}

pub fn a_completion_may_send_white_space_and_then_fail_or_succeed(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::on(Server::start(), SHORT_DEADLINE)?;
    let completions = AtomicUsize::new(0);
    served.server.set_faults(move |request| {
        is_completion(request).then(|| match completions.fetch_add(1, SeqCst) {
            0 => answer(200, &[], "  <Error><Code>InternalError</Code></Error>"),
            _ => Fault::Blanks(LONG_WAIT),
        })
    });
    upload(fx, &served, &pattern(3, 9 * MIB))?;
    assert_eq!(count(&served, is_completion), 2);

    let refusal = answer(200, &[], "<Error><Code>InvalidPart</Code></Error>");
    served.server.set_faults(move |request| is_completion(request).then(|| refusal.clone()));
    let error = upload(fx, &served, &pattern(4, 9 * MIB)).unwrap_err();
    assert!(error.to_string().contains("InvalidPart"), "{error}");
    Ok(())
}

pub fn parts_are_equal_up_to_the_expected_length(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let url = served.url(Protocol::S3, "data");
    let data = pattern(5, 30 * MIB);
    let buffer = fx.gpu.alloc_from(&data)?;
    let draft = Draft::builder().expected_len(100 << 30).open(&url)?;
    draft.file().write_all_at(buffer.slice(..9)?, 0)?;
    draft.file().write_all_at(buffer.slice(9..)?, 9)?;
    draft.commit()?;
    assert_same(&served.get("data").expect("it was committed"), &data);
    let parts = served.server.requests().into_iter().filter(is_part);
    let sizes: BTreeSet<usize> =
        parts.filter_map(|part| part.header("content-length")?.parse().ok()).collect();
    assert_eq!(sizes, [4 * MIB, 13 * MIB].into());
    assert_invalid!(Draft::builder().expected_len(1 << 60).open(&url), "no object can have");
    Ok(())
}

fn page(key: &str, token: &str) -> Fault {
    let object = format!("<Contents><Key>{key}</Key><Size>1</Size></Contents>");
    let next = format!("<NextContinuationToken>{token}</NextContinuationToken>");
    let body = format!("{object}<IsTruncated>true</IsTruncated>{next}");
    answer(200, &[], &format!("<ListBucketResult>{body}</ListBucketResult>"))
}

pub fn each_page_of_a_listing_has_its_own_attempts_and_deadline(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::on(Server::start(), SHORT_DEADLINE)?;
    (0..2001).for_each(|index| served.put(&format!("m/{index:04}"), b"x"));
    let has_failed = AtomicBool::new(false);
    served.server.set_faults(move |request| {
        let is_last = request.parameter("continuation-token")? == "m/1999";
        let fails = !has_failed.load(SeqCst) && is_last;
        has_failed.fetch_or(fails, SeqCst);
        is_last.then_some(if fails { Fault::CutAfter(9) } else { Fault::Blanks(LONG_WAIT) })
    });
    assert_eq!(remote::list(served.url(Protocol::S3, "m"))?.len(), 2001);
    let is_first_page = |request: &Request| request.parameter("continuation-token").is_none();
    assert_eq!(count(&served, is_first_page), 1);
    Ok(())
}

pub fn a_listing_that_is_cut_short_or_loops_is_an_error(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    type PageByNumber = fn(usize) -> Fault;
    let pages: [(PageByNumber, &str); 4] = [
        (|_| page("m/a", ""), "cut short"),
        (|number| page(&format!("m/{number}"), "same"), "loop"),
        (|number| page("m/same", &number.to_string()), "loop"),
        (|_| answer(200, &[], "<html>Please sign in</html>"), "not a whole listing"),
    ];
    for (page, words) in pages {
        served.server.set_faults(move |request| Some(page(request.number)));
        assert_fails!(remote::list(served.url(Protocol::S3, "m")), Error::Remote { .. }, words);
    }
    Ok(())
}

pub fn markers_and_odd_keys_break_nothing(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let odd = ["../up", "/first", "logs//a", "tab\there"];
    odd.iter().for_each(|name| served.put(&format!("m/{name}"), b"theirs"));
    ["m/", "m/original/", "m/logs"].iter().for_each(|marker| served.put(marker, b""));
    let url = served.url(Protocol::S3, "m");
    assert!(remote::list(&url)?.iter().map(|object| &object.name).eq(odd));
    for len in [5, 6] {
        save_model(fx, &url, len)?;
        assert_loads(fx, &url, len)?;
    }
    assert!(odd.iter().all(|name| served.get(&format!("m/{name}")).is_some()));
    Ok(())
}

pub fn the_least_rights_suffice(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    served.server.set_faults(|request| (request.method == "DELETE").then_some(DENIED));
    let url = served.url(Protocol::S3, "m");
    save_model(fx, &url, 9)?;
    assert_loads(fx, &url, 9)?;
    // It only tries to take back the empty object with which it has claimed its shards' names.
    assert_eq!(count(&served, |it| it.method == "DELETE" && !it.path.ends_with(".writing")), 0);
    let shard = format!("{url}/model-g1-00001-of-00002.safetensors");
    assert_eq!(remote::remove(&shard).unwrap_err().kind(), ErrorKind::PermissionDenied);

    served.server.clear_requests();
    served.server.set_faults(|request| is_listing(request).then_some(DENIED));
    let open_distributed = |url: &str| distributed::open(url.as_ref(), |paths| Ok(paths.len()));
    RegisteredFile::open(&shard)?;
    Model::open(&shard)?.load(&fx.gpu)?;
    assert!(open_distributed(&shard)?.is_none());
    assert_eq!(count(&served, is_listing), 0);
    served.put("d/.manifest.json", br#"{"version": 1, "files": ["a.safetensors"]}"#);
    let opened = open_distributed(&served.url(Protocol::S3, "d"))?;
    assert_eq!(opened.map(|opened| opened.files), Some(1));
    Ok(())
}

pub fn a_status_is_never_taken_from_a_key(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    for key in ["latest/meta-data", "status code: 503 ", "<Code>SlowDown</Code>"] {
        let error = RegisteredFile::open(served.url(Protocol::S3, key)).unwrap_err();
        assert!(matches!(error.root_cause(), Error::Remote { status: Some(404), .. }), "{error}");
    }
    Ok(())
}

pub fn a_refused_condition_never_leads_to_a_write_without_one(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    let has_condition =
        |it: &Request| it.header("if-match").or(it.header("if-none-match")).is_some();
    // The object seems absent all the while, as it would behind a stale cache.
    for (status, code) in [(412, "PreconditionFailed"), (409, "BlobAlreadyExists")] {
        served.server.set_faults(move |request| {
            (request.method == "PUT" && has_condition(request))
                .then_some(Fault::Status { status, code })
        });
        assert!(remote::create_new(served.url(Protocol::S3, "claim"), b"ours").is_err());
        let error = save_model(fx, &served.url(Protocol::S3, "m"), 9).unwrap_err();
        assert!(error.to_string().contains("another process"), "{error}");
        assert_eq!(served.server.keys(), [""; 0]);
    }
    Ok(())
}

pub fn a_wait_that_the_server_asks_for_is_kept_and_is_no_failure(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let data = pattern(6, 4 * MIB);
    let seconds = LONG_WAIT.as_secs().to_string();
    let headers =
        [("Retry-After", seconds.clone()), ("RateLimit", format!("\"resolvers\";r=0;t={seconds}"))];
    on_threads(PROTOCOLS.into_iter().zip(headers), |(protocol, (name, value))| {
        let served = Served::on(Server::start(), SHORT_DEADLINE)?;
        let file = served.open(protocol, &data)?;
        let refusal = answer(429, &[(name, &value)], "");
        let first = Mutex::new(None);
        let refusals = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&refusals);
        served.server.set_faults(move |_| {
            let is_early =
                first.lock().unwrap().get_or_insert_with(Instant::now).elapsed() < LONG_WAIT;
            counter.fetch_add(usize::from(is_early), SeqCst);
            is_early.then(|| refusal.clone())
        });
        assert_reads(&file, &fx.buffer(data.len())?, &data)?;
        // The read has four requests, and a busy machine may make one of them seem stalled.
        assert!((1..=8).contains(&refusals.load(SeqCst)));

        served.always(answer(429, &[("Retry-After", "86400")], ""));
        assert_fails!(file.read_at(fx.buffer(1)?, 0), Error::Remote { .. }, "asks to wait 86400s");
        Ok(())
    })
}

/// A hub that redirects to its CDN, with a signature that holds only for the range that it was asked for.
struct Hub {
    hub: Served,
    cdn: Served,
}

impl Hub {
    fn new() -> Result<Self> {
        let [hub, cdn] = [Served::new()?, Served::new()?];
        let base = cdn.url(Protocol::Web, "m");
        hub.server.set_faults(move |request| {
            let name = request.path.rsplit('/').next()?;
            let range = request.header("range").unwrap_or("any");
            Some(answer(302, &[("Location", &format!("{base}/{name}?range={range}"))], "Found"))
        });
        let this = Self { hub, cdn };
        this.behave();
        Ok(this)
    }

    fn behave(&self) {
        self.cdn.server.set_faults(|request| {
            let signed = request.parameter("range")?;
            (signed != "any" && Some(&*signed) != request.header("range")).then_some(DENIED)
        });
    }

    fn resolves(&self, name: &str) -> usize {
        count(&self.hub, |request| request.path.ends_with(name))
    }
}

pub fn a_load_from_a_hub_resolves_each_file_once(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let hub = Hub::new()?;
    save_model(fx, &hub.cdn.url(Protocol::S3, "m"), 12 * MIB)?;
    // The hub is far slower than its CDN, whose pace sets the reads' timeouts.
    hub.hub.server.set_pace(Duration::from_millis(400), 0);
    let index = "model.safetensors.index.json";
    assert_loads(fx, &hub.hub.url(Protocol::Web, &format!("resolve/main/{index}")), 12 * MIB)?;
    assert_eq!(
        [index, "1-of-00002.safetensors", "2-of-00002.safetensors"].map(|it| hub.resolves(it)),
        [1; 3]
    );

    // Another server that signs so is found out by its first refusals.
    hub.hub.server.clear_requests();
    hub.hub.server.set_pace(Duration::ZERO, 0);
    let data = pattern(7, 12 * MIB);
    hub.cdn.put("m/data", &data);
    let file = RegisteredFile::open(hub.hub.url(Protocol::Web, "download/data"))?;
    assert_reads(&file, &fx.buffer(data.len())?, &data)?;
    assert_eq!(count(&hub.hub, |request| request.range.is_none()), 1);
    Ok(())
}

pub fn a_refusal_from_a_signed_redirect_does_not_multiply_requests(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let hub = Hub::new()?;
    let data = pattern(8, 12 * MIB);
    hub.cdn.put("m/data", &data);
    let file = RegisteredFile::open(hub.hub.url(Protocol::Web, "resolve/main/data"))?;
    let buffer = fx.buffer(data.len())?;
    hub.cdn.at_first(Fault::Status { status: 429, code: "" });
    assert_reads(&file, &buffer, &data)?;
    assert_eq!(hub.resolves("data"), 1);

    // The signature may have expired, so it is renewed, but only once for all twelve requests.
    hub.cdn.always(DENIED);
    assert_eq!(file.read_at(&buffer, 0).unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_eq!(hub.resolves("data"), 2);
    hub.behave();
    assert_reads(&file, &buffer, &data)
}

pub fn a_slow_or_failing_token_service_fails_no_read(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let (served, tokens) = (Served::new()?, Server::start());
    let data = pattern(9, 4 * MIB);
    served.put("data", &data);
    Bucket::new(served.url(Protocol::S3, ""))
        .option("aws_endpoint_url", served.server.url())
        .option("aws_metadata_endpoint", tokens.url())
        .deadline(FOR_EVER)
        .register()?;
    // These keys are due for renewal as soon as they have been given.
    let keys = |id: &str| {
        let body = serde_json::json!({
            "AccessKeyId": id, "SecretAccessKey": "secret", "Token": "token",
            "Expiration": "2020-01-01T00:00:00Z",
        });
        answer(200, &[], &body.to_string())
    };
    let serve = |id: &str, is_throttled: bool| {
        let (keys, is_throttled) = (keys(id), AtomicBool::new(is_throttled));
        tokens.set_faults(move |request| {
            Some(match request.path.ends_with("/role") {
                true if is_throttled.swap(false, SeqCst) => {
                    Fault::Status { status: 400, code: "Throttling" }
                }
                true => keys.clone(),
                false => answer(200, &[], "role"),
            })
        });
    };
    let was_used =
        |id| count(&served, |it| it.header("authorization").is_some_and(|it| it.contains(id))) > 0;
    serve("FIRST", true);
    let file = RegisteredFile::open(served.url(Protocol::S3, "data"))?;
    let buffer = fx.buffer(data.len())?;
    let read_until = |what, holds: &dyn Fn() -> bool| {
        eventually(what, || assert_reads(&file, &buffer, &data).map(|()| holds()).unwrap())
    };

    tokens.set_faults(|_| Some(Fault::Status { status: 400, code: "InvalidIdentityToken" }));
    tokens.clear_requests();
    read_until("a renewal has failed", &|| tokens.requests().len() > 1)?;

    // Each of its three requests takes several times a read's timeout.
    serve("SECOND", false);
    tokens.set_pace(Duration::from_millis(500), 0);
    tokens.clear_requests();
    read_until("the new keys are in use", &|| was_used("SECOND"))?;
    assert!(tokens.requests().len() <= 6, "no renewal was cancelled and begun again");
    Ok(())
}

pub fn a_buckets_region_is_found_by_itself(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let in_body =
        "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-north-1</Region></Error>";
    for refusal in
        [answer(301, &[("x-amz-bucket-region", "eu-north-1")], ""), answer(400, &[], in_body)]
    {
        let served = Served::new()?;
        let is_astray =
            |it: &Request| !it.header("authorization").unwrap().contains("/eu-north-1/");
        served.server.set_faults(move |request| is_astray(request).then(|| refusal.clone()));
        let data = pattern(10, 9 * MIB);
        upload(fx, &served, &data)?;
        let file = RegisteredFile::open(served.url(Protocol::S3, "data"))?;
        assert_reads(&file, &fx.buffer(data.len())?, &data)?;
        assert_eq!(count(&served, is_astray), 1);
    }
    Ok(())
}

pub fn google_and_azure_take_their_own_forms_of_address(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::new()?;
    served.put("data", b"bytes");
    let bucket = served.path("").replace('/', "");
    let google = format!("gs://{bucket}");
    Bucket::new(&google)
        .option("google_base_url", served.server.url())
        .option("google_bearer_token", "token")
        .register()?;
    let azure = format!("az://{bucket}@account.blob.core.windows.net");
    Bucket::new(&azure)
        .option("azure_storage_endpoint", served.server.url())
        .option("azure_storage_token", "token")
        .register()?;
    for url in [&google, &azure] {
        assert_reads(&RegisteredFile::open(format!("{url}/data"))?, &fx.buffer(5)?, b"bytes")?;
    }
    assert_eq!(remote::list(&google)?.len(), 1);
    Ok(())
}

/// Passes on what one side of a tunnel sends.
fn relay(mut from: impl io::Read + Send + 'static, mut to: TcpStream) {
    std::thread::spawn(move || io::copy(&mut from, &mut to));
}

pub fn tls_goes_through_a_proxys_tunnel(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let served = Served::on(Server::start_untrusted_tls(), FOR_EVER)?;
    let proxy = TcpListener::bind("127.0.0.1:0")?;
    Bucket::new(served.url(Protocol::S3, ""))
        .option("aws_endpoint_url", served.server.url())
        .option("aws_proxy_url", format!("http://me:secret@{}", proxy.local_addr()?))
        .option(
            "aws_ca_bundle",
            fx.path_with(served.server.certificate().as_bytes())?.to_string_lossy(),
        )
        .option("aws_access_key_id", "id")
        .option("aws_secret_access_key", "key")
        .register()?;
    let server = served.server.url().replace("https://", "");
    let tunnel = std::thread::spawn(move || {
        let mut client = BufReader::new(proxy.accept()?.0);
        let head: Vec<_> =
            (&mut client).lines().map_while(|line| line.ok().filter(|it| !it.is_empty())).collect();
        client.get_mut().write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let server = TcpStream::connect(server)?;
        relay(server.try_clone()?, client.get_ref().try_clone()?);
        relay(client, server);
        io::Result::Ok(head)
    });
    upload(fx, &served, b"through")?;
    let head = tunnel.join().expect("the proxy does not panic")?;
    assert!(head[0].starts_with("CONNECT 127.0.0.1:"), "{head:?}");
    assert!(head.iter().any(|line| line.ends_with("Basic bWU6c2VjcmV0")), "{head:?}");
    assert_eq!(count(&served, |request| request.header("proxy-authorization").is_some()), 0);
    Ok(())
}
