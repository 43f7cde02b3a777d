#!/usr/bin/env bash
# Installs what TensorRT-LLM's gRPC server imports into the current folder, but not TensorRT-LLM.
set -euo pipefail

python3 -m venv env
env/bin/pip install --quiet smg-grpc-proto==0.4.28 grpcio==1.86.1 protobuf==7.37.1 click==8.5.1 uvloop==0.24.0
