# A study as a KubeRay job. See ../kubernetes.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: uda-study
  labels: {app: uda-study-volume}
spec:
  accessModes: [ReadWriteOnce]  # only the head mounts it
  resources:
    requests:
      storage: 100Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: uda-study
spec:
  entrypoint: study run /study/mine.yaml --out /volume/results/mine --gpus 4
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "100"
  backoffLimit: 2  # each retry starts a new cluster, which resumes the study
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # no run trains on the head
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example.com/uda-study:1
              env:
                - {name: STUDY_DATA, value: /volume/data}
                - {name: STUDY_CACHE, value: /volume/cache}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: volume, mountPath: /volume}
                - {name: study, mountPath: /study}
          volumes:
            - name: volume
              persistentVolumeClaim: {claimName: uda-study}
            - name: study
              configMap: {name: uda-study}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          memory: "28000000000"  # for runs: the container's limit, less Ray's processes and object store
          object-store-memory: "1000000000"
        template:
          spec:
            containers:
              - name: ray-worker
                image: registry.example.com/uda-study:1
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
