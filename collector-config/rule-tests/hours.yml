# For `promtool test rules`, with the default settings.
# The alerts that play out in hours or days, evaluated hourly to be quick.
rule_files: [../rules.yml]
evaluation_interval: 1h
group_eval_order: [fullsend-runs, fullsend-totals, fullsend-pipeline]
tests:
  - name: spend passes the threshold, and leaves the window when its runs are a day old
    interval: 1h
    input_series:
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t1", run_id="r1", span="run", source="fullsend-otel"}'
        values: _x2 70
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t1", run_id="r1", span="run", source="fullsend-otel"}'
        values: _x2 0
      - series: 'fullsend_spend_usd{agent="review", trace_id="t2", run_id="r2", span="run", source="fullsend-otel"}'
        values: _x2 30
      - series: 'fullsend_end_time_seconds{agent="review", trace_id="t2", run_id="r2", span="run", source="fullsend-otel"}'
        values: _x2 7200
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t3", run_id="r3", span="run", source="fullsend-otel"}'
        values: _x3 0.01
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t3", run_id="r3", span="run", source="fullsend-otel"}'
        values: _x3 10800
    alert_rule_test:
      - {eval_time: 2h, alertname: FullsendDailySpendHigh, exp_alerts: []}
      - eval_time: 3h
        alertname: FullsendDailySpendHigh
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Agents spent more than the threshold in 24 hours.
              description: "Agents spent $100.01 in 24 hours. fix spent the most, $70.01."
              runbook_url: docs/runbook.md#fullsenddailyspendhigh
      - eval_time: 23h
        alertname: FullsendDailySpendHigh
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Agents spent more than the threshold in 24 hours.
              description: "Agents spent $100.01 in 24 hours. fix spent the most, $70.01."
              runbook_url: docs/runbook.md#fullsenddailyspendhigh
      - {eval_time: 24h, alertname: FullsendDailySpendHigh, exp_alerts: []}

  - name: two agents pass one work item back and forth
    interval: 1h
    input_series:
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t1", run_id="r1", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 1.5
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t1", run_id="r1", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 3600
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t2", run_id="r2", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 1.5
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t2", run_id="r2", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 3600
      - series: 'fullsend_spend_usd{agent="review", trace_id="t3", run_id="r3", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 1.5
      - series: 'fullsend_end_time_seconds{agent="review", trace_id="t3", run_id="r3", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 3600
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t4", run_id="r4", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 1.5
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t4", run_id="r4", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 3600
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t5", run_id="r5", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 1.5
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t5", run_id="r5", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 3600
      - series: 'fullsend_spend_usd{agent="review", trace_id="t6", run_id="r6", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 1.5
      - series: 'fullsend_end_time_seconds{agent="review", trace_id="t6", run_id="r6", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 3600
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t7", run_id="r7", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 1.5
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t7", run_id="r7", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 3600
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t8", run_id="r8", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 1.5
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t8", run_id="r8", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 3600
      - series: 'fullsend_spend_usd{agent="review", trace_id="t9", run_id="r9", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 1.5
      - series: 'fullsend_end_time_seconds{agent="review", trace_id="t9", run_id="r9", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x1 3600
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t10", run_id="r10", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x2 1.5
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t10", run_id="r10", work_item="app#7", span="run", source="fullsend-otel"}'
        values: _x2 7200
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t11", run_id="r11", work_item="app#8", span="run", source="fullsend-otel"}'
        values: _x1 9
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t11", run_id="r11", work_item="app#8", span="run", source="fullsend-otel"}'
        values: _x1 3600
    alert_rule_test:
      - {eval_time: 1h, alertname: FullsendWorkItemRerun, exp_alerts: []}
      - eval_time: 2h
        alertname: FullsendWorkItemRerun
        exp_alerts:
          - exp_labels: {severity: warning, work_item: "app#7"}
            exp_annotations:
              summary: One work item is being run again and again.
              description: "Runs on app#7 in 24 hours: 7 by fix, 3 by review, for a known spend of $15.00. Latest: run r10, trace t10."
              runbook_url: docs/runbook.md#fullsendworkitemrerun
      - {eval_time: 25h, alertname: FullsendWorkItemRerun, exp_alerts: []}

  - name: an agent fails three times, then mostly succeeds
    interval: 1h
    input_series:
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t1", run_id="r1", outcome="failed", span="run", source="fullsend-otel"}'
        values: _x1 1
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t1", run_id="r1", outcome="failed", span="run", source="fullsend-otel"}'
        values: _x1 3600
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t2", run_id="r2", outcome="failed", span="run", source="fullsend-otel"}'
        values: _x2 1
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t2", run_id="r2", outcome="failed", span="run", source="fullsend-otel"}'
        values: _x2 7200
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t3", run_id="r3", outcome="failed", span="run", source="fullsend-otel"}'
        values: _x3 1
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t3", run_id="r3", outcome="failed", span="run", source="fullsend-otel"}'
        values: _x3 10800
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t4", run_id="r4", outcome="complete", span="run", source="fullsend-otel"}'
        values: _x4 1
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t4", run_id="r4", outcome="complete", span="run", source="fullsend-otel"}'
        values: _x4 14400
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t5", run_id="r5", outcome="complete", span="run", source="fullsend-otel"}'
        values: _x4 1
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t5", run_id="r5", outcome="complete", span="run", source="fullsend-otel"}'
        values: _x4 14400
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t6", run_id="r6", outcome="complete", span="run", source="fullsend-otel"}'
        values: _x4 1
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t6", run_id="r6", outcome="complete", span="run", source="fullsend-otel"}'
        values: _x4 14400
      - series: 'fullsend_spend_usd{agent="fix", trace_id="t7", run_id="r7", outcome="complete", span="run", source="fullsend-otel"}'
        values: _x4 1
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t7", run_id="r7", outcome="complete", span="run", source="fullsend-otel"}'
        values: _x4 14400
    alert_rule_test:
      - {eval_time: 2h, alertname: FullsendRepeatedFailures, exp_alerts: []}
      - eval_time: 3h
        alertname: FullsendRepeatedFailures
        exp_alerts:
          - exp_labels: {severity: warning, agent: fix}
            exp_annotations:
              summary: An agent's runs keep failing.
              description: "fix failed 3 runs in 6 hours. Its known spend in 24 hours is $3.00. Latest failure: run r3, trace t3."
              runbook_url: docs/runbook.md#fullsendrepeatedfailures
      - {eval_time: 4h, alertname: FullsendRepeatedFailures, exp_alerts: []}

  - name: no span ever arrives, until one does
    interval: 1h
    input_series:
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t1", run_id="r1"}'
        values: _x74 1
    alert_rule_test:
      - {eval_time: 71h, alertname: FullsendPipelineSilent, exp_alerts: []}
      - eval_time: 73h
        alertname: FullsendPipelineSilent
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No run has been heard from.
              description: "No span of any run has arrived for 73 hours."
              runbook_url: docs/runbook.md#fullsendpipelinesilent
      - {eval_time: 74h, alertname: FullsendPipelineSilent, exp_alerts: []}

  - name: spans stop
    interval: 1h
    input_series:
      - series: 'fullsend_end_time_seconds{agent="fix", trace_id="t1", run_id="r1"}'
        values: _x2 1
    alert_rule_test:
      - {eval_time: 73h, alertname: FullsendPipelineSilent, exp_alerts: []}
      - eval_time: 75h
        alertname: FullsendPipelineSilent
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No run has been heard from.
              description: "No span of any run has arrived for 73 hours."
              runbook_url: docs/runbook.md#fullsendpipelinesilent
