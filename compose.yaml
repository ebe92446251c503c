# docker compose up --build
# Settings go in .env; .env.example lists them. docs/deploy.md has the rest.
name: draftwire

x-service: &service
  image: draftwire:0.1.0
  restart: unless-stopped # a service whose engine dies or hangs exits, since Compose ignores health
  stop_grace_period: ${STOP_GRACE_PERIOD:-45s} # longer than the verifier's drain
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: # so that every DRAFTWIRE_* setting reaches its service, which refuses a mistyped one
    - { path: .env, required: false }

x-mounts:
  - &models ${MODELS_DIR:-./models}:/models:ro
  - &secrets ${SECRETS_DIR:-./secrets}:/secrets:ro

x-healthcheck: &healthcheck
  interval: 15s
  timeout: 10s
  retries: 3
  start_period: 20m # the first start downloads the model

services:
  # It sees every prompt, so none of its ports is published.
  drafter:
    <<: *service
    pull_policy: never # the verifier builds the image; two builds of one tag can fail each other
    command: [drafter]
    environment:
      HF_TOKEN: # a name with no value may also come from your shell
      DRAFTWIRE_DRAFTER_TOKEN:
      DRAFTWIRE_DRAFTER_MODEL: ${DRAFT_MODEL:-${DRAFTWIRE_DRAFTER_MODEL:-auto}}
      DRAFTWIRE_DRAFTER_TARGET: ${TARGET_MODEL:-${DRAFTWIRE_VERIFIER_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}}
      DRAFTWIRE_DRAFTER_LISTEN: 0.0.0.0:50052
      DRAFTWIRE_DRAFTER_METRICS_LISTEN: 0.0.0.0:9465
      DRAFTWIRE_DRAFTER_HEALTH_LISTEN: 127.0.0.1:50054
      DRAFTWIRE_DRAFTER_CHECKPOINT_DIR: ${DRAFTWIRE_DRAFTER_CHECKPOINT_DIR-/data/checkpoints}
      DRAFTWIRE_DRAFTER_LOG_FORMAT: ${DRAFTWIRE_DRAFTER_LOG_FORMAT:-json}
    volumes:
      - models:/data/models
      - checkpoints:/data/checkpoints
      - *models
    healthcheck:
      <<: *healthcheck
      test: [CMD, draftwire, health, "127.0.0.1:50054"]

  # No depends_on: it serves plainly until the drafter is there.
  verifier:
    <<: *service
    build:
      context: .
      dockerfile: deploy/Dockerfile
    pull_policy: build
    command: [verifier]
    environment:
      HF_TOKEN:
      DRAFTWIRE_VERIFIER_TOKEN:
      DRAFTWIRE_VERIFIER_TOKEN_FILE:
      DRAFTWIRE_VERIFIER_TLS_CERT:
      DRAFTWIRE_VERIFIER_TLS_KEY:
      DRAFTWIRE_VERIFIER_TLS_CLIENT_CA:
      DRAFTWIRE_VERIFIER_DRAFTER_TOKEN: ${DRAFTWIRE_DRAFTER_TOKEN:-}
      DRAFTWIRE_VERIFIER_MODEL: ${TARGET_MODEL:-${DRAFTWIRE_VERIFIER_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}}
      DRAFTWIRE_VERIFIER_DRAFTER: ${DRAFTWIRE_VERIFIER_DRAFTER-drafter:50052}
      DRAFTWIRE_VERIFIER_LISTEN: 0.0.0.0:50051
      DRAFTWIRE_VERIFIER_HTTP_LISTEN: 0.0.0.0:8000
      DRAFTWIRE_VERIFIER_METRICS_LISTEN: 0.0.0.0:9464
      DRAFTWIRE_VERIFIER_HEALTH_LISTEN: 127.0.0.1:50053
      DRAFTWIRE_VERIFIER_DRAIN_SECONDS: ${DRAFTWIRE_VERIFIER_DRAIN_SECONDS:-30}
      DRAFTWIRE_VERIFIER_LOG_FORMAT: ${DRAFTWIRE_VERIFIER_LOG_FORMAT:-json}
    # Published ports bypass the host's firewall, so they stay on loopback unless you say otherwise.
    ports:
      - ${PUBLISH_ADDRESS:-127.0.0.1}:50051:50051
      - ${PUBLISH_ADDRESS:-127.0.0.1}:8000:8000
    volumes:
      - models:/data/models
      - checkpoints:/data/checkpoints
      - *models
      - *secrets
    healthcheck:
      <<: *healthcheck
      test: [CMD, draftwire, health, "127.0.0.1:50053"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    configs:
      - { source: prometheus, target: /etc/prometheus/prometheus.yml }
    volumes:
      - ./deploy/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - *secrets
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/healthy"]

  grafana:
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/draftwire.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

configs:
  prometheus: # it is here so that it can follow .env
    content: |
      global:
        scrape_interval: 5s
        evaluation_interval: 15s
      rule_files: [/etc/prometheus/alerts.yml]
      scrape_configs:
        - job_name: verifier
          static_configs: [{targets: ["verifier:9464"]}]
          authorization: {credentials: '${METRICS_TOKEN:-${DRAFTWIRE_VERIFIER_TOKEN:-none}}'}
          scheme: http${DRAFTWIRE_VERIFIER_TLS_CERT:+s}
          tls_config:
            insecure_skip_verify: true # the certificate is for your clients' name, and this network is the stack's own
            cert_file: '${METRICS_TLS_CERT:-}'
            key_file: '${METRICS_TLS_KEY:-}'
        - job_name: drafter
          static_configs: [{targets: ["drafter:9465"]}]
          authorization: {credentials: '${DRAFTWIRE_DRAFTER_TOKEN:-none}'}

volumes:
  models:
  checkpoints:
  prometheus:
