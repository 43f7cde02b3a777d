//! The server: reach, login, version, `max_payload` and JetStream.

use std::time::Duration;

use async_nats::ServerInfo;
use inferry_client::Client;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{Report, within};
use crate::bus::{Bus, Unreachable};

const TIMEOUT: Duration = Duration::from_secs(30);
const OLDEST_SERVER: [u32; 3] = [2, 9, 10];
/// Below this, one token with its alternatives may not fit.
const LEAST_PAYLOAD: usize = 8 << 10;
const USUAL_PAYLOAD: usize = 1 << 20;

pub struct Connection {
    pub client: Client,
    /// What the server has refused, in its own words.
    pub complaints: UnboundedReceiver<String>,
}

pub async fn check(bus: &Bus, report: &mut Report) -> Option<Connection> {
    let (sender, complaints) = unbounded_channel();
    let connect = bus.connect_and_hear(move |complaint| drop(sender.send(complaint)));
    let client = match within(TIMEOUT, "check --nats", connect).await {
        Err(error) if error.is::<Unreachable>() => {
            report.fail("NATS", format!("{error}: start nats-server there, or change --nats"));
            return None;
        }
        outcome => report.need("NATS", outcome)?,
    };
    let ServerInfo { version, auth_required, tls_required, max_payload, .. } =
        client.nats().server_info();
    let numbers = Vec::from_iter(version.split(['.', '-']).map_while(|it| it.parse::<u32>().ok()));
    let login = if auth_required { "logged in" } else { "no login needed" };
    let tls = if tls_required { ", over TLS" } else { "" };
    match numbers.as_slice() < OLDEST_SERVER.as_slice() {
        true => {
            report.fail("NATS", format!("nats-server {version} is too old: use 2.9.10 or newer"))
        }
        false => report.pass("NATS", format!("nats-server {version}, {login}{tls}")),
    }

    let small = |harm| format!("{max_payload} bytes, {harm}: set max_payload to 1MB on the server");
    match max_payload {
        ..LEAST_PAYLOAD => report.fail("max_payload", small("too little for one token's logprobs")),
        LEAST_PAYLOAD..USUAL_PAYLOAD => {
            report.warn("max_payload", small("so a long answer must be streamed"));
        }
        _ => report.pass("max_payload", format!("{max_payload} bytes")),
    }
    Some(Connection { client, complaints })
}

/// Only batches need it, so nothing here is a failure.
pub async fn check_jetstream(bus: &mut Connection, flags: &Bus, report: &Report) {
    let list = async { anyhow::Ok(flags.store(&bus.client)?.list().await?) };
    let finding = tokio::select! {
        listed = list => listed.map_err(|error| error.to_string()),
        Some(_) = bus.complaints.recv() => {
            Err("for batches, let this user use $JS.API as deploy/nats/nats.conf does".to_owned())
        }
    };
    match finding {
        Ok(batches) => report.pass("JetStream", format!("it holds {} batches", batches.len())),
        Err(trouble) => report.warn("JetStream", trouble),
    }
}
