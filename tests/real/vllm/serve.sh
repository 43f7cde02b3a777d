#!/usr/bin/env bash
# serve.sh MODE: vLLM with gRPC on port 51011, or HTTP on 51010. `smg` and `native` are as they ran
# for tests/recordings.
set -euo pipefail
export PATH=$ENGINE_DIR/env/bin:$PATH VLLM_CACHE_ROOT=$ENGINE_DIR/cache VLLM_CONFIG_ROOT=$ENGINE_DIR/cache
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind
export SMG_VLLM_SERVICER_KV_EVENTS=0

model=("$ENGINE_DIR/model" --served-model-name HuggingFaceTB/SmolLM2-135M-Instruct
  --max-model-len 512 --max-num-batched-tokens 512)
[[ $1 != embed* ]] || model=("$ENGINE_DIR/embedder" --served-model-name sentence-transformers/all-MiniLM-L6-v2)
# One tile for a picture, where the model would make 17, keeps a CPU's answers quick.
[[ $1 != see* ]] || model=("$ENGINE_DIR/seer" --served-model-name HuggingFaceTB/SmolVLM-256M-Instruct
  --max-model-len 512 --mm-processor-kwargs '{"size":{"longest_edge":512}}')

case $1 in
  native)
    export VLLM_USE_RUST_FRONTEND=1 VLLM_RUST_FRONTEND_PATH=$ENGINE_DIR/own/vllm/vllm-rs
    flags=(--grpc-port 51011 --port 51010)
    ;;
  smg)
    unset SMG_VLLM_SERVICER_KV_EVENTS
    # Left to itself, the servicer would publish its cache events on a TCP port.
    events="{\"enable_kv_cache_events\":true,\"publisher\":\"zmq\",\"endpoint\":\"ipc://$TMPDIR/kv\"}"
    flags=(--grpc --port 51011 --kv-events-config "$events" --structured-outputs-config.backend xgrammar)
    ;;
  embed) flags=(--grpc --port 51011) ;;
  see)
    export SMG_VLLM_MM_PROCESSOR=inprocess
    flags=(--grpc --port 51011)
    ;;
  *-http) flags=(--port 51010) ;;
esac
exec vllm serve "${model[@]}" --host 127.0.0.1 --dtype float32 --max-num-seqs 16 \
  --kv-cache-memory-bytes 512M --gpu-memory-utilization 0.2 --enforce-eager "${flags[@]}"
