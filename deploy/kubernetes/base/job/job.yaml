apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: foveate-batch
spec:
  # The entrypoint reserves no resources, so it runs on the head, which is not a spot node.
  entrypoint: "" # set by each overlay
  # A retry gets a new cluster, and resumes from the output folder.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  submissionMode: K8sJobMode
  # KubeRay's default submitter satisfies neither the NetworkPolicy nor the restricted pod standard.
  submitterPodTemplate:
    metadata:
      labels:
        foveate/workload: job
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      affinity: {} # copied from the head, like the next field and the image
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
