# One etcd for all training jobs of the namespace. Its volume lets them outlast its restart.
apiVersion: v1
kind: Service
metadata:
  name: training-etcd
spec:
  selector: {app: training-etcd}
  ports:
    - {name: client, port: 2379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: training-etcd
spec:
  serviceName: training-etcd
  replicas: 1
  selector:
    matchLabels: {app: training-etcd}
  template:
    metadata:
      labels: {app: training-etcd}
    spec:
      containers:
        - name: etcd
          # It needs asyncrdzv, and etcd from `RUN asyncrdzv fetch /usr/local/bin`.
          image: your-training-image
          command: [asyncrdzv, serve, --host=0.0.0.0, --data-dir=/var/lib/training-etcd]
          env:
            - name: ASYNCRDZV_PASSWORD
              valueFrom: {secretKeyRef: {name: training-etcd, key: password}}
          ports:
            - {name: client, containerPort: 2379}
          readinessProbe:
            tcpSocket: {port: client}
            periodSeconds: 2
          resources:
            requests: {cpu: 1, memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/training-etcd}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
