# Passes every span on, unchanged, over OTLP/HTTP. Give it after collector.yaml.
exporters:
  otlp_http/backend:
    # Such as https://tempo.example.com:4318; /v1/traces is appended.
    endpoint: ${env:FULLSEND_BACKEND_ENDPOINT}
    # Such as {"Authorization": "Bearer ..."}.
    headers: ${env:FULLSEND_BACKEND_HEADERS:-[]}
    sending_queue:
      storage: file_storage
      # Large, because a full queue makes clients wait, and their alerts with them.
      sizer: bytes
      queue_size: 10_000_000_000
    retry_on_failure: {initial_interval: 1s, max_elapsed_time: 0s}

service:
  pipelines:
    # Sample here, if at all: sampling ahead of the other pipelines loses spend.
    traces/backend:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/backend]
