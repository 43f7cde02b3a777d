apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferry-engine
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: engine }
  # A new pod needs a GPU, so an old one goes first.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: engine }
    spec:
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, $(INFERRY_MODEL), --host, 0.0.0.0, --port, "8001", --grpc-port, "8000"]
          env:
            - { name: VLLM_USE_RUST_FRONTEND, value: "1" }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: inferry-worker, key: HF_TOKEN, optional: true }
          envFrom:
            - configMapRef: { name: inferry }
          ports:
            - { name: grpc, containerPort: 8000 }
          readinessProbe:
            tcpSocket: { port: grpc }
            periodSeconds: 5
          # The pod leaves the Service's name at once, and finishes its calls meanwhile (1.30 or newer).
          lifecycle:
            preStop:
              sleep: { seconds: 120 }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - { name: shared-memory, emptyDir: { medium: Memory } }
---
# Headless, so that its name has an address for each engine.
apiVersion: v1
kind: Service
metadata:
  name: inferry-engine
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: engine }
  ports:
    - { name: grpc, port: 8000 }
---
# An engine has no login, so only workers may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: inferry-engine
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: engine }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: worker }
      ports: [{ port: grpc }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inferry-engine
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: engine }
