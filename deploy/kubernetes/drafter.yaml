apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftwire-drafter
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: draftwire
      app.kubernetes.io/component: drafter
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9465"
        prometheus.io/path: /metrics
    spec:
      terminationGracePeriodSeconds: 20 # it has nothing to drain: verifiers move its rows to another
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: drafter
          image: draftwire:0.1.0
          args: [drafter]
          env:
            - {name: DRAFTWIRE_DRAFTER_MODEL, value: "HuggingFaceTB/SmolLM2-135M-Instruct"}
            - {name: DRAFTWIRE_DRAFTER_LISTEN, value: "0.0.0.0:50052"}
            - {name: DRAFTWIRE_DRAFTER_METRICS_LISTEN, value: "0.0.0.0:9465"}
            - {name: DRAFTWIRE_DRAFTER_CHECKPOINT_DIR, value: "/data/checkpoints"}
            - {name: DRAFTWIRE_DRAFTER_LOG_FORMAT, value: "json"}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: metrics, containerPort: 9465}
          startupProbe: # the first start downloads the model
            grpc: {port: 50052}
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe: # for a frozen process; one whose engine dies or hangs exits by itself
            grpc: {port: 50052}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi} # the count of threads follows the CPU limit
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}
---
# Headless: its name has one address for each ready drafter, and every verifier connects to all of them.
apiVersion: v1
kind: Service
metadata:
  name: draftwire-drafter
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: draftwire
    app.kubernetes.io/component: drafter
  ports:
    - {name: grpc, port: 50052, targetPort: grpc}
---
# A drafter sees every prompt and keeps their state, so only verifiers reach its gRPC port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: draftwire-drafter
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: draftwire
      app.kubernetes.io/component: drafter
  ingress:
    - ports: [{port: grpc}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: draftwire
              app.kubernetes.io/component: verifier
    - ports: [{port: metrics}]
