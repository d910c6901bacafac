# promtool tests of gpupipe's own alerts. Each case lists every alert that fires; no other may.
rule_files: [../../deploy/prometheus/gpupipe.yml]
evaluation_interval: 1m
tests:
  - name: lost points, but not those that the config drops
    input_series:
      - { series: 'gpupipe_points_dropped_total{reason="rejected"}', values: _x5 10x20 }
      - { series: 'gpupipe_points_dropped_total{reason="relabel"}', values: 0+100x25 }
      - { series: 'gpupipe_points_dropped_total{reason="folded"}', values: 0+100x25 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 6m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpupipeLosingPoints", reason="rejected", severity="warning", alertstate="firing"}' }
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples: []

  - name: an outage
    input_series:
      - { series: 'gpupipe_queue_age_seconds{exporter="e"}', values: 0+60x30 }
      - { series: 'gpupipe_queue_bytes{exporter="e"}', values: 0+5x20 100x9 }
      - { series: 'gpupipe_queue_max_bytes{exporter="e"}', values: 100x30 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 8m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 12m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpupipeQueueStuck", exporter="e", severity="warning", alertstate="firing"}' }
      - expr: ALERTS{alertstate="firing"}
        eval_time: 25m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpupipeQueueStuck", exporter="e", severity="warning", alertstate="firing"}' }
          - { value: 1, labels: 'ALERTS{alertname="GpupipeQueueNearlyFull", exporter="e", severity="critical", alertstate="firing"}' }

  - name: memory, a refused config and a tenant over its budget
    input_series:
      - { series: 'gpupipe_memory_used_bytes{instance="a"}', values: 50x4 75x30 }
      - { series: 'gpupipe_memory_limit_bytes{instance="a"}', values: 100x35 }
      - { series: 'gpupipe_scrapes_skipped_total{instance="b", receiver="r"}', values: 0x4 1+1x30 }
      - { series: 'gpupipe_config_current{instance="a"}', values: 1x4 0x30 }
      - { series: 'gpupipe_budget_overflow_points_total{tenant="t", metric="m", label="pod"}', values: 0x4 9+9x30 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 8m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpupipeShortOfMemory", instance="a", severity="warning", alertstate="firing"}' }
          - { value: 1, labels: 'ALERTS{alertname="GpupipeSkippingScrapes", instance="b", severity="warning", alertstate="firing"}' }
          - { value: 1, labels: 'ALERTS{alertname="GpupipeConfigRefused", instance="a", severity="warning", alertstate="firing"}' }
          - { value: 1, labels: 'ALERTS{alertname="GpupipeTenantOverBudget", tenant="t", severity="info", alertstate="firing"}' }

  - name: a state_dir that goes on failing, but not one that is mended at once
    input_series:
      - { series: 'gpupipe_state_errors_total{instance="a"}', values: 0x4 1+1x20 }
      - { series: 'gpupipe_state_errors_total{instance="b"}', values: 0x4 1x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 12m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpupipeStateFailing", instance="a", severity="critical", alertstate="firing"}' }
