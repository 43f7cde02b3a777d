//! The servers that the relay tries in turn, and the connection to one, up to its `INFO`.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};

use async_nats::ServerAddr;
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{CONNECT_TIMEOUT, Fields, Tls, read_greeting, websocket};

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

type Buffered = BufReader<Box<dyn Stream>>;

pub(super) struct Servers {
    tls: Tls,
    /// The one that was tried last is at the back.
    queue: Mutex<VecDeque<Server>>,
    last_warning: Mutex<String>,
}

#[derive(Clone)]
pub(super) struct Server {
    address: ServerAddr,
    needs_tls: bool,
    /// What its certificate must name. A name that came in plain text is not trusted.
    name: Option<String>,
    is_discovered: bool,
}

pub(super) struct Connection {
    pub stream: Buffered,
    pub info: Fields,
    /// `needs_tls` says whether this connection has it.
    pub server: Server,
}

impl Servers {
    pub fn new(mut listed: Vec<ServerAddr>, tls: Tls) -> io::Result<Self> {
        if listed.iter().any(|it| !it.is_websocket() && it.clone().into_inner().path().len() > 1) {
            return Err(io::Error::other("expected nats://HOST:PORT or tls://HOST:PORT"));
        }
        let needs_tls =
            tls.is_asked_for() || listed.iter().any(|it| it.tls_required() || it.scheme() == "wss");
        listed.shuffle(&mut rand::rng());
        let queue = listed.into_iter().map(|address| {
            let name = Some(address.host().to_owned());
            Server { address, needs_tls, name, is_discovered: false }
        });
        Ok(Self { tls, queue: Mutex::new(queue.collect()), last_warning: Mutex::default() })
    }

    /// Tries the next server, at each of its addresses.
    pub async fn connect(&self) -> Option<Connection> {
        let server = {
            let mut queue = self.queue.lock();
            let server = queue.pop_front()?;
            queue.push_back(server.clone());
            server
        };
        let found = server.address.socket_addrs().await.inspect_err(|it| self.log(it));
        let mut addresses = Vec::from_iter(found.ok()?);
        addresses.shuffle(&mut rand::rng());
        for address in addresses {
            let attempt = timeout(CONNECT_TIMEOUT, self.connect_to(server.clone(), address)).await;
            match attempt.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(connection) => return Some(connection),
                Err(error) => self.log(&error),
            }
        }
        None
    }

    async fn connect_to(&self, mut server: Server, address: SocketAddr) -> io::Result<Connection> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let mut stream = BufReader::new(Box::new(socket) as Box<dyn Stream>);
        let is_websocket = server.address.is_websocket();
        let is_first = if is_websocket { server.needs_tls } else { self.tls.is_first };
        if is_first {
            stream = self.secure(&server, stream).await?;
        }
        if is_websocket {
            let mut url = server.address.clone().into_inner();
            let _ = url.set_password(None).and(url.set_username(""));
            stream = BufReader::new(Box::new(websocket::open(url.as_str(), stream).await?));
        }
        let info = read_greeting(&mut stream, "INFO").await?;
        server.needs_tls |= !is_websocket && info.get("tls_required") == Some(&Value::Bool(true));
        if server.needs_tls && !is_first {
            // Anyone could have written this `INFO`, so the servers in it are not used.
            stream = self.secure(&server, stream).await?;
        } else {
            self.discover(&server, &info);
        }
        Ok(Connection { stream, info, server })
    }

    async fn secure(&self, server: &Server, plain: Buffered) -> io::Result<Buffered> {
        let name = server.name.as_deref().ok_or_else(|| io::Error::other("no name to verify"))?;
        Ok(BufReader::new(Box::new(self.tls.handshake(name, plain.into_inner()).await?)))
    }

    /// Takes the servers that a cluster names, in place of those that it named before. With TLS,
    /// one that is named by its IP address must have the name of the server that named it.
    pub fn discover(&self, by: &Server, info: &Fields) {
        let urls = info.get("connect_urls").and_then(Value::as_array).into_iter().flatten();
        let urls = urls
            .filter_map(|url| format!("{}://{}", by.address.scheme(), url.as_str()?).parse().ok());
        let mut named: Vec<ServerAddr> = urls.collect();
        if named.is_empty() {
            return;
        }
        named.shuffle(&mut rand::rng());
        let is_same = |a: &ServerAddr, b: &ServerAddr| (a.host(), a.port()) == (b.host(), b.port());
        let is_ip = |host: &str| host.parse::<IpAddr>().is_ok();
        let mut queue = self.queue.lock();
        queue.retain(|it| !it.is_discovered || is_same(&it.address, &by.address));
        for address in named {
            let name = match is_ip(address.host()) {
                true => by.name.clone().filter(|name| !is_ip(name)),
                false => by.needs_tls.then(|| address.host().to_owned()),
            };
            let is_new = !queue.iter().any(|known| is_same(&known.address, &address));
            if is_new && (name.is_some() || !by.needs_tls) {
                let needs_tls = by.needs_tls;
                queue.push_front(Server { address, needs_tls, name, is_discovered: true });
            }
        }
    }

    /// The crate reports an outage itself, but not that TLS is the cause.
    fn log(&self, error: &io::Error) {
        let cause = error.to_string();
        let is_news = || std::mem::replace(&mut *self.last_warning.lock(), cause.clone()) != cause;
        if error.kind() == io::ErrorKind::InvalidData && is_news() {
            tracing::warn!("NATS: TLS failed: {cause}");
        } else {
            tracing::debug!(cause, "can't connect to NATS");
        }
    }
}
