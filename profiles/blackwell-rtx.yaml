# Blackwell RTX cards: RTX PRO 6000, RTX 5090.
#
# Measured by others: RTX PRO 6000 by Mosè Giordano (github.com/giordano/gpu-power-frequency-benchmarks); RTX
# 5090 by noonghunna (github.com/noonghunna/club-3090).
#
# There is one run at each clock, and only the RTX 5090's one workload goes above 2430 MHz.
#
# Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling them to
# a card whose top clock lies outside top_clocks_mhz is an assumption too.
#
# profiles/regenerate.py writes this file. To change a number, add a profile of your own.
format: 1
match:
  - {name: '*RTX*', architecture: blackwell}
top_clocks_mhz: [2430, 3090]
assumed: [communication, idle]

# For the fixed policy.
fixed_clocks_mhz:
  compute: 2893  # Measured: 6% less energy in 5% more time.
  memory: 1605  # Measured: 21% less energy in 3% more time.
  communication: 2155  # Assumed: 8% less energy in 5% more time.
  idle: 1706  # Assumed: 29% less energy in 0% more time.

# The adaptive policy's floors.
min_clocks_mhz:
  compute: 1635  # Measured: 25% less energy in 74% more time.
  memory: 1605  # Measured: 21% less energy in 3% more time.
  communication: 1605  # Assumed: 3% less energy in 27% more time.
  idle: 1706  # Assumed: 29% less energy in 0% more time.
  unknown: 1545  # Measured: 25% less energy in 71% more time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Measured: the mean of 3 workloads.
  compute:
    1005: {power: 0.273, time: 2.747}
    1200: {power: 0.324, time: 2.318}
    1402: {power: 0.371, time: 2.021}
    1635: {power: 0.431, time: 1.742}
    2002: {power: 0.528, time: 1.421}
    2205: {power: 0.611, time: 1.287}
    2430: {power: 0.680, time: 1.200}
    3090: {power: 1.000, time: 1.000}
  # Measured: one workload.
  memory:
    1005: {power: 0.602, time: 1.453}
    1200: {power: 0.645, time: 1.279}
    1402: {power: 0.708, time: 1.145}
    1605: {power: 0.765, time: 1.034}
    1800: {power: 0.805, time: 1.022}
    2002: {power: 0.826, time: 1.001}
    2205: {power: 0.888, time: 1.001}
    2430: {power: 1.000, time: 1.000}
  # Assumed: memory's power, with the time of NCCL's all-reduce at the same share of an A100's top clock, by
  # Evansika959 (github.com/Evansika959/aiconfigurator_overlap_exp).
  communication:
    1005: {power: 0.602, time: 1.699}
    1200: {power: 0.645, time: 1.583}
    1402: {power: 0.708, time: 1.417}
    1605: {power: 0.765, time: 1.266}
    1800: {power: 0.805, time: 1.169}
    2002: {power: 0.826, time: 1.087}
    2205: {power: 0.888, time: 1.038}
    2430: {power: 1.000, time: 1.000}
  # Assumed: the A100's curve, stretched to this top clock.
  idle:
    362: {power: 0.660, time: 1.000}
    517: {power: 0.665, time: 1.000}
    672: {power: 0.668, time: 1.000}
    827: {power: 0.673, time: 1.000}
    982: {power: 0.674, time: 1.000}
    1137: {power: 0.679, time: 1.000}
    1293: {power: 0.688, time: 1.000}
    1448: {power: 0.697, time: 1.000}
    1706: {power: 0.713, time: 1.000}
    1861: {power: 0.740, time: 1.000}
    2016: {power: 0.781, time: 1.000}
    2171: {power: 0.834, time: 1.000}
    2430: {power: 1.000, time: 1.000}
  # Measured: the mean of 5 workloads.
  unknown:
    1005: {power: 0.301, time: 2.494}
    1200: {power: 0.354, time: 2.119}
    1545: {power: 0.440, time: 1.709}
    1800: {power: 0.503, time: 1.492}
    2002: {power: 0.549, time: 1.368}
    2205: {power: 0.608, time: 1.268}
    2430: {power: 0.680, time: 1.200}
    3090: {power: 1.000, time: 1.000}
