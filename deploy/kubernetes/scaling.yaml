# Needs a metrics adapter, such as prometheus-adapter, that serves these gauges as external metrics:
# the backlog's `max` over the gateways, and each other's `sum`.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: inferry-engine
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: inferry-engine }
  # 0 needs the feature gate HPAScaleToZero. The gateways then hold jobs while an engine loads.
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # Calls in the engines. Without this, a fleet that keeps up would shrink.
    - type: External
      external:
        metric: { name: inferry_slots_busy }
        target: { type: AverageValue, averageValue: "192" }
    - type: External
      external:
        metric: { name: inferry_jobs_waiting }
        target: { type: AverageValue, averageValue: "16" }
    # The gateways tell these even when there is no worker.
    - type: External
      external:
        metric: { name: inferry_gateway_jobs_waiting }
        target: { type: AverageValue, averageValue: "16" }
    - type: External
      external:
        metric: { name: inferry_gateway_batch_backlog_rows }
        target: { type: AverageValue, averageValue: "10000" }
  # An engine takes minutes to load.
  behavior:
    scaleUp:
      policies: [{ type: Pods, value: 2, periodSeconds: 300 }]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{ type: Pods, value: 1, periodSeconds: 600 }]
