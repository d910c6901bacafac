# promtool tests of the SLO alerts. Each case lists every alert that fires; no other may.
rule_files: [../../deploy/prometheus/slo.yml]
evaluation_interval: 1m
tests:
  - name: after a good day, five bad minutes raise nothing
    input_series:
      - { series: 'gpu_queue_wait_seconds_count{namespace="a"}', values: 0+10x1460 }
      - { series: 'gpu_queue_wait_seconds_bucket{namespace="a", le="300.0"}', values: 0+10x1440 14400x4 14410+10x14 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1445m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1455m
        exp_samples: []

  - name: an hour of late pods pages, and the page ends soon after them
    input_series:
      - { series: 'gpu_queue_wait_seconds_count{namespace="a"}', values: 0+10x1540 }
      - { series: 'gpu_queue_wait_seconds_bucket{namespace="a", le="300.0"}', values: 0+10x1440 14400x59 14410+10x39 }
      - { series: 'gpu_queue_wait_seconds_count{namespace="b"}', values: 0+100x1540 }
      - { series: 'gpu_queue_wait_seconds_bucket{namespace="b", le="300.0"}', values: 0+97x1540 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1470m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1495m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuQueueWaitFastBurn", namespace="a", severity="critical", alertstate="firing"}' }
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1510m
        exp_samples: []

  - name: two in five late pages by the longer window
    input_series:
      - { series: 'gpu_queue_wait_seconds_count{namespace="a"}', values: 0+10x30 }
      - { series: 'gpu_queue_wait_seconds_bucket{namespace="a", le="300.0"}', values: 0+6x30 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuQueueWaitFastBurn", namespace="a", severity="critical", alertstate="firing"}' }

  - name: one in ten late is a slow burn
    input_series:
      - { series: 'gpu_queue_wait_seconds_count{namespace="a"}', values: 0+10x400 }
      - { series: 'gpu_queue_wait_seconds_bucket{namespace="a", le="300.0"}', values: 0+9x400 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 400m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuQueueWaitSlowBurn", namespace="a", severity="warning", alertstate="firing"}' }

  - name: one late pod of a quiet tenant raises nothing
    input_series:
      - { series: 'gpu_queue_wait_seconds_count{namespace="a"}', values: 0x100 1x200 }
      - { series: 'gpu_queue_wait_seconds_bucket{namespace="a", le="300.0"}', values: 0x300 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 104m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 200m
        exp_samples: []

  - name: a queue that does not move
    input_series:
      - { series: 'gpu_queue_wait_seconds_count{namespace="a"}', values: 5x60 }
      - { series: 'gpu_queue_wait_seconds_bucket{namespace="a", le="300.0"}', values: 5x60 }
      - { series: 'gpu_queue_oldest_seconds{namespace="a"}', values: 0+60x60 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 40m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuQueueStuck", namespace="a", severity="warning", alertstate="firing"}' }

  - name: eight idle GPUs, but not busy ones, a slice of one, or those that nobody holds
    input_series:
      - { series: 'gpu_usage_seconds_total{namespace="a", state="idle"}', values: 0+480x60 }
      - { series: 'gpu_usage_seconds_total{namespace="b", state="busy"}', values: 0+480x60 }
      - { series: 'gpu_usage_seconds_total{namespace="c", state="idle"}', values: 0+8x60 }
      - { series: 'gpu_usage_seconds_total{state="unallocated"}', values: 0+480x60 }
      - { series: 'gpu_usage_seconds_total{namespace="b", state="unknown"}', values: 0+4800x60 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 40m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuBusyRatioFastBurn", namespace="a", severity="warning", alertstate="firing"}' }

  - name: a job that loads its data for twenty minutes
    input_series:
      - { series: 'gpu_usage_seconds_total{namespace="a", state="busy"}', values: 0x20 480+480x300 }
      - { series: 'gpu_usage_seconds_total{namespace="a", state="idle"}', values: 0+480x20 9600x300 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 35m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 300m
        exp_samples: []

  - name: after a good day, an idle afternoon, until the work is back
    input_series:
      - { series: 'gpu_usage_seconds_total{namespace="a", state="busy"}', values: 0+480x1440 691200x99 691680+480x20 }
      - { series: 'gpu_usage_seconds_total{namespace="a", state="idle"}', values: 0x1440 480+480x99 48000x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1500m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1535m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuBusyRatioFastBurn", namespace="a", severity="warning", alertstate="firing"}' }
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1550m
        exp_samples: []

  - name: three tenths idle is a slow burn, and one tenth is none
    input_series:
      - { series: 'gpu_usage_seconds_total{namespace="a", state="busy"}', values: 0+420x400 }
      - { series: 'gpu_usage_seconds_total{namespace="a", state="idle"}', values: 0+180x400 }
      - { series: 'gpu_usage_seconds_total{namespace="b", state="busy"}', values: 0+540x400 }
      - { series: 'gpu_usage_seconds_total{namespace="b", state="idle"}', values: 0+60x400 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 100m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 400m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuBusyRatioSlowBurn", namespace="a", severity="info", alertstate="firing"}' }
