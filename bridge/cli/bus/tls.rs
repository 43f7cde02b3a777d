//! The TLS flags, for a connection that async-nats makes and for one that the relay makes.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use async_nats::ConnectOptions;
use async_nats::rustls::crypto::aws_lc_rs;
use async_nats::rustls::pki_types::pem::PemObject;
use async_nats::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use async_nats::rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

#[derive(Clone)]
pub struct Tls {
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub is_first: bool,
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
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    }

    fn config(self) -> anyhow::Result<ClientConfig> {
        let read = |path| CertificateDer::pem_file_iter(path)?.collect::<Result<Vec<_>, _>>();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match self.ca {
            Some(ca) => read(ca)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        Ok(match self.identity {
            Some((cert, key)) => {
                builder.with_client_auth_cert(read(cert)?, PrivateKeyDer::from_pem_file(key)?)?
            }
            None => builder.with_no_client_auth(),
        })
    }
}
