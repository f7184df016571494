# Turns runs' spans into metrics for Prometheus, and passes on the sums that runs send.
# Runs on otelcol-contrib 0.165.
# To pass the traces on too, add --config=backend-http.yaml or --config=backend-grpc.yaml.
#
#   client -> filter -> queue on disk -> relay -> labels -> one sample a span -> Prometheus
#
# The queue holds spans, not samples, so a sample bears the time at which Prometheus took it.
# After an outage of any length it is therefore neither too old to store nor too old to alert.

extensions:
  file_storage:
    directory: ${env:FULLSEND_QUEUE_DIR:-/var/lib/otelcol-contrib/fullsend}
    create_directory: true
    # A client forgets what we have accepted.
    fsync: true

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:FULLSEND_OTLP_GRPC_ADDRESS:-127.0.0.1:4317}
      http:
        endpoint: ${env:FULLSEND_OTLP_HTTP_ADDRESS:-127.0.0.1:4318}
  otlp/relay:
    protocols:
      http:
        endpoint: 127.0.0.1:${env:FULLSEND_RELAY_PORT:-4319}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 512

  # A span that meets any condition gives no metric.
  filter/runs:
    error_mode: ignore
    trace_conditions:
      - not IsMatch(span.name, "^(run|agent|progress|budget_warning|shared_budget)$")
      # The span is neither ours nor upstream's. Hosts use these names too.
      - >-
        span.attributes["fullsend.spend_usd"] == nil
        and span.attributes["fullsend.shared_budget.account_id"] == nil
        and span.attributes["fullsend.cost_usd"] == nil
        and scope.name != "github.com/fullsend-ai/fullsend/internal/telemetry"
      - span.attributes["fullsend.prescript.skipped"] == true

  transform/labels:
    error_mode: ignore
    trace_statements:
      # Every span.
      - statements:
          - set(span.attributes["agent"], Coalesce([span.attributes["fullsend.agent"], span.attributes["gen_ai.agent.name"], span.attributes["agent"], "unknown"]))
          - keep_matching_keys(span.attributes, "^(fullsend\\..*|agent|iteration|total_cost_usd)$")
          - truncate_all(span.attributes, 1000)
          - set(span.attributes["span"], span.name)
          - set(span.attributes["is_final"], true) where span.name == "run" or span.name == "agent"
          - set(span.attributes["trace_id"], span.trace_id.string)
          - set(span.attributes["work_item"], span.attributes["fullsend.work_item_id"]) where span.attributes["fullsend.work_item_id"] != nil and span.attributes["fullsend.work_item_id"] != "unknown"
          # An imported run and upstream's own export of it have only their span ids in common.
          - set(span.attributes["run_id"], span.span_id.string) where span.name == "run"
          - set(span.attributes["run_id"], span.parent_span_id.string) where span.name != "run"
          - set(span.attributes["run_id"], span.attributes["fullsend.run_id"]) where span.attributes["fullsend.run_id"] != nil and span.attributes["fullsend.imported"] != true
          # A wrapped `fullsend run` takes the ids under which fullsend exports that run.
          - set(span.attributes["trace_id"], Substring(span.attributes["fullsend.upstream_run"], 0, 32)) where IsMatch(span.attributes["fullsend.upstream_run"], "^[0-9a-f]{32}-[0-9a-f]{16}$")
          - set(span.attributes["run_id"], Substring(span.attributes["fullsend.upstream_run"], 33, 16)) where IsMatch(span.attributes["fullsend.upstream_run"], "^[0-9a-f]{32}-[0-9a-f]{16}$")
          - set(span.attributes["iteration"], span.span_id.string) where span.name != "run" and span.attributes["iteration"] == nil
          - set(span.cache["labels"], span.attributes)
          - keep_matching_keys(span.cache["labels"], "^fullsend\\.label\\.")
          - set(span.attributes["label_keys"], Keys(span.cache["labels"]))

      # Ours: each holds the run's total so far.
      - conditions:
          - span.attributes["fullsend.spend_usd"] != nil
        statements:
          - set(span.attributes["source"], "fullsend-otel")
          - set(span.attributes["usd"], span.attributes["fullsend.spend_usd"])
          - set(span.attributes["cap_usd"], span.attributes["fullsend.max_cost_usd"]) where span.attributes["fullsend.max_cost_usd"] != nil and span.attributes["fullsend.imported"] != true
          - set(span.attributes["budget"], span.attributes["fullsend.shared_budget"]) where span.attributes["fullsend.shared_budget"] != nil
          - set(span.attributes["outcome"], span.attributes["fullsend.outcome"]) where span.name == "run"
          - set(span.attributes["cost_source"], span.attributes["fullsend.cost_source"]) where span.name == "run"

      # Upstream's: each holds its own cost, in whole cents, and 0 if it is unknown.
      - conditions:
          - span.attributes["fullsend.spend_usd"] == nil
        statements:
          - set(span.attributes["source"], "upstream")
          - set(span.attributes["usd"], Coalesce([span.attributes["fullsend.cost_usd"], 0.0]))
      - conditions:
          - span.attributes["source"] == "upstream" and span.name == "run"
        statements:
          - set(span.attributes["outcome"], "complete")
          - set(span.attributes["outcome"], "failed") where span.status.code == STATUS_CODE_ERROR
          - set(span.attributes["outcome"], "degraded") where span.status.code == STATUS_CODE_ERROR and span.attributes["fullsend.over_budget"] == true
          - set(span.attributes["cost_source"], "reported")
          - set(span.attributes["cost_source"], "unknown") where span.attributes["usd"] == 0

      # A reading of one account of a shared budget.
      - conditions:
          - span.name == "shared_budget"
        statements:
          - set(span.attributes["budget"], span.attributes["fullsend.shared_budget"])
          - set(span.attributes["per"], span.attributes["fullsend.shared_budget.per"])
          - set(span.attributes["account_id"], span.attributes["fullsend.shared_budget.account_id"])
          - set(span.attributes["limit_usd"], span.attributes["fullsend.shared_budget.max_cost_usd"]) where span.attributes["fullsend.shared_budget.max_cost_usd"] > 0
          - set(span.attributes["limit_runs"], span.attributes["fullsend.shared_budget.max_runs"]) where span.attributes["fullsend.shared_budget.max_runs"] > 0

      # A run inside a run adds to no total, because the outer run's figures include its spend.
      - statements:
          - set(span.attributes["counted"], true) where span.name != "shared_budget" and span.attributes["fullsend.outer_run_id"] == nil
      # But what it spends after the outer run has ended is its own.
      - conditions:
          - span.attributes["fullsend.after_outer_run.spend_usd"] != nil
        statements:
          - set(span.attributes["counted"], true)
          - set(span.attributes["usd"], span.attributes["fullsend.after_outer_run.spend_usd"])
          - set(span.attributes["total_cost_usd"], span.attributes["fullsend.after_outer_run.total_cost_usd"])

      # One NaN would make every sum NaN, and no threshold would ever be passed.
      - conditions:
          - not (span.attributes["usd"] >= 0 and span.attributes["usd"] < 1000000000000000)
        statements:
          - set(span.attributes["cost_source"], "unknown") where span.name == "run"
          - set(span.attributes["usd"], 0.0)

  # Of the metrics that runs send, the sums. Histograms would add some 50 series for each run.
  filter/sums:
    error_mode: ignore
    metric_conditions:
      - metric.type != METRIC_DATA_TYPE_SUM or scope.name != "fullsend_otel"

  # A sample for each point, so that no Collector has a total to keep or to lose.
  transform/samples:
    error_mode: ignore
    metric_statements:
      - statements:
          - set(datapoint.attributes["temporality"], "cumulative")
          - set(datapoint.attributes["temporality"], "delta") where metric.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA
      - context: metric
        statements:
          # The name that Prometheus's own OTLP receiver gives a counter, so one query fits both.
          - set(metric.name, Concat([metric.name, "total"], "_")) where metric.aggregation_temporality == AGGREGATION_TEMPORALITY_CUMULATIVE and metric.is_monotonic == true
          - convert_sum_to_gauge()

