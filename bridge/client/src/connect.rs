use std::sync::Weak;
use std::time::Duration;

use async_nats::{ConnectOptions, ServerAddr};

use crate::reconnects::Reconnects;
use crate::{Client, Error};

/// async-nats gives a connection up after three of these in silence.
const PING_INTERVAL: Duration = Duration::from_millis(1500);
/// What a paused server costs before the next one is tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT_STEP: Duration = Duration::from_millis(50);
const MAX_RECONNECT_STEPS: usize = 10;
/// A server in lame-duck mode keeps its clients for 10 s by default.
const CHECK_SERVER_EVERY: Duration = Duration::from_millis(200);

impl Client {
    /// Options for quick recovery, to add credentials and TLS to. The connection leaves a silent
    /// server after 4.5 s, and reconnects for ever, at most 0.5 s apart. With the defaults of
    /// async-nats a silent server takes three minutes, which no answer outlives.
    pub fn connect_options() -> ConnectOptions {
        ConnectOptions::new()
            .ping_interval(PING_INTERVAL)
            .connection_timeout(CONNECT_TIMEOUT)
            .max_reconnects(None)
            .reconnect_delay_callback(|attempt| {
                RECONNECT_STEP * attempt.saturating_sub(1).min(MAX_RECONNECT_STEPS) as u32
            })
    }
}

/// async-nats neither uses a URL's credentials nor keeps them out of its log, so they are moved
/// into the options. No message here repeats a URL. Also returns how many servers were named.
pub(crate) async fn connect(
    urls: &str,
    options: ConnectOptions,
) -> Result<(async_nats::Client, usize), Error> {
    let (servers, login) = parse(urls).map_err(Error::nats)?;
    let options = match login {
        Some((user, Some(password))) => options.user_and_password(user, password),
        Some((token, None)) => options.token(token),
        None => options,
    };
    let count = servers.len();
    Ok((options.connect(servers).await.map_err(Error::nats)?, count))
}

/// Leaves a server that is about to close, if another is known. Ends with the last of its clients.
pub(crate) async fn leave_lame_ducks(
    nats: async_nats::Client,
    servers: usize,
    clients: Weak<Reconnects>,
) {
    let mut left = String::new();
    while clients.strong_count() > 0 {
        let server = nats.server_info();
        let has_other = servers > 1 || !server.connect_urls.is_empty();
        if server.lame_duck_mode && has_other && server.server_id != left {
            left = server.server_id;
            let _ = nats.force_reconnect().await;
        }
        tokio::time::sleep(CHECK_SERVER_EVERY).await;
    }
}

/// A user and a password, or a token alone.
type Login = (String, Option<String>);

fn parse(urls: &str) -> Result<(Vec<ServerAddr>, Option<Login>), &'static str> {
    const MALFORMED: &str = "a server's URL must look like nats://HOST:PORT, or tls://, ws:// or wss://, \
        with any password percent-encoded";
    let (mut servers, mut shared) = (Vec::new(), None);
    for url in urls.split(',').map(str::trim).filter(|url| !url.is_empty()) {
        let server: ServerAddr = url.parse().map_err(|_| MALFORMED)?;
        if let Some(name) = server.username() {
            let login = (decode(name), server.password().map(decode));
            if *shared.get_or_insert_with(|| login.clone()) != login {
                return Err("the servers' URLs must not hold different credentials");
            }
        }
        let mut bare = server.into_inner();
        bare.set_password(None).and(bare.set_username("")).map_err(|()| MALFORMED)?;
        // An unencoded `/`, `?` or `#` in a password leaves the rest of it here.
        if bare.as_str().contains('@') {
            return Err(MALFORMED);
        }
        servers.push(ServerAddr::from_url(bare).map_err(|_| MALFORMED)?);
    }
    if servers.is_empty() { Err(MALFORMED) } else { Ok((servers, shared)) }
}

fn decode(part: &str) -> String {
    percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_servers_has_one_login() {
        let (servers, login) = parse("a:1, tls://ann:p%2Cw@b:2,nats://ann:p%2cw@c,").unwrap();
        let urls = Vec::from_iter(servers.iter().map(ServerAddr::as_url_str));
        assert_eq!(urls, ["nats://a:1", "tls://b:2", "nats://c"]);
        assert_eq!(login, Some(("ann".into(), Some("p,w".into()))));

        for bad in ["", ",", "http://a", "nats://", "x@a,y@b", "ann:p,w@a", "ann:1/w@a"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
