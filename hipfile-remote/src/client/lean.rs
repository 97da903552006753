//! Connections for ranged reads, with small buffers.
//!
//! `reqwest` lets a connection's buffers grow past a megabyte, and has no setting for that. With hundreds
//! of connections that is as much memory as the pieces take, and none of it stays in a CPU's cache.
//! So a read goes through the same libraries, put together here. What needs more, such as a proxy or a
//! redirect, is left to `reqwest`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{io, vec};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector as TcpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService, ReqwestConnector,
};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::{ClientConfig, RootCertStore};

use super::{CONNECT_TIMEOUT, IDLE_TIME, USER_AGENT};

/// The most bytes that one read of a socket takes.
const BUFFER_BYTES: usize = 128 << 10;

/// Whether a client's connections use TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scheme {
    Http,
    Https,
}

#[derive(Debug)]
pub(crate) struct Lean {
    client: Client<HttpsConnector<TcpConnector<Shuffled>>, Empty<Bytes>>,
    scheme: Scheme,
    proxies: Matcher,
}

impl Lean {
    /// Gives `None` if TLS cannot be set up. `reqwest` then has the reads, and says why they fail.
    pub(super) fn new(scheme: Scheme) -> Option<Self> {
        let provider = CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| aws_lc_rs::default_provider().into());
        let tls = match scheme {
            Scheme::Https => {
                HttpsConnectorBuilder::new().with_provider_and_platform_verifier(provider).ok()?
            }
            // Reading the system's certificates would take longer than a request.
            Scheme::Http => {
                let versions = ClientConfig::builder_with_provider(provider)
                    .with_safe_default_protocol_versions();
                let config = versions.ok()?.with_root_certificates(RootCertStore::empty());
                HttpsConnectorBuilder::new().with_tls_config(config.with_no_client_auth())
            }
        };
        let mut tcp = TcpConnector::new_with_resolver(Shuffled);
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIME)
            .http1_max_buf_size(BUFFER_BYTES)
            .build(tls.https_or_http().enable_http1().wrap_connector(tcp));
        Some(Self { client, scheme, proxies: Matcher::from_system() })
    }

    /// Gives `None` if the request is one for `reqwest`.
    pub(super) async fn get(
        &self,
        uri: &Uri,
        headers: &HeaderMap,
    ) -> Result<Option<Response<Incoming>>, HttpError> {
        let scheme = if uri.scheme_str() == Some("https") { Scheme::Https } else { Scheme::Http };
        if scheme != self.scheme || self.proxies.intercept(uri).is_some() {
            return Ok(None);
        }
        let mut request = Request::new(Empty::new());
        *request.uri_mut() = uri.clone();
        *request.headers_mut() = headers.clone();
        request
            .headers_mut()
            .entry(header::USER_AGENT)
            .or_insert(HeaderValue::from_static(USER_AGENT));
        let response = self.client.request(request).await.map_err(|cause| {
            let kind = if cause.is_connect() {
                HttpErrorKind::Connect
            } else {
                HttpErrorKind::Interrupted
            };
            HttpError::new(kind, cause)
        })?;
        Ok(Some(response).filter(|response| !response.status().is_redirection()))
    }
}

/// Gives a host's addresses in a new order each time, which spreads the connections over its servers.
#[derive(Clone, Debug)]
struct Shuffled;

impl tower_service::Service<Name> for Shuffled {
    type Response = vec::IntoIter<SocketAddr>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        Box::pin(async move {
            let mut addresses: Vec<_> =
                tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            // The system has put first the family that this machine can reach.
            let is_first_v4 = addresses.first().is_some_and(SocketAddr::is_ipv4);
            fastrand::shuffle(&mut addresses);
            addresses.sort_by_key(|address| address.is_ipv4() != is_first_v4);
            Ok(addresses.into_iter())
        })
    }
}

/// Has a store make its ranged reads through a [`Lean`], if there is one.
#[derive(Clone, Debug)]
pub(super) struct ForReads(pub(super) Option<Arc<Lean>>);

impl HttpConnector for ForReads {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let usual = ReqwestConnector::default().connect(options)?;
        Ok(match &self.0 {
            Some(lean) => HttpClient::new(Divided { lean: Arc::clone(lean), usual }),
            None => usual,
        })
    }
}

#[derive(Debug)]
struct Divided {
    lean: Arc<Lean>,
    usual: HttpClient,
}

#[async_trait::async_trait]
impl HttpService for Divided {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_read =
            request.method() == Method::GET && request.headers().contains_key(header::RANGE);
        if is_read && let Some(response) = self.lean.get(request.uri(), request.headers()).await? {
            let cut = |cause| HttpError::new(HttpErrorKind::Interrupted, cause);
            return Ok(response.map(|body| HttpResponseBody::new(body.map_err(cut))));
        }
        self.usual.execute(request).await
    }
}
