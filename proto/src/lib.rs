//! Clients and servers for the engines' gRPC protocols, generated from `protos/`.

/// `vllm.grpc.engine.VllmEngine`, which `vllm serve --grpc` speaks.
pub mod vllm {
    tonic::include_proto!("vllm.grpc.engine");
}
