# TensorRT-LLM, for fleet.yaml.
services:
  engine:
    image: ${TRTLLM_IMAGE:?set TRTLLM_IMAGE to NVIDIA's TensorRT-LLM release image}
    # --grpc does not start without that package.
    command:
      - sh
      - -c
      - pip install smg-grpc-proto==0.4.28 && exec trtllm-serve "$$MODEL" --grpc --host 0.0.0.0 --port 8000
        --max_seq_len ${MAX_SEQ_LEN:-8192} --extra_llm_api_options /etc/trtllm.yaml
    environment: [MODEL]
    configs: [{ source: trtllm, target: /etc/trtllm.yaml }]
configs:
  trtllm:
    content: |
      # Or constraints are ignored, and the worker refuses them.
      guided_decoding_backend: xgrammar
      # Or prompts of over 8,192 tokens fail.
      enable_chunked_prefill: true
      # Set BLOCK_REUSE=false for `echo` with `logprobs`. That turns the prefix cache off.
      kv_cache_config: { enable_block_reuse: ${BLOCK_REUSE:-true} }
