//! A client's TLS settings: which servers it trusts, and the certificate that it presents.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use gpupipe_pipeline::config::{ConfigError, Flag};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::http::files::{KeyPath, Reloadable, Watcher};
use crate::http::pem;

/// The `tls` table of a client. An empty value is the same as none.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "client_tls")]
pub struct ClientTls {
    /// The certificate authorities to trust, in place of the system's. The file may hold the
    /// server's own self-signed certificate.
    pub ca_file: PathBuf,
    /// The client certificate to present, with its chain.
    pub cert_file: PathBuf,
    /// The private key of `cert_file`.
    pub key_file: PathBuf,
    /// The name that the server's certificate must have, if that is not the URL's host.
    pub server_name: String,
    /// Accepts any server certificate, without verifying it.
    #[schemars(extend("default" = false))]
    pub insecure_skip_verify: Option<Flag>,
}

/// The certificate authorities that a client trusts.
#[derive(Debug)]
struct CaBundle {
    roots: Arc<RootCertStore>,
    /// The complete certificates of `ca_file`, for recognising a self-signed server.
    listed: Vec<CertificateDer<'static>>,
}

/// A client's validated `tls` table, kept up to date with its files.
#[derive(Default)]
pub(super) struct TlsSettings {
    authorities: Option<Reloadable<CaBundle>>,
    identity: Option<Reloadable<CertifiedKey>>,
    pub server_name: Option<ServerName<'static>>,
    skips_verification: bool,
    /// The system's root certificates, loaded on first use: a machine with no TLS may have none.
    system: OnceLock<Arc<CaBundle>>,
}

/// A snapshot of a `tls` table's files. Two snapshots are equal if no file was reloaded between
/// them.
pub(super) struct Certificates {
    authorities: Option<Arc<CaBundle>>,
    identity: Option<Arc<CertifiedKey>>,
}

impl PartialEq for Certificates {
    fn eq(&self, other: &Self) -> bool {
        self.authorities.as_ref().map(Arc::as_ptr) == other.authorities.as_ref().map(Arc::as_ptr)
            && self.identity.as_ref().map(Arc::as_ptr) == other.identity.as_ref().map(Arc::as_ptr)
    }
}

impl TlsSettings {
    pub(super) fn new(tls: ClientTls, files: &Watcher) -> Result<Self, ConfigError> {
        let key_path = KeyPath::of("tls");
        let file = |key, path: &PathBuf| files.file(key_path.key(key), path);
        let identity = match (file("cert_file", &tls.cert_file), file("key_file", &tls.key_file)) {
            (Some(chain), Some(key)) => Some(files.watch([chain, key], pem::identity)?),
            (None, None) => None,
            _ => {
                return Err(
                    key_path.error("half of a pair is missing", "give `cert_file` and `key_file`")
                );
            }
        };
        let authorities = file("ca_file", &tls.ca_file).map(|file| {
            files.watch([file], |[file]| {
                Ok(CaBundle { roots: pem::roots(&file)?, listed: pem::certificates(&file)? })
            })
        });
        let server_name = Some(tls.server_name).filter(|name| !name.is_empty());
        let server_name = server_name.map(ServerName::try_from).transpose().map_err(|_| {
            key_path.key("server_name").error("this is not a host's name", "give it without a port")
        })?;
        Ok(Self {
            authorities: authorities.transpose()?,
            identity,
            server_name,
            skips_verification: tls.insecure_skip_verify == Some(Flag(true)),
            system: OnceLock::new(),
        })
    }

    /// Whether the `tls` table sets anything that has an effect only on `https` URLs.
    pub(super) fn expects_tls(&self) -> bool {
        self.authorities.is_some() || self.identity.is_some() || self.server_name.is_some()
    }

    pub(super) fn certificates(&self) -> Certificates {
        Certificates {
            authorities: self.authorities.as_ref().and_then(Reloadable::get),
            identity: self.identity.as_ref().and_then(Reloadable::get),
        }
    }

    fn system(&self) -> Result<Arc<CaBundle>, String> {
        if let Some(known) = self.system.get() {
            return Ok(known.clone());
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            return Err(
                "cannot check https servers: the system has no root certificates. Install \
                        the ca-certificates package, or set `tls.ca_file` or SSL_CERT_FILE"
                    .into(),
            );
        }
        let loaded = CaBundle { roots: roots.into(), listed: Vec::new() };
        Ok(self.system.get_or_init(|| loaded.into()).clone())
    }

    /// Builds the `rustls` config. Unless TLS `is_needed`, the config trusts no server, and the
    /// system's root certificates are not loaded.
    pub(super) fn config(
        &self,
        certificates: &Certificates,
        is_needed: bool,
    ) -> Result<ClientConfig, String> {
        let provider = pem::provider();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider);
        let builder = builder.with_safe_default_protocol_versions().map_err(|e| e.to_string())?;
        if !is_needed {
            return Ok(builder
                .with_root_certificates(RootCertStore::empty())
                .with_no_client_auth());
        }
        let authorities = match &certificates.authorities {
            _ if self.skips_verification => None,
            Some(configured) => Some(configured.clone()),
            None => Some(self.system()?),
        };
        let verifier = Arc::new(Verifier { authorities, algorithms });
        let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
        Ok(match certificates.identity.clone() {
            Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
            None => builder.with_no_client_auth(),
        })
    }
}

/// Verifies server certificates as `rustls` does, and also accepts a self-signed certificate that
/// `ca_file` lists.
#[derive(Debug)]
struct Verifier {
    /// The trusted authorities, or `None` under `insecure_skip_verify`.
    authorities: Option<Arc<CaBundle>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(CaBundle { roots, listed }) = self.authorities.as_deref() {
            let parsed = ParsedCertificate::try_from(certificate)?;
            let all = self.algorithms.all;
            match verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, all) {
                // `openssl req -x509` marks a self-signed certificate as an authority. Accept such
                // a certificate if `ca_file` lists it; its dates were checked before this error.
                // `rustls` has no variant for the error, so it is recognised by its text.
                Err(error)
                    if listed.contains(certificate)
                        && error.to_string().contains("CaUsedAsEndEntity") => {}
                other => other?,
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
