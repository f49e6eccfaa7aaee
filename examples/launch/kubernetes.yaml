# One process on each of four nodes of eight GPUs. Needs Kubernetes 1.31 or later.
# Set the image, the Secret, the recipe and run_dir. The number of nodes stands in three places.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # Gives each pod a name: train-0.train, train-1.train and so on.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 12  # In pods, and a run that fails takes all of its own with it.
  podReplacementPolicy: Failed  # A successor waits until the save is over.
  podFailurePolicy:  # Pre-emption does not count towards that limit.
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {operator: In, values: [143]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # For a step and a save.
      containers:
        - name: train
          image: my-registry/my-project  # jaxlayout[cuda], with your code and recipe in its working folder
          command: [jaxlayout, train]
          args:
            - +recipe=job.yaml
            - run_dir=s3://my-bucket/runs/job
            - mesh.axes.tensor=2
            - distributed.coordinator=train-0.train:8476
            - distributed.processes=4
            - distributed.process_id=$(JOB_COMPLETION_INDEX)
            - distributed.startup_timeout=1800  # A lost node can take that long to replace.
          envFrom:
            - secretRef: {name: bucket-keys}  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory  # NCCL needs more than a container's default.
          emptyDir: {medium: Memory}
