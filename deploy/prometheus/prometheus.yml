global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: verifier
    static_configs:
      - targets: ["verifier:9464"]
  - job_name: drafter
    static_configs:
      - targets: ["drafter:9465"]
