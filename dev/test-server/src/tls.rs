//! A TLS identity that nobody trusts. It is made at run time, so that no key is kept anywhere.

use std::error::Error;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::PrivatePkcs8KeyDer;

/// Also gives the certificate, as PEM.
pub(crate) fn self_signed() -> Result<(Arc<ServerConfig>, String), Box<dyn Error>> {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into())?;
    Ok((Arc::new(config), identity.cert.pem()))
}
