use std::time::Duration;

use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

/// A long prompt's logprobs come as one message, far over tonic's default of 4 MiB.
pub(crate) const MAX_MESSAGE_BYTES: usize = 512 << 20;
/// How much of one call's output may wait unread.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// h2 drops the connection when small unread messages, at 256 bytes each, fill half this window.
/// With the default, 10,000 tokens that wait for a slow NATS server would end every call.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

/// How to reach a server. `ca` is a PEM file's bytes, trusted beside the system's roots.
pub(crate) fn endpoint(url: &str, ca: Option<&[u8]>) -> Result<Endpoint, String> {
    let malformed = "an engine's address must look like http://HOST:PORT or https://HOST:PORT";
    let endpoint = Endpoint::from_shared(url.to_owned()).map_err(|_| malformed)?;
    let endpoint = match endpoint.uri().scheme_str() {
        // Nothing would send a password in the address, and logs would show it.
        _ if url.contains('@') => return Err(malformed.to_owned()),
        Some("http") => endpoint,
        Some("https") => {
            let roots = ClientTlsConfig::new().with_native_roots();
            let config = roots.ca_certificates(ca.map(Certificate::from_pem));
            endpoint.tls_config(config).map_err(|error| format!("can't set up TLS: {error:?}"))?
        }
        _ => return Err(malformed.to_owned()),
    };
    // No HTTP/2 pings: each engine cuts off a client that sends them at some rate of its own. The
    // health check finds a dead server.
    Ok(endpoint
        .connect_timeout(Duration::from_secs(5))
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        // Late tokens of aborted calls count against this limit for the connection's whole life.
        .http2_max_local_error_reset_streams(None))
}
