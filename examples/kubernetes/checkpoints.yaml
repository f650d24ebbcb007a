# All pods of a job share this volume, so it needs a storage class with ReadWriteMany, such as NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
