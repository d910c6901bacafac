# Two service level objectives for each tenant, over 30 days. If your `tenant_label` is not
# `namespace`, replace `namespace` throughout this file.
#
# A burn rate is the share of bad events divided by the share that the objective allows. An alert
# needs a high burn rate in a long window, so that the problem matters, and also in a short window,
# so that the alert ends soon after its cause.
groups:
  # Objective: 95% of GPU pods are scheduled within five minutes. Needs the `kubernetes` receiver.
  - name: gpu-queue-wait
    rules:
      - record: namespace:gpu_pods_scheduled:rate5m
        expr: sum by (namespace) (rate(gpu_queue_wait_seconds_count[5m]))
      - record: namespace:gpu_pods_scheduled_late:rate5m
        expr: namespace:gpu_pods_scheduled:rate5m - sum by (namespace) (rate(gpu_queue_wait_seconds_bucket{le="300.0"}[5m]))
      - record: namespace:gpu_queue_wait:burn_rate5m
        expr: namespace:gpu_pods_scheduled_late:rate5m / namespace:gpu_pods_scheduled:rate5m / 0.05
      - record: namespace:gpu_queue_wait:burn_rate30m
        expr: sum_over_time(namespace:gpu_pods_scheduled_late:rate5m[30m]) / sum_over_time(namespace:gpu_pods_scheduled:rate5m[30m]) / 0.05
      - record: namespace:gpu_queue_wait:burn_rate1h
        expr: sum_over_time(namespace:gpu_pods_scheduled_late:rate5m[1h]) / sum_over_time(namespace:gpu_pods_scheduled:rate5m[1h]) / 0.05
      - record: namespace:gpu_queue_wait:burn_rate6h
        expr: sum_over_time(namespace:gpu_pods_scheduled_late:rate5m[6h]) / sum_over_time(namespace:gpu_pods_scheduled:rate5m[6h]) / 0.05
      - record: namespace:gpu_queue_wait:burn_rate3d
        expr: sum_over_time(namespace:gpu_pods_scheduled_late:rate5m[3d]) / sum_over_time(namespace:gpu_pods_scheduled:rate5m[3d]) / 0.05

      - alert: GpuQueueWaitFastBurn
        # Fires when 2% of the month's error budget is spent in an hour, or 5% in six hours. At
        # least five pods must have been scheduled, since one late pod among very few is no trend.
        expr: >-
          (
            namespace:gpu_queue_wait:burn_rate1h > 14.4 and namespace:gpu_queue_wait:burn_rate5m > 14.4
            or namespace:gpu_queue_wait:burn_rate6h > 6 and namespace:gpu_queue_wait:burn_rate30m > 6
          ) and sum by (namespace) (increase(gpu_queue_wait_seconds_count[6h])) >= 5
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Many GPU pods of {{ $labels.namespace }} wait over five minutes to be scheduled."

      - alert: GpuQueueWaitSlowBurn
        # Fires when 10% of the month's error budget is spent in three days.
        expr: >-
          namespace:gpu_queue_wait:burn_rate3d > 1 and namespace:gpu_queue_wait:burn_rate6h > 1
          and sum by (namespace) (increase(gpu_queue_wait_seconds_count[3d])) >= 20
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "At this rate, {{ $labels.namespace }} misses its objective for queue wait."

      - alert: GpuQueueStuck
        # Catches a queue that does not move at all. The burn rates miss that case, because a pod's
        # wait is counted only when it ends.
        expr: max by (namespace) (gpu_queue_oldest_seconds) > 1800
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A GPU pod of {{ $labels.namespace }} has waited for over half an hour."

  # Objective: 80% of the GPU time that a tenant holds is busy. Time with no reading counts as
  # neither busy nor idle. Needs `gpu_accounting`. This burn rate cannot exceed 5, so the thresholds
  # are lower than those for queue wait.
  - name: gpu-busy-ratio
    rules:
      - record: namespace:gpus_held:rate5m
        expr: sum by (namespace) (rate(gpu_usage_seconds_total{state=~"busy|idle", namespace!=""}[5m]))
      - record: namespace:gpus_idle:rate5m
        expr: sum by (namespace) (rate(gpu_usage_seconds_total{state="idle", namespace!=""}[5m])) or 0 * namespace:gpus_held:rate5m
      - record: namespace:gpu_busy_ratio:burn_rate5m
        expr: namespace:gpus_idle:rate5m / namespace:gpus_held:rate5m / 0.2
      - record: namespace:gpu_busy_ratio:burn_rate30m
        expr: sum_over_time(namespace:gpus_idle:rate5m[30m]) / sum_over_time(namespace:gpus_held:rate5m[30m]) / 0.2
      - record: namespace:gpu_busy_ratio:burn_rate1h
        expr: sum_over_time(namespace:gpus_idle:rate5m[1h]) / sum_over_time(namespace:gpus_held:rate5m[1h]) / 0.2
      - record: namespace:gpu_busy_ratio:burn_rate6h
        expr: sum_over_time(namespace:gpus_idle:rate5m[6h]) / sum_over_time(namespace:gpus_held:rate5m[6h]) / 0.2
      - record: namespace:gpu_busy_ratio:burn_rate3d
        expr: sum_over_time(namespace:gpus_idle:rate5m[3d]) / sum_over_time(namespace:gpus_held:rate5m[3d]) / 0.2

      - alert: GpuBusyRatioFastBurn
        # Fires when a tenant's GPUs are over 80% idle for an hour, or over half idle for six hours,
        # and at least one GPU's worth has been idle for all of the last half hour.
        expr: >-
          (
            namespace:gpu_busy_ratio:burn_rate1h > 4 and namespace:gpu_busy_ratio:burn_rate5m > 4
            or namespace:gpu_busy_ratio:burn_rate6h > 2.5 and namespace:gpu_busy_ratio:burn_rate30m > 2.5
          ) and namespace:gpus_idle:rate5m > 0.9
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Most of the GPUs that {{ $labels.namespace }} holds are idle."

      - alert: GpuBusyRatioSlowBurn
        expr: >-
          namespace:gpu_busy_ratio:burn_rate3d > 1 and namespace:gpu_busy_ratio:burn_rate6h > 1
          and namespace:gpus_held:rate5m > 0.9
        for: 3h
        labels: { severity: info }
        annotations:
          summary: "At this rate, {{ $labels.namespace }} misses its objective for busy GPU time."
