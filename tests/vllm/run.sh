#!/usr/bin/env bash
# Starts real vLLM on the CPU, as it ran for tests/recordings, and runs main.rs against it.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
[ -e "$VLLM_DIR/installed" ] || "$here/install.sh"
cargo test --locked --workspace --test real_vllm --no-run

port=${VLLM_GRPC_PORT:-51001}
run=$(mktemp -d)
log=$VLLM_DIR/serve.log
# Left to itself, the servicer would publish its cache events on a TCP port.
events="{\"enable_kv_cache_events\":true,\"publisher\":\"zmq\",\"endpoint\":\"ipc://$run/kv\"}"
env PATH="$VLLM_DIR/env/bin:$PATH" TMPDIR="$run" \
  VLLM_CACHE_ROOT="$VLLM_DIR/cache" VLLM_CONFIG_ROOT="$VLLM_DIR/cache" \
  VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 \
  VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_TARGET_DEVICE=cpu \
  VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1 \
  vllm serve "$VLLM_DIR/model" --grpc --host 127.0.0.1 --port "$port" \
  --served-model-name HuggingFaceTB/SmolLM2-135M-Instruct --kv-events-config "$events" \
  --dtype float32 --max-model-len 512 --max-num-seqs 16 --max-num-batched-tokens 512 \
  --kv-cache-memory-bytes 512M --gpu-memory-utilization 0.2 --enforce-eager >"$log" 2>&1 &
vllm=$!
trap 'kill "$vllm" 2>/dev/null && wait "$vllm" || true; rm -rf "$run"' EXIT

echo "Starting vLLM, which takes a minute or more; its log is $log" >&2
SECONDS=0
until grep -q 'Server is ready' "$log"; do
  if ! kill -0 "$vllm" 2>/dev/null || ((SECONDS > 600)); then
    tail -n 40 "$log" >&2
    exit 1
  fi
  sleep 1
done
VLLM_URL=http://127.0.0.1:$port \
  cargo test --locked --workspace --test real_vllm -- --ignored --test-threads 1 "$@"
