# Pascal data-centre cards: P100, P40, P4.
#
# Measured by others: P100 by Wang and Chu (github.com/HKBU-HPML: NV-DVFS-Benchmark and
# GPU-DVFS-Job-Schedule).
#
# The sweep has only five clocks, so the floors are coarse.
#
# Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling them to
# a card whose top clock lies outside top_clocks_mhz is an assumption too.
#
# profiles/regenerate.py writes this file. To change a number, add a profile of your own.
format: 1
match:
  - {architecture: pascal}
top_clocks_mhz: [1328]
assumed: [communication, idle]

# For the fixed policy.
fixed_clocks_mhz:
  compute: 1254  # Measured: 7% less energy in 5% more time.
  memory: 810  # Measured: 22% less energy in 4% more time.
  communication: 1202  # Assumed: 11% less energy in 4% more time.
  idle: 932  # Assumed: 29% less energy in 0% more time.

# The adaptive policy's floors.
min_clocks_mhz:
  compute: 1012  # Measured: 14% less energy in 27% more time.
  memory: 810  # Measured: 22% less energy in 4% more time.
  communication: 810  # Assumed: 1% more energy in 35% more time.
  idle: 932  # Assumed: 29% less energy in 0% more time.
  unknown: 1012  # Measured: 15% less energy in 25% more time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Measured: the mean of 21 workloads.
  compute:
    607: {power: 0.526, time: 2.068}
    810: {power: 0.602, time: 1.564}
    1012: {power: 0.677, time: 1.268}
    1202: {power: 0.812, time: 1.085}
    1328: {power: 1.000, time: 1.000}
  # Measured: the mean of 7 workloads.
  memory:
    607: {power: 0.719, time: 1.106}
    810: {power: 0.749, time: 1.043}
    1012: {power: 0.775, time: 1.016}
    1202: {power: 0.855, time: 1.006}
    1328: {power: 1.000, time: 1.000}
  # Assumed: memory's power, with the time of NCCL's all-reduce at the same share of an A100's top clock, by
  # Evansika959 (github.com/Evansika959/aiconfigurator_overlap_exp).
  communication:
    607: {power: 0.719, time: 1.636}
    810: {power: 0.749, time: 1.350}
    1012: {power: 0.775, time: 1.147}
    1202: {power: 0.855, time: 1.039}
    1328: {power: 1.000, time: 1.000}
  # Assumed: the A100's curve, stretched to this top clock.
  idle:
    198: {power: 0.660, time: 1.000}
    283: {power: 0.665, time: 1.000}
    367: {power: 0.668, time: 1.000}
    452: {power: 0.673, time: 1.000}
    537: {power: 0.674, time: 1.000}
    622: {power: 0.679, time: 1.000}
    706: {power: 0.688, time: 1.000}
    791: {power: 0.697, time: 1.000}
    932: {power: 0.713, time: 1.000}
    1017: {power: 0.740, time: 1.000}
    1102: {power: 0.781, time: 1.000}
    1187: {power: 0.834, time: 1.000}
    1328: {power: 1.000, time: 1.000}
  # Measured: the mean of 23 workloads.
  unknown:
    607: {power: 0.533, time: 2.003}
    810: {power: 0.608, time: 1.533}
    1012: {power: 0.683, time: 1.252}
    1202: {power: 0.815, time: 1.080}
    1328: {power: 1.000, time: 1.000}
