# Not run on a cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bidloop-learner
spec:
  replicas: 2 # one works, and one stands by
  selector:
    matchLabels: { app: bidloop-learner }
  template:
    metadata:
      labels: { app: bidloop-learner }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: learner
          image: bidloop
          args: [run, /etc/bidloop/bidloop.toml, --role=learner, --role=publisher, --host=0.0.0.0, --port=9464]
          envFrom: # BIDLOOP_KAFKA_USERNAME, BIDLOOP_KAFKA_PASSWORD and AWS_*
            - secretRef: { name: bidloop, optional: true }
            - configMapRef: { name: bidloop-dask, optional: true }
          ports: [{ name: http, containerPort: 9464 }]
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 2, failureThreshold: 150 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 2 }
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/bidloop }
            - { name: tls, mountPath: /etc/dask-tls }
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: bidloop } }
        - { name: tls, secret: { secretName: bidloop-dask, optional: true } }
        - { name: data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
