//! A collector that takes OTLP over gRPC and over HTTP, with the published message types.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use prost::Message;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tonic::codec::CompressionEncoding;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::*;

/// Each span is an object of its ids, its resource's attributes and its own.
#[derive(Clone, Default)]
pub struct Collector(Arc<Mutex<Vec<Value>>>);

impl Collector {
    pub async fn grpc_url(&self) -> String {
        let (listener, url) = listen().await;
        let service =
            TraceServiceServer::new(self.clone()).accept_compressed(CompressionEncoding::Gzip);
        let server = tonic::transport::Server::builder();
        tokio::spawn(server.serve_with_incoming(service, TcpIncoming::from(listener)));
        url
    }

    pub async fn http_url(&self) -> String {
        let ((listener, url), collector) = (listen().await, self.clone());
        tokio::spawn(async move {
            loop {
                collector.read_post(listener.accept().await.unwrap().0).await;
            }
        });
        url
    }

    pub fn spans(&self) -> Vec<Value> {
        self.0.lock().unwrap().clone()
    }

    /// Waits for the span of this name below `parent`.
    pub async fn child(&self, parent: &Value, name: &str) -> Value {
        let is_it = |span: &Value| {
            (&span["trace"], &span["parent"]) == (&parent["trace"], &parent["id"])
                && span["name"] == name
        };
        eventually(name, async || self.spans().into_iter().find(is_it)).await
    }

    async fn read_post(&self, stream: TcpStream) {
        let (mut stream, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(stream.read_line(&mut head).await.unwrap(), 0);
        }
        assert!(head.starts_with("POST /v1/traces ") && head.contains("x-key: s3cret"), "{head}");
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        stream.read_exact(&mut body).await.unwrap();
        self.keep(ExportTraceServiceRequest::decode(&*body).unwrap());
        let answer = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";
        stream.write_all(answer).await.unwrap();
    }

    fn keep(&self, request: ExportTraceServiceRequest) {
        let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
        for batch in request.resource_spans {
            let resource = batch.resource.unwrap().attributes;
            for span in batch.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                let mut kept = json!({
                    "name": span.name,
                    "kind": span.kind().as_str_name(),
                    "trace": hex(&span.trace_id),
                    "id": hex(&span.span_id),
                    "parent": hex(&span.parent_span_id),
                    "failed": span.status.is_some_and(|status| status.code == 2),
                });
                for KeyValue { key, value, .. } in resource.iter().cloned().chain(span.attributes) {
                    kept[key] = plain(value.unwrap());
                }
                self.0.lock().unwrap().push(kept);
            }
        }
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        assert_eq!(request.metadata().get("x-key").unwrap(), "s3cret");
        self.keep(request.into_inner());
        Ok(ExportTraceServiceResponse::default().into())
    }
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

fn plain(value: AnyValue) -> Value {
    match value.value.unwrap() {
        Any::StringValue(text) => text.into(),
        Any::BoolValue(flag) => flag.into(),
        Any::IntValue(number) => number.into(),
        Any::DoubleValue(number) => number.into(),
        Any::ArrayValue(list) => list.values.into_iter().map(plain).collect(),
        other => panic!("{other:?}"),
    }
}
