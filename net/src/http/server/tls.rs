//! A listener's TLS settings: the certificate that it presents, and the client certificates that it
//! accepts.

use std::path::PathBuf;
use std::sync::Arc;

use gpupipe_pipeline::config::ConfigError;
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::http::files::{KeyPath, Reloadable, Watcher};
use crate::http::pem;

/// The `tls` table of a listener.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "listener_tls")]
pub struct ServerTls {
    /// The certificate to present, with its chain. The listener then speaks only TLS 1.2 and 1.3.
    cert_file: PathBuf,
    /// The private key of `cert_file`.
    key_file: PathBuf,
    /// Clients must present a certificate from one of these authorities. A client's self-signed
    /// certificate is refused if it is marked as an authority. Revocation lists are not read.
    client_ca_file: Option<PathBuf>,
}

/// The settings for a listener's TLS handshakes. They are replaced when `client_ca_file` changes.
pub(super) struct HandshakeConfig {
    pub config: Arc<ServerConfig>,
    clients: Arc<dyn ClientCertVerifier>,
}

impl HandshakeConfig {
    /// Whether these settings accept a chain that a client presented under earlier settings.
    pub(super) fn accepts(&self, chain: &[CertificateDer<'_>]) -> bool {
        let Some((leaf, intermediates)) = chain.split_first() else { return true };
        self.clients.verify_client_cert(leaf, intermediates, UnixTime::now()).is_ok()
    }
}

/// Gives `rustls` the listener's current certificate for each handshake.
struct Identity(Reloadable<CertifiedKey>);

impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Identity")
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.get()
    }
}

impl ServerTls {
    pub(super) fn is_mutual(&self) -> bool {
        self.client_ca_file.is_some()
    }

    /// Reads the certificate files, and registers them for reloading.
    ///
    /// If the listener `has_probes` (health checks), a client with no certificate passes the
    /// handshake, and its other requests must be refused later.
    pub(super) fn watch(
        self,
        key_path: &KeyPath,
        files: &Watcher,
        has_probes: bool,
    ) -> Result<Reloadable<HandshakeConfig>, ConfigError> {
        // An empty path is a config error. It may be empty by mistake, as from an unset variable,
        // and must not then turn a TLS check off.
        let file = |key, path: &PathBuf| {
            let empty =
                || key_path.key(key).error("the path is empty", "give one, or remove the key");
            files.file(key_path.key(key), path).ok_or_else(empty)
        };
        let pair = [file("cert_file", &self.cert_file)?, file("key_file", &self.key_file)?];
        let identity = Arc::new(Identity(files.watch(pair, pem::identity)?));
        let Some(path) = &self.client_ca_file else {
            let handshake_config =
                handshake_config(identity, WebPkiClientVerifier::no_client_auth());
            return handshake_config
                .map(Reloadable::fixed)
                .map_err(|error| key_path.error(error.to_string(), ""));
        };
        files.watch([file("client_ca_file", path)?], move |[file]| {
            let unusable = |error: &dyn std::fmt::Display| {
                file.error(format_args!("cannot be used: {error}"), "give the authority's PEM file")
            };
            let verifier =
                WebPkiClientVerifier::builder_with_provider(pem::roots(&file)?, pem::provider());
            let verifier = if has_probes { verifier.allow_unauthenticated() } else { verifier };
            let verifier = verifier.build().map_err(|error| unusable(&error))?;
            handshake_config(identity.clone(), verifier).map_err(|error| unusable(&error))
        })
    }
}

fn handshake_config(
    identity: Arc<Identity>,
    clients: Arc<dyn ClientCertVerifier>,
) -> Result<HandshakeConfig, rustls::Error> {
    let mut config = ServerConfig::builder_with_provider(pem::provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients.clone())
        .with_cert_resolver(identity);
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(HandshakeConfig { config: config.into(), clients })
}
