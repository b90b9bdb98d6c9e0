//! The TLS configuration of one connection. It installs no process-wide crypto provider.

use std::sync::{Arc, OnceLock};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

/// The contents of the files in [`Tls`](crate::Tls).
pub(super) struct PemFiles {
    pub authorities: Option<Vec<u8>>,
    /// The certificate chain and the private key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

/// What the TLS connections of one client share.
#[derive(Default)]
pub(super) struct TlsContext {
    system_roots: OnceLock<Arc<RootCertStore>>,
    /// A name that a certificate may have instead of the server's IP address.
    pub service_name: OnceLock<ServerName<'static>>,
}

impl TlsContext {
    /// Returns `None` if the system's root certificates cannot be read at present.
    pub async fn load_system_roots(&self) -> Option<Arc<RootCertStore>> {
        if let Some(roots) = self.system_roots.get() {
            return Some(roots.clone());
        }
        let loaded = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(loaded.ok()?.certs);
        (!roots.is_empty()).then(|| self.system_roots.get_or_init(|| roots.into()).clone())
    }

    /// `system_roots` replace `files.authorities`. An error names the invalid option.
    pub fn build_config(
        &self,
        files: PemFiles,
        system_roots: Option<Arc<RootCertStore>>,
    ) -> Result<Arc<ClientConfig>, String> {
        let provider = CryptoProvider::get_default().cloned();
        #[allow(deprecated, reason = "ring needs only a C compiler; a program can install another")]
        let provider = provider.unwrap_or_else(|| Arc::new(ring::default_provider()));
        let trusted = parse_certificates("tls.ca_file", &files.authorities.unwrap_or_default())?;
        let roots = system_roots.unwrap_or_else(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(trusted.iter().cloned());
            Arc::new(roots)
        });
        let webpki =
            WebPkiServerVerifier::builder_with_provider(roots, provider.clone())
                .build()
                .map_err(|error| format!("tls.ca_file has no usable PEM certificate: {error}"))?;
        let verifier = Verifier { webpki, trusted, service_name: self.service_name.get().cloned() };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| format!("the rustls crypto provider is unusable: {error}"))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let Some((chain, key)) = files.identity else {
            return Ok(Arc::new(builder.with_no_client_auth()));
        };
        let key = PrivateKeyDer::from_pem_slice(&key)
            .map_err(|error| format!("tls.key_file has no PEM private key: {error}"))?;
        let config =
            builder.with_client_auth_cert(parse_certificates("tls.cert_file", &chain)?, key);
        config.map(Arc::new).map_err(|error| format!("tls.cert_file and tls.key_file: {error}"))
    }
}

fn parse_certificates(setting: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let certificates: Result<_, _> = CertificateDer::pem_slice_iter(pem).collect();
    certificates.map_err(|error| format!("{setting} is not valid PEM: {error}"))
}

/// Standard verification, which also accepts an unexpired certificate that is itself in
/// `tls.ca_file`, and `service_name` for a server that is known only by its IP address.
#[derive(Debug)]
struct Verifier {
    webpki: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
    service_name: Option<ServerName<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verify_as = |name: &ServerName<'_>| {
            self.webpki.verify_server_cert(certificate, intermediates, name, ocsp_response, now)
        };
        let Err(error) = verify_as(server_name) else { return Ok(ServerCertVerified::assertion()) };
        // webpki checks the validity period first, so any other error implies that it is valid.
        let is_out_of_date = matches!(
            error,
            Error::InvalidCertificate(
                CertificateError::Expired
                    | CertificateError::ExpiredContext { .. }
                    | CertificateError::NotValidYet
                    | CertificateError::NotValidYetContext { .. }
            )
        );
        if !is_out_of_date && self.trusted.contains(certificate) {
            return Ok(ServerCertVerified::assertion());
        }
        match (&self.service_name, server_name) {
            (Some(name), ServerName::IpAddress(_)) => verify_as(name),
            _ => Err(error),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}
