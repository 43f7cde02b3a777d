//! Turns a failed connection into advice.

use std::error::Error as _;
use std::{fmt, io};

use anyhow::anyhow;
use async_nats::rustls::{self, CertificateError};
use async_nats::{ConnectError, ConnectErrorKind as Kind};
use inferry_client::Error;

pub const BAD_SEED: &str = "--nats-nkey must name a file with a user's seed, which starts with SU";

/// No server answers, which may change.
#[derive(Debug)]
pub struct Unreachable {
    pub cause: String,
}

impl fmt::Display for Unreachable {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        // Not its address, which may hold a password.
        let advice = "start nats-server, or give --nats its address";
        write!(formatter, "can't connect to NATS ({}): {advice}", self.cause)
    }
}

impl std::error::Error for Unreachable {}

pub fn explain(error: Error) -> anyhow::Error {
    let Error::Nats(cause) = error else { return error.into() };
    let Some(error) = cause.downcast_ref::<ConnectError>() else {
        return anyhow!("can't use --nats: {cause}");
    };
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    let advice = match (error.kind(), tls_error(error)) {
        (Kind::AuthorizationViolation, _) => {
            "set credentials that it knows, with --nats-creds, --nats-nkey, --nats-user or \
             --nats-token"
        }
        (Kind::Authentication, _) => return anyhow!(BAD_SEED),
        (_, Some(rustls::Error::InvalidCertificate(CertificateError::Expired)))
        | (_, Some(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { .. }))) => {
            "renew the server's certificate"
        }
        (Kind::Io, Some(rustls::Error::InvalidCertificate(_))) => {
            "set --nats-ca to the authority that signed the server's certificate"
        }
        (_, Some(rustls::Error::AlertReceived(_))) => {
            "set --nats-cert and --nats-key to a client certificate that it trusts"
        }
        (_, Some(rustls::Error::InvalidMessage(_))) => "leave out --nats-tls-first",
        // The library's messages go on to advise calls of its own functions.
        (Kind::Tls, _) if cause.contains("does not offer it") => {
            return anyhow!(
                "NATS offers no TLS: turn it on there, or drop tls:// and the TLS flags"
            );
        }
        (Kind::Tls, _) if cause.contains("is not valid for") => {
            "give --nats a name that is in the certificate"
        }
        (Kind::Tls, _) | (_, Some(_)) => "check --nats-ca, and that --nats-key is --nats-cert's",
        (Kind::TimedOut, _) => {
            let cause = "timed out (a server with handshake_first needs --nats-tls-first)".into();
            return Unreachable { cause }.into();
        }
        (Kind::Dns | Kind::Io, _) => return Unreachable { cause }.into(),
        _ => "give --nats a nats://, tls://, ws:// or wss:// URL",
    };
    anyhow!("can't connect to NATS ({}): {advice}", cause.split(';').next().unwrap_or_default())
}

/// The library files a failed handshake under I/O errors, beside a server that is down.
fn tls_error(error: &ConnectError) -> Option<&rustls::Error> {
    error.source()?.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref()
}
