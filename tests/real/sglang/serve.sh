#!/usr/bin/env bash
# serve.sh smg|native|embed|prefill|decode: SGLang with gRPC on port 51011; for prefill, on 51021.
set -euo pipefail
export SGLANG_HOST_IP=127.0.0.1 SGLANG_USE_CPU_ENGINE=1
export SMG_SGLANG_SERVICER_KV_EVENTS=0 SMG_SGLANG_SERVICER_WARMUP=off
export SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://$TMPDIR/store-$1
PYTHONPATH=$(dirname "$0")/shim
export PYTHONPATH

model=(--model-path "$ENGINE_DIR/model" --served-model-name HuggingFaceTB/SmolLM2-135M-Instruct)
case $1 in
  smg)
    # Left to itself, the servicer would publish its cache events on a TCP port.
    unset SMG_SGLANG_SERVICER_KV_EVENTS
    flags=(--smg-grpc-mode --port 51011 --kv-events-config "{\"publisher\":\"zmq\",\"endpoint\":\"ipc://$TMPDIR/kv\"}")
    ;;
  native)
    export SGLANG_RUST_SERVER=1
    PYTHONPATH+=:$ENGINE_DIR/newer
    flags=(--port 51010 --grpc-port 51011 --return-hidden-states-mode full)
    ;;
  embed)
    model=(--model-path "$ENGINE_DIR/embedder" --served-model-name sentence-transformers/all-MiniLM-L6-v2)
    # The servicer's own warm-up has no token types, which kills a BERT model.
    flags=(--smg-grpc-mode --port 51011 --is-embedding --skip-server-warmup
      --disable-radix-cache --chunked-prefill-size -1 --mem-fraction-static 0.5)
    ;;
  prefill | decode)
    libraries=$ENGINE_DIR/libraries
    export LD_LIBRARY_PATH=$libraries/usr/lib/x86_64-linux-gnu:$libraries/lib/x86_64-linux-gnu
    export MOONCAKE_PROTOCOL=tcp MC_TCP_BIND_ADDRESS=127.0.0.1
    PYTHONPATH+=:$ENGINE_DIR/mooncake
    flags=(--smg-grpc-mode --disaggregation-mode "$1" --skip-server-warmup
      --disaggregation-transfer-backend mooncake_tcp --disaggregation-bootstrap-port 51025)
    if [ "$1" = prefill ]; then
      flags+=(--port 51021)
    else
      flags+=(--port 51011 --disaggregation-decode-retraction-backup cpu_tensor)
    fi
    ;;
esac
exec "$ENGINE_DIR/env/bin/python" -m sglang.launch_server "${model[@]}" \
  --host 127.0.0.1 --device cpu --dtype float32 \
  --attention-backend torch_native --sampling-backend pytorch --disable-overlap-schedule \
  --context-length 512 --max-total-tokens 8192 --max-running-requests 8 --random-seed 1 "${flags[@]}"
