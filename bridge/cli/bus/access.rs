//! Credentials, TLS and the inbox prefix. No message here repeats a secret, or a file's name:
//! a secret is easily given where its file belongs.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use async_nats::ConnectOptions;
use async_nats::rustls::pki_types::pem::PemObject;
use async_nats::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use inferry_schemas::Subjects;

use super::login::{Login, line_with};
use super::tls::Tls;

pub const HEADING: &str = "NATS";

#[derive(Clone, Default, clap::Args)]
pub struct Access {
    /// A .creds file, with a user's JWT and seed
    #[arg(long = "nats-creds", env = "INFERRY_NATS_CREDS", value_name = "FILE")]
    #[arg(help_heading = HEADING, hide_env_values = true)]
    pub creds: Option<PathBuf>,
    /// A file with a user's NKey seed
    #[arg(long = "nats-nkey", env = "INFERRY_NATS_NKEY", value_name = "FILE")]
    #[arg(help_heading = HEADING, hide_env_values = true)]
    pub nkey: Option<PathBuf>,
    /// A user's name
    #[arg(long = "nats-user", env = "INFERRY_NATS_USER", value_name = "NAME")]
    #[arg(help_heading = HEADING, hide_env_values = true, id = "nats_user")]
    pub user: Option<String>,
    /// The user's password. Prefer the variable, since `ps` shows flags
    #[arg(long = "nats-password", env = "INFERRY_NATS_PASSWORD", value_name = "SECRET")]
    #[arg(help_heading = HEADING, hide_env_values = true, allow_hyphen_values = true)]
    pub password: Option<String>,
    /// A token. Prefer the variable, since `ps` shows flags
    #[arg(long = "nats-token", env = "INFERRY_NATS_TOKEN", value_name = "SECRET")]
    #[arg(help_heading = HEADING, hide_env_values = true, allow_hyphen_values = true)]
    #[arg(id = "nats_token")]
    pub token: Option<String>,
    /// PEM certificates to trust in place of the system's. Requires TLS of the server
    #[arg(long = "nats-ca", env = "INFERRY_NATS_CA", value_name = "FILE", help_heading = HEADING)]
    pub ca: Option<PathBuf>,
    /// A PEM client certificate, for mutual TLS
    #[arg(long = "nats-cert", env = "INFERRY_NATS_CERT", value_name = "FILE")]
    #[arg(help_heading = HEADING, id = "nats_cert")]
    pub cert: Option<PathBuf>,
    /// The client certificate's PEM key
    #[arg(long = "nats-key", env = "INFERRY_NATS_KEY", value_name = "FILE")]
    #[arg(help_heading = HEADING, hide_env_values = true, id = "nats_key")]
    pub key: Option<PathBuf>,
    /// Start with the TLS handshake, for a server with `handshake_first`
    #[arg(long = "nats-tls-first", env = "INFERRY_NATS_TLS_FIRST", help_heading = HEADING)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub tls_first: bool,
    /// The start of this process's reply subjects [default: _INBOX]
    #[arg(long = "nats-inbox-prefix", env = "INFERRY_NATS_INBOX_PREFIX", value_name = "PREFIX")]
    #[arg(help_heading = HEADING)]
    pub inbox_prefix: Option<String>,
}

impl Access {
    pub fn has_login(&self) -> bool {
        self.creds.is_some() || self.nkey.is_some() || self.user.is_some() || self.token.is_some()
    }

    /// Fills in what is unset. A login is taken whole, so that two users' parts never mix.
    pub fn or(self, mut other: Self, url_has_login: bool) -> Self {
        if url_has_login || self.has_login() {
            let same_user = self.user.is_some() && self.user == other.user;
            other.password = other.password.filter(|_| same_user);
            (other.creds, other.nkey, other.user, other.token) = (None, None, None, None);
        }
        Self {
            creds: self.creds.or(other.creds),
            nkey: self.nkey.or(other.nkey),
            user: self.user.or(other.user),
            password: self.password.or(other.password),
            token: self.token.or(other.token),
            ca: self.ca.or(other.ca),
            cert: self.cert.or(other.cert),
            key: self.key.or(other.key),
            tls_first: self.tls_first || other.tls_first,
            inbox_prefix: self.inbox_prefix.or(other.inbox_prefix),
        }
    }

    /// Reads every file, so that a slip shows even while no server is up.
    pub fn apply(
        self,
        mut options: ConnectOptions,
        fleet: &Subjects,
    ) -> anyhow::Result<(ConnectOptions, Login, Tls)> {
        let Self { creds, nkey, user, password, token, ca, cert, key, tls_first, inbox_prefix } =
            self;
        ensure!(user.is_some() || password.is_none(), "a NATS password needs --nats-user");
        let logins = [creds.is_some(), nkey.is_some(), user.is_some()];
        ensure!(
            logins.into_iter().filter(|&it| it).count() <= 1,
            "set only one of --nats-creds, --nats-nkey and --nats-user"
        );
        let login = Login {
            creds: creds.map(|path| read("--nats-creds", &path)).transpose()?,
            seed: nkey.map(|path| seed(&read("--nats-nkey", &path)?)).transpose()?,
            user: user.map(|user| (user, password.unwrap_or_default())),
            // Beside another login, a token is for the server's auth callout.
            token,
        };
        login.apply(ConnectOptions::new())?;

        if let Some(ca) = &ca {
            check_pem::<CertificateDer>("--nats-ca", ca, "certificate")?;
        }
        let identity = match (cert, key) {
            (Some(cert), Some(key)) => {
                check_pem::<CertificateDer>("--nats-cert", &cert, "certificate")?;
                check_pem::<PrivateKeyDer>("--nats-key", &key, "key with no passphrase")?;
                Some((cert, key))
            }
            (None, None) => None,
            _ => bail!("set both --nats-cert and --nats-key, or neither"),
        };

        if let Some(prefix) = inbox_prefix {
            check_inbox_prefix(&prefix, fleet.prefix())?;
            options = options.custom_inbox_prefix(prefix);
        }
        Ok((options, login, Tls { ca, identity, is_first: tls_first, ..Tls::default() }))
    }
}

fn read(flag: &str, path: &Path) -> anyhow::Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("{flag} must name a readable text file"))
}

fn seed(file: &str) -> anyhow::Result<String> {
    Ok(line_with(file, "SU").context(super::failure::BAD_SEED)?.to_owned())
}

fn check_pem<T: PemObject>(flag: &str, path: &Path, what: &str) -> anyhow::Result<()> {
    let is_pem = T::from_pem_slice(read(flag, path)?.as_bytes()).is_ok();
    ensure!(is_pem, "{flag} must name a file that holds a PEM {what}");
    Ok(())
}

fn check_inbox_prefix(prefix: &str, fleet: &str) -> anyhow::Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"*>".contains(&byte);
    ensure!(
        prefix.split('.').all(|word| !word.is_empty() && word.bytes().all(is_plain)),
        "--nats-inbox-prefix {prefix:?} must be words joined by dots, with no wildcard or space"
    );
    ensure!(
        !prefix.starts_with('$') && !format!("{prefix}.").starts_with(&format!("{fleet}.")),
        "--nats-inbox-prefix must not lie under `$` or {fleet:?}, where workers send no reply"
    );
    Ok(())
}
