# Parameter servers for the learner. Not run on a cluster. See docs/cluster.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: bidloop-dask
data: # one certificate, from the secret bidloop-dask, serves all three sides
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /etc/dask-tls/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /etc/dask-tls/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /etc/dask-tls/tls.key
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /etc/dask-tls/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /etc/dask-tls/tls.key
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /etc/dask-tls/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /etc/dask-tls/tls.key
---
apiVersion: v1
kind: Service
metadata:
  name: bidloop-scheduler
spec:
  selector: { app: bidloop-scheduler }
  ports: [{ port: 8786, targetPort: dask }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bidloop-scheduler
spec:
  replicas: 1
  strategy: { type: Recreate } # two at once would each have half of the servers
  selector:
    matchLabels: { app: bidloop-scheduler }
  template:
    metadata:
      labels: { app: bidloop-scheduler }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: scheduler
          image: bidloop
          command: [dask]
          args: [scheduler, --protocol=tls, --port=8786, --no-dashboard, "--dashboard-address=127.0.0.1:0"]
          envFrom: [{ configMapRef: { name: bidloop-dask } }]
          ports: [{ name: dask, containerPort: 8786 }]
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tls, mountPath: /etc/dask-tls }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tls, secret: { secretName: bidloop-dask } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bidloop-parameter-server
spec:
  replicas: 4 # up to 64. The number may change at any time
  selector:
    matchLabels: { app: bidloop-parameter-server }
  template:
    metadata:
      labels: { app: bidloop-parameter-server }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: server
          image: bidloop
          command: [dask]
          args:
            - worker
            - tls://bidloop-scheduler:8786
            - --nthreads=1
            - --memory-limit=0
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
          envFrom:
            - configMapRef: { name: bidloop-dask }
            - secretRef: { name: bidloop, optional: true } # AWS_*, for the checkpoints
          resources:
            requests: { cpu: "1", memory: 8Gi }
            limits: { memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tls, mountPath: /etc/dask-tls }
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tls, secret: { secretName: bidloop-dask } }
        - { name: data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
