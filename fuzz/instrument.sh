#!/bin/sh
# Runs rustc, with libFuzzer's coverage counters for the crates that parse.
case ${CARGO_PKG_NAME#inferry-} in batch | fuzz | schemas | store | text) ;; *) exec "$@" ;; esac
exec "$@" -Copt-level=1 -Cdebug-assertions -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
  -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
  -Cllvm-args=-sanitizer-coverage-trace-compares
