# Pascal GeForce and Titan cards: GTX 1080 Ti, Titan X.
#
# Measured by others: GTX 1080 Ti by Wang and Chu (github.com/HKBU-HPML: NV-DVFS-Benchmark and
# GPU-DVFS-Job-Schedule).
#
# The sweep spans only 1600 to 2000 MHz and shows almost no saving, which is why these cards do not share the
# P100's profile.
#
# Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling them to
# a card whose top clock lies outside top_clocks_mhz is an assumption too.
#
# profiles/regenerate.py writes this file. To change a number, add a profile of your own.
format: 1
match:
  - {name: '*GTX*', architecture: pascal}
  - {name: '*TITAN*', architecture: pascal}
top_clocks_mhz: [1911, 2000]
assumed: [communication, idle]

# For the fixed policy.
fixed_clocks_mhz:
  memory: 1600  # Measured: 2% less energy in 1% more time.
  idle: 1342  # Assumed: 29% less energy in 0% more time.

# The adaptive policy's floors.
min_clocks_mhz:
  compute: 2000  # Measured: 0% less energy in 0% more time.
  memory: 1600  # Measured: 2% less energy in 1% more time.
  communication: 1600  # Assumed: 8% more energy in 11% more time.
  idle: 1342  # Assumed: 29% less energy in 0% more time.
  unknown: 2000  # Measured: 0% less energy in 0% more time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Measured: the mean of 17 workloads.
  compute:
    1600: {power: 0.889, time: 1.219}
    1800: {power: 0.953, time: 1.088}
    2000: {power: 1.000, time: 1.000}
  # Measured: the mean of 10 workloads.
  memory:
    1600: {power: 0.969, time: 1.008}
    1800: {power: 0.989, time: 1.004}
    2000: {power: 1.000, time: 1.000}
  # Assumed: memory's power, with the time of NCCL's all-reduce at the same share of an A100's top clock, by
  # Evansika959 (github.com/Evansika959/aiconfigurator_overlap_exp).
  communication:
    1600: {power: 0.969, time: 1.110}
    1800: {power: 0.989, time: 1.041}
    2000: {power: 1.000, time: 1.000}
  # Assumed: the A100's curve, stretched to this top clock.
  idle:
    285: {power: 0.660, time: 1.000}
    407: {power: 0.665, time: 1.000}
    529: {power: 0.668, time: 1.000}
    651: {power: 0.673, time: 1.000}
    773: {power: 0.674, time: 1.000}
    895: {power: 0.679, time: 1.000}
    1016: {power: 0.688, time: 1.000}
    1138: {power: 0.697, time: 1.000}
    1342: {power: 0.713, time: 1.000}
    1464: {power: 0.740, time: 1.000}
    1586: {power: 0.781, time: 1.000}
    1708: {power: 0.834, time: 1.000}
    1911: {power: 1.000, time: 1.000}
  # Measured: the mean of 20 workloads.
  unknown:
    1600: {power: 0.896, time: 1.202}
    1800: {power: 0.956, time: 1.082}
    2000: {power: 1.000, time: 1.000}
