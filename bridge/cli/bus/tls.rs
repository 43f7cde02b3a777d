//! The TLS flags, for a connection that async-nats makes and for one that the relay makes.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::ensure;
use async_nats::ConnectOptions;
use async_nats::rustls::crypto::aws_lc_rs;
use async_nats::rustls::pki_types::pem::PemObject;
use async_nats::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use async_nats::rustls::{ClientConfig, RootCertStore};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

#[derive(Clone, Default)]
pub struct Tls {
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub is_first: bool,
    pub kept: Arc<Mutex<Kept>>,
}

/// What the files of the authority, the certificate and the key hold.
#[derive(Clone, PartialEq)]
pub struct Pems([Option<Vec<u8>>; 3]);

#[derive(Default)]
pub struct Kept {
    good: Option<Arc<ClientConfig>>,
    refused: Option<Pems>,
}

impl Tls {
    pub fn is_asked_for(&self) -> bool {
        self.ca.is_some() || self.identity.is_some() || self.is_first
    }

    pub fn apply(self, mut options: ConnectOptions) -> ConnectOptions {
        if let Some(ca) = self.ca {
            options = options.add_root_certificates(ca);
        }
        if let Some((cert, key)) = self.identity {
            options = options.add_client_certificate(cert, key);
        }
        if self.is_first { options.tls_first() } else { options }
    }

    pub fn read(&self) -> io::Result<Pems> {
        let (cert, key) = self.identity.as_ref().map(|(cert, key)| (cert, key)).unzip();
        let read = |path: Option<&PathBuf>| path.map(std::fs::read).transpose();
        Ok(Pems([read(self.ca.as_ref())?, read(cert)?, read(key)?]))
    }

    /// Files that the server has refused are not used while older ones are at hand.
    pub fn set_refused(&self, pems: Option<Pems>) {
        self.kept.lock().refused = pems;
    }

    /// Reads the files again, since certificates are renewed in place.
    pub async fn handshake<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        name: &str,
        stream: S,
    ) -> io::Result<TlsStream<S>> {
        let invalid = |error: anyhow::Error| io::Error::new(io::ErrorKind::InvalidData, error);
        let name = ServerName::try_from(name.to_owned()).map_err(|it| invalid(it.into()))?;
        let files = self.clone();
        let config = tokio::task::spawn_blocking(move || files.config()).await?.map_err(invalid)?;
        TlsConnector::from(config).connect(name, stream).await
    }

    fn config(&self) -> anyhow::Result<Arc<ClientConfig>> {
        let mut kept = self.kept.lock();
        let new = self.read().map_err(anyhow::Error::from).and_then(|pems| {
            ensure!(kept.refused.as_ref() != Some(&pems), "the server has refused the TLS files");
            pems.config()
        });
        match new {
            Ok(config) => Ok(Arc::clone(kept.good.insert(config.into()))),
            Err(error) => kept.good.clone().ok_or(error),
        }
    }
}

impl Pems {
    fn config(self) -> anyhow::Result<ClientConfig> {
        let certificates =
            |pem: Vec<u8>| CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>();
        let (Self([ca, cert, key]), mut roots) = (self, RootCertStore::empty());
        let is_named = ca.is_some();
        roots.add_parsable_certificates(match ca {
            Some(ca) => certificates(ca)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        ensure!(!is_named || !roots.is_empty(), "--nats-ca holds no certificate");
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        Ok(match cert.zip(key) {
            Some((cert, key)) => builder
                .with_client_auth_cert(certificates(cert)?, PrivateKeyDer::from_pem_slice(&key)?)?,
            None => builder.with_no_client_auth(),
        })
    }
}
