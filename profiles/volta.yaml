# Volta: V100, Titan V.
#
# Measured by others: V100 by Qiang Wang et al. (github.com/blackjack2015/NV-DVFS-Benchmark); V100 by Wang and
# Chu (github.com/HKBU-HPML: NV-DVFS-Benchmark and GPU-DVFS-Job-Schedule); V100 (300 W) by Yijia Zhang et al.
# (github.com/zyjopensource/GPU-DVFS-Dataset).
#
# Only the last sweep goes above 1380 MHz. No Titan V was measured.
#
# Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling them to
# a card whose top clock lies outside top_clocks_mhz is an assumption too.
#
# profiles/regenerate.py writes this file. To change a number, add a profile of your own.
format: 1
match:
  - {architecture: volta}
top_clocks_mhz: [1380, 1597]
assumed: [communication, idle]

# For the fixed policy.
fixed_clocks_mhz:
  compute: 1433  # Measured: 7% less energy in 5% more time.
  memory: 981  # Measured: 32% less energy in 5% more time.
  communication: 1343  # Assumed: 11% less energy in 5% more time.
  idle: 969  # Assumed: 29% less energy in 0% more time.

# The adaptive policy's floors.
min_clocks_mhz:
  compute: 952  # Measured: 24% less energy in 51% more time.
  memory: 952  # Measured: 32% less energy in 6% more time.
  communication: 952  # Assumed: 15% less energy in 33% more time.
  idle: 969  # Assumed: 29% less energy in 0% more time.
  unknown: 952  # Measured: 25% less energy in 38% more time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Measured: the mean of 29 workloads.
  compute:
    502: {power: 0.338, time: 2.907}
    600: {power: 0.368, time: 2.492}
    705: {power: 0.411, time: 2.079}
    802: {power: 0.446, time: 1.797}
    952: {power: 0.505, time: 1.511}
    1080: {power: 0.580, time: 1.346}
    1207: {power: 0.676, time: 1.218}
    1335: {power: 0.782, time: 1.112}
    1530: {power: 1.000, time: 1.000}
  # Measured: the mean of 30 workloads.
  memory:
    405: {power: 0.385, time: 2.378}
    502: {power: 0.440, time: 2.031}
    705: {power: 0.542, time: 1.386}
    802: {power: 0.588, time: 1.201}
    952: {power: 0.640, time: 1.056}
    1080: {power: 0.687, time: 1.030}
    1207: {power: 0.756, time: 1.018}
    1335: {power: 0.843, time: 1.010}
    1530: {power: 1.000, time: 1.000}
  # Assumed: memory's power, with the time of NCCL's all-reduce at the same share of an A100's top clock, by
  # Evansika959 (github.com/Evansika959/aiconfigurator_overlap_exp).
  communication:
    405: {power: 0.385, time: 2.425}
    502: {power: 0.440, time: 1.954}
    705: {power: 0.542, time: 1.630}
    802: {power: 0.588, time: 1.525}
    952: {power: 0.640, time: 1.326}
    1080: {power: 0.687, time: 1.211}
    1207: {power: 0.756, time: 1.121}
    1335: {power: 0.843, time: 1.052}
    1530: {power: 1.000, time: 1.000}
  # Assumed: the A100's curve, stretched to this top clock.
  idle:
    206: {power: 0.660, time: 1.000}
    294: {power: 0.665, time: 1.000}
    382: {power: 0.668, time: 1.000}
    470: {power: 0.673, time: 1.000}
    558: {power: 0.674, time: 1.000}
    646: {power: 0.679, time: 1.000}
    734: {power: 0.688, time: 1.000}
    822: {power: 0.697, time: 1.000}
    969: {power: 0.713, time: 1.000}
    1057: {power: 0.740, time: 1.000}
    1145: {power: 0.781, time: 1.000}
    1233: {power: 0.834, time: 1.000}
    1380: {power: 1.000, time: 1.000}
  # Measured: the mean of 52 workloads.
  unknown:
    502: {power: 0.357, time: 2.688}
    600: {power: 0.391, time: 2.298}
    705: {power: 0.438, time: 1.904}
    802: {power: 0.480, time: 1.635}
    952: {power: 0.542, time: 1.377}
    1080: {power: 0.615, time: 1.244}
    1207: {power: 0.708, time: 1.149}
    1335: {power: 0.816, time: 1.070}
    1530: {power: 1.000, time: 1.000}
