# Blackwell data-centre cards: B200, GB200.
#
# Measured by others: H200 by Ayesha Afzal et al. (github.com/AyeshaAfzal91/GPU-Energy-Sweetspot); H100 SXM by
# Nick Crews (github.com/nrcrews: tokens-per-watt and spec-joules); H100 PCIe by Nick Crews
# (github.com/nrcrews: tokens-per-watt and spec-joules).
#
# We found no sweep of these cards. Hopper stands in, as it too has HBM and about the same top clock. `dvfsd
# calibrate` will do better.
#
# Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling them to
# a card whose top clock lies outside top_clocks_mhz is an assumption too.
#
# profiles/regenerate.py writes this file. To change a number, add a profile of your own.
format: 1
match:
  - {architecture: blackwell}
top_clocks_mhz: [1965, 1980]
assumed: [compute, memory, communication, idle, unknown]

# For the fixed policy.
fixed_clocks_mhz:
  compute: 1795  # Assumed: 6% less energy in 5% more time.
  memory: 1437  # Assumed: 19% less energy in 5% more time.
  communication: 1773  # Assumed: 4% less energy in 5% more time.
  idle: 1110  # Assumed: 37% less energy in 0% more time.

# The adaptive policy's floors.
min_clocks_mhz:
  compute: 1005  # Assumed: 26% less energy in 65% more time.
  memory: 990  # Assumed: 29% less energy in 21% more time.
  communication: 990  # Assumed: 8% less energy in 56% more time.
  idle: 1110  # Assumed: 37% less energy in 0% more time.
  unknown: 1005  # Assumed: 26% less energy in 65% more time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Assumed: the same as on Hopper.
  compute:
    810: {power: 0.357, time: 2.076}
    1005: {power: 0.451, time: 1.646}
    1170: {power: 0.532, time: 1.445}
    1305: {power: 0.587, time: 1.310}
    1425: {power: 0.670, time: 1.222}
    1545: {power: 0.745, time: 1.158}
    1920: {power: 1.000, time: 1.000}
  # Assumed: the same as on Hopper.
  memory:
    705: {power: 0.523, time: 1.365}
    990: {power: 0.591, time: 1.210}
    1125: {power: 0.620, time: 1.152}
    1290: {power: 0.689, time: 1.095}
    1425: {power: 0.768, time: 1.052}
    1815: {power: 0.934, time: 1.006}
    1980: {power: 1.000, time: 1.000}
  # Assumed: memory's power, with the time of NCCL's all-reduce at the same share of an A100's top clock, by
  # Evansika959 (github.com/Evansika959/aiconfigurator_overlap_exp).
  communication:
    705: {power: 0.523, time: 1.802}
    990: {power: 0.591, time: 1.559}
    1125: {power: 0.620, time: 1.436}
    1290: {power: 0.689, time: 1.276}
    1425: {power: 0.768, time: 1.194}
    1815: {power: 0.934, time: 1.034}
    1980: {power: 1.000, time: 1.000}
  # Assumed: an H100, by Kyungmi Lee et al. (the EnergAIzer artifact). Its clock is this curve's knee.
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
  # Assumed: the same as on Hopper.
  unknown:
    810: {power: 0.357, time: 2.076}
    1005: {power: 0.451, time: 1.646}
    1170: {power: 0.532, time: 1.445}
    1305: {power: 0.587, time: 1.310}
    1425: {power: 0.670, time: 1.222}
    1545: {power: 0.745, time: 1.158}
    1920: {power: 1.000, time: 1.000}
