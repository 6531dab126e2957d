# Turns an overlay's RayCluster into a RayJob on spot workers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - job.yaml
patches:
  - {target: {kind: RayCluster}, path: pods.yaml}
  - target: {kind: NetworkPolicy}
    patch: |
      - {op: replace, path: /metadata/name, value: foveate-batch}
      - {op: replace, path: /spec/podSelector/matchLabels/foveate~1workload, value: job}
      - {op: replace, path: /spec/ingress/0/from/0/podSelector/matchLabels/foveate~1workload, value: job}
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.rayClusterSpec]}
  - source: {kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.affinity}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.submitterPodTemplate.spec.affinity]}
  - source: {kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.securityContext}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.submitterPodTemplate.spec.securityContext]}
  - source: {kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.containers.0.image}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.submitterPodTemplate.spec.containers.0.image]}
