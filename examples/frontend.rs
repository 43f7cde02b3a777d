//! A chat in the terminal, on the client crate. Each line of input is a turn.
//!
//! `cargo run --example frontend -- nats://127.0.0.1:4222 MODEL`

use std::error::Error;
use std::io::{BufRead, Write, stdin, stdout};

use futures_util::TryStreamExt;
use inferry_client::Client;
use inferry_client::schemas::{Event, Job, Message};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, url, model] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: frontend NATS_URL MODEL".into());
    };
    chat(&Client::connect(url).await?, model, stdin().lock(), stdout()).await
}

pub async fn chat(
    client: &Client,
    model: &str,
    input: impl BufRead,
    mut output: impl Write,
) -> Result<(), Box<dyn Error>> {
    let mut messages = Vec::new();
    for line in input.lines() {
        messages.push(Message::user(line?));
        // A lost worker, engine or server shows here only as a pause.
        let mut frames = client.stream(model, &Job::chat(messages.clone())).await?;
        let mut answer = String::new();
        while let Some(frame) = frames.try_next().await? {
            if let Event::Delta(delta) = frame.event {
                write!(output, "{}", delta.text)?;
                output.flush()?;
                answer += &delta.text;
            }
        }
        writeln!(output)?;
        messages.push(Message::assistant(answer));
    }
    Ok(())
}
