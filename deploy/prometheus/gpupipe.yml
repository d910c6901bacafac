# Alerts on gpupipe's own health. Get these metrics by scraping the admin server, or push them with
# [service.telemetry]. Do not rely on the `telemetry` receiver: when a queue is stuck, that
# receiver's metrics wait in the same queue.
groups:
  - name: gpupipe
    rules:
      - alert: GpupipeLosingPoints
        # Fires on dropped points, except for the reasons that the config asks for. A reason may
        # have no series until its first drop, which `increase()` would miss, so `unless ... offset`
        # catches new series.
        expr: >-
          (increase(gpupipe_points_dropped_total[10m]) > 0 or (gpupipe_points_dropped_total > 0 unless gpupipe_points_dropped_total offset 10m))
          and gpupipe_points_dropped_total{reason!~"relabel|merged|aggregated|folded|dialect|normalized|repeated|blank|rerouted|replayed|filtered|replica|deferred"}
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.component }} on {{ $labels.instance }} drops points as {{ $labels.reason }}."

      - alert: GpupipeQueueStuck
        expr: gpupipe_queue_age_seconds > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.exporter }} on {{ $labels.instance }} cannot deliver. The status page has its last error."

      - alert: GpupipeQueueNearlyFull
        expr: gpupipe_queue_bytes / gpupipe_queue_max_bytes > 0.8
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The queue of {{ $labels.exporter }} on {{ $labels.instance }} will soon push back, or drop its oldest points."

      - alert: GpupipeStateFailing
        # While the state cannot be written, senders are refused and no queue fills, so no other
        # alert would fire.
        expr: increase(gpupipe_state_errors_total[5m]) > 0 or increase(gpupipe_checkpoint_errors_total[5m]) > 0
        for: 6m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write to its state_dir. Its log says why."

      - alert: GpupipeShortOfMemory
        expr: gpupipe_memory_used_bytes / gpupipe_memory_limit_bytes > 0.7
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is near its memory_limit, and takes less."

      - alert: GpupipeSkippingScrapes
        expr: sum without (receiver) (rate(gpupipe_scrapes_skipped_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} skips scrapes, since a queue is full or memory is short."

      - alert: GpupipeConfigRefused
        expr: gpupipe_config_current == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} runs an older config, and would not start again with the present one."

      - alert: GpupipeTenantOverBudget
        expr: sum without (metric, label) (rate(gpupipe_budget_overflow_points_total[5m])) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.tenant }} is over its series budget. The status page names the metric and label."
