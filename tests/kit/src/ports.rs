//! Ports for servers that go away and come back.

use std::net::UdpSocket;
use std::sync::Mutex;
use std::time::Duration;

use inferry_local::NatsServer;

use crate::in_time;

/// A TCP port that stays free while its server is down. It lies below those that the system hands
/// out, and holding its UDP twin keeps other test programs from choosing it.
pub fn spare_port() -> u16 {
    static CLAIMS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    let claim = |port| {
        let twin = UdpSocket::bind(("127.0.0.1", port)).ok()?;
        CLAIMS.lock().unwrap().push(twin);
        is_free(port).then_some(port)
    };
    (20_000..30_000).find_map(claim).expect("a free port")
}

/// Kills a server, and starts another on its port.
pub async fn restart(server: NatsServer, arguments: &[&str]) -> NatsServer {
    let port = server.port();
    drop(server);
    start_on(port, arguments).await
}

/// Starts a server on a [`spare_port`].
pub async fn start_on(port: u16, arguments: &[&str]) -> NatsServer {
    let started = async {
        // A killed process keeps its ports for a moment.
        loop {
            match NatsServer::start(Some(port), arguments).await {
                Ok(server) => return server,
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    };
    in_time("a server's restart", started).await
}

/// It does not listen, since a child that another thread starts now would hold the port a while.
fn is_free(port: u16) -> bool {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], port).into()).is_ok()
}
