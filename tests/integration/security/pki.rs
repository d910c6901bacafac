//! Makes the certificates for a test, and a TLS client that uses them.

use std::net::TcpStream;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

pub(super) const SERVER: &str = "cert_file = '@/cert.pem', key_file = '@/key.pem'";
pub(super) const MUTUAL: &str =
    "cert_file = '@/cert.pem', key_file = '@/key.pem', client_ca_file = '@/ca.pem'";
pub(super) const CLIENT: &str =
    "cert_file = '@/cert.pem', key_file = '@/key.pem', ca_file = '@/ca.pem'";

/// A certificate authority, and a certificate and key from it for both client and server, in PEM.
#[derive(Clone)]
pub(crate) struct Pki {
    pub ca: String,
    pub cert: String,
    pub key: String,
}

pub(super) fn authority(name: &str) -> CertificateParams {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, format!("{name} {}", fastrand::u64(..)));
    params
}

impl Pki {
    pub(crate) fn new() -> Self {
        Self::naming(&["localhost", "127.0.0.1"])
    }

    pub(crate) fn naming(names: &[&str]) -> Self {
        let ca =
            CertifiedIssuer::self_signed(authority("ca"), KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        let cert = CertificateParams::new(names).unwrap().signed_by(&key, &ca).unwrap();
        Self { ca: ca.pem(), cert: cert.pem(), key: key.serialize_pem() }
    }

    /// Makes a self-signed certificate, which also serves as the authority.
    pub(super) fn self_signed(params: &CertificateParams) -> Self {
        let key = KeyPair::generate().unwrap();
        let cert = params.self_signed(&key).unwrap().pem();
        Self { ca: cert.clone(), cert, key: key.serialize_pem() }
    }

    /// Opens a TLS connection, trusting this authority. Presents `identity`'s certificate, if any.
    pub(super) fn connect(
        &self,
        url: &str,
        identity: Option<&Self>,
    ) -> StreamOwned<ClientConnection, TcpStream> {
        let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate(&self.ca)).unwrap();
        #[allow(deprecated, reason = "ring is the only provider that is built")]
        let config = ClientConfig::builder().with_root_certificates(roots);
        let config = match identity {
            None => config.with_no_client_auth(),
            Some(identity) => {
                let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).unwrap();
                config.with_client_auth_cert(vec![certificate(&identity.cert)], key).unwrap()
            }
        };
        let client = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap());
        StreamOwned::new(client.unwrap(), super::connect(url))
    }
}

/// A folder with `ca.pem`, `cert.pem` and `key.pem`, laid out and replaced as Kubernetes does with
/// a mounted Secret.
pub(super) struct Mount(TempDir);

impl Mount {
    pub(super) fn new(pki: &Pki) -> Self {
        let mount = Self(tempfile::tempdir().unwrap());
        mount.swap(pki);
        for name in ["ca.pem", "cert.pem", "key.pem"] {
            symlink(format!("..data/{name}"), mount.path(name)).unwrap();
        }
        mount
    }

    /// Replaces all three files in one atomic step.
    pub(super) fn swap(&self, Pki { ca, cert, key }: &Pki) {
        let version = self.path(&format!("..{}", fastrand::u64(..)));
        std::fs::create_dir(&version).unwrap();
        for (name, text) in [("ca.pem", ca), ("cert.pem", cert), ("key.pem", key)] {
            std::fs::write(version.join(name), text).unwrap();
        }
        symlink(version, self.path("..next")).unwrap();
        std::fs::rename(self.path("..next"), self.path("..data")).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Replaces each `@` in `text` with this folder's path.
    pub(super) fn fill(&self, text: &str) -> String {
        text.replace('@', self.0.path().to_str().unwrap())
    }

    /// A config line `tls = { <keys> }`, with this folder's path in place of each `@`.
    pub(super) fn tls(&self, keys: &str) -> String {
        self.fill(&format!("tls = {{ {keys} }}\n"))
    }
}
