//! A network link that can be cut, as a TCP proxy on loopback.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// While it is cut, its links pass nothing on, not even the end of a connection.
#[derive(Clone, Default)]
pub struct Cable(watch::Sender<bool>);

impl Cable {
    pub fn set_cut(&self, is_cut: bool) {
        self.0.send_replace(is_cut);
    }

    async fn whole(&self) {
        self.0.subscribe().wait_for(|is_cut| !is_cut).await.unwrap();
    }
}

/// Returns an address that leads to `port` over all these cables.
pub async fn link(port: u16, cables: &[&Cable]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let cables = Vec::from_iter(cables.iter().copied().cloned());
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            tokio::spawn(carry(near, port, cables.clone()));
        }
    });
    address
}

async fn carry(mut near: TcpStream, port: u16, cables: Vec<Cable>) -> std::io::Result<()> {
    all_whole(&cables).await;
    let mut far = TcpStream::connect(("127.0.0.1", port)).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let (near, far) = (near.split(), far.split());
    tokio::select! {
        outcome = pump(near.0, far.1, &cables) => outcome,
        outcome = pump(far.0, near.1, &cables) => outcome,
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    cables: &[Cable],
) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let count = from.read(&mut buffer).await;
        all_whole(cables).await;
        match count? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count]).await?,
        }
    }
}

async fn all_whole(cables: &[Cable]) {
    for cable in cables {
        cable.whole().await;
    }
}
