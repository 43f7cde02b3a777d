//! Clients and servers for the engines' gRPC protocols, generated from `protos/`.
//!
//! Those files are our own. They keep the published protocols' services, methods and field
//! numbers, and leave out whatever inferry never sends or reads.

mod codec;
mod packages {
    tonic::include_proto!("packages");
}

pub use packages::grpc::health::v1 as health;
pub use packages::sglang::api::v1 as sglang_native;
pub use packages::sglang::grpc::scheduler as sglang_smg;
pub use packages::vllm as vllm_native;
pub use packages::vllm::grpc::engine as vllm_smg;
pub use packages::{smg, trtllm};
pub use prost_types::{Struct, Value, value};
