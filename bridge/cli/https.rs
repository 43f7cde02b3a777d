//! The gateway's certificate, and its reload.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use parking_lot::RwLock;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;

use crate::signals::on_hangup;

#[derive(clap::Args)]
pub struct HttpsFlags {
    /// A PEM certificate chain, to serve HTTPS. SIGHUP reads it again
    #[arg(long, env = "INFERRY_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, env = "INFERRY_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    #[arg(hide_env_values = true)]
    tls_key: Option<PathBuf>,
}

#[derive(Debug)]
struct Current(RwLock<Arc<CertifiedKey>>);

impl HttpsFlags {
    pub fn watch(&self) -> anyhow::Result<Option<TlsAcceptor>> {
        let Some((cert, key)) = self.tls_cert.clone().zip(self.tls_key.clone()) else {
            return Ok(None);
        };
        let current = Arc::new(Current(read(&cert, &key)?.into()));
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(current.clone());
        on_hangup("certificate", move || {
            let new = read(&cert, &key).map(|new| *current.0.write() = new);
            std::future::ready(
                new.inspect(|()| tracing::info!("reloaded the gateway's certificate")),
            )
        })?;
        Ok(Some(Arc::new(config).into()))
    }
}

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.0.read()))
    }
}

/// The parser's own messages may quote the key.
fn read(cert: &Path, key: &Path) -> anyhow::Result<Arc<CertifiedKey>> {
    let chain =
        CertificateDer::pem_file_iter(cert).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.ok().filter(|it| !it.is_empty());
    let chain = chain.context("--tls-cert must name a readable file of PEM certificates")?;
    let key = PrivateKeyDer::from_pem_file(key).ok();
    let key = key.context("--tls-key must name a readable PEM key with no passphrase")?;
    let pair = CertifiedKey::from_der(chain, key, &default_provider());
    Ok(pair.context("--tls-key must be the key of --tls-cert's first certificate")?.into())
}
