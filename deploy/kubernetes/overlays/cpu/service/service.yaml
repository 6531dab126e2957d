apiVersion: ray.io/v1
kind: RayService
metadata:
  name: foveate
spec:
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: foveate
        import_path: foveate:build_app
        args:
          shutdown_timeout: 120
          models:
            - model: HuggingFaceTB/SmolVLM-256M-Instruct
              served_model_name: smolvlm
              device: cpu
              num_cpus: 2
              max_num_seqs: 16
              autoscaling: {min_replicas: 1, max_replicas: 8}
            - model: h2oai/h2ovl-mississippi-800m
              served_model_name: h2ovl
              device: cpu
              num_cpus: 2
              max_num_seqs: 16
              autoscaling: {min_replicas: 1, max_replicas: 8}
        deployments:
          # On a worker, the gateway would block scale-down and die with that worker.
          - name: gateway
            ray_actor_options: {num_cpus: 0, resources: {"node:__internal_head__": 0.001}}
