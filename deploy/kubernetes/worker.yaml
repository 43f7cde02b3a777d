apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferry-worker
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: worker }
  # A new pod needs a GPU, so an old one goes first.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: worker }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      # --drain-timeout, then time for the worker's last frames and for the engine to stop.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      # Else Services would set variables that look like flags.
      enableServiceLinks: false
      initContainers:
        # A sidecar (Kubernetes 1.29 or newer) gets SIGTERM only once the worker has drained.
        - name: engine
          restartPolicy: Always
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, $(INFERRY_MODEL), --host, 127.0.0.1, --port, "8001", --grpc-port, "8000"]
          env:
            - { name: VLLM_USE_RUST_FRONTEND, value: "1" }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: inferry-worker, key: HF_TOKEN, optional: true }
          envFrom:
            - configMapRef: { name: inferry }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
      containers:
        - name: worker
          image: inferry
          args: [worker, --engine, "http://127.0.0.1:8000", --drain-timeout, "120"]
          envFrom:
            - configMapRef: { name: inferry }
            # For INFERRY_NATS_USER, INFERRY_NATS_PASSWORD and HF_TOKEN.
            - secretRef: { name: inferry-worker, optional: true }
          ports:
            - { name: metrics, containerPort: 9090 }
          # The worker is alive, and not ready, for as long as the engine takes to load.
          livenessProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 5
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 4Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: home, mountPath: /home/inferry }
      volumes:
        - { name: home, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inferry-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: worker }
