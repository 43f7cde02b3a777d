# NATS, a worker and a gateway at http://127.0.0.1:8080/v1. Add one engine's file:
#   MODEL=Qwen/Qwen2.5-7B-Instruct docker compose -f deploy/compose/fleet.yaml -f deploy/compose/vllm.yaml up
name: inferry
x-inferry: &inferry
  build: { context: ../.., dockerfile: deploy/Dockerfile }
  restart: unless-stopped
  # Longer than --drain-timeout.
  stop_grace_period: 40s
services:
  nats:
    image: nats:2
    command: [--jetstream, --store_dir, /data]
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["batches:/data"]
    restart: unless-stopped
  engine:
    environment: [HF_TOKEN]
    volumes: ["models:/root/.cache/huggingface"]
    ipc: host
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
  worker:
    <<: *inferry
    command: [worker, --engine, "http://engine:8000", --metrics, "0.0.0.0:9090"]
    environment:
      INFERRY_NATS: nats://nats:4222
      INFERRY_MODEL: ${MODEL:?set MODEL to a Hugging Face model id}
      INFERRY_TOKENIZER: ${MODEL}
      HF_TOKEN:
    # Compose stops a service before those that it depends on, so they outlast the drain.
    depends_on: [nats, engine]
  gateway:
    <<: *inferry
    command: [gateway, --listen, "0.0.0.0:8080", --metrics, "0.0.0.0:9090"]
    environment:
      INFERRY_NATS: nats://nats:4222
      INFERRY_API_KEY:
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [nats, worker]
volumes:
  batches:
  models:
