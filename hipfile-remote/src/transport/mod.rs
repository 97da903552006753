//! HTTP/1.1 for every request: those of `object_store`, and those to the web.
//!
//! It is `hyper` with no `reqwest` above it, whose connections would each buffer a megabyte and would not
//! tell when bytes are sent. HTTP/2 would put all requests on one connection, and it is connections
//! whose speed servers limit.

mod connection;
mod dialer;
mod pool;
mod reply;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use hipfile_core::base::error::{self, Result};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Response, StatusCode, Uri};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use url::{Position, Url};

pub(crate) use self::connection::Incoming;
use self::dialer::Dialer;
use self::pool::Pool;
pub(crate) use self::reply::Reply;
use crate::failure::Failure;
use crate::watchdog;

const USER_AGENT: &str = concat!("hipfile/", env!("CARGO_PKG_VERSION"));

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// An idle connection is closed after this long, which is before S3 would close it.
const IDLE_TIME: Duration = Duration::from_secs(15);

const MOST_REDIRECTS: usize = 10;

/// Whether a flag is on, in any spelling that `object_store` takes.
pub(crate) fn is_true(text: &str) -> bool {
    ["1", "true", "on", "yes", "y"].contains(&&*text.to_ascii_lowercase())
}

fn is_set(options: &ClientOptions, key: ClientConfigKey) -> bool {
    options.get_config_value(&key).is_some_and(|text| is_true(&text))
}

fn duration(options: &ClientOptions, key: ClientConfigKey, default: Duration) -> Result<Duration> {
    let Some(text) = options.get_config_value(&key) else { return Ok(default) };
    humantime::parse_duration(&text)
        .map_err(|_| error::invalid("settings", format!("{} is not a duration", key.as_ref())))
}

/// Its clones share their connections.
#[derive(Clone, Debug)]
pub(crate) struct Transport {
    dialer: Arc<Dialer>,
    pool: Arc<Pool>,
    user_agent: HeaderValue,
    allows_http: bool,
    connect_timeout: Duration,
}

/// Where redirects have led. It is an extension of the answer.
#[derive(Clone)]
pub(crate) struct Redirected(pub(crate) Url);

impl Transport {
    /// It also trusts the authorities in the file `ca_bundle`.
    pub(crate) fn new(options: &ClientOptions, ca_bundle: Option<&str>) -> Result<Self> {
        let user_agent = options.get_config_value(&ClientConfigKey::UserAgent);
        let idle_time = duration(options, ClientConfigKey::PoolIdleTimeout, IDLE_TIME)?;
        Ok(Self {
            dialer: Arc::new(Dialer::new(options, ca_bundle)?),
            pool: Arc::new(Pool::new(idle_time)),
            user_agent: user_agent
                .and_then(|text| text.parse().ok())
                .unwrap_or(HeaderValue::from_static(USER_AGENT)),
            allows_http: is_set(options, ClientConfigKey::AllowHttp),
            connect_timeout: duration(options, ClientConfigKey::ConnectTimeout, CONNECT_TIMEOUT)?,
        })
    }

    /// Gives the head of the answer, whatever its status, once the redirects have been followed.
    pub(crate) async fn send(&self, request: HttpRequest) -> Result<Response<Incoming>, Failure> {
        match self.send_while(request, |_| true).await? {
            Sent::Answered(response) => Ok(*response),
            Sent::Stopped(_) => unreachable!("every redirect is followed"),
        }
    }

    /// The same, but it stops before an address that `follows` refuses.
    pub(crate) async fn send_while(
        &self,
        mut request: HttpRequest,
        follows: impl Fn(&Url) -> bool,
    ) -> Result<Sent, Failure> {
        let mut redirected = None;
        for _ in 0..=MOST_REDIRECTS {
            let mut response = self.send_once(request.clone()).await?;
            let Some(next) = redirect(&request, &response)? else {
                if let Some(url) = redirected {
                    response.extensions_mut().insert(Redirected(url));
                }
                return Ok(Sent::Answered(Box::new(response)));
            };
            // Reading to the end leaves the connection fit for the next request.
            Reply::read(response).await?;
            if !follows(&next) {
                return Ok(Sent::Stopped(next));
            }
            let uri = uri_of(&next)?;
            if (uri.scheme(), uri.authority())
                != (request.uri().scheme(), request.uri().authority())
            {
                // The next host must not get what was meant for this one.
                request.headers_mut().remove(header::AUTHORIZATION);
                request.headers_mut().remove(header::HOST);
            }
            *request.uri_mut() = uri;
            redirected = Some(next);
        }
        Err(refused_address("too many redirects"))
    }

