# Set the image, the NATS servers and the model here, then: kubectl apply --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [engine.yaml, worker.yaml, gateway.yaml, scaling.yaml]
images:
  - { name: inferry, newName: inferry, newTag: 0.1.0 }
configMapGenerator:
  - name: inferry
    literals:
      - INFERRY_NATS=nats://nats:4222
      - INFERRY_MODEL=Qwen/Qwen2.5-7B-Instruct
      - INFERRY_HOLD_MODEL=Qwen/Qwen2.5-7B-Instruct
      - INFERRY_TOKENIZER=Qwen/Qwen2.5-7B-Instruct
      - INFERRY_METRICS=0.0.0.0:9090
      - INFERRY_LOG_FORMAT=json
