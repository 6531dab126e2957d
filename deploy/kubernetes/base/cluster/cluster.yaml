apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: foveate-cluster
spec:
  rayVersion: 2.61.0 # RAY_VERSION in deploy/Dockerfile
  authOptions:
    mode: token # KubeRay creates the token and passes it to every container
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300 # a new worker has to download its models
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # every replica reserves a CPU, so none runs on the head
      num-gpus: "0"
      object-store-memory: "1000000000"
    template:
      metadata:
        labels:
          foveate/workload: cluster
        annotations: # the cluster does not survive the loss of its head
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        affinity:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                    - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                    - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                    - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
        terminationGracePeriodSeconds: &grace 180
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: foveate:cpu
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {memory: 8Gi}
            env: &environment
              - {name: HF_HOME, value: /models}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: foveate, key: hf-token, optional: true}
              # How long Ray lets work finish after SIGTERM. It lies between the server's
              # shutdown_timeout and the pod's grace period.
              - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "170"}
            # The probes check only that Ray runs, and never a model. So a download may take any
            # time, and a worker that holds only a rank, or nothing, is ready too.
            startupProbe: &startup
              httpGet: &health {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 60
            readinessProbe: &readiness
              httpGet: *health
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 6
            livenessProbe: &liveness
              httpGet: *health
              periodSeconds: 10
              timeoutSeconds: 10
              failureThreshold: 18
            securityContext: &restrictions
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
              readOnlyRootFilesystem: true
            volumeMounts: &mounts
              - {name: models, mountPath: /models}
              - {name: shared-memory, mountPath: /dev/shm}
              - {name: temporary, mountPath: /tmp}
              - {name: home, mountPath: /home/foveate}
        volumes:
          - {name: models, emptyDir: {}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
          - {name: temporary, emptyDir: {}}
          - {name: home, emptyDir: {}}
  workerGroupSpecs:
    - groupName: workers
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams:
        object-store-memory: "2000000000"
      template:
        metadata:
          labels:
            foveate/workload: cluster
        spec:
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: *grace
          securityContext: *user
          tolerations: []
          containers:
            - name: ray
              image: foveate:cpu
              resources:
                # Two replicas with their memory for decoding images, shared memory, and Ray.
                requests: {cpu: "4", memory: 20Gi, ephemeral-storage: 10Gi}
                limits: {cpu: "4", memory: 20Gi}
              env: *environment
              startupProbe: *startup
              readinessProbe: *readiness
              livenessProbe: *liveness
              securityContext: *restrictions
              volumeMounts: *mounts
          volumes:
            - {name: models, emptyDir: {}}
            # For Ray's object store and NCCL. Its usage counts against the memory limit.
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
            - {name: temporary, emptyDir: {}}
            - {name: home, emptyDir: {}}
