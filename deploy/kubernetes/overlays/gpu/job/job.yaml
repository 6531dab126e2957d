apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: foveate-batch
spec:
  entrypoint: >-
    foveate batch s3://BUCKET/images s3://BUCKET/answers --address auto
    --prompt "Describe this image." --max-tokens 256
    --model microsoft/Phi-3.5-vision-instruct
    --device cuda --replicas 1:8
