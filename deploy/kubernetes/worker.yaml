apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferry-worker
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: worker }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      # --drain-timeout, then time for the worker's last frames.
      terminationGracePeriodSeconds: 130
      automountServiceAccountToken: false
      # Else Services would set variables that look like flags.
      enableServiceLinks: false
      containers:
        - name: worker
          image: inferry
          # Together the workers should have as many slots as the most engines can run.
          args: [worker, --engine, "dns://inferry-engine:8000", --max-concurrency, "1024", --drain-timeout, "120"]
          envFrom:
            - configMapRef: { name: inferry }
            # For INFERRY_NATS_USER, INFERRY_NATS_PASSWORD and HF_TOKEN.
            - secretRef: { name: inferry-worker, optional: true }
          ports:
            - { name: metrics, containerPort: 9090 }
          # The worker is alive, and not ready, for as long as it has no engine.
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
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inferry-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: worker }