    async fn send_once(&self, mut request: HttpRequest) -> Result<Response<Incoming>, Failure> {
        let uri = request.uri().clone();
        let authority = match (uri.scheme_str(), uri.authority()) {
            (Some("https"), Some(authority)) => authority,
            (Some("http"), Some(authority)) if self.allows_http => authority,
            _ => return Err(refused_address("it is not an https:// URL")),
        };
        let host = authority.as_str().parse().map_err(refused_address)?;
        request.headers_mut().entry(header::HOST).or_insert(host);
        request.headers_mut().entry(header::USER_AGENT).or_insert(self.user_agent.clone());
        self.dialer.address(&mut request);

        let server = format!("{}://{authority}", uri.scheme_str().unwrap_or_default());
        let connection = match self.pool.take(&server) {
            Some(idle) => idle,
            None => self.dialer.connect(&uri, self.connect_timeout).await?,
        };
        let pool = Arc::clone(&self.pool);
        connection.send(request, move |idle| pool.put(server, idle)).await
    }
}

/// How a request has ended that need not follow every redirect.
pub(crate) enum Sent {
    Answered(Box<Response<Incoming>>),
    /// A redirect leads here.
    Stopped(Url),
}

fn refused_address(reason: impl std::fmt::Display) -> Failure {
    Failure::wrong_answer(format!("the address or its redirect is refused: {reason}"))
}

/// What is sent of a URL. That is neither its user and password, nor its fragment.
pub(crate) fn uri_of(url: &Url) -> Result<Uri, Failure> {
    let text = format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterQuery]);
    text.parse().map_err(refused_address)
}

/// Where an answer leads, if the request can be made there as it is.
fn redirect(request: &HttpRequest, response: &Response<Incoming>) -> Result<Option<Url>, Failure> {
    let is_followed = match response.status() {
        StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => true,
        StatusCode::MOVED_PERMANENTLY | StatusCode::FOUND | StatusCode::SEE_OTHER => {
            matches!(*request.method(), Method::GET | Method::HEAD)
        }
        _ => false,
    };
    let Some(target) = response.headers().get(header::LOCATION).filter(|_| is_followed) else {
        return Ok(None);
    };
    let here = Url::parse(&request.uri().to_string()).map_err(refused_address)?;
    here.join(&String::from_utf8_lossy(target.as_bytes())).map(Some).map_err(refused_address)
}

/// A store connects once for itself, and again for a token service, which may be plain HTTP.
impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let timeout = duration(options, ClientConfigKey::ConnectTimeout, self.connect_timeout);
        Ok(HttpClient::new(Self {
            allows_http: is_set(options, ClientConfigKey::AllowHttp),
            connect_timeout: timeout.unwrap_or(self.connect_timeout),
            ..self.clone()
        }))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    /// Leaves the outcome with the watchdog. Only an object's bytes are streamed.
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_read = request.headers().contains_key(header::RANGE);
        let exchange = async {
            let response = self.send(request).await?;
            if is_read && response.status().is_success() {
                return Ok((Reply::head_of(&response), response.map(HttpResponseBody::new)));
            }
            let reply = Reply::read(response).await?;
            let response = reply.to_response();
            Ok::<_, Failure>((reply, response))
        };
        match exchange.await {
            Ok((reply, response)) => {
                watchdog::note_outcome(Ok(reply));
                Ok(response)
            }
            Err(failure) => {
                watchdog::note_outcome(Err(failure.clone()));
                Err(HttpError::new(HttpErrorKind::Unknown, failure.error))
            }
        }
    }
}
