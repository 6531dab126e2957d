# Turns an overlay's RayCluster into a RayService.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service.yaml
patches:
  - {target: {kind: RayCluster}, path: pods.yaml}
  - target: {kind: NetworkPolicy}
    patch: |
      - {op: replace, path: /metadata/name, value: foveate}
      - {op: replace, path: /spec/podSelector/matchLabels/foveate~1workload, value: service}
      - {op: replace, path: /spec/ingress/0/from/0/podSelector/matchLabels/foveate~1workload, value: service}
      - {op: add, path: /spec/ingress/-, value: {ports: [{port: 8000}]}}
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - {select: {kind: RayService}, fieldPaths: [spec.rayClusterConfig]}
