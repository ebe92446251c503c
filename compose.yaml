# docker compose up --build
# TARGET_MODEL and DRAFT_MODEL choose the pair. docs/deploy.md has the rest.
name: draftwire

x-service: &service
  image: draftwire:0.1.0
  restart: unless-stopped # a service whose engine dies or hangs exits, since Compose ignores health
  stop_grace_period: 45s # longer than the verifier's drain
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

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
      HF_TOKEN: # from your shell, for gated models
      DRAFTWIRE_DRAFTER_MODEL: ${DRAFT_MODEL:-auto}
      DRAFTWIRE_DRAFTER_TARGET: ${TARGET_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      DRAFTWIRE_DRAFTER_LISTEN: 0.0.0.0:50052
      DRAFTWIRE_DRAFTER_METRICS_LISTEN: 0.0.0.0:9465
      DRAFTWIRE_DRAFTER_CHECKPOINT_DIR: /data/checkpoints
      DRAFTWIRE_DRAFTER_LOG_FORMAT: json
    volumes:
      - models:/data/models
      - checkpoints:/data/checkpoints
    healthcheck:
      <<: *healthcheck
      test: [CMD, draftwire, health, "127.0.0.1:50052"]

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
      DRAFTWIRE_VERIFIER_MODEL: ${TARGET_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      DRAFTWIRE_VERIFIER_DRAFTER: drafter:50052
      DRAFTWIRE_VERIFIER_LISTEN: 0.0.0.0:50051
      DRAFTWIRE_VERIFIER_HTTP_LISTEN: 0.0.0.0:8000
      DRAFTWIRE_VERIFIER_METRICS_LISTEN: 0.0.0.0:9464
      DRAFTWIRE_VERIFIER_DRAIN_SECONDS: "30"
      DRAFTWIRE_VERIFIER_LOG_FORMAT: json
    # Published ports bypass the host's firewall, so all of them stay on loopback.
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8000:8000
    volumes:
      - models:/data/models
    healthcheck:
      <<: *healthcheck
      test: [CMD, draftwire, health, "127.0.0.1:50051"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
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

volumes:
  models:
  checkpoints:
  prometheus:
