//! Plain HTTP and HTTPS. `object_store`'s own client would spell each address anew, which can break its
//! signature, and would hide where a redirect has led.
//!
//! An object's requests go straight to where its address leads, so that a hub is asked once for each file.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use hipfile_core::base::error::Result;
use hyper::{Request, Response, header};
use object_store::ClientOptions;
use object_store::client::{HttpRequest, HttpRequestBody};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use url::Url;

use super::{Answer, Get, Version, ranges};
use crate::failure::{Failure, RetryAction};
use crate::health::Health;
use crate::location::Location;
use crate::renewal::Renewal;
use crate::retry::Attempts;
use crate::transport::{Incoming, Redirected, Reply, Sent, Transport, uri_of};

/// Failures alone make us ask for a new target at most once in this time.
const SHORTEST_LIFE: Duration = Duration::from_secs(10);

/// Where an object's address has led.
struct Target {
    url: Url,
    found_at: Instant,
    has_worked: AtomicBool,
}

impl Target {
    fn new(url: Url) -> Arc<Self> {
        Arc::new(Self { url, found_at: Instant::now(), has_worked: AtomicBool::new(false) })
    }

    /// Whether a new one might not fail in this way. It may have expired, or its host may be down.
    fn is_spoilt_by(&self, failure: &Failure) -> bool {
        let is_old = self.found_at.elapsed() > SHORTEST_LIFE;
        match failure.action {
            RetryAction::None => {
                failure.status().is_some() && (is_old || self.has_worked.load(Relaxed))
            }
            RetryAction::Retry | RetryAction::Reconnect => is_old,
            RetryAction::SlowDown | RetryAction::Restart => false,
        }
    }
}

/// One object's target, if its address redirects.
#[derive(Default)]
pub(crate) struct Shortcut(Mutex<Option<Renewal<Arc<Target>>>>);

#[derive(Clone)]
pub(crate) struct Web {
    transport: Transport,
    health: Arc<Health>,
}

/// The Hugging Face Hub and its mirrors sign a redirect for the one range that was asked for. Any other
/// server is first asked for a range, which saves a round trip where there is no redirect.
fn is_on_a_hub(address: &Url) -> bool {
    address.path().contains("/resolve/")
}

impl Web {
    pub(super) fn new(location: &Location, health: &Arc<Health>) -> Result<Self> {
        let options = ClientOptions::new().with_allow_http(!location.origin.starts_with("https"));
        Ok(Self { transport: Transport::new(&options, None)?, health: Arc::clone(health) })
    }

    pub(super) async fn get(&self, get: &Get<'_>) -> Result<Answer, Failure> {
        let address = get.location.address.as_ref().expect("the web's client gets web addresses");
        let Shortcut(shortcut) = get.shortcut;
        loop {
            let Some(renewal) = self.target_of(address, get.shortcut) else {
                let mut response = self.ask(address, address, get).await?;
                if let Some(Redirected(url)) = response.extensions_mut().remove() {
                    let target = Target::new(url);
                    target.has_worked.store(response.status().is_success(), Relaxed);
                    shortcut.lock().get_or_insert(Renewal::of(target));
                }
                return ranges::from_web(response, get).await;
            };
            let target = renewal.wait().await.inspect_err(|_| {
                shortcut.lock().take_if(|known| matches!(known.result(), Some(Err(_))));
            })?;
            let answer =
                async { ranges::from_web(self.ask(address, &target.url, get).await?, get).await };
            let failure = match answer.await {
                Err(failure) if target.is_spoilt_by(&failure) => failure,
                result => return result.inspect(|_| target.has_worked.store(true, Relaxed)),
            };
            self.replace(&target, address, get.shortcut);
            if failure.action != RetryAction::None {
                return Err(failure);
            }
        }
    }

    fn target_of(&self, address: &Url, Shortcut(known): &Shortcut) -> Option<Renewal<Arc<Target>>> {
        let mut known = known.lock();
        if known.is_none() && is_on_a_hub(address) {
            *known = Some(self.resolve(address));
        }
        known.clone()
    }

    /// Asks for a new target in place of `spoilt`, unless another request has done so.
    fn replace(&self, spoilt: &Arc<Target>, address: &Url, Shortcut(known): &Shortcut) {
        let mut known = known.lock();
        let current = known.as_ref().and_then(Renewal::result).and_then(Result::ok);
        if current.is_some_and(|current| Arc::ptr_eq(&current, spoilt)) {
            *known = Some(self.resolve(address));
        }
    }

    /// Finds where `address` leads for all ranges, by asking for none.
    fn resolve(&self, address: &Url) -> Renewal<Arc<Target>> {
        let (Self { transport, health }, address) = (self.clone(), address.clone());
        Renewal::start(async move {
            let attempt = || async {
                let request = request(&address, &address, &[])?;
                let is_here = |next: &Url| next.origin() == address.origin();
                match transport.send_while(request, is_here).await? {
                    Sent::Stopped(elsewhere) => Ok(elsewhere),
                    Sent::Answered(response) if response.status().is_success() => {
                        let redirected = response.extensions().get::<Redirected>();
                        Ok(redirected.map_or(&address, |Redirected(url)| url).clone())
                    }
                    Sent::Answered(refusal) => {
                        Err(Failure::of_reply(&Reply::read(*refusal).await?))
                    }
                }
            };
            Attempts::new(&health).run(health.metadata_timeout(), attempt).await.map(Target::new)
        })
    }

    /// Asks `url`, to which `address` has led, for a range.
    async fn ask(
        &self,
        address: &Url,
        url: &Url,
        get: &Get<'_>,
    ) -> Result<Response<Incoming>, Failure> {
        let range = format!("bytes={}-{}", get.range.start, get.range.end - 1);
        let mut headers = vec![(header::RANGE, &range)];
        headers
            .extend(get.version.and_then(Version::strong_tag).map(|tag| (header::IF_MATCH, tag)));
        self.transport.send(request(address, url, &headers)?).await
    }
}

/// A GET of `url`. The user and the password of `address` go only to its own server.
fn request(
    address: &Url,
    url: &Url,
    headers: &[(header::HeaderName, &String)],
) -> Result<HttpRequest, Failure> {
    let mut request = Request::get(uri_of(url)?).header(header::ACCEPT_ENCODING, "identity");
    for (name, value) in headers {
        request = request.header(name, *value);
    }
    let has_user = !address.username().is_empty() || address.password().is_some();
    if has_user && url.origin() == address.origin() {
        let pair = format!("{}:{}", address.username(), address.password().unwrap_or_default());
        let pair: Vec<u8> = percent_decode_str(&pair).collect();
        let basic = format!("Basic {}", BASE64_STANDARD.encode(pair));
        request = request.header(header::AUTHORIZATION, basic);
    }
    let refuse = |_| Failure::wrong_answer("the server's ETag cannot be sent back to it");
    request.body(HttpRequestBody::empty()).map_err(refuse)
}
