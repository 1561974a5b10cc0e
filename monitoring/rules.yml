# Sums by node and for the fleet. Each keeps the label `simulated`, so that a simulated node is never
# added to real ones: select simulated="false". A rate of joules is in watts.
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

      # Watts that control is predicted to save on the GPUs that only observe.
      - record: instance:dvfsd_gpu_predicted_saving_joules:rate5m
        expr: |
          sum by (instance, bound) (rate(dvfsd_gpu_predicted_saving_joules_total[5m]))
          * on (instance) group_left (simulated) instance:dvfsd_node:info
      - record: fleet:dvfsd_gpu_predicted_saving_joules:rate5m
        expr: sum without (instance) (instance:dvfsd_gpu_predicted_saving_joules:rate5m)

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
      - record: fleet:dvfsd_gpus:count
        expr: count by (simulated, mode) (dvfsd_gpu_info and on (instance, uuid) dvfsd_gpu_up == 1)

      # A card's mean power in the class that took most of its time, to set beside its siblings'.
      - record: gpu:dvfsd_working_watts:ratio_rate30m
        expr: |
          rate(dvfsd_gpu_class_energy_joules_total{class=~"compute|memory"}[30m])
          / (rate(dvfsd_gpu_class_seconds_total{class=~"compute|memory"}[30m]) > 0.5)
          * on (instance, uuid) group_left (name, simulated)
          max by (instance, uuid, name, simulated) (dvfsd_gpu_info)
