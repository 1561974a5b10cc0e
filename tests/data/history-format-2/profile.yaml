# Tesla V100-SXM3-32GB: simulated, and fitted by dvfsd 0.1.0 from tesla-v100-sxm3-32gb-77faa46f.csv.
#
# A class that is absent here takes its numbers from the shipped profile.
format: 1
match:
  - {uuid: GPU-77faa46f-80ee-6b08-3fbb-abe6a2e64775}

# For the fixed policy.
fixed_clocks_mhz:
  compute: 1463  # Simulated: 3% less energy in 5% more time.
  memory: 1012  # Simulated: 22% less energy in 5% more time.
  communication: 877  # Simulated: 39% less energy in 4% more time.
  idle: 877  # Simulated: 45% less energy in 0% more time.

# The adaptive policy's floors.
min_clocks_mhz:
  compute: 877  # Simulated: 26% less energy in 73% more time.
  memory: 877  # Simulated: 24% less energy in 12% more time.
  communication: 877  # Simulated: 39% less energy in 4% more time.
  idle: 877  # Simulated: 45% less energy in 0% more time.
  unknown: 877  # Simulated: 26% less energy in 73% more time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Simulated: the mean of 4 workloads.
  compute:
    660: {power: 0.351, time: 2.299}
    877: {power: 0.426, time: 1.731}
    1095: {power: 0.548, time: 1.388}
    1312: {power: 0.755, time: 1.161}
    1530: {power: 1.000, time: 1.000}
  # Simulated: one workload.
  memory:
    660: {power: 0.561, time: 1.484}
    877: {power: 0.681, time: 1.122}
    1095: {power: 0.780, time: 1.005}
    1312: {power: 0.887, time: 1.000}
    1530: {power: 1.000, time: 1.000}
  # Simulated: the mean of 2 workloads.
  communication:
    660: {power: 0.555, time: 1.181}
    877: {power: 0.586, time: 1.043}
    1095: {power: 0.663, time: 1.005}
    1312: {power: 0.825, time: 1.000}
    1530: {power: 1.000, time: 1.000}
  # Simulated: one workload.
  idle:
    660: {power: 0.545, time: 1.000}
    877: {power: 0.545, time: 1.000}
    1095: {power: 0.620, time: 1.000}
    1312: {power: 0.802, time: 1.000}
    1530: {power: 1.000, time: 1.000}
  # Simulated: the mean of 4 workloads.
  unknown:
    660: {power: 0.351, time: 2.299}
    877: {power: 0.426, time: 1.731}
    1095: {power: 0.548, time: 1.388}
    1312: {power: 0.755, time: 1.161}
    1530: {power: 1.000, time: 1.000}
