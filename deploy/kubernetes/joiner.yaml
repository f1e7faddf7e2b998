# Not run on a cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bidloop-joiner
spec:
  selector:
    matchLabels: { app: bidloop-joiner }
  template:
    metadata:
      labels: { app: bidloop-joiner }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: joiner
          image: bidloop
          args: [run, /etc/bidloop/bidloop.toml, --role=joiner, --role=recorder, --host=0.0.0.0, --port=9464]
          envFrom: # BIDLOOP_KAFKA_USERNAME, BIDLOOP_KAFKA_PASSWORD and AWS_*
            - secretRef: { name: bidloop, optional: true }
          ports: [{ name: http, containerPort: 9464 }]
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 2, failureThreshold: 150 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 2 }
          resources:
            requests: { cpu: "1", memory: 4Gi }
            limits: { memory: 4Gi }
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
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: bidloop-joiner
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: bidloop-joiner }
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 70 } }
  behavior: # a partition that moves is restored and replayed, which is busy work itself
    scaleUp: { stabilizationWindowSeconds: 300 }
    scaleDown: { stabilizationWindowSeconds: 1800 }
