apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftwire-verifier
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: draftwire
      app.kubernetes.io/component: verifier
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
        prometheus.io/path: /metrics
    spec:
      terminationGracePeriodSeconds: 45 # longer than the drain and its delay
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: verifier
          image: draftwire:0.1.0
          args: [verifier]
          env:
            - {name: DRAFTWIRE_VERIFIER_MODEL, value: "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
            - {name: DRAFTWIRE_VERIFIER_DRAFTER, value: "draftwire-drafter:50052"}
            - {name: DRAFTWIRE_VERIFIER_LISTEN, value: "0.0.0.0:50051"}
            - {name: DRAFTWIRE_VERIFIER_HTTP_LISTEN, value: "0.0.0.0:8000"}
            - {name: DRAFTWIRE_VERIFIER_METRICS_LISTEN, value: "0.0.0.0:9464"}
            - {name: DRAFTWIRE_VERIFIER_HEALTH_LISTEN, value: "0.0.0.0:50053"} # probes do not speak TLS
            - {name: DRAFTWIRE_VERIFIER_DRAIN_DELAY, value: "5"} # until the Service has stopped sending requests
            - {name: DRAFTWIRE_VERIFIER_DRAIN_SECONDS, value: "30"}
            - {name: DRAFTWIRE_VERIFIER_LOG_FORMAT, value: "json"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9464}
          startupProbe: # the first start downloads the model
            grpc: {port: 50053}
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            grpc: {port: 50053}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe: # for a frozen process; one whose engine dies or hangs exits by itself
            grpc: {port: 50053}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 12Gi}
            limits: {cpu: "4", memory: 12Gi} # the count of threads follows the CPU limit
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: draftwire
spec:
  selector:
    app.kubernetes.io/name: draftwire
    app.kubernetes.io/component: verifier
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}
