# Tesla V100-SXM3-32GB: simulated, and fitted by dvfsd 0.1.0 from v100.csv.
#
# A class that is absent here takes its numbers from the shipped profile.
format: 1
match:
  - {uuid: GPU-77faa46f-80ee-6b08-3fbb-abe6a2e64775}

# For the fixed policy.
fixed_clocks_mhz:
  compute: 1460  # Simulated: 3% less energy in 5% more time.
  memory: 1005  # Simulated: 25% less energy in 2% more time.
  communication: 1005  # Simulated: 40% less energy in 1% more time.
  idle: 1005  # Simulated: 45% less energy in 0% more time.

# The adaptive policy's floor: each class's least-energy clock.
min_clocks_mhz:
  compute: 1005  # Simulated: 29% less energy in 51% more time.
  memory: 1005  # Simulated: 25% less energy in 2% more time.
  communication: 1005  # Simulated: 40% less energy in 1% more time.
  idle: 1005  # Simulated: 45% less energy in 0% more time.
  unknown: 1005  # Simulated: 29% less energy in 51% more time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Simulated: the mean of 4 workloads.
  compute:
    660: {power: 0.351, time: 2.299}
    832: {power: 0.411, time: 1.825}
    1005: {power: 0.473, time: 1.511}
    1185: {power: 0.629, time: 1.284}
    1357: {power: 0.802, time: 1.123}
    1530: {power: 1.000, time: 1.000}
  # Simulated: one workload.
  memory:
    660: {power: 0.561, time: 1.484}
    832: {power: 0.657, time: 1.179}
    1005: {power: 0.730, time: 1.024}
    1185: {power: 0.825, time: 1.001}
    1357: {power: 0.910, time: 1.000}
    1530: {power: 1.000, time: 1.000}
  # Simulated: the mean of 2 workloads.
  communication:
    660: {power: 0.555, time: 1.181}
    832: {power: 0.581, time: 1.062}
    1005: {power: 0.598, time: 1.012}
    1185: {power: 0.729, time: 1.002}
    1357: {power: 0.860, time: 1.000}
    1530: {power: 1.000, time: 1.000}
  # Simulated: one workload.
  idle:
    660: {power: 0.545, time: 1.000}
    832: {power: 0.545, time: 1.000}
    1005: {power: 0.549, time: 1.000}
    1185: {power: 0.694, time: 1.000}
    1357: {power: 0.842, time: 1.000}
    1530: {power: 1.000, time: 1.000}
  # Simulated: the mean of 4 workloads.
  unknown:
    660: {power: 0.351, time: 2.299}
    832: {power: 0.411, time: 1.825}
    1005: {power: 0.473, time: 1.511}
    1185: {power: 0.629, time: 1.284}
    1357: {power: 0.802, time: 1.123}
    1530: {power: 1.000, time: 1.000}
