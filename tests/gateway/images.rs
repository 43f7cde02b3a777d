//! Images, as each API gives them and as they are on the bus, and which ones the gateway fetches.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;

use crate::stand_in::StandIn;
use crate::*;

const PNG: &[u8] = b"\x89PNG\r\n\x1a\n";
const PNG_URL: &str = "data:image/png;base64,iVBORw0KGgo=";
const GIF_URL: &str = "data:image/gif;base64,R0lGODlh";
const APIS: [(&str, &str); 3] = [
    (CHAT, "messages[0].content[0].image_url.url"),
    (RESPONSES, "input[0].content[0].image_url"),
    (MESSAGES, "messages[0].content[0].source.url"),
];

/// A web server, and the heads of the requests that it got.
struct Host {
    address: String,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Host {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let host =
            Self { address: listener.local_addr().unwrap().to_string(), heads: <_>::default() };
        let heads = Arc::clone(&host.heads);
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(respond(BufReader::new(socket), Arc::clone(&heads)));
            }
        });
        host
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }
}

async fn respond(
    mut socket: BufReader<TcpStream>,
    heads: Arc<Mutex<Vec<String>>>,
) -> std::io::Result<()> {
    let mut head = String::new();
    while socket.read_line(&mut head).await? > "\r\n".len() {}
    heads.lock().unwrap().push(head.clone());
    let target = head.split(' ').nth(1).unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let (status, body) = match path {
        "/png" | "/stalled" => ("200 OK".to_owned(), PNG.to_vec()),
        "/gif" => ("200 OK".to_owned(), b"GIF89a".to_vec()),
        "/page" => ("200 OK\r\ncontent-type: image/png".to_owned(), b"<html>".to_vec()),
        "/7MiB" => ("200 OK".to_owned(), [PNG, &vec![0; 7 << 20]].concat()),
        "/announced" => ("200 OK\r\ncontent-length: 99999999999".to_owned(), Vec::new()),
        "/to" => (format!("302 Found\r\nlocation: {query}"), Vec::new()),
        "/loop" => ("302 Found\r\nlocation: /loop".to_owned(), Vec::new()),
        _ => ("404 Not Found".to_owned(), Vec::new()),
    };
    socket.write_all(format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n").as_bytes()).await?;
    socket.write_all(&body).await?;
    if path == "/stalled" {
        socket.read_u8().await?;
    }
    Ok(())
}

/// A user's turn of these images, in the route's API.
fn showing(path: &str, urls: &[&str]) -> Value {
    let parts = urls.iter().map(|url| match path {
        CHAT => image(url),
        RESPONSES => json!({"type": "input_image", "image_url": url}),
        _ => json!({"type": "image", "source": {"type": "url", "url": url}}),
    });
    let field = if path == RESPONSES { "input" } else { "messages" };
    json!({field: [{"role": "user", "content": Value::from_iter(parts)}]})
}

fn image(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

#[tokio::test]
async fn anthropics_blocks_become_parts_in_turns_and_in_results() {
    let mut fleet = StandIn::start(&[]).await;
    let source = json!({"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="});
    let block = json!({"type": "image", "source": source});
    let result =
        json!({"type": "tool_result", "tool_use_id": "1", "is_error": true, "content": [block]});
    let messages = json!([
        {"role": "user", "content": [text("Is"), block, text("a ferry?")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "zoom", "input": {}}]},
        {"role": "user", "content": [result]},
    ]);
    let job = fleet.job_of(MESSAGES, json!({"messages": messages})).await;
    assert_eq!(
        job["messages"][0]["content"],
        json!([text("Is"), image(PNG_URL), text("a ferry?")])
    );
    let content = [text("Error: "), image(PNG_URL)];
    assert_eq!(
        job["messages"][2],
        json!({"role": "tool", "content": content, "tool_call_id": "1"})
    );
}

#[tokio::test]
async fn a_responses_images_become_parts_in_turns_and_in_outputs() {
    let mut fleet = StandIn::start(&[]).await;
    let part = json!({"type": "input_image", "image_url": PNG_URL, "detail": "original"});
    let parts = json!([{"type": "input_text", "text": "See"}, part]);
    let input = json!([
        {"role": "user", "content": parts},
        {"type": "function_call", "call_id": "1", "name": "zoom", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": parts},
    ]);
    let job = fleet.job_of(RESPONSES, json!({"input": input})).await;
    let shown = json!({"type": "image_url", "image_url": {"url": PNG_URL, "detail": "high"}});
    let content = json!([text("See"), shown]);
    assert_eq!(job["messages"][0]["content"], content);
    assert_eq!(
        job["messages"][2],
        json!({"role": "tool", "content": content, "tool_call_id": "1"})
    );
}

#[tokio::test]
async fn a_chats_bare_url_is_taken_and_a_malformed_image_is_a_400() {
    let mut fleet = StandIn::start(&[]).await;
    let turn = |field: &str, part| json!({field: [{"role": "user", "content": [part]}]});
    let bare = turn("messages", json!({"type": "image_url", "image_url": PNG_URL}));
    assert_eq!(fleet.job_of(CHAT, bare).await["messages"][0]["content"], json!([image(PNG_URL)]));

    let block = |source| json!({"type": "image", "source": source});
    for (path, part, named) in [
        (CHAT, json!({"type": "image_url"}), "image_url.url"),
        (RESPONSES, json!({"type": "input_image"}), "image_url"),
        (RESPONSES, json!({"type": "input_image", "file_id": "f"}), "file_id"),
        (MESSAGES, block(json!({"type": "file", "file_id": "f"})), "source"),
        (
            MESSAGES,
            block(json!({"type": "base64", "media_type": "image/bmp"})),
            "source.media_type",
        ),
        (MESSAGES, block(json!({"type": "base64", "media_type": "image/png"})), "source.data"),
    ] {
        let field = if path == RESPONSES { "input" } else { "messages" };
        fleet.refusal(path, turn(field, part), &format!("{field}[0].content[0].{named}")).await;
    }
}

#[tokio::test]
async fn listed_hosts_are_fetched_from_and_no_url_goes_further() {
    let (first, second) = (Host::start().await, Host::start().await);
    let hosts = format!("{},{}", first.address, second.address);
    let mut fleet = StandIn::start(&["--image-host", &hosts, "--log", "debug"]).await;
    let (signed, moved) =
        (first.url("/png?signature"), first.url(&format!("/to?{}", second.url("/gif"))));
    let urls = [&moved, PNG_URL, &signed, &moved];
    let parts = json!([GIF_URL, PNG_URL, PNG_URL, GIF_URL].map(image));
    for (path, _) in APIS {
        assert_eq!(fleet.job_of(path, showing(path, &urls)).await["messages"][0]["content"], parts);
    }

    let counted = fleet.gateway.post("/v1/messages/count_tokens", showing(MESSAGES, &urls));
    let tokens = json!({"count": 9, "max_model_len": 99});
    let (_, query) = fleet.reply(vec![tokens.to_string().into()]).await;
    assert_eq!(query["messages"][0]["content"], parts);
    assert_eq!(whole(counted.await).await.1, json!({"input_tokens": 9}));

    assert!(!second.heads().concat().contains(&first.address));
    fleet.gateway.process.logged("count_tokens").await;
    let log = fleet.gateway.process.stderr();
    assert!(!log.contains("signature") && !log.contains("/gif"), "{log}");
}

#[tokio::test]
async fn no_other_host_gets_a_request_even_through_a_redirect() {
    let (listed, other) = (Host::start().await, Host::start().await);
    let (closed, open) =
        (StandIn::start(&[]).await, StandIn::start(&["--image-host", &listed.address]).await);
    let png = other.url("/png");
    for (path, named) in APIS {
        for (fleet, url, words) in [
            (&closed, png.clone(), "--image-host does not list"),
            (&open, png.clone(), "--image-host does not list"),
            (&open, format!("http://{}@{}/png", listed.address, other.address), "does not list"),
            (&open, listed.url(&format!("/to?{png}")), "it redirects, and the gateway's"),
            (&open, listed.url("/png").replace("http", "ftp"), "only data:, http: and https:"),
            (&open, "ferry.png".to_owned(), "is no URL"),
        ] {
            let message = fleet.refusal(path, showing(path, &[&url]), named).await;
            assert!(message.contains(words), "{message}");
        }
    }
    // A host without a port stands for the usual ones alone.
    let portless = StandIn::start(&["--image-host", "127.0.0.1"]).await;
    portless.refusal(CHAT, showing(CHAT, &[&png]), APIS[0].1).await;
    assert_eq!((listed.heads().len(), other.heads().len()), (APIS.len(), 0));

    let mut wrong = Process::spawn(INFERRY, &["gateway", "--image-host", &listed.url("/")]);
    assert!(!wrong.exit().await.success() && wrong.stderr().contains("expected a host"));
}

#[tokio::test]
async fn a_fetch_is_bounded_in_number_size_and_time() {
    let host = Host::start().await;
    let mut fleet = StandIn::start(&["--image-host", &host.address]).await;
    for (path, count, words) in [
        ("/png", 33, "content[32].image_url.url: a request may give 32 images by URL at most"),
        ("/7MiB", 3, "20 MiB in all"),
        ("/announced", 1, "20 MiB in all"),
        ("/stalled", 1, "within 10s"),
        ("/loop", 1, "more than 5 times"),
        ("/page", 1, "no PNG, JPEG, WebP or GIF"),
        ("/gone", 1, "404 Not Found"),
    ] {
        let url = host.url(path);
        let (status, body) = fleet.gateway.ask(CHAT, showing(CHAT, &vec![&*url; count])).await;
        assert_eq!((status, &body["error"]["param"]), (400, &json!("messages")), "{body}");
        assert!(body["error"]["message"].as_str().unwrap().contains(words), "{body}");
    }
    assert_eq!(host.heads().concat().matches("GET /loop").count(), 6);
    let job = fleet.job_of(CHAT, showing(CHAT, &[&*host.url("/png"); 32])).await;
    assert_eq!(job["messages"][0]["content"], json!(vec![image(PNG_URL); 32]));
}
