apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../base/cluster
images:
  - {name: foveate, newTag: cuda}
patches:
  - target: {kind: RayCluster}
    patch: |
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "6", memory: 26Gi, ephemeral-storage: 30Gi, nvidia.com/gpu: "1"}
          limits: {cpu: "6", memory: 26Gi, nvidia.com/gpu: "1"}
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/tolerations/-
        value: {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
