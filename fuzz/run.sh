#!/usr/bin/env bash
# run.sh TARGET [SECONDS]. A finding lands in seeds/TARGET, where the tests run it from then on.
set -euo pipefail
cd "$(dirname "$0")"
target=${1:-none}
[ -d "seeds/$target" ] || { echo "name one of: $(cd seeds && echo *)" >&2 && exit 2; }

# Only our own crates are instrumented, so dependencies are not built again, and stable Rust will do.
out=${CARGO_TARGET_DIR:-$PWD/../target}/fuzz
mkdir -p "$out/$target"
RUSTC_WORKSPACE_WRAPPER=$PWD/instrument.sh \
  cargo build --locked --workspace --bin inferry-fuzz --features inferry-fuzz/libfuzzer
FUZZ_TARGET=$target exec "$out/../debug/inferry-fuzz" "$out/$target" "seeds/$target" \
  -artifact_prefix="seeds/$target/" -max_total_time="${2:-60}" -timeout=10 -malloc_limit_mb=1024
