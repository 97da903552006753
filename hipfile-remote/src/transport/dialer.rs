//! Opens a connection to a server, directly or through a proxy.

use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{io, vec};

use futures_util::future::BoxFuture;
use hipfile_core::base::error::{self, Result};
use hyper::http::uri::Scheme;
use hyper::{Uri, header};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use object_store::client::HttpRequest;
use object_store::{ClientConfigKey, ClientOptions};
use socket2::SockRef;
use tokio::net::TcpStream;
use tower_service::Service;

use super::connection::{Connection, Socket};
use super::is_set;
use super::tls::Tls;
use crate::failure::Failure;
use crate::watchdog;

/// The most bytes that wait in a socket to be sent. We see no progress while those drain, and by
/// default they may be megabytes.
const MOST_UNSENT_BYTES: u32 = 256 << 10;

type AnyError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug)]
pub(super) struct Dialer {
    tls: Tls,
    proxies: Matcher,
    resolver: Resolver,
}

fn is_secure(uri: &Uri) -> bool {
    uri.scheme() == Some(&Scheme::HTTPS)
}

impl Dialer {
    pub(super) fn new(options: &ClientOptions, ca_bundle: Option<&str>) -> Result<Self> {
        let proxies = match options.get_config_value(&ClientConfigKey::ProxyUrl) {
            None => Matcher::from_system(),
            // The matcher would ignore it, and the requests would go around the proxy.
            Some(url) if url.parse::<Uri>().is_err() => {
                return Err(error::invalid("settings", "proxy_url is not a URL"));
            }
            Some(url) => {
                let excluded = options.get_config_value(&ClientConfigKey::ProxyExcludes);
                Matcher::builder().all(url).no(excluded.unwrap_or_default()).build()
            }
        };
        let resolver = Resolver { shuffles: is_set(options, ClientConfigKey::RandomizeAddresses) };
        Ok(Self { tls: Tls::new(options, ca_bundle)?, proxies, resolver })
    }

    /// Leaves as much of a request's URL as its connection's peer needs. A proxy of plain HTTP needs all.
    pub(super) fn address(&self, request: &mut HttpRequest) {
        match self.proxies.intercept(request.uri()).filter(|_| !is_secure(request.uri())) {
            Some(proxy) => {
                if let Some(password) = proxy.basic_auth() {
                    request.headers_mut().insert(header::PROXY_AUTHORIZATION, password.clone());
                }
            }
            None => {
                let path = request.uri().path_and_query().cloned();
                *request.uri_mut() = path.map_or_else(Uri::default, Uri::from);
            }
        }
    }

    pub(super) async fn connect(
        &self,
        uri: &Uri,
        timeout: Duration,
    ) -> Result<Connection, Failure> {
        let mut tcp = HttpConnector::new_with_resolver(self.resolver);
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(timeout));
        let socket = self.open(Tcp(tcp), uri).await;
        Connection::over(socket.map_err(|cause| Failure::unreachable(&*cause))?).await
    }

    async fn open(&self, mut tcp: Tcp, uri: &Uri) -> Result<Box<dyn Socket>, AnyError> {
        let proxy = self.proxies.intercept(uri);
        let peer = proxy.as_ref().map_or(uri, |proxy| proxy.uri()).clone();
        if !is_secure(uri) && peer.scheme() == Some(&Scheme::HTTP) {
            return Ok(Box::new(tcp.call(peer).await?));
        }
        let tls = self.tls.config()?;
        let mut direct = HttpsConnector::from((tcp, tls.clone()));
        let Some(proxy) = proxy.filter(|_| is_secure(uri)) else {
            return Ok(Box::new(direct.call(peer).await?));
        };
        let mut tunnel = Tunnel::new(peer, direct);
        if let Some(password) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(password.clone());
        }
        Ok(Box::new(HttpsConnector::from((tunnel, tls)).call(uri.clone()).await?))
    }
}

/// Opens a TCP connection with our options.
#[derive(Clone)]
struct Tcp(HttpConnector<Resolver>);

impl Service<Uri> for Tcp {
    type Response = TokioIo<TcpStream>;
    type Error = AnyError;
    type Future = BoxFuture<'static, Result<Self::Response, AnyError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), AnyError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let connecting = self.0.call(uri);
        Box::pin(async {
            let stream = connecting.await?;
            watchdog::note_progress();
            // A sandbox's kernel may lack the option.
            let _ = SockRef::from(stream.inner()).set_tcp_notsent_lowat(MOST_UNSENT_BYTES);
            Ok(stream)
        })
    }
}

#[derive(Clone, Copy, Debug)]
struct Resolver {
    /// Whether it gives a host's addresses in a new order each time, which spreads the connections
    /// over its servers.
    shuffles: bool,
}

impl Service<Name> for Resolver {
    type Response = vec::IntoIter<SocketAddr>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let Self { shuffles } = *self;
        Box::pin(async move {
            let mut addresses: Vec<_> =
                tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            if shuffles {
                // The system has put first the family that this machine can reach.
                let is_first_v4 = addresses.first().is_some_and(SocketAddr::is_ipv4);
                fastrand::shuffle(&mut addresses);
                addresses.sort_by_key(|address| address.is_ipv4() != is_first_v4);
            }
            Ok(addresses.into_iter())
        })
    }
}
