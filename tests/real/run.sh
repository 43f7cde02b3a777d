#!/usr/bin/env bash
# run.sh ENGINE [TEST FILTER]: installs a real engine under $INSTALL_ROOT, starts it on the CPU, and
# runs the suite against it.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export REAL_ENGINE=${1:-}
case $REAL_ENGINE in
  vllm-smg | vllm-native | sglang-smg | sglang-native | sglang-split) shift ;;
  *)
    echo "Name an engine: vllm-smg, vllm-native, sglang-smg, sglang-native or sglang-split." >&2
    exit 2
    ;;
esac
family=${REAL_ENGINE%-*}
export ENGINE_DIR=$INSTALL_ROOT/$family

suites=(--test real)
# vLLM's Python has transformers and XGrammar, which the text core is compared with.
[ "$REAL_ENGINE" != vllm-smg ] || suites+=(--test chat --test text)

if [ -z "${IS_ISOLATED:-}" ]; then
  if [ ! -e "$ENGINE_DIR/installed" ]; then
    command -v micromamba >/dev/null || {
      echo "Install micromamba first: PyTorch's CPU build comes from conda-forge." >&2
      exit 1
    }
    mkdir -p "$ENGINE_DIR"
    (
      cd "$ENGINE_DIR"
      python3 -m venv tools
      tools/bin/pip install --quiet uv==0.13.15
      "$here/$family/install.sh"
      env/bin/python -c 'import sys, huggingface_hub as hub
for name in sys.argv[2:]: hub.hf_hub_download(sys.argv[1], name, local_dir="model")' \
        HuggingFaceTB/SmolLM2-135M-Instruct model.safetensors \
        {config,generation_config,special_tokens_map,tokenizer,tokenizer_config}.json
      touch installed
    )
  fi
  cargo test --locked --workspace "${suites[@]}" --no-run
  # Mooncake listens on every address, so the split runs where there is only loopback. Needs root.
  [ "$REAL_ENGINE" != sglang-split ] || IS_ISOLATED=1 exec unshare --net "$0" "$REAL_ENGINE" "$@"
else
  ip link set lo up
fi

TMPDIR=$(mktemp -d)
export TMPDIR OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1 GLOO_SOCKET_IFNAME=lo
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
servers=()
trap 'kill "${servers[@]}" 2>/dev/null || true; wait; rm -rf "$TMPDIR"' EXIT

# start MODE READY_TEXT
start() {
  local log=$ENGINE_DIR/$1.log
  echo "Starting $family ($1), which takes a minute or more; its log is $log" >&2
  : >"$log"
  HF_HUB_OFFLINE=1 "$here/$family/serve.sh" "$1" >"$log" 2>&1 &
  servers+=($!)
  SECONDS=0
  until grep -q "$2" "$log"; do
    if ! kill -0 $! 2>/dev/null || ((SECONDS > 600)); then
      tail -n 40 "$log" >&2
      exit 1
    fi
    sleep 1
  done
}

REAL_FLAGS="--engine http://127.0.0.1:51011"
case $REAL_ENGINE in
  vllm-smg) start smg 'Server is ready' ;;
  vllm-native) start native 'gRPC server' ;;
  sglang-smg) start smg 'fired up' ;;
  sglang-native) start native 'fired up' ;;
  sglang-split)
    start prefill 'fired up'
    start decode 'fired up'
    REAL_FLAGS+=" --prefill http://127.0.0.1:51021"
    ;;
esac
export REAL_FLAGS VLLM_URL=http://127.0.0.1:51011 ORACLE_PYTHON=$ENGINE_DIR/env/bin/python
cargo test --locked --offline --workspace --no-fail-fast "${suites[@]}" -- --ignored --skip ::other_ --test-threads 1 "$@"
