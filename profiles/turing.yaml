# Turing: RTX 8000, RTX 2080 Ti, T4.
#
# Measured by others: RTX 8000 by Qiang Wang et al. (github.com/blackjack2015/NV-DVFS-Benchmark).
#
# The workloads are microbenchmarks. The sweep ends at 1710 MHz, so higher clocks are extrapolated.
#
# Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling them to
# a card whose top clock lies outside top_clocks_mhz is an assumption too.
#
# profiles/regenerate.py writes this file. To change a number, add a profile of your own.
format: 1
match:
  - {architecture: turing}
top_clocks_mhz: [1710, 2175]
assumed: [communication, idle]

# For the fixed policy.
fixed_clocks_mhz:
  compute: 1625  # Measured: 6% less energy in 5% more time.
  memory: 1195  # Measured: 26% less energy in 5% more time.
  communication: 1501  # Assumed: 12% less energy in 5% more time.
  idle: 1201  # Assumed: 29% less energy in 0% more time.

# The adaptive policy's floors.
min_clocks_mhz:
  compute: 1305  # Measured: 18% less energy in 29% more time.
  memory: 1110  # Measured: 27% less energy in 7% more time.
  communication: 1110  # Assumed: 13% less energy in 28% more time.
  idle: 1201  # Assumed: 29% less energy in 0% more time.
  unknown: 1305  # Measured: 19% less energy in 25% more time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Measured: the mean of 81 workloads.
  compute:
    705: {power: 0.446, time: 2.372}
    870: {power: 0.473, time: 1.947}
    1110: {power: 0.554, time: 1.515}
    1305: {power: 0.638, time: 1.293}
    1410: {power: 0.696, time: 1.203}
    1605: {power: 0.874, time: 1.062}
    1710: {power: 1.000, time: 1.000}
  # Measured: the mean of 31 workloads.
  memory:
    705: {power: 0.600, time: 1.265}
    870: {power: 0.618, time: 1.199}
    1110: {power: 0.684, time: 1.067}
    1215: {power: 0.715, time: 1.046}
    1410: {power: 0.785, time: 1.020}
    1605: {power: 0.911, time: 1.004}
    1710: {power: 1.000, time: 1.000}
  # Assumed: memory's power, with the time of NCCL's all-reduce at the same share of an A100's top clock, by
  # Evansika959 (github.com/Evansika959/aiconfigurator_overlap_exp).
  communication:
    705: {power: 0.600, time: 1.701}
    870: {power: 0.618, time: 1.557}
    1110: {power: 0.684, time: 1.280}
    1215: {power: 0.715, time: 1.205}
    1410: {power: 0.785, time: 1.086}
    1605: {power: 0.911, time: 1.025}
    1710: {power: 1.000, time: 1.000}
  # Assumed: the A100's curve, stretched to this top clock.
  idle:
    255: {power: 0.660, time: 1.000}
    364: {power: 0.665, time: 1.000}
    473: {power: 0.668, time: 1.000}
    582: {power: 0.673, time: 1.000}
    691: {power: 0.674, time: 1.000}
    800: {power: 0.679, time: 1.000}
    910: {power: 0.688, time: 1.000}
    1019: {power: 0.697, time: 1.000}
    1201: {power: 0.713, time: 1.000}
    1310: {power: 0.740, time: 1.000}
    1419: {power: 0.781, time: 1.000}
    1528: {power: 0.834, time: 1.000}
    1710: {power: 1.000, time: 1.000}
  # Measured: the mean of 107 workloads.
  unknown:
    705: {power: 0.463, time: 2.174}
    870: {power: 0.490, time: 1.817}
    1110: {power: 0.570, time: 1.439}
    1305: {power: 0.652, time: 1.248}
    1410: {power: 0.709, time: 1.171}
    1605: {power: 0.879, time: 1.052}
    1710: {power: 1.000, time: 1.000}
