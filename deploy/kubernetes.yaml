# Build the image from the Dockerfile, and make a Secret "weirline" with DATABASE_URL and
# ADMIN_TOKEN.
apiVersion: v1
kind: ConfigMap
metadata:
  name: weirline
data:
  weirline.toml: |
    [kafka]
    brokers = "kafka:9092"

    [source]
    topics = ["payments"]
    group = "settlement"

    [dead_letter]
    owner = "payments-oncall"

    [sink.postgres]
    url = "${DATABASE_URL}"
    table = "payments"

    [admin]
    listen = "0.0.0.0:9464"
    token = "${ADMIN_TOKEN}"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weirline
spec:
  replicas: 2
  selector:
    matchLabels: { app: weirline }
  template:
    metadata:
      labels: { app: weirline }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      # Longer than processing.shutdown_timeout.
      terminationGracePeriodSeconds: 30
      containers:
        - name: weirline
          image: weirline:0.1.0
          args: [run, --log-format, json]
          envFrom:
            - secretRef: { name: weirline }
          ports:
            - { name: admin, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 192Mi }
            # processing.memory, and room for fetches that decompress.
            limits: { memory: 384Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: config, mountPath: /etc/weirline, readOnly: true }
      volumes:
        - name: config
          configMap: { name: weirline }
