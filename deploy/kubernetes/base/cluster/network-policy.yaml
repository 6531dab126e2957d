# Anyone who can reach Ray's ports can run code in the pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: foveate-cluster
spec:
  podSelector:
    matchLabels:
      foveate/workload: cluster
  policyTypes: [Ingress]
  ingress:
    # Ray, the ranks and NCCL choose their ports at random.
    - from:
        - podSelector:
            matchLabels:
              foveate/workload: cluster
    # The operator deploys applications and monitors jobs through the dashboard, with the token.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - {port: 8265}
