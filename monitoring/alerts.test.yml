# Cases for `promtool test rules`. Each holds series that must fire and near misses that must not.
rule_files: [rules.yml, alerts.yml]
evaluation_interval: 1m

tests:
  - name: a daemon that stays down, not one that restarts
    interval: 1m
    input_series:
      - series: up{job="dvfsd", instance="a"}
        values: 0x10
      - series: up{job="dvfsd", instance="b"}
        values: 1x7 0x2
    alert_rule_test:
      - eval_time: 4m
        alertname: DvfsdDown
        exp_alerts: []
      - eval_time: 10m
        alertname: DvfsdDown
        exp_alerts:
          - exp_labels: {job: "dvfsd", instance: "a", severity: "warning"}
            exp_annotations:
              summary: "dvfsd on a does not answer. See `systemctl status dvfsd`."

  - name: a lost GPU and a lost driver, not a detached node
    interval: 1m
    input_series:
      - series: dvfsd_gpu_up{instance="a", gpu="0", uuid="a0"}
        values: 0x15
      - series: dvfsd_gpu_up{instance="a", gpu="1", uuid="a1"}
        values: 1x15
      - series: dvfsd_driver_up{instance="a"}
        values: 1x15
      - series: dvfsd_gpu_up{instance="b", gpu="0", uuid="b0"}
        values: 0x15
      - series: dvfsd_driver_up{instance="b"}
        values: 0x15
      - series: dvfsd_detached{instance="b"}
        values: 1x15
      - series: dvfsd_driver_up{instance="c"}
        values: 0x15
      - series: dvfsd_detached{instance="c"}
        values: 0x15
    alert_rule_test:
      - eval_time: 15m
        alertname: DvfsdGpuDown
        exp_alerts:
          - exp_labels: {instance: "a", gpu: "0", uuid: "a0", severity: "critical"}
            exp_annotations:
              summary: "GPU 0 of a is hung or lost. See `dvfsd status`."
      - eval_time: 15m
        alertname: DvfsdNoDriver
        exp_alerts:
          - exp_labels: {instance: "c", severity: "warning"}
            exp_annotations:
              summary: "dvfsd on c cannot open the NVIDIA driver. Run `dvfsd doctor`."

  - name: a restore that keeps failing, not one whose retry works
    interval: 1m
    input_series:
      - series: dvfsd_pending_restores{instance="a"}
        values: 1x5
      - series: dvfsd_pending_restores{instance="b"}
        values: 0x3 1 0
    alert_rule_test:
      - eval_time: 4m
        alertname: DvfsdRestoreFailed
        exp_alerts:
          - exp_labels: {instance: "a", severity: "critical"}
            exp_annotations:
              summary: "A GPU of a may be left capped. See `journalctl -u dvfsd`."

  - name: 11% on a 5% budget, not 5.3%, the fixed policy, a power budget or a wider budget
    interval: 1m
    input_series:
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+60x60
      - series: dvfsd_gpu_delay_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+6x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="a", gpu="0", uuid="a0"}
        values: 0.05x60
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", gpu="1", uuid="a1"}
        values: 0+60x60
      - series: dvfsd_gpu_delay_seconds_total{instance="a", gpu="1", uuid="a1"}
        values: 0+3x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="a", gpu="1", uuid="a1"}
        values: 0.05x60
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", gpu="2", uuid="a2"}
        values: 0+60x60
      - series: dvfsd_gpu_delay_seconds_total{instance="a", gpu="2", uuid="a2"}
        values: 0+6x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="a", gpu="2", uuid="a2"}
        values: 0.05x60
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", gpu="3", uuid="a3"}
        values: 0+60x60
      - series: dvfsd_gpu_delay_seconds_total{instance="a", gpu="3", uuid="a3"}
        values: 0+6x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="a", gpu="3", uuid="a3"}
        values: 0.05x60
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", gpu="4", uuid="a4"}
        values: 0+60x60
      - series: dvfsd_gpu_delay_seconds_total{instance="a", gpu="4", uuid="a4"}
        values: 0+6x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="a", gpu="4", uuid="a4"}
        values: 0.2x60
      - series: dvfsd_gpu_info{instance="a", gpu="2", uuid="a2", policy="fixed"}
        values: 1x60
      - series: dvfsd_gpu_power_cap_watts{instance="a", gpu="3", uuid="a3"}
        values: 200x60
    alert_rule_test:
      - eval_time: 60m
        alertname: DvfsdBudgetExceeded
        exp_alerts:
          - exp_labels: {instance: "a", gpu: "0", uuid: "a0", severity: "warning"}
            exp_annotations:
              summary: "GPU 0 of a is slowed past its budget of busy time. `dvfsd hold` ends that."

  - name: a budget of run time is judged in run time, however much busy time is added
    interval: 1m
    input_series:
      - series: dvfsd_node_info{instance="a", simulated="false"}
        values: 1x60
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+30x60
      - series: dvfsd_gpu_delay_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+10x60
      - series: dvfsd_gpu_tuned_run_time_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+60x60
      - series: dvfsd_gpu_run_time_delay_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+10x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="a", gpu="0", uuid="a0"}
        values: 0.05x60
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", gpu="1", uuid="a1"}
        values: 0+30x60
      - series: dvfsd_gpu_delay_seconds_total{instance="a", gpu="1", uuid="a1"}
        values: 0+10x60
      - series: dvfsd_gpu_tuned_run_time_seconds_total{instance="a", gpu="1", uuid="a1"}
        values: 0+60x60
      - series: dvfsd_gpu_run_time_delay_seconds_total{instance="a", gpu="1", uuid="a1"}
        values: 0+2x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="a", gpu="1", uuid="a1"}
        values: 0.05x60
    alert_rule_test:
      - eval_time: 60m
        alertname: DvfsdBudgetExceeded
        exp_alerts: []
      - eval_time: 60m
        alertname: DvfsdFleetBudgetExceeded
        exp_alerts: []
      - eval_time: 60m
        alertname: DvfsdRunTimeBudgetExceeded
        exp_alerts:
          - exp_labels: {instance: "a", gpu: "0", uuid: "a0", severity: "warning"}
            exp_annotations:
              summary: "GPU 0 of a is slowed past its budget of run time. `dvfsd hold` ends that."
      - eval_time: 60m
        alertname: DvfsdFleetRunTimeBudgetExceeded
        exp_alerts:
          - exp_labels: {simulated: "false", severity: "critical"}
            exp_annotations:
              summary: >-
                The work with a budget of run time takes 11.11% more run time, past its budget.
                Take the roll-out back a step.

  - name: a cap that costs energy, not one that breaks even or saves
    interval: 1m
    input_series:
      - series: dvfsd_gpu_energy_joules_total{instance="a", gpu="0", uuid="a0"}
        values: 0+10000x60
      - series: dvfsd_gpu_baseline_energy_joules_total{instance="a", gpu="0", uuid="a0"}
        values: 0+9500x60
      - series: dvfsd_gpu_energy_joules_total{instance="a", gpu="1", uuid="a1"}
        values: 0+10000x60
      - series: dvfsd_gpu_baseline_energy_joules_total{instance="a", gpu="1", uuid="a1"}
        values: 0+10000x60
      - series: dvfsd_gpu_energy_joules_total{instance="a", gpu="2", uuid="a2"}
        values: 0+10000x60
      - series: dvfsd_gpu_baseline_energy_joules_total{instance="a", gpu="2", uuid="a2"}
        values: 0+12000x60
    alert_rule_test:
      - eval_time: 60m
        alertname: DvfsdNegativeSaving
        exp_alerts:
          - exp_labels: {instance: "a", gpu: "0", uuid: "a0", severity: "warning"}
            exp_annotations:
              summary: "Caps cost energy on GPU 0 of a. Run `dvfsd calibrate`."

  - name: lasting heat, not a moment of it or the power limit
    interval: 1m
    input_series:
      - series: dvfsd_gpu_throttled{instance="a", gpu="0", uuid="a0", reason="thermal"}
        values: 1x30
      - series: dvfsd_gpu_throttled{instance="a", gpu="1", uuid="a1", reason="thermal"}
        values: 0x25 1 0x3
      - series: dvfsd_gpu_throttled{instance="a", gpu="2", uuid="a2", reason="power"}
        values: 1x30
    alert_rule_test:
      - eval_time: 30m
        alertname: DvfsdThermalThrottling
        exp_alerts:
          - exp_labels: {instance: "a", gpu: "0", uuid: "a0", reason: "thermal", severity: "warning"}
            exp_annotations:
              summary: "Heat slows GPU 0 of a. Check its cooling."

  - name: a card far above its siblings, not one 23% above, on other work or of another model
    interval: 1m
    input_series:
      - series: dvfsd_gpu_info{instance="a", gpu="0", uuid="a0", name="V100"}
        values: 1x60
      - series: dvfsd_gpu_class_seconds_total{instance="a", gpu="0", uuid="a0", class="memory"}
        values: 0+60x60
      - series: dvfsd_gpu_class_energy_joules_total{instance="a", gpu="0", uuid="a0", class="memory"}
        values: 0+19800x60
      - series: dvfsd_gpu_info{instance="a", gpu="1", uuid="a1", name="V100"}
        values: 1x60
      - series: dvfsd_gpu_class_seconds_total{instance="a", gpu="1", uuid="a1", class="memory"}
        values: 0+60x60
      - series: dvfsd_gpu_class_energy_joules_total{instance="a", gpu="1", uuid="a1", class="memory"}
        values: 0+12000x60
      - series: dvfsd_gpu_info{instance="a", gpu="2", uuid="a2", name="V100"}
        values: 1x60
      - series: dvfsd_gpu_class_seconds_total{instance="a", gpu="2", uuid="a2", class="memory"}
        values: 0+60x60
      - series: dvfsd_gpu_class_energy_joules_total{instance="a", gpu="2", uuid="a2", class="memory"}
        values: 0+12000x60
      - series: dvfsd_gpu_info{instance="a", gpu="3", uuid="a3", name="V100"}
        values: 1x60
      - series: dvfsd_gpu_class_seconds_total{instance="a", gpu="3", uuid="a3", class="memory"}
        values: 0+60x60
      - series: dvfsd_gpu_class_energy_joules_total{instance="a", gpu="3", uuid="a3", class="memory"}
        values: 0+14760x60
      - series: dvfsd_gpu_info{instance="a", gpu="4", uuid="a4", name="V100"}
        values: 1x60
      - series: dvfsd_gpu_class_seconds_total{instance="a", gpu="4", uuid="a4", class="compute"}
        values: 0+60x60
      - series: dvfsd_gpu_class_energy_joules_total{instance="a", gpu="4", uuid="a4", class="compute"}
        values: 0+24000x60
      - series: dvfsd_gpu_info{instance="a", gpu="5", uuid="a5", name="H100"}
        values: 1x60
      - series: dvfsd_gpu_class_seconds_total{instance="a", gpu="5", uuid="a5", class="memory"}
        values: 0+60x60
      - series: dvfsd_gpu_class_energy_joules_total{instance="a", gpu="5", uuid="a5", class="memory"}
        values: 0+36000x60
    alert_rule_test:
      - eval_time: 60m
        alertname: DvfsdPowerOutlier
        exp_alerts:
          - exp_labels: {instance: "a", gpu: "0", uuid: "a0", name: "V100", class: "memory", severity: "info"}
            exp_annotations:
              summary: "GPU 0 of a draws far more than its siblings. Run `dvfsd bench`."

  - name: history and configuration
    interval: 1m
    input_series:
      - series: dvfsd_history_up{instance="a"}
        values: 0x20
      - series: dvfsd_history_up{instance="b"}
        values: 1x20
      - series: dvfsd_config_valid{instance="a"}
        values: 1x20
      - series: dvfsd_config_valid{instance="b"}
        values: 0x20
    alert_rule_test:
      - eval_time: 20m
        alertname: DvfsdHistoryNotKept
        exp_alerts:
          - exp_labels: {instance: "a", severity: "warning"}
            exp_annotations:
              summary: "dvfsd on a cannot write its history. See `dvfsd status`."
      - eval_time: 20m
        alertname: DvfsdConfigRefused
        exp_alerts:
          - exp_labels: {instance: "b", severity: "warning"}
            exp_annotations:
              summary: "dvfsd on b kept its old configuration. Run `dvfsd check-config`."

  - name: a new fault in the policy, even before the first scrape, not an old one or a restart
    interval: 1m
    input_series:
      - series: dvfsd_policy_errors_total{instance="a"}
        values: 0x80 1x9
      - series: dvfsd_policy_errors_total{instance="b"}
        values: _x80 1x10
      - series: dvfsd_policy_errors_total{instance="c"}
        values: 0x5 1x84
      - series: dvfsd_policy_errors_total{instance="d"}
        values: 2x80 0x9
    alert_rule_test:
      - eval_time: 90m
        alertname: DvfsdPolicyFailed
        exp_alerts:
          - exp_labels: {instance: "a", severity: "warning"}
            exp_annotations:
              summary: "The policy failed on a, so a job runs with no cap. Report the error in `journalctl -u dvfsd`."
          - exp_labels: {instance: "b", severity: "warning"}
            exp_annotations:
              summary: "The policy failed on b, so a job runs with no cap. Report the error in `journalctl -u dvfsd`."

  - name: the fleet's saving, across a restart, with a simulated node kept apart
    interval: 1m
    input_series:
      - series: dvfsd_node_info{instance="a", simulated="false"}
        values: 1x10
      - series: dvfsd_gpu_energy_joules_total{instance="a", gpu="0", uuid="a0"}
        values: 0+6000x10
      - series: dvfsd_gpu_baseline_energy_joules_total{instance="a", gpu="0", uuid="a0"}
        values: 0+7500x10
      - series: dvfsd_node_info{instance="b", simulated="false"}
        values: 1x10
      - series: dvfsd_gpu_energy_joules_total{instance="b", gpu="0", uuid="b0"}
        values: 0+6000x7 6000+6000x2
      - series: dvfsd_gpu_baseline_energy_joules_total{instance="b", gpu="0", uuid="b0"}
        values: 0+7500x7 7500+7500x2
      - series: dvfsd_node_info{instance="c", simulated="true"}
        values: 1x10
      - series: dvfsd_gpu_energy_joules_total{instance="c", gpu="0", uuid="c0"}
        values: 0+6000x10
      - series: dvfsd_gpu_baseline_energy_joules_total{instance="c", gpu="0", uuid="c0"}
        values: 0+12000x10
    promql_expr_test:
      - eval_time: 10m
        expr: round(fleet:dvfsd_gpu_saved_joules:rate5m)
        exp_samples:
          - {labels: '{simulated="false"}', value: 50}
          - {labels: '{simulated="true"}', value: 100}

  - name: the ranges of a saving and of a slowdown in each measure
    interval: 1m
    input_series:
      - series: dvfsd_node_info{instance="a", simulated="false"}
        values: 1x10
      - series: dvfsd_gpu_energy_joules_total{instance="a", uuid="a0"}
        values: 0+9000x10
      - series: dvfsd_gpu_tuned_energy_joules_total{instance="a", uuid="a0"}
        values: 0+9000x10
      - series: dvfsd_gpu_baseline_energy_joules_total{instance="a", uuid="a0"}
        values: 0+10000x10
      - series: dvfsd_gpu_saving_doubt_joules_total{instance="a", uuid="a0", side="below"}
        values: 0+625x10
      - series: dvfsd_gpu_saving_doubt_joules_total{instance="a", uuid="a0", side="above"}
        values: 0+2000x10
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", uuid="a0"}
        values: 0+60x10
      - series: dvfsd_gpu_delay_seconds_total{instance="a", uuid="a0"}
        values: 0+5x10
      - series: dvfsd_gpu_delay_doubt_seconds_total{instance="a", uuid="a0", slowdown_of="busy_time", side="above"}
        values: 0+5x10
      - series: dvfsd_gpu_tuned_run_time_seconds_total{instance="a", uuid="a0"}
        values: 0+55x10
      - series: dvfsd_gpu_run_time_delay_seconds_total{instance="a", uuid="a0"}
        values: 0+8x10
      - series: dvfsd_gpu_delay_doubt_seconds_total{instance="a", uuid="a0", slowdown_of="run_time", side="below"}
        values: 0+3x10
    promql_expr_test:
      - eval_time: 10m
        expr: round(100 * fleet:dvfsd_gpu_tuned_saved_range:ratio_rate5m)
        exp_samples:
          - {labels: '{simulated="false", side="below"}', value: 4}
          - {labels: '{simulated="false", side="above"}', value: 25}
      - eval_time: 10m
        expr: round(100 * fleet:dvfsd_gpu_tuned_slowdown_range:ratio_rate5m)
        exp_samples:
          - {labels: '{simulated="false", slowdown_of="busy_time", side="above"}', value: 20}
          - {labels: '{simulated="false", slowdown_of="run_time", side="below"}', value: 10}

  - name: an overrun in a pilot that is a hundredth of the fleet
    interval: 1m
    input_series:
      - series: dvfsd_node_info{instance="a", simulated="false"}
        values: 1x60
      - series: dvfsd_gpu_energy_joules_total{instance="a", gpu="0", uuid="a0"}
        values: 0+9000x60
      - series: dvfsd_gpu_baseline_energy_joules_total{instance="a", gpu="0", uuid="a0"}
        values: 0+10000x60
      - series: dvfsd_gpu_tuned_energy_joules_total{instance="a", gpu="0", uuid="a0"}
        values: 0+9000x60
      - series: dvfsd_gpu_busy_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+60x60
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+60x60
      - series: dvfsd_gpu_delay_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+10x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="a", gpu="0", uuid="a0"}
        values: 0.05x60
      - series: dvfsd_node_info{instance="b", simulated="false"}
        values: 1x60
      - series: dvfsd_gpu_energy_joules_total{instance="b", gpu="0", uuid="b0"}
        values: 0+891000x60
      - series: dvfsd_gpu_baseline_energy_joules_total{instance="b", gpu="0", uuid="b0"}
        values: 0+891000x60
      - series: dvfsd_gpu_tuned_energy_joules_total{instance="b", gpu="0", uuid="b0"}
        values: 0x60
      - series: dvfsd_gpu_busy_seconds_total{instance="b", gpu="0", uuid="b0"}
        values: 0+5940x60
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="b", gpu="0", uuid="b0"}
        values: 0x60
      - series: dvfsd_gpu_delay_seconds_total{instance="b", gpu="0", uuid="b0"}
        values: 0x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="b", gpu="0", uuid="b0"}
        values: 0.25x60
    alert_rule_test:
      - eval_time: 60m
        alertname: DvfsdFleetBudgetExceeded
        exp_alerts:
          - exp_labels: {simulated: "false", severity: "critical"}
            exp_annotations:
              summary: >-
                The tuned work takes 20% more busy time, past its budget. It saves 10% and takes 1% of the fleet's energy.
                Take the roll-out back a step.

  - name: no overrun of the fleet where the policy is fixed
    interval: 1m
    input_series:
      - series: dvfsd_node_info{instance="a", simulated="false"}
        values: 1x60
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+60x60
      - series: dvfsd_gpu_delay_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+10x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="a", gpu="0", uuid="a0"}
        values: 0.05x60
      - series: dvfsd_gpu_info{instance="a", gpu="0", uuid="a0", policy="fixed"}
        values: 1x60
    alert_rule_test:
      - eval_time: 60m
        alertname: DvfsdFleetBudgetExceeded
        exp_alerts: []
    promql_expr_test:
      - eval_time: 60m
        expr: round(100 * fleet:dvfsd_gpu_tuned_slowdown:ratio_rate5m)
        exp_samples:
          - {labels: '{simulated="false"}', value: 20}

  - name: an overrun and a loss on a GPU whose work is mostly untuned
    interval: 1m
    input_series:
      - series: dvfsd_gpu_energy_joules_total{instance="a", gpu="0", uuid="a0"}
        values: 0+10000x60
      - series: dvfsd_gpu_baseline_energy_joules_total{instance="a", gpu="0", uuid="a0"}
        values: 0+9940x60
      - series: dvfsd_gpu_tuned_energy_joules_total{instance="a", gpu="0", uuid="a0"}
        values: 0+2000x60
      - series: dvfsd_gpu_busy_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+60x60
      - series: dvfsd_gpu_tuned_busy_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+12x60
      - series: dvfsd_gpu_delay_seconds_total{instance="a", gpu="0", uuid="a0"}
        values: 0+2x60
      - series: dvfsd_gpu_slowdown_budget_ratio{instance="a", gpu="0", uuid="a0"}
        values: 0.05x60
    alert_rule_test:
      - eval_time: 60m
        alertname: DvfsdBudgetExceeded
        exp_alerts:
          - exp_labels: {instance: "a", gpu: "0", uuid: "a0", severity: "warning"}
            exp_annotations:
              summary: "GPU 0 of a is slowed past its budget of busy time. `dvfsd hold` ends that."
      - eval_time: 60m
        alertname: DvfsdNegativeSaving
        exp_alerts:
          - exp_labels: {instance: "a", gpu: "0", uuid: "a0", severity: "warning"}
            exp_annotations:
              summary: "Caps cost energy on GPU 0 of a. Run `dvfsd calibrate`."

  - name: one server misses one of its targets, and another cannot be read
    interval: 1m
    input_series:
      - series: dvfsd_server_latency_seconds{instance="a", server="one", latency="time_per_token"}
        values: 0.03x20
      - series: dvfsd_server_latency_target_seconds{instance="a", server="one", latency="time_per_token"}
        values: 0.025x20
      - series: dvfsd_server_latency_seconds{instance="a", server="one", latency="time_to_first_token"}
        values: 0.2x17 0.9x2
      - series: dvfsd_server_latency_target_seconds{instance="a", server="one", latency="time_to_first_token"}
        values: 0.5x20
      - series: dvfsd_server_late_ratio{instance="a", server="one", latency="time_per_token", percentile="99"}
        values: 0.02x20
      - series: dvfsd_server_late_target_ratio{instance="a", server="one", latency="time_per_token", percentile="99"}
        values: 0.01x20
      - series: dvfsd_server_up{instance="a", server="one"}
        values: 1x20
      - series: dvfsd_server_up{instance="a", server="two"}
        values: 0x20
    alert_rule_test:
      - eval_time: 20m
        alertname: DvfsdLatencyTargetMissed
        exp_alerts:
          - exp_labels: {instance: "a", server: "one", latency: "time_per_token", severity: "warning"}
            exp_annotations:
              summary: >-
                The server one on a misses its target for time_per_token, at 30ms.
                `dvfsd status` says whether it has full speed.
      - eval_time: 20m
        alertname: DvfsdPercentileTargetMissed
        exp_alerts:
          - exp_labels: {instance: "a", server: "one", latency: "time_per_token", percentile: "99", severity: "warning"}
            exp_annotations:
              summary: >-
                The server one on a misses its p99 target for time_per_token, with 2% late.
                `dvfsd status` says whether it has full speed.
      - eval_time: 20m
        alertname: DvfsdServerUnread
        exp_alerts:
          - exp_labels: {instance: "a", server: "two", severity: "warning"}
            exp_annotations:
              summary: "The server two on a cannot be measured, so it gets full speed. Run `dvfsd doctor`."
