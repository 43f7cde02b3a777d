name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/inferry
            ~/.cache/huggingface
            ~/.cargo/registry
          key: ci-${{ hashFiles('Cargo.lock', 'dev') }}
          restore-keys: ci-
      # The oldest Rust that Cargo.toml allows.
      - run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
      - run: bash .ci/run
