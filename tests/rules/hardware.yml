# promtool tests of the GPU health alerts. Each case lists every alert that fires; no other may.
rule_files: [../../deploy/prometheus/hardware.yml]
evaluation_interval: 1m
tests:
  - name: a lost GPU, but not one missed reading
    input_series:
      - { series: 'gpu_up{gpu_uuid="a", node="n"}', values: 1x4 0x10 }
      - { series: 'gpu_up{gpu_uuid="b", node="n"}', values: 1x4 0 1x10 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 7m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuDown", gpu_uuid="a", node="n", severity="critical", alertstate="firing"}' }

  - name: a driver that is gone, but not one that was released
    input_series:
      - { series: 'gpu_source_up{node="n", source="nvml"}', values: 0x10 }
      - { series: 'gpu_source_up{node="m", source="nvml", reason="released"}', values: 0x10 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 6m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuSourceDown", node="n", source="nvml", severity="warning", alertstate="firing"}' }

  - name: a node that falls silent, for an hour
    input_series:
      - { series: 'gpu_up{node="n"}', values: 1x5 }
      - { series: 'gpu_up{node="m"}', values: 1x90 }
      - { series: 'gpu_up{node="reset"}', values: 1x5 }
      - { series: 'gpu_source_up{node="reset", reason="released"}', values: _x6 0x90 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuNodeSilent", node="n", severity="warning", alertstate="firing"}' }
      - expr: ALERTS{alertstate="firing"}
        eval_time: 80m
        exp_samples: []

  - name: the first critical XID, but not an old one or an application fault
    input_series:
      - { series: 'gpu_xid_errors_total{gpu_uuid="a", xid="79", severity="critical"}', values: 0x4 1x30 }
      - { series: 'gpu_xid_errors_total{gpu_uuid="b", xid="48", severity="critical"}', values: 3x10 0x30 }
      - { series: 'gpu_xid_errors_total{gpu_uuid="b", xid="13", severity="warning"}', values: 0+1x40 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuCriticalXid", gpu_uuid="a", xid="79", severity="critical", alertstate="firing"}' }
      - expr: ALERTS{alertstate="firing"}
        eval_time: 25m
        exp_samples: []

  - name: a code whose series begins at 1, but not a card that is new to Prometheus
    input_series:
      - { series: 'gpu_up{gpu_uuid="a", node="n"}', values: 1x60 }
      - { series: 'gpu_xid_errors_total{gpu_uuid="a", xid="149", severity="critical"}', values: _x30 1x30 }
      - { series: 'gpu_up{gpu_uuid="b", node="n"}', values: _x30 1x30 }
      - { series: 'gpu_xid_errors_total{gpu_uuid="b", xid="48", severity="critical"}', values: _x30 2x30 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 31m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuCriticalXid", gpu_uuid="a", xid="149", severity="critical", alertstate="firing"}' }
      - expr: ALERTS{alertstate="firing"}
        eval_time: 50m
        exp_samples: []

  - name: memory errors, but not a few corrected ones
    input_series:
      - { series: 'gpu_ecc_errors_total{gpu_uuid="a", type="uncorrectable"}', values: 0x9 1x10 }
      - { series: 'gpu_ecc_errors_total{gpu_uuid="b", type="correctable"}', values: 0x9 5+5x10 }
      - { series: 'gpu_ecc_errors_total{gpu_uuid="c", type="correctable"}', values: 900+1x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 19m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuUncorrectableMemoryError", gpu_uuid="a", type="uncorrectable", severity="critical", alertstate="firing"}' }
          - { value: 1, labels: 'ALERTS{alertname="GpuCorrectableErrorsRising", gpu_uuid="b", type="correctable", severity="warning", alertstate="firing"}' }

  - name: remapping and health watches
    input_series:
      - { series: 'gpu_row_remap_failed{gpu_uuid="a"}', values: 0x4 1x20 }
      - { series: 'gpu_row_remap_pending{gpu_uuid="b"}', values: 1x25 }
      - { series: 'gpu_row_remap_pending{gpu_uuid="c"}', values: 0x25 }
      - { series: 'gpu_page_retirement_pending{gpu_uuid="c"}', values: 1x25 }
      - { series: 'gpu_health_status{gpu_uuid="d"}', values: 1x9 2x15 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuRowRemapFailed", gpu_uuid="a", severity="critical", alertstate="firing"}' }
          - { value: 1, labels: 'ALERTS{alertname="GpuResetPending", gpu_uuid="b", severity="warning", alertstate="firing"}' }
          - { value: 1, labels: 'ALERTS{alertname="GpuResetPending", gpu_uuid="c", severity="warning", alertstate="firing"}' }
          - { value: 1, labels: 'ALERTS{alertname="GpuHealthWatchFailed", gpu_uuid="d", severity="critical", alertstate="firing"}' }

  - name: lasting heat, but not a moment of it or a power cap
    input_series:
      - { series: 'gpu_throttle_seconds_total{gpu_uuid="a", reason="thermal"}', values: 0+30x20 }
      - { series: 'gpu_throttle_seconds_total{gpu_uuid="b", reason="thermal"}', values: 0x9 60x10 }
      - { series: 'gpu_throttle_seconds_total{gpu_uuid="b", reason="power"}', values: 0+60x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 13m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuThermalThrottling", gpu_uuid="a", reason="thermal", severity="warning", alertstate="firing"}' }

  - name: link errors that go on, but not a single one
    input_series:
      - { series: 'gpu_link_errors_total{gpu_uuid="a", type="dl_crc"}', values: 0+2x20 }
      - { series: 'gpu_link_errors_total{gpu_uuid="b", type="dl_crc"}', values: 7x9 8x10 }
      - { series: 'gpu_link_recoveries_total{gpu_uuid="c", result="failed"}', values: 0 1x20 }
      - { series: 'gpu_link_recoveries_total{gpu_uuid="d", result="succeeded"}', values: 0+1x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 13m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuLinkErrors", gpu_uuid="a", severity="warning", alertstate="firing"}' }
          - { value: 1, labels: 'ALERTS{alertname="GpuLinkErrors", gpu_uuid="c", severity="warning", alertstate="firing"}' }

  - name: profiling that stays off, even as its reason changes
    input_series:
      - { series: 'gpu_profiling_up{gpu_uuid="a", reason="silent"}', values: 0x5 stale }
      - { series: 'gpu_profiling_up{gpu_uuid="a", reason="no_data"}', values: _x6 0x10 }
      - { series: 'gpu_profiling_up{gpu_uuid="b", reason="unsupported"}', values: 0x20 }
      - { series: 'gpu_profiling_up{gpu_uuid="c"}', values: 1x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuProfilingSilent", gpu_uuid="a", severity="warning", alertstate="firing"}' }

  - name: another exporter's zeros under load, but not on an idle GPU
    input_series:
      - { series: 'gpu_sm_active_ratio{gpu_uuid="a"}', values: 0x20 }
      - { series: 'gpu_kernel_active_ratio{gpu_uuid="a"}', values: 1x20 }
      - { series: 'gpu_sm_active_ratio{gpu_uuid="b"}', values: 0x20 }
      - { series: 'gpu_kernel_active_ratio{gpu_uuid="b"}', values: 0x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuProfilingSilent", gpu_uuid="a", severity="warning", alertstate="firing"}' }

  - name: no alert during a deliberate pause, and one if profiling does not come back
    input_series:
      - { series: 'gpu_profiling_up{gpu_uuid="a", reason="paused"}', values: 0x59 stale }
      - { series: 'gpu_profiling_up{gpu_uuid="a", reason="in_use"}', values: _x60 0x20 }
      - { series: 'gpu_sm_active_ratio{gpu_uuid="a"}', values: 0x80 }
      - { series: 'gpu_kernel_active_ratio{gpu_uuid="a"}', values: 1x80 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 65m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 71m
        exp_samples:
          - { value: 1, labels: 'ALERTS{alertname="GpuProfilingSilent", gpu_uuid="a", severity="warning", alertstate="firing"}' }
