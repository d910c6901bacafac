//! Parses certificates and keys from PEM files.
//!
//! The PEM parser's errors can quote the file, so they are never shown.

use std::sync::Arc;

use gpupipe_pipeline::config::ConfigError;
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::files::FileText;

pub(super) fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The file's bytes without indentation, which a PEM block keeps when it is copied out of YAML.
fn unindented(file: &FileText<'_>) -> Vec<u8> {
    file.text.lines().flat_map(|line| [line.trim(), "\n"]).collect::<String>().into()
}

pub(super) fn certificates(
    file: &FileText<'_>,
) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let fix = "give a PEM file, with BEGIN CERTIFICATE and END CERTIFICATE lines";
    match CertificateDer::pem_slice_iter(&unindented(file)).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(file.error("holds no certificate", fix)),
        Ok(found) => Ok(found),
        Err(_) => Err(file.error("is cut short or damaged", fix)),
    }
}

/// Parses trusted authorities. Invalid certificates are skipped, since a system's bundle may have
/// some.
pub(super) fn roots(file: &FileText<'_>) -> Result<Arc<RootCertStore>, ConfigError> {
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates(file)?) {
        (0, _) => Err(file.error("holds no valid certificate", "give the authority's PEM file")),
        _ => Ok(roots.into()),
    }
}

/// Parses a certificate chain and its private key, and checks that they belong together.
pub(super) fn identity([chain, key]: [FileText<'_>; 2]) -> Result<CertifiedKey, ConfigError> {
    let certificates = certificates(&chain)?;
    if key.text.contains("ENCRYPTED PRIVATE") || key.text.contains(",ENCRYPTED") {
        return Err(key.error("is encrypted", "decrypt it, as with `openssl pkey`"));
    }
    let private = PrivateKeyDer::from_pem_slice(&unindented(&key))
        .map_err(|_| key.error("holds no whole private key", "give the key's PEM file"))?;
    CertifiedKey::from_der(certificates, private, &provider()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => key.error(
            format_args!("is not the key of {}", chain.path()),
            "give a pair that belongs together, with its own certificate first in the chain",
        ),
        rustls::Error::InvalidCertificate(cause) => {
            chain.error(format_args!("cannot be used: {cause}"), "give an X.509 v3 certificate")
        }
        _ => key.error("cannot be used", "give an RSA (2048 to 4096), P-256, P-384 or Ed25519 key"),
    })
}
