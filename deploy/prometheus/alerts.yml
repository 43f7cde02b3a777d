# The limits on time suit an interactive service: set your own.
groups:
  - name: inferry
    rules:
      - alert: InferryModelUnserved
        expr: |
          group by (model) (last_over_time(inferry_slots[1h]))
            unless group by (model) (inferry_slots and on (job, instance) inferry_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.model }} is ready. Run `inferry doctor` with a worker's flags."

      - alert: InferryNotReady
        expr: inferry_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} at {{ $labels.instance }} is not ready. Its /ready says why."

      - alert: InferryEngineDown
        expr: max by (model, instance, engine) (inferry_engine_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine }} is out of service. The log of {{ $labels.instance }} says why."

      # A 504 is the job's own `timeout_ms`.
      - alert: InferryJobsFailing
        expr: |
          sum by (model) (rate(inferry_jobs_total{code=~"5..", code!="504"}[5m]))
            / sum by (model) (rate(inferry_jobs_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the jobs for {{ $labels.model }} fail. `inferry status` shows how, and where."

      - alert: InferryRequestsFailing
        expr: |
          sum(rate(inferry_gateway_requests_total{code=~"5..", code!="504"}[5m]))
            / sum(rate(inferry_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the gateways' requests fail, even after recovery."

      - alert: InferryOverloaded
        expr: sum by (model) (rate(inferry_jobs_total{code="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Jobs for {{ $labels.model }} are refused with a 429. Add workers and engines."

      - alert: InferryLongQueue
        expr: histogram_quantile(0.95, sum by (model, le) (rate(inferry_queue_time_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Jobs for {{ $labels.model }} wait over 5 s for a slot. Add workers, or raise --max-concurrency."

      - alert: InferrySlowFirstToken
        expr: histogram_quantile(0.95, sum by (model, le) (rate(inferry_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "First tokens of {{ $labels.model }} take over 10 s. With a short queue, the engines are behind."

      - alert: InferrySlowTokens
        expr: histogram_quantile(0.95, sum by (model, le) (rate(inferry_time_between_tokens_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Tokens of {{ $labels.model }} are over 250 ms apart. Lower --max-concurrency, or add engines."

      - alert: InferryManyContinuations
        expr: |
          sum by (model) (rate(inferry_continuations_total[5m]))
            / sum by (model) (rate(inferry_jobs_total[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Answers of {{ $labels.model }} keep losing their worker, their engine or NATS."

      - alert: InferryBatchStalled
        expr: |
          max by (model) (inferry_batch_backlog_rows) > 0
            and max by (model) (changes(inferry_batch_backlog_rows[15m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Batch rows for {{ $labels.model }} do not move. Live jobs may hold every slot, or the store be full."
