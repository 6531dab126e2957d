apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: foveate-batch
spec:
  # It reserves nothing, so it runs on the head, which is not a spot node.
  entrypoint: "" # each overlay has its own
  # A retry gets a new cluster, and resumes from the output folder.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  submissionMode: K8sJobMode
  # KubeRay's own submitter would meet neither the NetworkPolicy nor the restricted pod standard.
  submitterPodTemplate:
    metadata:
      labels:
        foveate/workload: job
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      affinity: {} # the head's, as are the next one and the image
      securityContext: {}
      containers:
        - name: submitter
          image: ""
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  rayClusterSpec: {} # the RayCluster's spec
