# Sums by node and for the fleet. Each keeps the label `simulated`, so that a simulated node is never
# added to real ones: select simulated="false". A rate of joules is in watts. These series have a gap
# wherever Prometheus was down, so take totals over a period from the counters, with increase().
groups:
  - name: dvfsd-sums
    rules:
      - record: instance:dvfsd_node:info
        expr: max by (instance, simulated) (dvfsd_node_info)

      # Watts used.
      - record: instance:dvfsd_gpu_energy_joules:rate5m
        expr: |
          sum by (instance) (rate(dvfsd_gpu_energy_joules_total[5m]))
          * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: fleet:dvfsd_gpu_energy_joules:rate5m
        expr: sum without (instance) (instance:dvfsd_gpu_energy_joules:rate5m)

      # Watts that the same work would have taken with no cap; estimated.
      - record: instance:dvfsd_gpu_baseline_energy_joules:rate5m
        expr: |
          sum by (instance) (rate(dvfsd_gpu_baseline_energy_joules_total[5m]))
          * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: fleet:dvfsd_gpu_baseline_energy_joules:rate5m
        expr: sum without (instance) (instance:dvfsd_gpu_baseline_energy_joules:rate5m)

      # GPUs' worth of busy time, and the estimated part of it that caps added.
      - record: instance:dvfsd_gpu_busy_seconds:rate5m
        expr: |
          sum by (instance) (rate(dvfsd_gpu_busy_seconds_total[5m]))
          * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: fleet:dvfsd_gpu_busy_seconds:rate5m
        expr: sum without (instance) (instance:dvfsd_gpu_busy_seconds:rate5m)

      - record: instance:dvfsd_gpu_delay_seconds:rate5m
        expr: |
          sum by (instance) (rate(dvfsd_gpu_delay_seconds_total[5m]))
          * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: fleet:dvfsd_gpu_delay_seconds:rate5m
        expr: sum without (instance) (instance:dvfsd_gpu_delay_seconds:rate5m)

      # Watts used by each class of work.
      - record: instance:dvfsd_gpu_class_energy_joules:rate5m
        expr: |
          sum by (instance, class) (rate(dvfsd_gpu_class_energy_joules_total[5m]))
          * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: fleet:dvfsd_gpu_class_energy_joules:rate5m
        expr: sum without (instance) (instance:dvfsd_gpu_class_energy_joules:rate5m)

      # Watts that tuning is predicted to save on work that is only observed: the range, and the central figure.
      - record: instance:dvfsd_gpu_predicted_saving_joules:rate5m
        expr: |
          sum by (instance, bound) (rate(dvfsd_gpu_predicted_saving_joules_total[5m]))
          * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: fleet:dvfsd_gpu_predicted_saving_joules:rate5m
        expr: sum without (instance) (instance:dvfsd_gpu_predicted_saving_joules:rate5m)
      - record: instance:dvfsd_gpu_predicted_likely_saving_joules:rate5m
        expr: |
          sum by (instance) (rate(dvfsd_gpu_predicted_likely_saving_joules_total[5m]))
          * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: fleet:dvfsd_gpu_predicted_likely_saving_joules:rate5m
        expr: sum without (instance) (instance:dvfsd_gpu_predicted_likely_saving_joules:rate5m)

      # The saving and the slowdown over all work, tuned or not. A slowdown is of busy time, whatever the
      # budget's measure, unless its name says run_time.
      - record: instance:dvfsd_gpu_saved_joules:rate5m
        expr: instance:dvfsd_gpu_baseline_energy_joules:rate5m - instance:dvfsd_gpu_energy_joules:rate5m
      - record: instance:dvfsd_gpu_slowdown:ratio_rate5m
        expr: |
          instance:dvfsd_gpu_delay_seconds:rate5m
          / (instance:dvfsd_gpu_busy_seconds:rate5m - instance:dvfsd_gpu_delay_seconds:rate5m > 0)

      - record: fleet:dvfsd_gpu_saved_joules:rate5m
        expr: fleet:dvfsd_gpu_baseline_energy_joules:rate5m - fleet:dvfsd_gpu_energy_joules:rate5m
      - record: fleet:dvfsd_gpu_slowdown:ratio_rate5m
        expr: |
          fleet:dvfsd_gpu_delay_seconds:rate5m
          / (fleet:dvfsd_gpu_busy_seconds:rate5m - fleet:dvfsd_gpu_delay_seconds:rate5m > 0)

      - record: fleet:dvfsd_gpu_saved:ratio_rate5m
        expr: fleet:dvfsd_gpu_saved_joules:rate5m / (fleet:dvfsd_gpu_baseline_energy_joules:rate5m > 0)

      # Watts saved, less what the host drew during the delay, on the GPUs that have host_watts_per_gpu.
      - record: instance:dvfsd_gpu_net_saved_joules:rate5m
        expr: |
          sum by (instance) (
            rate(dvfsd_gpu_baseline_energy_joules_total[5m]) - rate(dvfsd_gpu_energy_joules_total[5m])
            - rate(dvfsd_gpu_host_delay_joules_total[5m])
          ) * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: fleet:dvfsd_gpu_net_saved_joules:rate5m
        expr: sum without (instance) (instance:dvfsd_gpu_net_saved_joules:rate5m)

      # The tuned work: its watts, its share of all watts, and the GPUs' worth of time that it needs uncapped.
      - record: instance:dvfsd_gpu_tuned_energy_joules:rate5m
        expr: |
          sum by (instance) (rate(dvfsd_gpu_tuned_energy_joules_total[5m]))
          * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: fleet:dvfsd_gpu_tuned_energy_joules:rate5m
        expr: sum without (instance) (instance:dvfsd_gpu_tuned_energy_joules:rate5m)
      - record: instance:dvfsd_gpu_tuned:ratio_rate5m
        expr: instance:dvfsd_gpu_tuned_energy_joules:rate5m / (instance:dvfsd_gpu_energy_joules:rate5m > 0)
      - record: fleet:dvfsd_gpu_tuned:ratio_rate5m
        expr: fleet:dvfsd_gpu_tuned_energy_joules:rate5m / (fleet:dvfsd_gpu_energy_joules:rate5m > 0)
      - record: instance:dvfsd_gpu_tuned_uncapped_seconds:rate5m
        expr: |
          sum by (instance) (
            rate(dvfsd_gpu_tuned_busy_seconds_total[5m]) - rate(dvfsd_gpu_delay_seconds_total[5m]) > 0
          ) * on (instance) group_left (simulated) instance:dvfsd_node:info

      # The saving and the slowdown of the tuned work alone.
      - record: instance:dvfsd_gpu_tuned_saved:ratio_rate5m
        expr: |
          instance:dvfsd_gpu_saved_joules:rate5m
          / (instance:dvfsd_gpu_saved_joules:rate5m + (instance:dvfsd_gpu_tuned_energy_joules:rate5m > 0))
      - record: fleet:dvfsd_gpu_tuned_saved:ratio_rate5m
        expr: |
          fleet:dvfsd_gpu_saved_joules:rate5m
          / (fleet:dvfsd_gpu_saved_joules:rate5m + (fleet:dvfsd_gpu_tuned_energy_joules:rate5m > 0))
      - record: instance:dvfsd_gpu_tuned_slowdown:ratio_rate5m
        expr: instance:dvfsd_gpu_delay_seconds:rate5m / instance:dvfsd_gpu_tuned_uncapped_seconds:rate5m
      - record: fleet:dvfsd_gpu_tuned_slowdown:ratio_rate5m
        expr: |
          fleet:dvfsd_gpu_delay_seconds:rate5m
          / sum without (instance) (instance:dvfsd_gpu_tuned_uncapped_seconds:rate5m)

      # The busy time that the budgets allow to be added to the tuned work. Where no budget of busy time
      # binds, the delay itself is allowed.
      - record: fleet:dvfsd_gpu_tuned_budget:ratio_rate5m
        expr: |
          sum without (instance) (
            sum by (instance) (
              rate(dvfsd_gpu_delay_seconds_total[5m]) and on (instance, uuid) (
                dvfsd_gpu_info{policy="fixed"} or last_over_time(dvfsd_gpu_power_cap_watts[5m])
                or max_over_time(dvfsd_gpu_slowdown_budget_ratio[5m]) == +Inf
                or rate(dvfsd_gpu_tuned_run_time_seconds_total[5m]) > 0
              )
              or (rate(dvfsd_gpu_tuned_busy_seconds_total[5m]) - rate(dvfsd_gpu_delay_seconds_total[5m]) > 0)
              * max_over_time(dvfsd_gpu_slowdown_budget_ratio[5m])
            ) * on (instance) group_left (simulated) instance:dvfsd_node:info
          ) / sum without (instance) (instance:dvfsd_gpu_tuned_uncapped_seconds:rate5m)

      # The same figures in run time, for the tuned work whose budget is of run time.
      - record: instance:dvfsd_gpu_run_time_delay_seconds:rate5m
        expr: |
          sum by (instance) (rate(dvfsd_gpu_run_time_delay_seconds_total[5m]))
          * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: instance:dvfsd_gpu_uncapped_run_time_seconds:rate5m
        expr: |
          sum by (instance) (
            rate(dvfsd_gpu_tuned_run_time_seconds_total[5m]) - rate(dvfsd_gpu_run_time_delay_seconds_total[5m]) > 0
          ) * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: instance:dvfsd_gpu_run_time_slowdown:ratio_rate5m
        expr: instance:dvfsd_gpu_run_time_delay_seconds:rate5m / instance:dvfsd_gpu_uncapped_run_time_seconds:rate5m
      - record: fleet:dvfsd_gpu_run_time_slowdown:ratio_rate5m
        expr: |
          sum without (instance) (instance:dvfsd_gpu_run_time_delay_seconds:rate5m)
          / sum without (instance) (instance:dvfsd_gpu_uncapped_run_time_seconds:rate5m)
      - record: fleet:dvfsd_gpu_run_time_budget:ratio_rate5m
        expr: |
          sum without (instance) (
            sum by (instance) (
              rate(dvfsd_gpu_run_time_delay_seconds_total[5m]) and on (instance, uuid) (
                dvfsd_gpu_info{policy="fixed"} or last_over_time(dvfsd_gpu_power_cap_watts[5m])
                or max_over_time(dvfsd_gpu_slowdown_budget_ratio[5m]) == +Inf
              )
              or (
                rate(dvfsd_gpu_tuned_run_time_seconds_total[5m]) - rate(dvfsd_gpu_run_time_delay_seconds_total[5m]) > 0
              ) * max_over_time(dvfsd_gpu_slowdown_budget_ratio[5m])
            ) * on (instance) group_left (simulated) instance:dvfsd_node:info
          ) / sum without (instance) (instance:dvfsd_gpu_uncapped_run_time_seconds:rate5m)

      # The two ends of the range in which the counters leave each of the tuned work's figures open. The label
      # `side` tells them apart, and a doubt below a figure is negative. Work with a budget of run time has
      # a range only in that measure.
      - record: fleet:dvfsd_gpu_saving_doubt_joules:rate5m
        expr: |
          sum by (simulated, side) (
            (
              -rate(dvfsd_gpu_saving_doubt_joules_total{side="below"}[5m])
              or rate(dvfsd_gpu_saving_doubt_joules_total[5m])
            ) * on (instance) group_left (simulated) instance:dvfsd_node:info
          )
      - record: fleet:dvfsd_gpu_delay_doubt_seconds:rate5m
        expr: |
          sum by (simulated, side, slowdown_of) (
            (
              -rate(dvfsd_gpu_delay_doubt_seconds_total{side="below"}[5m])
              or rate(dvfsd_gpu_delay_doubt_seconds_total[5m])
            ) * on (instance) group_left (simulated) instance:dvfsd_node:info
          )
      - record: fleet:dvfsd_gpu_tuned_saved_range:ratio_rate5m
        expr: |
          1 - (fleet:dvfsd_gpu_tuned_energy_joules:rate5m > 0) / on (simulated) group_right () (
            fleet:dvfsd_gpu_saving_doubt_joules:rate5m + on (simulated) group_left ()
            (fleet:dvfsd_gpu_saved_joules:rate5m + fleet:dvfsd_gpu_tuned_energy_joules:rate5m)
          )
      - record: fleet:dvfsd_gpu_tuned_slowdown_range:ratio_rate5m
        expr: |
          clamp_min(
            fleet:dvfsd_gpu_delay_doubt_seconds:rate5m{slowdown_of="busy_time"}
            + on (simulated) group_left () fleet:dvfsd_gpu_delay_seconds:rate5m, 0
          ) / (
            sum by (simulated) (instance:dvfsd_gpu_tuned_uncapped_seconds:rate5m)
            - on (simulated) group_right () fleet:dvfsd_gpu_delay_doubt_seconds:rate5m
          ) or clamp_min(
            fleet:dvfsd_gpu_delay_doubt_seconds:rate5m{slowdown_of="run_time"}
            + on (simulated) group_left () sum by (simulated) (instance:dvfsd_gpu_run_time_delay_seconds:rate5m), 0
          ) / (
            sum by (simulated) (instance:dvfsd_gpu_uncapped_run_time_seconds:rate5m)
            - on (simulated) group_right () fleet:dvfsd_gpu_delay_doubt_seconds:rate5m
          )

      - record: fleet:dvfsd_gpus:count
        expr: count by (simulated, mode) (dvfsd_gpu_info and on (instance, uuid) dvfsd_gpu_up == 1)

      # A card's mean power in the class that took most of its time, to set beside its siblings'.
      - record: gpu:dvfsd_working_watts:ratio_rate30m
        expr: |
          rate(dvfsd_gpu_class_energy_joules_total{class=~"compute|memory"}[30m])
          / (rate(dvfsd_gpu_class_seconds_total{class=~"compute|memory"}[30m]) > 0.5)
          * on (instance, uuid) group_left (name, simulated)
          max by (instance, uuid, name, simulated) (dvfsd_gpu_info)
