#!/usr/bin/env bash
# Fetches the published .proto files, and compares ours with them.
# No package has sglang-native's, so the real engine and its recordings check that one.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/protos"

python3 -m pip download --quiet --no-deps --dest "$work" smg-grpc-proto==0.4.28
python3 -m zipfile --extract "$work"/smg_grpc_proto-*.whl "$work/smg"
cp "$work"/smg/smg_grpc_proto/proto/*.proto "$work/protos"

# `cargo info` unpacks a crate into cargo's own cache.
for crate in vllm-proto@0.6.0 tonic-health@0.14.2; do
  (cd "$work" && cargo info --quiet "$crate" >/dev/null)
  find "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"${crate/@/-}" -name '*.proto' -exec cp {} "$work/protos" \;
done

PUBLISHED_PROTOS=$work/protos cargo test --locked --workspace --test published -- --ignored
