# The RayCluster is not applied. Only its spec is copied.
- {op: add, path: /metadata/annotations, value: {config.kubernetes.io/local-config: "true"}}
- {op: replace, path: /spec/headGroupSpec/template/metadata/labels/foveate~1workload, value: job}
- {op: replace, path: /spec/workerGroupSpecs/0/template/metadata/labels/foveate~1workload, value: job}
# The job keeps its lists of rows in /tmp.
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/resources/requests/ephemeral-storage
  value: 20Gi
# The job forwards its AWS_* variables to the workers.
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/envFrom
  value:
    - secretRef: {name: foveate-storage, optional: true}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations/-
  value: {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations/-
  value: {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
# Preferred, so that the job also runs where there are no spot nodes.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/affinity
  value:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference:
            matchExpressions: [{key: cloud.google.com/gke-spot, operator: In, values: ["true"]}]
        - weight: 100
          preference:
            matchExpressions: [{key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}]
        - weight: 100
          preference:
            matchExpressions: [{key: karpenter.sh/capacity-type, operator: In, values: [spot]}]
        - weight: 100
          preference:
            matchExpressions: [{key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}]
