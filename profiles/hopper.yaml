# Hopper: H100, H200, GH200.
#
# Measured by others: H200 by Ayesha Afzal et al. (github.com/AyeshaAfzal91/GPU-Energy-Sweetspot).
#
# This is the thinnest of the profiles: 12 points whose power is good to 2 to 8%, and one of the two workloads
# meets its 600 W limit at 1410 MHz and ends there. `dvfsd calibrate` will do better.
#
# Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling them to
# a card whose top clock lies outside top_clocks_mhz is an assumption too.
#
# profiles/regenerate.py writes this file. To change a number, add a profile of your own.
format: 1
match:
  - {architecture: hopper}
top_clocks_mhz: [1755, 1980]

# For the fixed policy.
fixed_clocks_mhz:
  compute: 1795  # Measured: 6% less energy in 5% more time.
  memory: 1163  # Assumed: 26% less energy in 5% more time.
  communication: 1163  # Assumed: 26% less energy in 5% more time.
  idle: 1110  # Measured: 37% less energy in 0% more time.

# The adaptive policy's floor: each class's least-energy clock.
min_clocks_mhz:
  compute: 1005  # Measured: 32% less energy in 70% more time.
  memory: 1110  # Assumed: 27% less energy in 6% more time.
  communication: 1110  # Assumed: 27% less energy in 6% more time.
  idle: 1110  # Measured: 37% less energy in 0% more time.
  unknown: 1005  # Measured: 32% less energy in 70% more time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Measured: the mean of 2 workloads.
  compute:
    810: {power: 0.337, time: 2.139}
    1005: {power: 0.399, time: 1.696}
    1200: {power: 0.522, time: 1.451}
    1320: {power: 0.584, time: 1.332}
    1545: {power: 0.743, time: 1.158}
    1920: {power: 1.000, time: 1.000}
  # Assumed: like the V100's and A100's. We found no such sweep.
  memory:
    900: {power: 0.660, time: 1.160}
    1110: {power: 0.690, time: 1.060}
    1320: {power: 0.740, time: 1.020}
    1530: {power: 0.830, time: 1.010}
    1755: {power: 0.920, time: 1.000}
    1980: {power: 1.000, time: 1.000}
  # Assumed: the same as memory. We found no sweep of transfers.
  communication:
    900: {power: 0.660, time: 1.160}
    1110: {power: 0.690, time: 1.060}
    1320: {power: 0.740, time: 1.020}
    1530: {power: 0.830, time: 1.010}
    1755: {power: 0.920, time: 1.000}
    1980: {power: 1.000, time: 1.000}
  # Measured: an H100, by Kyungmi Lee et al. (the EnergAIzer artifact). Its clock is this curve's knee.
  idle:
    360: {power: 0.602, time: 1.000}
    480: {power: 0.602, time: 1.000}
    600: {power: 0.602, time: 1.000}
    720: {power: 0.604, time: 1.000}
    840: {power: 0.608, time: 1.000}
    960: {power: 0.616, time: 1.000}
    1110: {power: 0.626, time: 1.000}
    1230: {power: 0.657, time: 1.000}
    1350: {power: 0.708, time: 1.000}
    1470: {power: 0.784, time: 1.000}
    1590: {power: 0.860, time: 1.000}
    1710: {power: 0.921, time: 1.000}
    1830: {power: 0.982, time: 1.000}
    1980: {power: 1.000, time: 1.000}
  # Measured: the mean of 2 workloads.
  unknown:
    810: {power: 0.337, time: 2.139}
    1005: {power: 0.399, time: 1.696}
    1200: {power: 0.522, time: 1.451}
    1320: {power: 0.584, time: 1.332}
    1545: {power: 0.743, time: 1.158}
    1920: {power: 1.000, time: 1.000}
