# Ampere: A100, A30, A40, RTX 3090.
#
# Measured by others: A100 by Ghazanfar Ali et al.
# (github.com/ghazanfarttu/Optimal-GPU-frequency-using-DNN-based-models); A100 SXM 80GB by Jae-Won Chung et
# al. (github.com/ml-energy/zeus); A100 PCIe 80GB by Mosè Giordano
# (github.com/giordano/gpu-power-frequency-benchmarks).
#
# Only the A100 was used. Ali's SPEC ACCEL runs are left out, since their times include set-up on the host.
#
# Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling them to
# a card whose top clock lies outside top_clocks_mhz is an assumption too.
#
# profiles/regenerate.py writes this file. To change a number, add a profile of your own.
format: 1
match:
  - {architecture: "ampere"}
top_clocks_mhz: [1410]

# For the fixed policy.
fixed_clocks_mhz:
  compute: 1290  # By its curve: -13% energy, +5% time.
  memory: 1005  # By its curve: -31% energy, +0% time.
  communication: 1005  # By its curve: -31% energy, +0% time.
  idle: 975  # By its curve: -29% energy, +0% time.

# The adaptive policy's floor: each class's least-energy clock.
min_clocks_mhz:
  compute: 1065  # By its curve: -29% energy, +25% time.
  memory: 1005  # By its curve: -31% energy, +0% time.
  communication: 1005  # By its curve: -31% energy, +0% time.
  idle: 975  # By its curve: -29% energy, +0% time.
  unknown: 1080  # By its curve: -29% energy, +22% time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Measured: the mean of 12 workloads.
  compute:
    510: {power: 0.337, time: 2.581}
    600: {power: 0.369, time: 2.212}
    690: {power: 0.410, time: 1.898}
    780: {power: 0.447, time: 1.677}
    870: {power: 0.482, time: 1.506}
    960: {power: 0.520, time: 1.372}
    1065: {power: 0.568, time: 1.245}
    1155: {power: 0.647, time: 1.157}
    1245: {power: 0.763, time: 1.082}
    1410: {power: 1.000, time: 1.000}
  # Measured: the mean of 2 workloads.
  memory:
    510: {power: 0.545, time: 1.513}
    600: {power: 0.552, time: 1.488}
    690: {power: 0.598, time: 1.276}
    780: {power: 0.649, time: 1.106}
    870: {power: 0.682, time: 1.023}
    1005: {power: 0.690, time: 1.004}
    1095: {power: 0.717, time: 1.000}
    1185: {power: 0.769, time: 1.000}
    1275: {power: 0.838, time: 1.000}
    1410: {power: 1.000, time: 1.000}
  # Assumed to be like memory: no sweep of transfers has been published.
  communication:
    510: {power: 0.545, time: 1.513}
    600: {power: 0.552, time: 1.488}
    690: {power: 0.598, time: 1.276}
    780: {power: 0.649, time: 1.106}
    870: {power: 0.682, time: 1.023}
    1005: {power: 0.690, time: 1.004}
    1095: {power: 0.717, time: 1.000}
    1185: {power: 0.769, time: 1.000}
    1275: {power: 0.838, time: 1.000}
    1410: {power: 1.000, time: 1.000}
  # Measured on an A100 by Kyungmi Lee et al. (the EnergAIzer artifact). Its clock is the knee of this curve.
  idle:
    210: {power: 0.661, time: 1.000}
    300: {power: 0.664, time: 1.000}
    390: {power: 0.667, time: 1.000}
    480: {power: 0.672, time: 1.000}
    570: {power: 0.674, time: 1.000}
    660: {power: 0.679, time: 1.000}
    750: {power: 0.688, time: 1.000}
    840: {power: 0.697, time: 1.000}
    975: {power: 0.712, time: 1.000}
    1065: {power: 0.735, time: 1.000}
    1155: {power: 0.774, time: 1.000}
    1245: {power: 0.825, time: 1.000}
    1410: {power: 1.000, time: 1.000}
  # Measured: the mean of 14 workloads.
  unknown:
    510: {power: 0.365, time: 2.270}
    600: {power: 0.391, time: 2.024}
    690: {power: 0.427, time: 1.775}
    780: {power: 0.460, time: 1.603}
    870: {power: 0.489, time: 1.473}
    960: {power: 0.526, time: 1.350}
    1080: {power: 0.580, time: 1.217}
    1170: {power: 0.663, time: 1.137}
    1260: {power: 0.780, time: 1.069}
    1410: {power: 1.000, time: 1.000}
