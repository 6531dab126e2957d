# The pods are described once, as a RayCluster. ../service and ../job copy its spec.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - cluster.yaml
  - network-policy.yaml
