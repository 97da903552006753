//! Which servers' certificates are trusted.

use std::sync::{Arc, OnceLock};

use hipfile_core::base::error::{self, Result};
use object_store::{ClientConfigKey, ClientOptions};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::is_set;

#[derive(Debug)]
pub(super) struct Tls {
    /// The authorities that the user has named.
    own: RootCertStore,
    trusts_system: bool,
    trusts_anyone: bool,
    /// Reading the system's authorities takes longer than a request, and plain HTTP needs none.
    config: OnceLock<Result<Arc<ClientConfig>, rustls::Error>>,
}

impl Tls {
    pub(super) fn new(options: &ClientOptions, ca_bundle: Option<&str>) -> Result<Self> {
        let mut own = RootCertStore::empty();
        let mut add = |name: &'static str, pem: &[u8]| {
            let (added, _) =
                own.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
            if added == 0 { Err(error::invalid(name, "it has no PEM certificate")) } else { Ok(()) }
        };
        if let Some(path) = ca_bundle {
            let unreadable = |cause| error::invalid("AWS_CA_BUNDLE", format!("{path:?}: {cause}"));
            add("AWS_CA_BUNDLE", &std::fs::read(path).map_err(unreadable)?)?;
        }
        if let Some(pem) = options.get_config_value(&ClientConfigKey::ProxyCaCertificate) {
            add("proxy_ca_certificate", pem.as_bytes())?;
        }
        Ok(Self {
            own,
            trusts_system: !is_set(options, ClientConfigKey::NoSystemCertificates),
            trusts_anyone: is_set(options, ClientConfigKey::AllowInvalidCertificates),
            config: OnceLock::new(),
        })
    }

    pub(super) fn config(&self) -> Result<Arc<ClientConfig>, rustls::Error> {
        self.config.get_or_init(|| self.build().map(Arc::new)).clone()
    }

    fn build(&self) -> Result<ClientConfig, rustls::Error> {
        let provider = CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| aws_lc_rs::default_provider().into());
        let anyone = Anyone(provider.signature_verification_algorithms);
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = if self.trusts_anyone {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(anyone))
        } else {
            let mut roots = self.own.clone();
            if self.trusts_system {
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            }
            builder.with_root_certificates(roots)
        };
        Ok(builder.with_no_client_auth())
    }
}

/// Takes any certificate, as the option `allow_invalid_certificates` asks.
#[derive(Debug)]
struct Anyone(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
