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
