# `promtool test rules alerts_test.yml`. One model has every fault, and the other none.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'inferry_ready{instance="a"}', values: 0x40}
      - {series: 'inferry_slots{instance="a", model="ill"}', values: 8x40}
      - {series: 'inferry_engine_up{instance="a", model="ill"}', values: 0x40}
      - {series: 'inferry_jobs_total{instance="a", model="ill", code="200"}', values: 0+100x40}
      - {series: 'inferry_jobs_total{instance="a", model="ill", code="502"}', values: 0+20x40}
      - {series: 'inferry_jobs_total{instance="a", model="ill", code="429"}', values: 0+5x40}
      - {series: 'inferry_continuations_total{instance="a", model="ill"}', values: 0+20x40}
      - {series: 'inferry_batch_backlog_rows{instance="a", model="ill"}', values: 500x40}
      - {series: 'inferry_queue_time_seconds_bucket{model="ill", le="1"}', values: 0x40}
      - {series: 'inferry_queue_time_seconds_bucket{model="ill", le="20"}', values: 0+9x40}
      - {series: 'inferry_queue_time_seconds_bucket{model="ill", le="+Inf"}', values: 0+9x40}
      - {series: 'inferry_time_to_first_token_seconds_bucket{model="ill", le="1"}', values: 0x40}
      - {series: 'inferry_time_to_first_token_seconds_bucket{model="ill", le="20"}', values: 0+9x40}
      - {series: 'inferry_time_to_first_token_seconds_bucket{model="ill", le="+Inf"}', values: 0+9x40}
      - {series: 'inferry_time_between_tokens_seconds_bucket{model="ill", le="0.05"}', values: 0x40}
      - {series: 'inferry_time_between_tokens_seconds_bucket{model="ill", le="1"}', values: 0+9x40}
      - {series: 'inferry_time_between_tokens_seconds_bucket{model="ill", le="+Inf"}', values: 0+9x40}
      - {series: 'inferry_ready{instance="b"}', values: 1x40}
      - {series: 'inferry_slots{instance="b", model="well"}', values: 8x40}
      - {series: 'inferry_engine_up{instance="b", model="well"}', values: 1x40}
      - {series: 'inferry_jobs_total{instance="b", model="well", code="200"}', values: 0+100x40}
      - {series: 'inferry_jobs_total{instance="b", model="well", code="502"}', values: 0+1x40}
      - {series: 'inferry_jobs_total{instance="b", model="well", code="429"}', values: 7x40}
      - {series: 'inferry_continuations_total{instance="b", model="well"}', values: 0+1x40}
      - {series: 'inferry_batch_backlog_rows{instance="b", model="well"}', values: 500-1x40}
      - {series: 'inferry_queue_time_seconds_bucket{model="well", le="1"}', values: 0+9x40}
      - {series: 'inferry_queue_time_seconds_bucket{model="well", le="20"}', values: 0+9x40}
      - {series: 'inferry_queue_time_seconds_bucket{model="well", le="+Inf"}', values: 0+9x40}
      - {series: 'inferry_time_to_first_token_seconds_bucket{model="well", le="1"}', values: 0+9x40}
      - {series: 'inferry_time_to_first_token_seconds_bucket{model="well", le="20"}', values: 0+9x40}
      - {series: 'inferry_time_to_first_token_seconds_bucket{model="well", le="+Inf"}', values: 0+9x40}
      - {series: 'inferry_time_between_tokens_seconds_bucket{model="well", le="0.05"}', values: 0+9x40}
      - {series: 'inferry_time_between_tokens_seconds_bucket{model="well", le="1"}', values: 0+9x40}
      - {series: 'inferry_time_between_tokens_seconds_bucket{model="well", le="+Inf"}', values: 0+9x40}
      - {series: 'inferry_gateway_requests_total{code="200"}', values: 0+100x40}
      - {series: 'inferry_gateway_requests_total{code="503"}', values: 0+20x40}
    promql_expr_test:
      - expr: count by (alertname, model, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="InferryModelUnserved", model="ill"}', value: 1}
          - {labels: '{alertname="InferryNotReady", instance="a"}', value: 1}
          - {labels: '{alertname="InferryEngineDown", instance="a", model="ill"}', value: 1}
          - {labels: '{alertname="InferryJobsFailing", model="ill"}', value: 1}
          - {labels: '{alertname="InferryRequestsFailing"}', value: 1}
          - {labels: '{alertname="InferryOverloaded", model="ill"}', value: 1}
          - {labels: '{alertname="InferryLongQueue", model="ill"}', value: 1}
          - {labels: '{alertname="InferrySlowFirstToken", model="ill"}', value: 1}
          - {labels: '{alertname="InferrySlowTokens", model="ill"}', value: 1}
          - {labels: '{alertname="InferryManyContinuations", model="ill"}', value: 1}
          - {labels: '{alertname="InferryBatchStalled", model="ill"}', value: 1}
