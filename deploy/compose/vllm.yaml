# vLLM, for fleet.yaml. Its own gRPC protocol needs nothing added to the image.
services:
  engine:
    image: vllm/vllm-openai:v0.32.0
    entrypoint: [vllm, serve, "${MODEL}", --host, 0.0.0.0, --port, "8001", --grpc-port, "8000"]
    environment: [VLLM_USE_RUST_FRONTEND=1]
