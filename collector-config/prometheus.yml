# Start Prometheus with --web.enable-remote-write-receiver: the Collector pushes the runs' metrics.
# The host names are compose.yaml's; `make stack` replaces them.
global:
  scrape_interval: 15s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  # The Collector's own health. The rules know it by this name.
  - job_name: fullsend-collector
    static_configs:
      - targets: ["collector:8888"]
