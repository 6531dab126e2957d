# A worker has one GPU, so a model's two ranks are in two pods, on whichever nodes have room.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../gpu/cluster
patches:
  - target: {kind: RayCluster}
    patch: |
      - {op: replace, path: /spec/workerGroupSpecs/0/replicas, value: 2}
      - {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 2}
