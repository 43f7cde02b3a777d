#!/usr/bin/env bash
# run.sh ENGINE [TEST FILTER]: installs a real engine under $INSTALL_ROOT, starts it on the CPU, and
# runs the suite against it. Of TensorRT-LLM, only the gRPC server runs, from $TRTLLM_SOURCE.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export REAL_ENGINE=${1:-}
case $REAL_ENGINE in
  vllm-smg | vllm-native | sglang-smg | sglang-native | sglang-split) shift ;;
  trtllm)
    shift
    [ -f "${TRTLLM_SOURCE:-}/tensorrt_llm/grpc/smg/server.py" ] || {
      echo "Set TRTLLM_SOURCE to a checkout of TensorRT-LLM that has tensorrt_llm/grpc/smg/server.py." >&2
      exit 2
    }
    ;;
  *)
    echo "Name an engine: vllm-smg, vllm-native, sglang-smg, sglang-native, sglang-split or trtllm." >&2
    exit 2
    ;;
esac
family=${REAL_ENGINE%-*}
export ENGINE_DIR=$INSTALL_ROOT/$family

suites=(--test real)
# vLLM's Python has transformers and XGrammar, which the text core is compared with.
[ "$REAL_ENGINE" != vllm-smg ] || suites+=(--test chat --test text)

# fetch FOLDER MODEL FILE...: with the files that every model has.
fetch() {
  [ -e "$ENGINE_DIR/$1/model.safetensors" ] || "$ENGINE_DIR/env/bin/python" -c 'import sys, huggingface_hub as hub
for name in sys.argv[3:]: hub.hf_hub_download(sys.argv[2], name, local_dir=sys.argv[1])' \
    "$ENGINE_DIR/$1" "${@:2}" {config,special_tokens_map,tokenizer,tokenizer_config}.json model.safetensors
}

if [ "$REAL_ENGINE" = trtllm ]; then
  mkdir -p "$ENGINE_DIR"
  [ -e "$ENGINE_DIR/installed" ] || (cd "$ENGINE_DIR" && "$here/trtllm/install.sh" && touch installed)
  cargo test --locked --workspace "${suites[@]}" --no-run
elif [ -z "${IS_ISOLATED:-}" ]; then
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
      touch installed
    )
  fi
  fetch model HuggingFaceTB/SmolLM2-135M-Instruct generation_config.json
  [[ $REAL_ENGINE != *-smg ]] || fetch embedder sentence-transformers/all-MiniLM-L6-v2 \
    {modules,sentence_bert_config,1_Pooling/config}.json
  [ "$REAL_ENGINE" != vllm-smg ] || fetch seer HuggingFaceTB/SmolVLM-256M-Instruct \
    {preprocessor_config,processor_config,chat_template,generation_config}.json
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
stop() {
  kill "${servers[@]}" 2>/dev/null || true
  wait
  servers=()
}
trap 'stop; rm -rf "$TMPDIR"' EXIT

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

export REAL_FLAGS="--engine http://127.0.0.1:51011" REAL_HTTP=http://127.0.0.1:51010
export VLLM_URL=http://127.0.0.1:51011 ORACLE_PYTHON=$ENGINE_DIR/env/bin/python
run_tests() { cargo test --locked --offline --workspace --no-fail-fast "${suites[@]}" -- --ignored --skip ::other_ "$@"; }

# Each of these groups of tests has a model of its own.
status=0
for group in text embeddings images trtllm; do
  if [ $group = text ]; then pick=(-vE '^(embeddings|images|trtllm)::'); else pick=("^$group::"); fi
  mapfile -t names < <(run_tests --list "$@" 2>/dev/null | sed -n 's/: test$//p' | grep "${pick[@]}")
  [ ${#names[@]} -gt 0 ] || continue
  case $group/$REAL_ENGINE in
    text/vllm-smg) start smg 'Server is ready' ;;
    text/vllm-native) start native 'gRPC server' ;;
    text/sglang-smg) start smg 'fired up' ;;
    text/sglang-native) start native 'fired up' ;;
    text/sglang-split)
      start prefill 'fired up'
      start decode 'fired up'
      REAL_FLAGS+=" --prefill http://127.0.0.1:51021"
      ;;
    embeddings/vllm-smg)
      start embed 'Server is ready'
      start embed-http 'startup complete'
      ;;
    embeddings/sglang-smg) start embed 'fired up' ;;
    images/vllm-smg)
      start see 'Server is ready'
      start see-http 'startup complete'
      ;;
    trtllm/trtllm) ;; # Each test starts a server with its own settings.
    *) continue ;;
  esac
  flags=()
  for argument; do [[ $argument != --*capture ]] || flags+=("$argument"); done
  run_tests --test-threads 1 --exact "${flags[@]}" "${names[@]}" || status=1
  stop
done
exit $status
