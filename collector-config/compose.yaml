# Nothing here asks for a password, so every port is published on loopback only.
name: fullsend-otel

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: >-
      --config=/etc/fullsend/collector.yaml
      ${FULLSEND_BACKEND_ENDPOINT:+--config=/etc/fullsend/backend-${FULLSEND_BACKEND_PROTOCOL:-http}.yaml}
    environment:
      FULLSEND_OTLP_GRPC_ADDRESS: 0.0.0.0:4317
      FULLSEND_OTLP_HTTP_ADDRESS: 0.0.0.0:4318
      FULLSEND_TELEMETRY_HOST: 0.0.0.0
      FULLSEND_REMOTE_WRITE_URL: http://prometheus:9090/api/v1/write
      FULLSEND_QUEUE_DIR: /queue
      FULLSEND_BACKEND_ENDPOINT:
      FULLSEND_BACKEND_HEADERS:
      FULLSEND_BACKEND_INSECURE:
    # A new volume belongs to root, and the image's own user could not write the queue.
    user: "0:0"
    cap_drop: [ALL]
    volumes:
      - ./collector.yaml:/etc/fullsend/collector.yaml:ro
      - ./backend-http.yaml:/etc/fullsend/backend-http.yaml:ro
      - ./backend-grpc.yaml:/etc/fullsend/backend-grpc.yaml:ro
      - queue:/queue
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.16.0
    command:
      - --config.file=/etc/fullsend/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.external-url=http://localhost:9090
      - --web.enable-remote-write-receiver
      - --web.cors.origin=^$$
    volumes:
      - ./prometheus.yml:/etc/fullsend/prometheus.yml:ro
      - ./rules.yml:/etc/fullsend/rules.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.35.1
    command:
      - --config.file=/etc/fullsend/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.external-url=http://localhost:9093
      - --cluster.listen-address=
    volumes:
      - ./alertmanager.yml:/etc/fullsend/alertmanager.yml:ro
      - alertmanager:/alertmanager
    ports: ["127.0.0.1:9093:9093"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.2.3
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/fullsend/dashboards/fullsend.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/fullsend/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  queue:
  prometheus:
  alertmanager:
