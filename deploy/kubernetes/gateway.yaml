apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferry-gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: gateway }
  template:
    metadata:
      labels: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: gateway }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      # The preStop pause and --drain-timeout.
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: gateway
          image: inferry
          args: [gateway, --listen, "0.0.0.0:8080", --drain-timeout, "120"]
          envFrom:
            - configMapRef: { name: inferry }
            # For INFERRY_API_KEY, INFERRY_NATS_USER and INFERRY_NATS_PASSWORD.
            - secretRef: { name: inferry-gateway }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9090 }
          livenessProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 5
          # Connections still come until every node has heard that the pod is going (1.30 or newer).
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
          resources:
            requests: { cpu: 500m, memory: 128Mi }
            limits: { memory: 2Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          # An uploaded file is read here when its batch starts.
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: 3Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: inferry-gateway
spec:
  selector: { app.kubernetes.io/name: inferry, app.kubernetes.io/component: gateway }
  ports:
    - { name: http, port: 80, targetPort: http }
