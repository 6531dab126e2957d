apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cluster
components:
  - ../../../base/job
patches:
  - path: job.yaml
