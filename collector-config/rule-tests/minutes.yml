# For `promtool test rules`, with the default settings.
# The alerts that play out in minutes. A span is one sample: `_x10 5` is one at 10 minutes.
rule_files: [../rules.yml]
evaluation_interval: 1m
group_eval_order: [fullsend-runs, fullsend-totals, fullsend-pipeline]
tests:
  - name: the first run ever is over budget
    interval: 1m
    input_series:
      - series: 'fullsend_over_budget_usd{agent="fix", trace_id="t1", run_id="r1", cap_usd="5", span="run"}'
        values: _x10 5.5
    alert_rule_test:
      - {eval_time: 9m, alertname: FullsendRunOverBudget, exp_alerts: []}
      - eval_time: 10m
        alertname: FullsendRunOverBudget
        exp_alerts:
          - exp_labels: {severity: warning, agent: fix, trace_id: t1, run_id: r1, cap_usd: "5"}
            exp_annotations:
              summary: A cap stopped a run before its work was verified.
              description: "fix was refused a retry by its cap of $5. Its known spend is $5.50. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendrunoverbudget
      - {eval_time: 71m, alertname: FullsendRunOverBudget, exp_alerts: []}

  - name: a run delivered again, even by another Collector, does not fire again
    interval: 1m
    input_series:
      - series: 'fullsend_over_budget_usd{agent="fix", trace_id="t1", run_id="r1", cap_usd="5", collector="a"}'
        values: _x10 5.5 _x29 5.5
      - series: 'fullsend_over_budget_usd{agent="fix", trace_id="t1", run_id="r1", cap_usd="5", collector="b"}'
        values: _x20 5.5 _x99 5.5
    alert_rule_test:
      - eval_time: 45m
        alertname: FullsendRunOverBudget
        exp_alerts:
          - exp_labels: {severity: warning, agent: fix, trace_id: t1, run_id: r1, cap_usd: "5"}
            exp_annotations:
              summary: A cap stopped a run before its work was verified.
              description: "fix was refused a retry by its cap of $5. Its known spend is $5.50. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendrunoverbudget
      - {eval_time: 71m, alertname: FullsendRunOverBudget, exp_alerts: []}
      - {eval_time: 125m, alertname: FullsendRunOverBudget, exp_alerts: []}

  - name: the next run of the same trace fires too
    interval: 1m
    input_series:
      - series: 'fullsend_over_budget_usd{agent="fix", trace_id="t1", run_id="r0", cap_usd="5"}'
        values: 5.5
      - series: 'fullsend_over_budget_usd{agent="fix", trace_id="t1", run_id="r1", cap_usd="5"}'
        values: _x70 5.5
    alert_rule_test:
      - {eval_time: 69m, alertname: FullsendRunOverBudget, exp_alerts: []}
      - eval_time: 70m
        alertname: FullsendRunOverBudget
        exp_alerts:
          - exp_labels: {severity: warning, agent: fix, trace_id: t1, run_id: r1, cap_usd: "5"}
            exp_annotations:
              summary: A cap stopped a run before its work was verified.
              description: "fix was refused a retry by its cap of $5. Its known spend is $5.50. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendrunoverbudget

  - name: an iteration reports no cost
    interval: 1m
    input_series:
      - series: 'fullsend_zero_cost_usd{agent="fix", trace_id="t1", run_id="r1", cap_usd="5", span="run"}'
        values: _x10 0
    alert_rule_test:
      - {eval_time: 9m, alertname: FullsendZeroCost, exp_alerts: []}
      - eval_time: 10m
        alertname: FullsendZeroCost
        exp_alerts:
          - exp_labels: {severity: warning, agent: fix, trace_id: t1, run_id: r1, cap_usd: "5"}
            exp_annotations:
              summary: A capped run has an iteration that reported no cost.
              description: "fix reported no cost for an iteration, so its cap of $5 may not stop it. Its spend is unknown. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendzerocost
      - {eval_time: 71m, alertname: FullsendZeroCost, exp_alerts: []}

  - name: a hard cap interrupts
    interval: 1m
    input_series:
      - series: 'fullsend_interrupted_usd{agent="fix", trace_id="t1", run_id="r1", cap_usd="5", span="run"}'
        values: _x10 5.1
    alert_rule_test:
      - {eval_time: 9m, alertname: FullsendRunInterrupted, exp_alerts: []}
      - eval_time: 10m
        alertname: FullsendRunInterrupted
        exp_alerts:
          - exp_labels: {severity: warning, agent: fix, trace_id: t1, run_id: r1, cap_usd: "5"}
            exp_annotations:
              summary: A hard cap cut an iteration short.
              description: "fix was interrupted at one of its limits. Its known spend is $5.10. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendruninterrupted
      - {eval_time: 71m, alertname: FullsendRunInterrupted, exp_alerts: []}

  - name: a cost does not match its tokens
    interval: 1m
    input_series:
      - series: 'fullsend_cost_mismatch_usd{agent="fix", trace_id="t1", run_id="r1", cap_usd="5", span="run"}'
        values: _x10 0.1
    alert_rule_test:
      - {eval_time: 9m, alertname: FullsendCostMismatch, exp_alerts: []}
      - eval_time: 10m
        alertname: FullsendCostMismatch
        exp_alerts:
          - exp_labels: {severity: warning, agent: fix, trace_id: t1, run_id: r1, cap_usd: "5"}
            exp_annotations:
              summary: A run's reported cost is far from the price of its tokens.
              description: "fix is booked at $0.10, which may be wrong. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendcostmismatch
      - {eval_time: 71m, alertname: FullsendCostMismatch, exp_alerts: []}

  - name: a shared budget refuses a run
    interval: 1m
    input_series:
      - series: 'fullsend_shared_budget_stop_usd{agent="fix", trace_id="t1", run_id="r1", budget="per-pr", span="run"}'
        values: _x10 0
    alert_rule_test:
      - {eval_time: 9m, alertname: FullsendSharedBudgetStop, exp_alerts: []}
      - eval_time: 10m
        alertname: FullsendSharedBudgetStop
        exp_alerts:
          - exp_labels: {severity: warning, agent: fix, trace_id: t1, run_id: r1, budget: per-pr}
            exp_annotations:
              summary: A shared budget refused or stopped a run.
              description: "fix was refused or stopped at $0.00 by the shared budget per-pr. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendsharedbudgetstop
      - {eval_time: 71m, alertname: FullsendSharedBudgetStop, exp_alerts: []}

  - name: an account passes its warning level, once in each window
    interval: 1m
    input_series:
      # The run tells of it while it goes on and as it ends, and is then delivered again.
      - series: 'fullsend_shared_budget_warning_usd{budget="monthly", per="team=web", account_id="march", limit_usd="100", trace_id="t1", run_id="r1"}'
        values: _x10 81 _x9 90 _x69 90
      - series: 'fullsend_shared_budget_warning_usd{budget="all", account_id="april", limit_runs="5", trace_id="t2", run_id="r2"}'
        values: _x100 0
    alert_rule_test:
      - {eval_time: 9m, alertname: FullsendSharedBudgetNearLimit, exp_alerts: []}
      - eval_time: 20m
        alertname: FullsendSharedBudgetNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, budget: monthly, per: team=web, account_id: march, limit_usd: "100", trace_id: t1, run_id: r1}
            exp_annotations:
              summary: A shared budget is nearly used up.
              description: "The shared budget monthly (team=web) has passed its warning level. It has spent $90.00 of $100. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendsharedbudgetnearlimit
      - {eval_time: 71m, alertname: FullsendSharedBudgetNearLimit, exp_alerts: []}
      - eval_time: 100m
        alertname: FullsendSharedBudgetNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, budget: all, account_id: april, limit_runs: "5", trace_id: t2, run_id: r2}
            exp_annotations:
              summary: A shared budget is nearly used up.
              description: "The shared budget all has passed its warning level. It has spent $0.00, and its limit of runs is 5. Run r2, trace t2."
              runbook_url: docs/runbook.md#fullsendsharedbudgetnearlimit

  - name: an account is on course to run out, once in each window
    interval: 1m
    input_series:
      - series: 'fullsend_shared_budget_forecast_usd{budget="monthly", per="team=web", account_id="march", limit_usd="100", trace_id="t1", run_id="r1"}'
        values: _x10 130 _x9 131.5 _x69 131.5
    alert_rule_test:
      - {eval_time: 9m, alertname: FullsendSharedBudgetWillRunOut, exp_alerts: []}
      - eval_time: 20m
        alertname: FullsendSharedBudgetWillRunOut
        exp_alerts:
          - exp_labels: {severity: warning, budget: monthly, per: team=web, account_id: march, limit_usd: "100", trace_id: t1, run_id: r1}
            exp_annotations:
              summary: A shared budget is on course to run out before it resets.
              description: "The shared budget monthly (team=web) would need $131.50 for this window, and has $100. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendsharedbudgetwillrunout
      - {eval_time: 71m, alertname: FullsendSharedBudgetWillRunOut, exp_alerts: []}
      - {eval_time: 100m, alertname: FullsendSharedBudgetWillRunOut, exp_alerts: []}

  - name: a run nears its cap, then ends below it
    interval: 1m
    input_series:
      - series: 'fullsend_near_cap_usd{agent="fix", trace_id="t1", run_id="r1", cap_usd="5", span="budget_warning"}'
        values: _x10 4.2
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t1", run_id="r1", span="run"}'
        values: _x30 1800
    alert_rule_test:
      - {eval_time: 9m, alertname: FullsendRunNearCap, exp_alerts: []}
      - eval_time: 10m
        alertname: FullsendRunNearCap
        exp_alerts:
          - exp_labels: {severity: info, agent: fix, trace_id: t1, run_id: r1, cap_usd: "5"}
            exp_annotations:
              summary: A run has used most of its cap, or all of it.
              description: "fix has reached $4.20 against its cap of $5. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendrunnearcap
      - {eval_time: 30m, alertname: FullsendRunNearCap, exp_alerts: []}
      - {eval_time: 100m, alertname: FullsendRunNearCap, exp_alerts: []}

  - name: a run ends past its cap
    interval: 1m
    input_series:
      - series: 'fullsend_near_cap_usd{agent="fix", trace_id="t1", run_id="r1", cap_usd="5", span="run"}'
        values: _x10 9
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t1", run_id="r1", span="run"}'
        values: _x10 600
    alert_rule_test:
      - {eval_time: 9m, alertname: FullsendRunNearCap, exp_alerts: []}
      - eval_time: 10m
        alertname: FullsendRunNearCap
        exp_alerts:
          - exp_labels: {severity: info, agent: fix, trace_id: t1, run_id: r1, cap_usd: "5"}
            exp_annotations:
              summary: A run has used most of its cap, or all of it.
              description: "fix has reached $9.00 against its cap of $5. Run r1, trace t1."
              runbook_url: docs/runbook.md#fullsendrunnearcap
      - {eval_time: 71m, alertname: FullsendRunNearCap, exp_alerts: []}

  - name: one Collector of two is down
    interval: 1m
    input_series:
      - series: 'up{job="fullsend-collector", instance="a"}'
        values: 1x9 0x9 1x9
      - series: 'up{job="fullsend-collector", instance="b"}'
        values: 1x29
    alert_rule_test:
      - {eval_time: 14m, alertname: FullsendCollectorDown, exp_alerts: []}
      - eval_time: 15m
        alertname: FullsendCollectorDown
        exp_alerts:
          - exp_labels: {severity: critical, job: fullsend-collector, instance: a}
            exp_annotations:
              summary: A Collector cannot be reached.
              description: "The Collector at a has not answered for 5 minutes."
              runbook_url: docs/runbook.md#fullsendcollectordown
      - {eval_time: 20m, alertname: FullsendCollectorDown, exp_alerts: []}

  - name: no Collector is scraped at all
    interval: 1m
    input_series:
      - series: 'up{job="fullsend-collector", instance="a"}'
        values: _x10 1
    alert_rule_test:
      - {eval_time: 4m, alertname: FullsendCollectorDown, exp_alerts: []}
      - eval_time: 5m
        alertname: FullsendCollectorDown
        exp_alerts:
          - exp_labels: {severity: critical, job: fullsend-collector}
            exp_annotations:
              summary: A Collector cannot be reached.
              description: "The Collector has not answered for 5 minutes."
              runbook_url: docs/runbook.md#fullsendcollectordown
      - {eval_time: 10m, alertname: FullsendCollectorDown, exp_alerts: []}

  - name: a queue does not empty
    interval: 1m
    input_series:
      - series: 'otelcol_exporter_queue_size{job="fullsend-collector", instance="a", exporter="otlp_http/backend"}'
        values: 0 9 9 0x6 900x19 0
    alert_rule_test:
      - {eval_time: 24m, alertname: FullsendSpansStuck, exp_alerts: []}
      - eval_time: 25m
        alertname: FullsendSpansStuck
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, exporter: "otlp_http/backend"}
            exp_annotations:
              summary: Spans are waiting in a Collector's queue.
              description: "The queue of otlp_http/backend at a has not emptied for 15 minutes."
              runbook_url: docs/runbook.md#fullsendspansstuck
      - {eval_time: 30m, alertname: FullsendSpansStuck, exp_alerts: []}

  - name: the first spans ever are dropped, and more later
    interval: 1m
    input_series:
      - series: 'otelcol_exporter_send_failed_spans{job="fullsend-collector", instance="a", exporter="otlp_http/backend"}'
        values: _x10 3x69 4x9
    alert_rule_test:
      - {eval_time: 9m, alertname: FullsendSpansDropped, exp_alerts: []}
      - eval_time: 10m
        alertname: FullsendSpansDropped
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, exporter: "otlp_http/backend"}
            exp_annotations:
              summary: A Collector dropped spans that their destination refused.
              description: "otlp_http/backend at a has dropped 3 spans since it started."
              runbook_url: docs/runbook.md#fullsendspansdropped
      - {eval_time: 71m, alertname: FullsendSpansDropped, exp_alerts: []}
      - eval_time: 80m
        alertname: FullsendSpansDropped
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, exporter: "otlp_http/backend"}
            exp_annotations:
              summary: A Collector dropped spans that their destination refused.
              description: "otlp_http/backend at a has dropped 4 spans since it started."
              runbook_url: docs/runbook.md#fullsendspansdropped

  - name: two runs burn, beside a steady one, an imported one and a late one
    interval: 1m
    input_series:
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t1", run_id="r1", source="fullsend-otel", span="progress"}'
        values: 3x19 10x9
      - series: 'fullsend_spend_usd{agent="review", trace_id="t2", run_id="r2", source="fullsend-otel", span="run"}'
        values: _x20 4
      - series: 'fullsend_spend_usd{agent="steady", trace_id="t3", run_id="r3", source="fullsend-otel", span="progress"}'
        values: 0+1x29
      - series: 'fullsend_spend_usd{agent="old", trace_id="t4", run_id="r4", source="fullsend-otel", fullsend_imported="true"}'
        values: _x15 50
      - series: 'fullsend_spend_usd{agent="late", trace_id="t5", run_id="r5", source="fullsend-otel"}'
        values: _x15 50
      - {series: 'fullsend_end_time_seconds{trace_id="t1", run_id="r1"}', values: 0+60x29}
      - {series: 'fullsend_end_time_seconds{trace_id="t2", run_id="r2"}', values: _x20 1200}
      - {series: 'fullsend_end_time_seconds{trace_id="t3", run_id="r3"}', values: 0+60x29}
      - {series: 'fullsend_end_time_seconds{trace_id="t4", run_id="r4"}', values: _x15 900}
      - {series: 'fullsend_end_time_seconds{trace_id="t5", run_id="r5"}', values: _x15 60}
    alert_rule_test:
      - {eval_time: 16m, alertname: FullsendSpendRateHigh, exp_alerts: []}
      - eval_time: 20m
        alertname: FullsendSpendRateHigh
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Agents are spending fast.
              description: Agents spent $16.00 in 5 minutes. fix spent the most, $7.00.
              runbook_url: docs/runbook.md#fullsendspendratehigh
      - {eval_time: 26m, alertname: FullsendSpendRateHigh, exp_alerts: []}
