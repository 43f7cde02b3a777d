# A small model on the CPU, at http://127.0.0.1:8080/v1.
#   docker compose --file deploy/compose/demo.yaml up
name: inferry-demo
services:
  demo:
    build: &image { context: ../.., dockerfile: deploy/Dockerfile, target: demo }
    command: [demo, --serve, --port, "4222"]
    ports: ["127.0.0.1:8080:8081"]
    volumes: ["models:/home/inferry"]
  # The demo listens on its container's loopback alone, so this gateway joins it there.
  gateway:
    build: *image
    command: [gateway, --listen, "0.0.0.0:8081"]
    network_mode: service:demo
volumes:
  models:
