groups:
  - name: fullsend-runs
    interval: 15s
    rules:
      # SETTINGS: all that you should need to change.

      # Where your people can read docs/runbook.md. Every runbook_url starts with it.
      - record: fullsend:runbook
        expr: vector(1)
        labels: {url: docs/runbook.md}
      # Dollars in 24 hours, over all agents.
      - record: fullsend:threshold:daily_spend_usd
        expr: vector(100)
      # Dollars in 5 minutes, over all agents.
      - record: fullsend:threshold:spend_in_5m_usd
        expr: vector(10)
      # Runs on one work item in 24 hours.
      - record: fullsend:threshold:work_item_runs
        expr: vector(10)
      # An agent's failed runs in 6 hours, and the share of its runs that they must be.
      - record: fullsend:threshold:failed_runs
        expr: vector(3)
      - record: fullsend:threshold:failed_share
        expr: vector(0.5)
      # Hours without a span from any run. The default outlasts a weekend.
      - record: fullsend:threshold:silent_hours
        expr: vector(72)

      # END OF SETTINGS

      # Each of these means "arrived in the last hour, and not in the week before". So it fires
      # once a run, for the first run ever too, however late or often that run is delivered.
      - alert: FullsendRunOverBudget
        expr: |
          max by (agent, trace_id, run_id, cap_usd) (last_over_time(fullsend_over_budget_usd[1h]))
          unless on (trace_id, run_id) last_over_time(fullsend_over_budget_usd[7d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: A cap stopped a run before its work was verified.
          description: >-
            {{ $labels.agent }} was refused a retry by its cap{{ with $labels.cap_usd }} of ${{ . }}{{ end }}.
            {{ if $value }}Its known spend is {{ printf "$%.2f" $value }}{{ else }}Its spend is unknown{{ end }}.
            Run {{ $labels.run_id }}, trace {{ $labels.trace_id }}.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendrunoverbudget'

      - alert: FullsendZeroCost
        expr: |
          max by (agent, trace_id, run_id, cap_usd) (last_over_time(fullsend_zero_cost_usd[1h]))
          unless on (trace_id, run_id) last_over_time(fullsend_zero_cost_usd[7d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: A capped run has an iteration that reported no cost.
          description: >-
            {{ $labels.agent }} reported no cost for an iteration, so its cap{{ with $labels.cap_usd }} of ${{ . }}{{ end }}
            may not stop it.
            {{ if $value }}Its known spend is {{ printf "$%.2f" $value }}{{ else }}Its spend is unknown{{ end }}.
            Run {{ $labels.run_id }}, trace {{ $labels.trace_id }}.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendzerocost'

      - alert: FullsendRunInterrupted
        expr: |
          max by (agent, trace_id, run_id, cap_usd) (last_over_time(fullsend_interrupted_usd[1h]))
          unless on (trace_id, run_id) last_over_time(fullsend_interrupted_usd[7d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: A hard cap cut an iteration short.
          description: >-
            {{ $labels.agent }} was interrupted at one of its limits.
            {{ if $value }}Its known spend is {{ printf "$%.2f" $value }}{{ else }}Its spend is unknown{{ end }}.
            Run {{ $labels.run_id }}, trace {{ $labels.trace_id }}.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendruninterrupted'

      - alert: FullsendRunNearCap
        expr: |
          max by (agent, trace_id, run_id, cap_usd) (last_over_time(fullsend_near_cap_usd[1h]))
          unless on (trace_id, run_id) last_over_time(fullsend_near_cap_usd[7d] offset 1h)
          # It has ended, below its cap.
          unless on (trace_id, run_id) (
            last_over_time(fullsend_end_time_seconds{span="run"}[1h])
            unless on (trace_id, run_id) last_over_time(fullsend_near_cap_usd{span="run"}[1h])
          )
        labels: {severity: info}
        annotations:
          summary: A run has used most of its cap, or all of it.
          description: >-
            {{ $labels.agent }} has reached {{ printf "$%.2f" $value }}
            against its cap{{ with $labels.cap_usd }} of ${{ . }}{{ end }}.
            Run {{ $labels.run_id }}, trace {{ $labels.trace_id }}.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendrunnearcap'

      - alert: FullsendCostMismatch
        expr: |
          max by (agent, trace_id, run_id, cap_usd) (last_over_time(fullsend_cost_mismatch_usd[1h]))
          unless on (trace_id, run_id) last_over_time(fullsend_cost_mismatch_usd[7d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: A run's reported cost is far from the price of its tokens.
          description: >-
            {{ $labels.agent }} is booked at {{ printf "$%.2f" $value }}, which may be wrong.
            Run {{ $labels.run_id }}, trace {{ $labels.trace_id }}.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendcostmismatch'

      - alert: FullsendSharedBudgetStop
        expr: |
          max by (agent, trace_id, run_id, cap_usd, budget) (last_over_time(fullsend_shared_budget_stop_usd[1h]))
          unless on (trace_id, run_id) last_over_time(fullsend_shared_budget_stop_usd[7d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: A shared budget refused or stopped a run.
          description: >-
            {{ $labels.agent }} was refused or stopped at {{ printf "$%.2f" $value }}
            {{ with $labels.budget }}by the shared budget {{ . }}{{ else }}because the budgets' store was unreachable{{ end }}.
            Run {{ $labels.run_id }}, trace {{ $labels.trace_id }}.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendsharedbudgetstop'

      # Only one run warns of an account in each window, and its id is new in the next window.
      - alert: FullsendSharedBudgetNearLimit
        expr: |
          max by (budget, per, account_id, limit_usd, limit_runs, trace_id, run_id) (last_over_time(fullsend_shared_budget_warning_usd[1h]))
          unless on (account_id) last_over_time(fullsend_shared_budget_warning_usd[7d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: A shared budget is nearly used up.
          description: >-
            The shared budget {{ $labels.budget }}{{ with $labels.per }} ({{ . }}){{ end }} has passed its warning level.
            It has spent {{ printf "$%.2f" $value }}{{ with $labels.limit_usd }} of ${{ . }}{{ end }}{{ with $labels.limit_runs }}, and its limit of runs is {{ . }}{{ end }}.
            Run {{ $labels.run_id }}, trace {{ $labels.trace_id }}.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendsharedbudgetnearlimit'

      - alert: FullsendSharedBudgetWillRunOut
        expr: |
          max by (budget, per, account_id, limit_usd, trace_id, run_id) (last_over_time(fullsend_shared_budget_forecast_usd[1h]))
          unless on (account_id) last_over_time(fullsend_shared_budget_forecast_usd[7d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: A shared budget is on course to run out before it resets.
          description: >-
            The shared budget {{ $labels.budget }}{{ with $labels.per }} ({{ . }}){{ end }} would need {{ printf "$%.2f" $value }}
            for this window, and has ${{ $labels.limit_usd }}.
            Run {{ $labels.run_id }}, trace {{ $labels.trace_id }}.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendsharedbudgetwillrunout'

      # How far each run's total has grown. A run that was imported or delivered late is history.
      - record: agent:fullsend_spend_usd:5m
        expr: |
          sum by (agent) (
            (
              clamp_min(
                max by (trace_id, run_id, agent) (last_over_time(fullsend_spend_usd{source="fullsend-otel", fullsend_imported=""}[5m]))
                - max by (trace_id, run_id, agent) (last_over_time(fullsend_spend_usd{source="fullsend-otel"}[1h] offset 5m)),
                0
              )
              or max by (trace_id, run_id, agent) (last_over_time(fullsend_spend_usd{source="fullsend-otel", fullsend_imported=""}[5m]))
            )
            and on (trace_id, run_id) last_over_time(fullsend_end_time_seconds[5m]) > time() - 300
          )

      - alert: FullsendSpendRateHigh
        expr: sum(agent:fullsend_spend_usd:5m) > on () fullsend:threshold:spend_in_5m_usd
        labels: {severity: critical}
        annotations:
          summary: Agents are spending fast.
          description: >-
            Agents spent {{ printf "$%.2f" $value }} in 5 minutes.
            {{- range query "topk(1, agent:fullsend_spend_usd:5m)" }}
            {{ .Labels.agent }} spent the most, {{ printf "$%.2f" .Value }}.{{ end }}
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendspendratehigh'

  # A run belongs to the time at which its latest span ended, not to the time of its delivery.
  - name: fullsend-totals
    interval: 1m
    rules:
      # Each run counts once, by the best figure that has arrived: our root, upstream's root,
      # our latest running total, the sum of upstream's iterations. The largest would be wrong,
      # because an estimate made during an iteration can exceed the cost reported at its end.
      - record: agent:fullsend_spend_usd:24h
        expr: |
          sum by (agent) (
            (
              max by (trace_id, run_id, agent) (last_over_time(fullsend_spend_usd{span="run", source="fullsend-otel"}[24h]))
              or on (trace_id, run_id)
              max by (trace_id, run_id, agent) (last_over_time(fullsend_spend_usd{span="run", source="upstream"}[24h]))
              or on (trace_id, run_id)
              max by (trace_id, run_id, agent) (
                last_over_time(fullsend_spend_usd{span="agent", source="fullsend-otel"}[24h])
                or on (trace_id, run_id, iteration)
                last_over_time(fullsend_spend_usd{span=~"progress|budget_warning"}[24h])
              )
              or on (trace_id, run_id)
              sum by (trace_id, run_id, agent) (
                max by (trace_id, run_id, agent, iteration) (last_over_time(fullsend_spend_usd{span="agent", source="upstream"}[24h]))
              )
            )
            and on (trace_id, run_id) last_over_time(fullsend_end_time_seconds[24h]) > time() - 24 * 3600
          )

      - alert: FullsendDailySpendHigh
        expr: sum(agent:fullsend_spend_usd:24h) > on () fullsend:threshold:daily_spend_usd
        labels: {severity: critical}
        annotations:
          summary: Agents spent more than the threshold in 24 hours.
          description: >-
            Agents spent {{ printf "$%.2f" $value }} in 24 hours.
            {{- range query "topk(1, agent:fullsend_spend_usd:24h)" }}
            {{ .Labels.agent }} spent the most, {{ printf "$%.2f" .Value }}.{{ end }}
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsenddailyspendhigh'

      # Only for the work items at the threshold, or there would be a series for every one.
      - record: agent_work_item:fullsend_repeated_runs:24h
        expr: |
          count by (agent, work_item) (
            topk by (trace_id, run_id) (1, last_over_time(fullsend_end_time_seconds{span="run", work_item!=""}[24h]))
            > time() - 24 * 3600
          )
          and on (work_item)
          count by (work_item) (
            topk by (trace_id, run_id) (1, last_over_time(fullsend_end_time_seconds{span="run", work_item!=""}[24h]))
            > time() - 24 * 3600
          ) >= scalar(fullsend:threshold:work_item_runs)

      - alert: FullsendWorkItemRerun
        expr: |
          sum by (work_item) (
            (
              max by (trace_id, run_id, work_item) (last_over_time(fullsend_spend_usd{span="run", source="fullsend-otel"}[24h]))
              or on (trace_id, run_id)
              max by (trace_id, run_id, work_item) (last_over_time(fullsend_spend_usd{span="run", source="upstream"}[24h]))
            )
            and on (trace_id, run_id) last_over_time(fullsend_end_time_seconds{span="run"}[24h]) > time() - 24 * 3600
          )
          and on (work_item) agent_work_item:fullsend_repeated_runs:24h
        labels: {severity: warning}
        annotations:
          summary: One work item is being run again and again.
          description: >-
            Runs on {{ $labels.work_item }} in 24 hours:
            {{ range printf "agent_work_item:fullsend_repeated_runs:24h{work_item=%q}" $labels.work_item | query | sortByLabel "agent" -}}
            {{ .Value }} by {{ .Labels.agent }}, {{ end }}for a known spend of {{ printf "$%.2f" $value }}.
            {{- range printf "topk(1, last_over_time(fullsend_end_time_seconds{work_item=%q}[24h]))" $labels.work_item | query }}
            Latest: run {{ .Labels.run_id }}, trace {{ .Labels.trace_id }}.{{ end }}
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendworkitemrerun'

      - record: agent_outcome:fullsend_runs:6h
        expr: |
          count by (agent, outcome) (
            (
              max by (trace_id, run_id, agent, outcome) (last_over_time(fullsend_end_time_seconds{span="run", source="fullsend-otel"}[6h]))
              or on (trace_id, run_id)
              max by (trace_id, run_id, agent, outcome) (last_over_time(fullsend_end_time_seconds{span="run", source="upstream"}[6h]))
            ) > time() - 6 * 3600
          )

      - alert: FullsendRepeatedFailures
        expr: |
          sum by (agent) (agent_outcome:fullsend_runs:6h{outcome="failed"})
          >= scalar(fullsend:threshold:failed_runs)
          >= sum by (agent) (agent_outcome:fullsend_runs:6h) * scalar(fullsend:threshold:failed_share)
        labels: {severity: warning}
        annotations:
          summary: An agent's runs keep failing.
          description: >-
            {{ $labels.agent }} failed {{ $value }} runs in 6 hours.
            {{- range printf "agent:fullsend_spend_usd:24h{agent=%q}" $labels.agent | query }}
            Its known spend in 24 hours is {{ printf "$%.2f" .Value }}.{{ end }}
            {{- range printf "topk(1, last_over_time(fullsend_end_time_seconds{agent=%q, outcome='failed'}[6h]))" $labels.agent | query }}
            Latest failure: run {{ .Labels.run_id }}, trace {{ .Labels.trace_id }}.{{ end }}
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendrepeatedfailures'

  # While one of these fires, silence from the alerts above may mean nothing.
  - name: fullsend-pipeline
    interval: 1m
    rules:
      # Until a first span arrives, the time at which these rules first ran.
      - record: fullsend:last_span:timestamp_seconds
        expr: |
          (vector(time()) and on () last_over_time(fullsend_end_time_seconds[5m]))
          or max(last_over_time(fullsend:last_span:timestamp_seconds[7d]))
          or vector(time())

      - alert: FullsendPipelineSilent
        expr: (time() - fullsend:last_span:timestamp_seconds) / 3600 > on () fullsend:threshold:silent_hours
        labels: {severity: warning}
        annotations:
          summary: No run has been heard from.
          description: No span of any run has arrived for {{ printf "%.0f" $value }} hours.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendpipelinesilent'

      - alert: FullsendCollectorDown
        expr: up{job="fullsend-collector"} == 0 or absent(up{job="fullsend-collector"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A Collector cannot be reached.
          description: The Collector{{ with $labels.instance }} at {{ . }}{{ end }} has not answered for 5 minutes.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendcollectordown'

      - alert: FullsendSpansStuck
        expr: max by (instance, exporter) (otelcol_exporter_queue_size{job="fullsend-collector"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Spans are waiting in a Collector's queue.
          description: The queue of {{ $labels.exporter }} at {{ $labels.instance }} has not emptied for 15 minutes.
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendspansstuck'

      # Not increase(): this counter is born at its first loss, which increase() does not see.
      - alert: FullsendSpansDropped
        expr: |
          sum by (instance, exporter) (
            otelcol_exporter_send_failed_spans{job="fullsend-collector"} > 0
            unless otelcol_exporter_send_failed_spans == otelcol_exporter_send_failed_spans offset 1h
          )
        labels: {severity: critical}
        annotations:
          summary: A Collector dropped spans that their destination refused.
          description: "{{ $labels.exporter }} at {{ $labels.instance }} has dropped {{ $value }} spans since it started."
          runbook_url: '{{ range query "fullsend:runbook" }}{{ .Labels.url }}{{ end }}#fullsendspansdropped'
