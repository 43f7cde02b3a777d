# TensorRT-LLM, for fleet.yaml.
services:
  engine:
    image: ${TRTLLM_IMAGE:?set TRTLLM_IMAGE to NVIDIA's TensorRT-LLM release image}
    command: [trtllm-serve, "${MODEL}", --grpc, --host, 0.0.0.0, --port, "8000",
              --max_seq_len, "${MAX_SEQ_LEN:-8192}"]
