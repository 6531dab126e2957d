# The RayCluster is not applied. Only its spec is copied.
- {op: add, path: /metadata/annotations, value: {config.kubernetes.io/local-config: "true"}}
- {op: replace, path: /spec/headGroupSpec/template/metadata/labels/foveate~1workload, value: service}
- {op: replace, path: /spec/workerGroupSpecs/0/template/metadata/labels/foveate~1workload, value: service}
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/ports/-
  value: {name: serve, containerPort: 8000}
# Not optional, and on every pod, so that no gateway can start without a key.
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/env/-
  value: &key
    name: FOVEATE_API_KEY
    valueFrom:
      secretKeyRef: {name: foveate, key: api-key}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: *key
# Paces bursts in Serve's proxy. It needs a single gateway, and no other application.
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/env/-
  value: &pacing
    name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
    value: foveate.deploy.gateway.pacing.proxy_middleware
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: *pacing
# Stream chunks cost less over gRPC. The replicas read this too, to send them more often.
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/env/-
  value: &grpc
    name: RAY_SERVE_PROXY_USE_GRPC
    value: "1"
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: *grpc
# A response with logprobs can exceed gRPC's default of 4 MiB.
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/env/-
  value: &length
    name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH
    value: "2147483647"
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: *length
