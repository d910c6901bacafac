# Alerts on GPU health. The rules read gpupipe's portable `gpu_*` metric names. They need no
# processor, except gpu_normalize when the metrics come from another exporter.
groups:
  - name: gpu-hardware
    rules:
      - alert: GpuDown
        expr: gpu_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} GPU {{ $labels.gpu }} does not answer. Drain the node and restart it."

      - alert: GpuSourceDown
        # A source with reason="released" was stopped on purpose, by `gpupipe driver release`.
        expr: max without (reason) (gpu_source_up{reason!="released"}) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.source }} gives no readings on {{ $labels.node }}. Run `gpupipe doctor` there."

      - alert: GpuNodeSilent
        # Fires when a node stops reporting, since none of that node's other alerts can then fire.
        # The alert ends after an hour. It also fires for a node that was removed, and for a
        # replaced dcgm-exporter pod whose `Hostname` label is the pod's name.
        expr: >-
          group by (node) (last_over_time(gpu_up[1h])) unless group by (node) (gpu_up)
          unless on (node) gpu_source_up{reason="released"}
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} has stopped reporting its GPUs."

      - alert: GpuCriticalXid
        # The `or` clause catches XID codes that have no series until their first event. Such a
        # counter is first scraped at 1, so `increase()` misses the event.
        expr: >-
          increase(gpu_xid_errors_total{severity="critical"}[15m]) > 0
          or (gpu_xid_errors_total{severity="critical"} > 0 unless gpu_xid_errors_total offset 15m)
          and on (gpu_uuid) gpu_up offset 15m
        labels: { severity: critical }
        annotations:
          summary: "XID {{ $labels.xid }} on {{ $labels.node }} GPU {{ $labels.gpu }}. Drain and reset it; after XID 79, restart the machine."

      - alert: GpuUncorrectableMemoryError
        expr: increase(gpu_ecc_errors_total{type="uncorrectable"}[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} GPU {{ $labels.gpu }} has had an uncorrectable memory error. Drain and reset it."

      - alert: GpuCorrectableErrorsRising
        expr: increase(gpu_ecc_errors_total{type="correctable"}[15m]) >= 30
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} GPU {{ $labels.gpu }} keeps correcting memory errors. Test its memory after this job."

      - alert: GpuRowRemapFailed
        expr: gpu_row_remap_failed > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} GPU {{ $labels.gpu }} could not remap a memory row. Have it replaced."

      - alert: GpuResetPending
        expr: gpu_row_remap_pending > 0 or gpu_page_retirement_pending > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} GPU {{ $labels.gpu }} needs a reset to take bad memory out of use."

      - alert: GpuThermalThrottling
        expr: rate(gpu_throttle_seconds_total{reason="thermal"}[5m]) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Heat slows {{ $labels.node }} GPU {{ $labels.gpu }}. Check its cooling."

      - alert: GpuLinkErrors
        expr: >-
          sum without (type) (rate(gpu_link_errors_total[5m])) > 0
          or sum without (result) (rate(gpu_link_recoveries_total{result="failed"}[15m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} GPU {{ $labels.gpu }} has NVLink errors. Inspect the link."

      - alert: GpuHealthWatchFailed
        expr: gpu_health_status == 2
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "DCGM's {{ $labels.watch }} watch fails on {{ $labels.node }} GPU {{ $labels.gpu }}."

      - alert: GpuProfilingSilent
        # The `or` clause catches exporters that keep reporting zero after the profiling counters
        # stop.
        expr: >-
          (
            max without (reason) (gpu_profiling_up{reason!~"paused|unsupported"}) == 0
            or on (gpu_uuid) (gpu_sm_active_ratio == 0 and on (gpu_uuid) gpu_kernel_active_ratio >= 0.5)
          ) unless on (gpu_uuid) gpu_profiling_up{reason="paused"}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} GPU {{ $labels.gpu }} has no SM activity to go by, and nobody paused it. Run `gpupipe doctor` there."
