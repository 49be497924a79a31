# One audit on Kubernetes with KubeRay 1.5.1 or later. Replace BUCKET and the image (see Dockerfile). Create the two
# service accounts, and give them the S3 statements of iam-head.json and iam-worker.json.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: trojscan-audit
spec:
  entrypoint: python /opt/trojscan/ray_jobs/nightly_audit.py s3://BUCKET/zoo --out s3://BUCKET/runs/nightly --gpu-share 1
  shutdownAfterJobFinishes: true
  backoffLimit: 0  # a finding fails the job, and running again would not change that
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          serviceAccountName: trojscan-head
          restartPolicy: Never
          containers:
            - name: head
              image: trojscan:0.1.0
              resources:
                limits: {cpu: "2", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 20
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: trojscan-worker
            restartPolicy: Never
            containers:
              - name: worker
                image: trojscan:0.1.0
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
