//! A filter between the server and async-nats, which drops its connection on a message that it can't
//! read. The server passes such messages on, so any caller could keep a worker off the bus.
//!
//! The crate takes no transport but TCP. So it connects to a loopback port of this process, and the
//! relay makes the real connection. It also logs in, so that credentials can change. Pings and
//! reconnects stay the crate's.

mod inbound;
mod servers;
mod websocket;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_nats::ServerAddr;
use futures_util::{StreamExt, TryStreamExt};
use inferry_client::{Client, Error};
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{BytesCodec, FramedRead, FramedWrite};
use tokio_util::task::AbortOnDropHandle;

use super::login::Login;
use super::tls::Tls;
use super::{NAME, RETRY_AFTER, Settings};
use inbound::{Op, Ops};
use servers::{Connection, Servers};

const BUFFER_BYTES: usize = 64 << 10;
/// For the first line of either side.
const MAX_GREETING_BYTES: u64 = 1 << 20;
/// For one address of a server, as [`Client::connect_options`] has it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// For a server's name, its addresses and the login together.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

type Fields = Map<String, Value>;

pub struct Relay {
    servers: Servers,
    login: Mutex<Login>,
    /// The crate is told of no more than this.
    max_payload: Option<u32>,
    /// The crate gives it as its name. Other local processes must not borrow the TLS identity.
    secret: String,
    /// Ends a session that is stuck on a server which the crate has left.
    replaced: Notify,
    dropped: AtomicU64,
}

/// [`Client::connect_with`], through a relay that then runs for good.
pub async fn connect(settings: Settings) -> Result<(Client, Arc<Relay>), Error> {
    let Settings { servers: urls, options, login, tls, max_payload } = settings;
    let failed = |error: io::Error| Error::Nats(error.into());
    let listed = urls.split(',').map(str::trim).filter(|url| !url.is_empty()).map(str::parse);
    let listed: Vec<ServerAddr> = listed.collect::<Result<_, _>>().map_err(failed)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed)?;
    let own = listener.local_addr().map_err(failed)?;
    // One for each server, so that each is tried.
    let own_urls = Vec::from_iter(listed.iter().map(|server| {
        let password = server.password().map(|it| format!(":{it}")).unwrap_or_default();
        format!("nats://{}{password}@{own}", server.username().unwrap_or_default())
    }));
    let relay = Arc::new(Relay {
        servers: Servers::new(listed, tls).map_err(failed)?,
        login: login.into(),
        max_payload,
        secret: uuid::Uuid::new_v4().simple().to_string(),
        replaced: Notify::new(),
        dropped: AtomicU64::new(0),
    });
    let options =
        options.name(&relay.secret).ignore_discovered_servers().connection_timeout(ATTEMPT_TIMEOUT);
    let accepting = AbortOnDropHandle::new(tokio::spawn(Arc::clone(&relay).accept(listener)));
    let client = Client::connect_with(&own_urls.join(","), options).await?;
    accepting.detach();
    Ok((client, relay))
}

impl Relay {
    /// For the connections from now on.
    pub fn set_login(&self, login: Login) {
        *self.login.lock() = login;
    }

    /// What the crate hears of a server's `INFO`.
    fn filtered_info(&self, mut info: Fields) -> Vec<u8> {
        info.remove("tls_required");
        if let Some((own, most)) = info.get_mut("max_payload").zip(self.max_payload) {
            *own = own.as_u64().unwrap_or(u64::MAX).min(most.into()).into();
        }
        greeting("INFO", info)
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((local, _)) => drop(tokio::spawn(Arc::clone(&self).session(local))),
                Err(_) => sleep(RETRY_AFTER).await,
            }
        }
    }

    async fn session(self: Arc<Self>, mut local: TcpStream) -> io::Result<()> {
        let Some(Connection { mut stream, info, server }) = self.servers.connect().await else {
            // The crate logs an error for each orderly close, and none for a reset.
            return local.set_zero_linger();
        };
        local.set_nodelay(true)?;
        let (from_crate, mut to_crate) = local.split();
        let mut from_crate = BufReader::with_capacity(BUFFER_BYTES, from_crate);
        let nonce = info.get("nonce").and_then(Value::as_str).unwrap_or_default().to_owned();
        to_crate.write_all(&self.filtered_info(info)).await?;
        let mut login =
            timeout(CONNECT_TIMEOUT, read_greeting(&mut from_crate, "CONNECT")).await??;
        if login.insert("name".into(), NAME.into()).is_none_or(|name| name != *self.secret) {
            return Ok(());
        }
        self.login.lock().fill(&mut login, &nonce).ok_or_else(|| io::Error::other("a bad seed"))?;
        self.replaced.notify_waiters();
        let replaced = self.replaced.notified();
        stream.write_all(&greeting("CONNECT", login)).await?;

        let (from_server, mut to_server) = tokio::io::split(stream);
        let inbound = FramedRead::with_capacity(from_server, Ops, BUFFER_BYTES)
            .try_filter_map(|op| {
                std::future::ready(Ok(match op {
                    Op::Readable(bytes) => Some(bytes),
                    Op::Info(line) => {
                        let info = fields(&line, "INFO").unwrap_or_default();
                        self.servers.discover(&server, &info);
                        Some(self.filtered_info(info)[..].into())
                    }
                    Op::Unreadable => {
                        self.note_dropped();
                        None
                    }
                }))
            })
            .forward(FramedWrite::new(to_crate, BytesCodec::new()));
        // Not biased, or a flood in one direction would starve the other.
        tokio::select! {
            outcome = inbound => outcome,
            outcome = tokio::io::copy_buf(&mut from_crate, &mut to_server) => outcome.map(drop),
            () = replaced => Ok(()),
        }
    }

    fn note_dropped(&self) {
        let so_far = self.dropped.fetch_add(1, Relaxed) + 1;
        if so_far.is_power_of_two() {
            tracing::warn!(so_far, "dropped a message whose subjects or headers are malformed");
        }
    }
}

fn greeting(verb: &str, fields: Fields) -> Vec<u8> {
    format!("{verb} {}\r\n", Value::Object(fields)).into_bytes()
}

async fn read_greeting(stream: impl AsyncBufRead + Unpin, verb: &str) -> io::Result<Fields> {
    let mut line = Vec::new();
    stream.take(MAX_GREETING_BYTES).read_until(b'\n', &mut line).await?;
    fields(&line, verb).ok_or_else(|| io::Error::other(format!("expected {verb}")))
}

fn fields(line: &[u8], verb: &str) -> Option<Fields> {
    serde_json::from_slice(line.strip_prefix(verb.as_bytes())?).ok()
}
