# SGLang, for fleet.yaml.
services:
  engine:
    image: lmsysorg/sglang:v1.0.1
    entrypoint: [python3, -m, sglang.launch_server, --model-path, "${MODEL}",
                 --host, 0.0.0.0, --port, "8001", --grpc-port, "8000"]
    environment: [SGLANG_RUST_SERVER=1]
