# Needs a metrics adapter, such as prometheus-adapter, that serves these two gauges for pods.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: inferry-worker
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: inferry-worker }
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: inferry_jobs_waiting }
        target: { type: AverageValue, averageValue: "16" }
    # Each worker reports the model's whole backlog, so the fleet grows while that is over the target.
    - type: Pods
      pods:
        metric: { name: inferry_batch_backlog_rows }
        target: { type: AverageValue, averageValue: "10000" }
  # An engine takes minutes to load, and a fleet that keeps up has no backlog at all.
  behavior:
    scaleUp:
      policies: [{ type: Pods, value: 2, periodSeconds: 300 }]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{ type: Pods, value: 1, periodSeconds: 600 }]
