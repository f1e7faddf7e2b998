# Not run on a cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bidloop-scorer
spec:
  selector:
    matchLabels: { app: bidloop-scorer }
  template:
    metadata:
      labels: { app: bidloop-scorer }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: scorer
          image: bidloop
          args: [serve, /etc/bidloop/bidloop.toml, --host=0.0.0.0, --port=8080, --cache=/data]
          env:
            - name: BIDLOOP_SERVE_TOKEN
              valueFrom: { secretKeyRef: { name: bidloop-scorer, key: token } }
          envFrom: # BIDLOOP_KAFKA_USERNAME and BIDLOOP_KAFKA_PASSWORD, to read the model topic
            - secretRef: { name: bidloop-scorer-kafka, optional: true }
          lifecycle: # go on answering until the service has stopped sending
            preStop: { exec: { command: [sleep, "5"] } }
          ports: [{ name: http, containerPort: 8080 }]
          startupProbe: { httpGet: { path: /v2/health/live, port: http }, periodSeconds: 2, failureThreshold: 150 }
          livenessProbe: { httpGet: { path: /v2/health/live, port: http }, timeoutSeconds: 5 }
          readinessProbe: { httpGet: { path: /v2/health/ready, port: http }, periodSeconds: 2 }
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/bidloop }
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: bidloop } }
        - { name: data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: bidloop-scorer
spec:
  selector: { app: bidloop-scorer }
  ports: [{ name: http, port: 80, targetPort: http }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bidloop-scorer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: bidloop-scorer }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: bidloop-scorer
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: bidloop-scorer }
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 60 } }
