//! Our `.proto` files against the published ones. `./dev protos` fetches those and runs this.

#![cfg(test)]

use std::collections::BTreeSet;
use std::path::Path;

use protox::prost_reflect::{DescriptorPool, Kind, MessageDescriptor};

fn pool(folder: &Path, files: &[&str]) -> DescriptorPool {
    DescriptorPool::from_file_descriptor_set(protox::compile(files, [folder]).unwrap()).unwrap()
}

/// Each of our fields must be theirs, by number, type and presence. Only names of types may differ.
fn compare(ours: &MessageDescriptor, theirs: &MessageDescriptor, seen: &mut BTreeSet<String>) {
    for field in ours.fields() {
        let place = format!("{} as {}", field.full_name(), theirs.full_name());
        if !seen.insert(place.clone()) {
            continue;
        }
        let other =
            theirs.get_field(field.number()).unwrap_or_else(|| panic!("{place}: no such number"));
        // One message of ours serves for TensorRT-LLM's `input_token_ids` too.
        assert_eq!(field.name(), other.name().replace("input_token_ids", "input_ids"), "{place}");
        assert_eq!(
            (field.is_list(), field.is_map(), field.supports_presence()),
            (other.is_list(), other.is_map(), other.supports_presence()),
            "{place}"
        );
        match (field.kind(), other.kind()) {
            (Kind::Message(ours), Kind::Message(theirs)) => compare(&ours, &theirs, seen),
            (Kind::Enum(ours), Kind::Enum(theirs)) => {
                for value in ours.values() {
                    assert_eq!(
                        theirs.get_value(value.number()).unwrap().name(),
                        value.name(),
                        "{place}"
                    );
                }
            }
            (ours, theirs) => assert_eq!(ours, theirs, "{place}"),
        }
    }
}

#[test]
#[ignore = "needs the published files: ./dev protos"]
fn our_protos_agree_with_the_published_ones() {
    let published = std::env::var("PUBLISHED_PROTOS").expect("a variable that `./dev protos` sets");
    let cases: [(&str, &[&str]); 5] = [
        ("vllm_engine.proto", &["vllm_engine.proto"]),
        ("sglang_scheduler.proto", &["sglang_scheduler.proto"]),
        ("trtllm_service.proto", &["trtllm_service.proto"]),
        ("vllm_native.proto", &["inference.proto", "control.proto"]),
        ("health.proto", &["health.proto"]),
    ];
    for (our_file, their_files) in cases {
        let ours = pool(&Path::new(env!("CARGO_MANIFEST_DIR")).join("protos"), &[our_file]);
        let theirs = pool(Path::new(&published), their_files);
        let mut seen = BTreeSet::new();
        for service in ours.services() {
            let their_service = theirs.get_service_by_name(service.full_name()).unwrap();
            for method in service.methods() {
                let other =
                    their_service.methods().find(|other| other.name() == method.name()).unwrap();
                assert_eq!(
                    method.is_server_streaming(),
                    other.is_server_streaming(),
                    "{}",
                    method.full_name()
                );
                compare(&method.input(), &other.input(), &mut seen);
                compare(&method.output(), &other.output(), &mut seen);
            }
        }
        assert!(!seen.is_empty(), "{our_file}");
    }
}
