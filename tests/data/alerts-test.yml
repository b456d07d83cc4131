# For promtool test rules. The severity is 1 for 20 minutes, then 2 for two, 3 for two, and 0.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 5s
tests:
  - interval: 10s
    input_series:
      - series: pgsonde_finding_severity{instance="db1", kind="hot_row"}
        values: 1x119 2x11 3x11 0x11
      - series: pgsonde_finding_severity{instance="db1", kind="deadlock"}
        values: 0x5 3 0x150 # a blip
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: count_over_time(ALERTS{alertstate="firing", kind="deadlock"}[25m])
        eval_time: 25m
        exp_samples: []
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="PostgresLastingFinding", severity="info"}', value: 1}
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing", severity!="info"})
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="PostgresSlowdown", severity="warning"}', value: 1}
      - expr: ALERTS
        eval_time: 25m
        exp_samples: []
    alert_rule_test:
      - alertname: PostgresIncident
        eval_time: 23m
        exp_alerts:
          - exp_labels: {instance: db1, kind: hot_row, severity: critical}
            exp_annotations:
              summary: "db1 is mostly stalled, or about to hit a limit: hot_row"
              description: "pgsonde's log names the sessions and the remedy; so does pgsonde advise."
  # One corrupted page after five minutes, among a steady rate of unique violations.
  - interval: 10s
    input_series:
      - series: pgsonde_errors_total{instance="db1", sqlstate="XX001", caught="false"}
        values: 0x29 1x120
      - series: pgsonde_errors_total{instance="db1", sqlstate="23505", caught="false"}
        values: 0+50x150
    promql_expr_test:
      - expr: count by (alertname, sqlstate) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="PostgresStorageOrMemoryError", sqlstate="XX001"}', value: 1}
      - expr: ALERTS
        eval_time: 20m
        exp_samples: []