connectors:
  signal_to_metrics:
    error_mode: ignore
    spans:
      - &spend_metric
        name: fullsend_spend_usd
        description: Our spans give the run's spend so far; upstream's give their own cost.
        conditions: &counted ['span.attributes["counted"] == true']
        # An empty list would keep them all.
        include_resource_attributes: &no_resource [{key: none}]
        attributes:
          - &trace_id {key: trace_id}
          - &run_id {key: run_id}
          - &agent {key: agent}
          - &source {key: source}
          - &span {key: span}
          - &iteration {key: iteration, optional: true}
          - &work_item {key: work_item, optional: true}
          - &outcome {key: outcome, optional: true}
          - {key: cost_source, optional: true}
          - {key: fullsend.imported, optional: true}
          - {keys_expression: 'span.attributes["label_keys"]', optional: true}
        gauge: &spend {value: 'Double(span.attributes["usd"])'}
      # An inner `fullsend run` is in the outer run's figure, so $0 replaces upstream's export of it.
      - <<: *spend_metric
        conditions:
          - span.attributes["counted"] == nil and span.attributes["fullsend.upstream_run"] != nil
        gauge: {value: 'Double(0)'}

      - name: fullsend_estimated_usd
        description: The part of the run's spend so far that was priced from tokens.
        include_resource_attributes: *no_resource
        attributes: [*trace_id, *run_id, *agent, *source, *span, *iteration]
        conditions:
          - span.attributes["counted"] == true and span.attributes["total_cost_usd"] >= 0 and span.attributes["total_cost_usd"] <= span.attributes["usd"]
        gauge: {value: 'Double(span.attributes["usd"]) - Double(span.attributes["total_cost_usd"])'}

      - name: fullsend_end_time_seconds
        description: When the span ended, by the client's clock.
        conditions: *counted
        include_resource_attributes: *no_resource
        attributes: [*trace_id, *run_id, *agent, *source, *span, *iteration, *work_item, *outcome]
        gauge: {value: 'Double(span.end_time_unix_nano) / 1000000000.0'}

      # Findings: the run's spend so far, only from the spans that have something to report.
      - &finding
        name: fullsend_over_budget_usd
        conditions: ['span.attributes["fullsend.over_budget"] == true']
        include_resource_attributes: *no_resource
        attributes:
          - *trace_id
          - *run_id
          - *agent
          - *source
          - *span
          - *iteration
          - *work_item
          - {key: cap_usd, optional: true}
          - {key: budget, optional: true}
        gauge: *spend
      - <<: *finding
        name: fullsend_zero_cost_usd
        conditions:
          # Our cap counts priced tokens, so it is blind only to an unknown cost. fullsend's own does not.
          - >-
            span.attributes["fullsend.zero_cost_iterations"] > 0
            and span.attributes["is_final"] == true
            and (span.attributes["fullsend.imported"] == true or span.attributes["fullsend.unknown_cost_iterations"] > 0)
      - <<: *finding
        name: fullsend_cost_mismatch_usd
        conditions:
          - span.attributes["fullsend.mismatch_iterations"] > 0 and span.attributes["is_final"] == true
      - <<: *finding
        name: fullsend_interrupted_usd
        conditions:
          - span.attributes["fullsend.interrupted"] == true and span.attributes["fullsend.stop_reason"] != "stopped" and span.attributes["is_final"] == true
      - <<: *finding
        name: fullsend_shared_budget_stop_usd
        conditions:
          - span.attributes["fullsend.stop_reason"] == "shared_budget" and span.name == "run"
      - <<: *finding
        name: fullsend_near_cap_usd
        conditions:
          # The root only if the run ended at or past its cap. An imported run is history.
          - >-
            span.attributes["fullsend.near_cap"] == true
            and span.attributes["counted"] == true
            and span.attributes["fullsend.imported"] != true
            and (span.name != "run" or span.attributes["usd"] >= span.attributes["cap_usd"])

      # Each reading of a shared budget's account has series of its own, so that one which
      # arrives late cannot pass for the latest.
      - &reading
        name: fullsend_shared_budget_used_ratio
        description: How full the account is, by dollars or by runs, whichever is fuller.
        conditions: ['span.name == "shared_budget"']
        include_resource_attributes: *no_resource
        attributes:
          - *trace_id
          - *run_id
          - *iteration
          - {key: budget}
          - {key: account_id}
          - {key: per, optional: true}
        gauge: {value: 'Double(span.attributes["fullsend.shared_budget.used_share"])'}
      - <<: *reading
        name: fullsend_shared_budget_read_time_seconds
        description: When the reading was taken.
        gauge: {value: 'Double(span.end_time_unix_nano) / 1000000000.0'}
      - <<: *reading
        name: fullsend_shared_budget_reset_time_seconds
        description: When the account's window ends, or 0 if it has none.
        gauge: {value: 'Double(span.attributes["fullsend.shared_budget.resets_at"])'}
      - &warning
        name: fullsend_shared_budget_warning_usd
        description: The account's spend, only from the run that took it past warn_at.
        conditions: ['span.attributes["fullsend.shared_budget.warning"] == true']
        include_resource_attributes: *no_resource
        attributes:
          - *trace_id
          - *run_id
          - {key: budget}
          - {key: account_id}
          - {key: per, optional: true}
          - {key: limit_usd, optional: true}
          - {key: limit_runs, optional: true}
        gauge: {value: 'Double(span.attributes["fullsend.shared_budget.spent_usd"])'}
      - <<: *warning
        name: fullsend_shared_budget_forecast_usd
        description: The account's forecast, only from the run that found that it will run out.
        conditions: ['span.attributes["fullsend.shared_budget.forecast_warning"] == true']
        gauge: {value: 'Double(span.attributes["fullsend.shared_budget.forecast_usd"])'}

