# Two objectives for each tenant, over 30 days. If `tenant_label` is not `namespace`, replace that word.
#
# A burn rate is the bad share, over the share that the objective allows. Each alert needs it to be
# high in a long window, to matter, and in a short one, so that the alert ends soon after its cause.
groups:
  # 95% of GPU pods are scheduled within five minutes. It needs the `kubernetes` receiver.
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
        # 2% of the month's budget in an hour, or 5% in six. One late pod of very few is no trend.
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
        # 10% of it in three days.
        expr: >-
          namespace:gpu_queue_wait:burn_rate3d > 1 and namespace:gpu_queue_wait:burn_rate6h > 1
          and sum by (namespace) (increase(gpu_queue_wait_seconds_count[3d])) >= 20
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "At this rate, {{ $labels.namespace }} misses its objective for queue wait."

      - alert: GpuQueueStuck
        # A wait is counted when it ends, so a queue that does not move burns nothing.
        expr: max by (namespace) (gpu_queue_oldest_seconds) > 1800
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A GPU pod of {{ $labels.namespace }} has waited for over half an hour."

  # 80% of the GPU time that a tenant holds is busy. Time with no reading counts for neither side.
  # It needs `gpu_accounting`. No burn rate can pass 5, so the thresholds are lower than above.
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
        # Over 80% idle for an hour, or over half for six, and a whole GPU idle for all of the last half hour.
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
