apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: foveate
spec:
  # /metrics covers all replicas, so only the head is scraped.
  selector:
    matchLabels:
      foveate/workload: service
      ray.io/node-type: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: foveate}
