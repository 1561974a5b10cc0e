# Load rules.yml too. `promtool test rules alerts.test.yml` runs the cases.
groups:
  - name: dvfsd-alerts
    rules:
      - alert: DvfsdDown
        expr: up{job="dvfsd"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "dvfsd on {{ $labels.instance }} does not answer. See `systemctl status dvfsd`."

      # `hold --detach` takes the driver and every GPU down on purpose.
      - alert: DvfsdNoDriver
        expr: dvfsd_driver_up == 0 unless on (instance) dvfsd_detached == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "dvfsd on {{ $labels.instance }} cannot open the NVIDIA driver. Run `dvfsd doctor`."

      - alert: DvfsdGpuDown
        expr: dvfsd_gpu_up == 0 unless on (instance) dvfsd_driver_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is hung or lost. See `dvfsd status`."

      - alert: DvfsdRestoreFailed
        expr: dvfsd_pending_restores > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A GPU of {{ $labels.instance }} may be left capped. See `journalctl -u dvfsd`."

      # This allows one percentage point past the budget, and judges only a GPU that had tuned work for a
      # tenth of the time. The `fixed` policy and a power budget both outrank the slowdown budget.
      # A GPU that had a budget of run time is left to DvfsdRunTimeBudgetExceeded.
      - alert: DvfsdBudgetExceeded
        expr: |
          rate(dvfsd_gpu_delay_seconds_total[30m])
          / (
            rate(dvfsd_gpu_tuned_busy_seconds_total[30m])
            - rate(dvfsd_gpu_delay_seconds_total[30m]) > 0.1
          )
          > max_over_time(dvfsd_gpu_slowdown_budget_ratio[30m]) + 0.01
          unless on (instance, uuid)
          (
            dvfsd_gpu_info{policy="fixed"} or last_over_time(dvfsd_gpu_power_cap_watts[30m])
            or rate(dvfsd_gpu_tuned_run_time_seconds_total[30m]) > 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is slowed past its budget of busy time. `dvfsd hold` ends that."

      - alert: DvfsdFleetBudgetExceeded
        expr: fleet:dvfsd_gpu_tuned_slowdown:ratio_rate5m > fleet:dvfsd_gpu_tuned_budget:ratio_rate5m + 0.01
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: >-
            The tuned work takes {{ $value | humanizePercentage }} more busy time, past its budget.
            {{- with printf `fleet:dvfsd_gpu_tuned_saved:ratio_rate5m{simulated=%q}` $labels.simulated | query }}
            It saves {{ . | first | value | humanizePercentage }}{{ end }}
            {{- with printf `fleet:dvfsd_gpu_tuned:ratio_rate5m{simulated=%q}` $labels.simulated | query }}
            and takes {{ . | first | value | humanizePercentage }} of the fleet's energy.{{ end }}
            Take the roll-out back a step.

      - alert: DvfsdRunTimeBudgetExceeded
        expr: |
          rate(dvfsd_gpu_run_time_delay_seconds_total[30m])
          / (
            rate(dvfsd_gpu_tuned_run_time_seconds_total[30m])
            - rate(dvfsd_gpu_run_time_delay_seconds_total[30m]) > 0.1
          )
          > max_over_time(dvfsd_gpu_slowdown_budget_ratio[30m]) + 0.01
          unless on (instance, uuid)
          (dvfsd_gpu_info{policy="fixed"} or last_over_time(dvfsd_gpu_power_cap_watts[30m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is slowed past its budget of run time. `dvfsd hold` ends that."

      - alert: DvfsdFleetRunTimeBudgetExceeded
        expr: fleet:dvfsd_gpu_run_time_slowdown:ratio_rate5m > fleet:dvfsd_gpu_run_time_budget:ratio_rate5m + 0.01
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: >-
            The work with a budget of run time takes {{ $value | humanizePercentage }} more run time, past its budget.
            Take the roll-out back a step.

      # The loss is over 1% of the tuned work's energy. Where tuned work takes under a tenth of the GPU's
      # energy, that would be noise, so the loss is held against the baseline of all of its work.
      - alert: DvfsdNegativeSaving
        expr: |
          rate(dvfsd_gpu_energy_joules_total[30m]) - rate(dvfsd_gpu_baseline_energy_joules_total[30m])
          > 0.01 * (
            rate(dvfsd_gpu_tuned_energy_joules_total[30m]) > 0.1 * rate(dvfsd_gpu_energy_joules_total[30m])
            or rate(dvfsd_gpu_baseline_energy_joules_total[30m])
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Caps cost energy on GPU {{ $labels.gpu }} of {{ $labels.instance }}. Run `dvfsd calibrate`."

      - alert: DvfsdLatencyTargetMissed
        expr: dvfsd_server_latency_seconds > dvfsd_server_latency_target_seconds
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The server {{ $labels.server }} on {{ $labels.instance }} misses its target for {{ $labels.latency }},
            at {{ $value | humanizeDuration }}. `dvfsd status` says whether it has full speed.

      - alert: DvfsdPercentileTargetMissed
        expr: dvfsd_server_late_ratio > dvfsd_server_late_target_ratio
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The server {{ $labels.server }} on {{ $labels.instance }} misses its p{{ $labels.percentile }} target for
            {{ $labels.latency }}, with {{ $value | humanizePercentage }} late. `dvfsd status` says whether it has full speed.

      - alert: DvfsdServerUnread
        expr: dvfsd_server_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The server {{ $labels.server }} on {{ $labels.instance }} cannot be measured, so it gets full speed. Run `dvfsd doctor`."

      - alert: DvfsdThermalThrottling
        expr: avg_over_time(dvfsd_gpu_throttled{reason="thermal"}[10m]) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Heat slows GPU {{ $labels.gpu }} of {{ $labels.instance }}. Check its cooling."

      # Siblings are three or more cards of one model, in one node, on one class of work. Healthy cards
      # differ by up to about a quarter.
      - alert: DvfsdPowerOutlier
        expr: |
          gpu:dvfsd_working_watts:ratio_rate30m
          > on (instance, name, class) group_left ()
          (
            1.4 * quantile by (instance, name, class) (0.5, gpu:dvfsd_working_watts:ratio_rate30m)
            and count by (instance, name, class) (gpu:dvfsd_working_watts:ratio_rate30m) >= 3
          )
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} draws far more than its siblings. Run `dvfsd bench`."

      # The second part catches a fault before the first scrape, which shows as no increase.
      - alert: DvfsdPolicyFailed
        expr: |
          increase(dvfsd_policy_errors_total[1h]) > 0
          or (dvfsd_policy_errors_total > 0 unless last_over_time(dvfsd_policy_errors_total[1h] offset 1h))
        labels: {severity: warning}
        annotations:
          summary: "The policy failed on {{ $labels.instance }}, so a job runs with no cap. Report the error in `journalctl -u dvfsd`."

      - alert: DvfsdHistoryNotKept
        expr: dvfsd_history_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "dvfsd on {{ $labels.instance }} cannot write its history. See `dvfsd status`."

      - alert: DvfsdConfigRefused
        expr: dvfsd_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "dvfsd on {{ $labels.instance }} kept its old configuration. Run `dvfsd check-config`."
