use async_nats::{ConnectOptions, ServerAddr};

use crate::Error;

/// async-nats neither uses a URL's credentials nor keeps them out of its log, so they are moved
/// into the options. No message here repeats the URL.
pub(crate) async fn connect(
    url: &str,
    options: ConnectOptions,
) -> Result<async_nats::Client, Error> {
    let malformed = || Error::nats("the server's URL must look like nats://HOST:PORT");
    let server: ServerAddr = url.parse().map_err(|_| malformed())?;
    let options = match (server.username(), server.password()) {
        (Some(user), Some(password)) => options.user_and_password(decode(user), decode(password)),
        (Some(token), None) => options.token(decode(token)),
        _ => options,
    };
    let mut bare = server.into_inner();
    bare.set_password(None).and(bare.set_username("")).map_err(|()| malformed())?;
    options.connect(bare.as_str()).await.map_err(Error::nats)
}

fn decode(part: &str) -> String {
    percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned()
}
