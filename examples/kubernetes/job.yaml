# Trains on four to eight machines. It needs Kubernetes 1.29 or later.
apiVersion: batch/v1
kind: Job
metadata:
  name: gpt
spec:
  # Each index has its own count of failures. A plain Job has one for all its pods, and doubles the
  # wait for a replacement with each pod that it loses.
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimitPerIndex: 3
  maxFailedIndexes: 4 # With more, too few pods would be left.
  podFailurePolicy:
    rules:
      - action: Ignore # A preemption, or a machine that is drained or lost.
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore # SIGTERM, or `asyncrdzv drain`.
        onExitCodes: {operator: In, values: [143]}
      - action: FailJob # A wrong flag or password.
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: trainer
          image: your-training-image
          command:
            - asyncrdzv
            - run
            - --rdzv-endpoint=etcd://training-etcd
            - --rdzv-id=gpt-$(JOB_UID)
            - --rdzv-conf=node_id=$(POD_NAME),host=$(NODE_NAME),last_call=30,linger=3600
            - --local-addr=$(POD_IP)
            - --nnodes=4:8
            - --nproc-per-node=gpu
            - --max-restarts=3
            - --shutdown-timeout=100
            - train.py
            - --checkpoint-dir=/checkpoints/gpt
          env:
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: ASYNCRDZV_PASSWORD
              valueFrom: {secretKeyRef: {name: training-etcd, key: password}}
          resources:
            requests: {cpu: 64, memory: 512Gi}
            limits: {nvidia.com/gpu: 8, memory: 512Gi}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 32Gi}
