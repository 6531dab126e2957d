apiVersion: ray.io/v1
kind: RayService
metadata:
  name: foveate
spec:
  # After an upgrade, the old cluster stays this long to finish its requests.
  rayClusterDeletionDelaySeconds: 180
  serveService:
    spec:
      ports:
        # KubeRay selects the workers too, which have no proxy. Only the head has a port of this
        # name, so only it gets requests.
        - {name: serve, port: 8000, targetPort: serve}
  serveConfigV2: "" # set by each overlay
  rayClusterConfig: {} # the RayCluster's spec
