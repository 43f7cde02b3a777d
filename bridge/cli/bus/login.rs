//! A login's secrets, for a connection that async-nats makes and for one that the relay makes.

use anyhow::Context;
use async_nats::ConnectOptions;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::{Map, Value};

#[derive(Clone, Default, PartialEq)]
pub struct Login {
    /// A .creds file's text.
    pub creds: Option<String>,
    pub seed: Option<String>,
    /// With its password.
    pub user: Option<(String, String)>,
    pub token: Option<String>,
}

impl Login {
    pub fn apply(&self, mut options: ConnectOptions) -> anyhow::Result<ConnectOptions> {
        let Self { creds, seed, user, token } = self.clone();
        if let Some(creds) = creds {
            let advice =
                "--nats-creds must name a .creds file, with a user's JWT and then its seed";
            options = options.credentials(&(creds + "\n")).ok().context(advice)?;
        }
        if let Some(seed) = seed {
            options = options.nkey(seed);
        }
        if let Some((user, password)) = user {
            options = options.user_and_password(user, password);
        }
        Ok(if let Some(token) = token { options.token(token) } else { options })
    }

    /// Writes the login into the fields of a `CONNECT`. `None` if its seed is no key.
    pub fn fill(&self, connect: &mut Map<String, Value>, nonce: &str) -> Option<()> {
        let mut set = |name: &str, value: &str| connect.insert(name.to_owned(), value.into());
        let in_creds = |start| line_with(self.creds.as_deref()?, start);
        if let Some(seed) = self.seed.as_deref().or(in_creds("SU")) {
            let key = nkeys::KeyPair::from_seed(seed).ok()?;
            set("sig", &BASE64_URL_SAFE_NO_PAD.encode(key.sign(nonce.as_bytes()).ok()?));
            match in_creds("eyJ") {
                Some(jwt) => set("jwt", jwt),
                None => set("nkey", &key.public_key()),
            };
        }
        if let Some((user, password)) = &self.user {
            set("user", user);
            set("pass", password);
        }
        self.token.iter().for_each(|token| _ = set("auth_token", token));
        Some(())
    }
}

/// A seed or a JWT stands alone on its line, with or without the banners of a .creds file.
pub fn line_with<'a>(file: &'a str, start: &str) -> Option<&'a str> {
    file.lines().map(str::trim).find(|line| line.starts_with(start))
}
