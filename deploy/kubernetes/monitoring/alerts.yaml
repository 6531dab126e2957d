# The rules sum over pods, since two clusters run side by side during an upgrade.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: foveate
spec:
  groups:
    - name: foveate
      rules:
        - alert: FoveateDown
          expr: sum by (namespace) (up{job="foveate"}) == 0 or absent(up{job="foveate"})
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No Foveate gateway answers.
            description: See `kubectl describe rayservice foveate`, and the head pod's events.
        - alert: FoveateModelHasNoReplica
          # A model that has scaled to zero and has no requests is healthy.
          expr: >-
            sum by (namespace, model_name) (foveate:replicas) == 0
            and sum by (namespace, model_name) (max_over_time(foveate:queued_requests[5m])) > 0
          for: 15m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.model_name }} has requests and no replica."
            description: GET /health, with the API key, gives the cause. Look for pending pods too.
        - alert: FoveateServerErrors
          expr: >-
            sum by (namespace) (rate(foveate:http_responses_total{status=~"5.."}[5m]))
            / sum by (namespace) (rate(foveate:http_responses_total[5m])) > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the responses are server errors."
            description: See GET /health, and whether workers are evicted or out of memory.
        - alert: FoveateQueueFull
          expr: sum by (namespace, model_name) (rate(foveate:admission_rejections_total[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.model_name }} refuses requests with 429."
            description: Raise the model's max_replicas, and the workers' maxReplicas.
        - alert: FoveateSlowFirstToken
          expr: >-
            histogram_quantile(0.95, sum by (namespace, model_name, le)
            (rate(foveate:time_to_first_token_seconds_bucket[5m]))) > 30
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The p95 time to first token of {{ $labels.model_name }} is over 30 s."
            description: Lower target_ongoing_requests, or raise max_replicas.
        - alert: FoveateKvCacheTooSmall
          expr: sum by (namespace, model_name) (rate(foveate:num_preemptions_total[5m])) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.model_name }} keeps preempting requests and recomputing them."
            description: Give its KV cache more memory, or lower max_num_seqs.
