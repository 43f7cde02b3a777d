//! `/metrics`, `/health` and `/ready`. They are served on the thread that moves the tokens, so a
//! process whose thread is stuck fails its liveness probe.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::Metrics;

/// One more ends the oldest, so that idle connections can't keep a probe out.
const MAX_CONNECTIONS: usize = 64;
/// For a connection's one request and its answer.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 16 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(250);

/// A worker or a gateway, as its monitor sees it.
#[async_trait::async_trait]
pub trait Watched: Send + Sync {
    /// Why it should get no new work now.
    fn obstacle(&self) -> Option<&'static str>;

    /// In Prometheus' text format.
    async fn metrics(&self) -> String;
}

/// Answers from the start of a process, before there is anything to watch.
pub struct Monitor {
    role: &'static str,
    watched: watch::Sender<Option<Arc<dyn Watched>>>,
}

impl Monitor {
    pub fn new(role: &'static str) -> Arc<Self> {
        Arc::new(Self { role, watched: watch::Sender::new(None) })
    }

    pub fn watch(&self, watched: Arc<dyn Watched>) {
        self.watched.send_replace(Some(watched));
    }

    /// Never ends.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let (mut tasks, mut open) = (JoinSet::new(), Vec::new());
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            while tasks.try_join_next().is_some() {}
            open.push(tasks.spawn(timeout(TIMEOUT, Arc::clone(&self).converse(stream))));
            open.retain(|task| !task.is_finished());
            if open.len() > MAX_CONNECTIONS {
                open.remove(0).abort();
            }
        }
    }

    async fn converse(self: Arc<Self>, stream: TcpStream) {
        let monitor = &*self;
        let respond = |request: Request<_>| async move {
            let (head, _) = request.into_parts();
            Ok::<_, Infallible>(monitor.respond(&head.method, head.uri.path()).await)
        };
        let mut server = http1::Builder::new();
        server.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD_BYTES);
        let _ = server.serve_connection(TokioIo::new(stream), service_fn(respond)).await;
    }

    async fn respond(&self, method: &Method, path: &str) -> Response<String> {
        let (status, text) = match (path, self.obstacle()) {
            _ if !matches!(*method, Method::GET | Method::HEAD) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
            }
            ("/metrics", _) => (StatusCode::OK, self.metrics().await),
            ("/health", _) | ("/ready", None) => (StatusCode::OK, "ok\n".into()),
            ("/ready", Some(obstacle)) => {
                (StatusCode::SERVICE_UNAVAILABLE, format!("{obstacle}\n"))
            }
            _ => (StatusCode::NOT_FOUND, "use /metrics, /health or /ready\n".into()),
        };
        let mut response = Response::new(text);
        *response.status_mut() = status;
        let media_type = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
        response.headers_mut().insert(CONTENT_TYPE, media_type);
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        response
    }

    fn obstacle(&self) -> Option<&'static str> {
        self.watched.borrow().as_ref().map_or(Some("starting"), |watched| watched.obstacle())
    }

    async fn metrics(&self) -> String {
        let own = Metrics::labelled("role", self.role);
        own.gauges("build_info", &["version"], "Always 1.")
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        own.gauge("ready", "1 while /ready answers 200.").set(self.obstacle().is_none().into());
        let watched = self.watched.borrow().clone();
        match watched {
            Some(watched) => own.text() + &watched.metrics().await,
            None => own.text(),
        }
    }
}
