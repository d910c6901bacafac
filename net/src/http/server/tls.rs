//! The certificate that a listener shows, and those that it asks of its clients.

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
    /// The certificate to show, with its chain. The listener then speaks only TLS 1.2 and 1.3.
    cert_file: PathBuf,
    /// The private key of `cert_file`.
    key_file: PathBuf,
    /// Clients must show a certificate from one of these authorities. A client's own self-signed
    /// certificate will not do if it is marked as an authority. Revocation lists are not read.
    client_ca_file: Option<PathBuf>,
}

/// What a handshake is made with. It is replaced when the clients' authorities change.
pub(super) struct HandshakeConfig {
    pub config: Arc<ServerConfig>,
    clients: Arc<dyn ClientCertVerifier>,
}

impl HandshakeConfig {
    /// Whether it would accept the chain that a client showed under earlier terms.
    pub(super) fn accepts(&self, chain: &[CertificateDer<'_>]) -> bool {
        chain.split_first().is_none_or(|(own, rest)| {
            self.clients.verify_client_cert(own, rest, UnixTime::now()).is_ok()
        })
    }
}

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

    /// If the listener `has_probes`, a client with no certificate gets through the handshake, and
    /// must be refused later.
    pub(super) fn watch(
        self,
        key_path: &KeyPath,
        files: &Watcher,
        has_probes: bool,
    ) -> Result<Reloadable<HandshakeConfig>, ConfigError> {
        // A variable that is empty by mistake must not open the listener.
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
