//! SIGHUP's new credentials and certificates. They are tried on a connection of their own first.

use std::sync::Arc;

use tokio::sync::Mutex;

use super::login::Login;
use super::relay::Relay;
use super::tls::{Pems, Tls};
use super::{Bus, Settings, Unreachable};
use crate::signals::on_hangup;

struct Current {
    bus: Bus,
    nats: async_nats::Client,
    relay: Arc<Relay>,
    tls: Tls,
    secrets: (Login, Pems),
}

pub(super) fn watch(
    bus: &Bus,
    Settings { login, tls, .. }: Settings,
    nats: async_nats::Client,
    relay: Arc<Relay>,
) -> anyhow::Result<()> {
    let secrets = (login, tls.read()?);
    let current = Arc::new(Mutex::new(Current { bus: bus.clone(), nats, relay, tls, secrets }));
    Ok(on_hangup("NATS credentials and certificates", move || {
        let current = Arc::clone(&current);
        async move { current.lock().await.reload().await }
    })?)
}

impl Current {
    async fn reload(&mut self) -> anyhow::Result<()> {
        let settings = self.bus.settings()?;
        let secrets = (settings.login.clone(), self.tls.read()?);
        if secrets == self.secrets {
            return Ok(());
        }
        if let Err(error) = self.bus.attempt(settings.silenced()).await {
            let is_refused = !error.is::<Unreachable>() && secrets.1 != self.secrets.1;
            self.tls.set_refused(is_refused.then_some(secrets.1));
            return Err(error);
        }
        self.tls.set_refused(None);
        self.relay.set_login(secrets.0.clone());
        self.secrets = secrets;
        self.nats.force_reconnect().await?;
        tracing::info!("reloaded the NATS credentials and certificates");
        Ok(())
    }
}
