route:
  receiver: people
  # One message for a burst of an agent's runs.
  group_by: [alertname, agent, budget]
  group_wait: 10s
  group_interval: 1m
  repeat_interval: 12h

receivers:
  - name: people
    # Put your own here: until you do, nobody is told. docs/guides/alerts.md has one for Slack.
    webhook_configs:
      - url: http://webhook.invalid/

inhibit_rules:
  # That a run is near its cap is no news once the cap has stopped it.
  - source_matchers: ['alertname=~"FullsendRunOverBudget|FullsendRunInterrupted"']
    target_matchers: ['alertname="FullsendRunNearCap"']
    equal: [trace_id, run_id]
