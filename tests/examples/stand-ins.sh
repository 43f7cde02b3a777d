#!/usr/bin/env bash
# Stands in for the program whose name it is called by, and refuses arguments that it does not know.
set -euo pipefail

case "${0##*/} $*" in
  "dev test") grep -q '^  test)$' "$CHECKOUT/dev.real" ;;
  "dev demo"*) exec "$CHECKOUT/dev.real" "$@" ;;
  "cargo --version") exec "$REAL_CARGO" --version ;;
  "cargo install --locked --path .") ln -s "$REAL_INFERRY" "$CHECKOUT/bin/inferry" ;;
  "cargo run "*)
    # The binary appears where the real build would leave it.
    profile=debug
    while [ "$1" != -- ]; do
      case $1 in
        --release) profile=release ;;
        --profile) profile=$2 ;;
      esac
      shift
    done
    mkdir -p "target/$profile"
    ln -sf "$REAL_INFERRY" "target/$profile/inferry"
    exec "target/$profile/inferry" "${@:2}"
    ;;
  # The real server, with another default port.
  "nats-server "*) PATH=${PATH#"$CHECKOUT/bin:"} exec "$REAL_NATS" --port "${INFERRY_NATS##*:}" "$@" ;;
  "vllm serve "*" --grpc --host 127.0.0.1 --port "*)
    PACED_ENGINE="127.0.0.1:$7 0" exec "$TEST_PROGRAM" --exact paced_engine --ignored >/dev/null
    ;;
  *)
    echo "no stand-in for: ${0##*/} $*" >&2
    exit 1
    ;;
esac