exporters:
  otlp_http/relay:
    endpoint: http://127.0.0.1:${env:FULLSEND_RELAY_PORT:-4319}
    compression: none
    timeout: 1m
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 1_000_000_000
      # Prometheus refuses a series' samples out of order.
      num_consumers: 1
    retry_on_failure: {initial_interval: 1s, max_interval: 10s, max_elapsed_time: 0s}

  prometheus_remote_write:
    http:
      endpoint: ${env:FULLSEND_REMOTE_WRITE_URL:-http://127.0.0.1:9090/api/v1/write}
    timeout: 20s
    # A failure goes straight back to the relay's queue, which keeps the spans and tries again.
    remote_write_queue: {enabled: false}
    retry_on_failure: {enabled: false}
    translation_strategy: UnderscoreEscapingWithoutSuffixes
    target_info: {enabled: false}
    disable_scope_info: true
    # This process's id, so that two Collectors never write to one series.
    resource_constant_labels: {included: ["*service.instance.id"]}

service:
  extensions: [file_storage]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:FULLSEND_TELEMETRY_HOST:-127.0.0.1}
                port: ${env:FULLSEND_TELEMETRY_PORT:-8888}
                without_type_suffix: true
                without_units: true
                without_scope_info: true
  pipelines:
    traces/queue:
      receivers: [otlp]
      processors: [memory_limiter, filter/runs]
      exporters: [otlp_http/relay]
    traces/measure:
      receivers: [otlp/relay]
      processors: [transform/labels]
      exporters: [signal_to_metrics]
    metrics:
      receivers: [signal_to_metrics]
      exporters: [prometheus_remote_write]
    metrics/sent:
      receivers: [otlp]
      processors: [memory_limiter, filter/sums, transform/samples]
      exporters: [prometheus_remote_write]
