# Ampere: A100, A30, A40, RTX 3090.
#
# Measured by others: A100 by Ghazanfar Ali et al.
# (github.com/ghazanfarttu/Optimal-GPU-frequency-using-DNN-based-models); A100 SXM 80GB by Jae-Won Chung et
# al. (github.com/ml-energy/zeus); A100 PCIe 80GB by Mosè Giordano
# (github.com/giordano/gpu-power-frequency-benchmarks); A100 SXM 80GB by Hyunjae Lee et al.
# (github.com/jlee335/BEAM-artifact); A100 SXM 40GB by Evansika959
# (github.com/Evansika959/aiconfigurator_overlap_exp).
#
# Only A100s were used. Ali's SPEC ACCEL runs are left out, as their times include the host's set-up.
#
# Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling them to
# a card whose top clock lies outside top_clocks_mhz is an assumption too.
#
# profiles/regenerate.py writes this file. To change a number, add a profile of your own.
format: 1
match:
  - {architecture: ampere}
top_clocks_mhz: [1410]

# For the fixed policy.
fixed_clocks_mhz:
  compute: 1289  # Measured: 13% less energy in 5% more time.
  memory: 1064  # Measured: 25% less energy in 5% more time.
  communication: 1238  # Measured: 10% less energy in 5% more time.
  idle: 990  # Measured: 29% less energy in 0% more time.

# The adaptive policy's floors.
min_clocks_mhz:
  compute: 1080  # Measured: 29% less energy in 23% more time.
  memory: 1005  # Measured: 25% less energy in 7% more time.
  communication: 1005  # Measured: 12% less energy in 20% more time.
  idle: 990  # Measured: 29% less energy in 0% more time.
  unknown: 1080  # Measured: 30% less energy in 22% more time.

# Power, and time for the same work, relative to the highest clock.
curves:
  # Measured: the mean of 12 workloads.
  compute:
    510: {power: 0.337, time: 2.582}
    600: {power: 0.369, time: 2.212}
    690: {power: 0.411, time: 1.898}
    780: {power: 0.448, time: 1.677}
    870: {power: 0.481, time: 1.507}
    960: {power: 0.520, time: 1.373}
    1080: {power: 0.574, time: 1.229}
    1170: {power: 0.664, time: 1.144}
    1260: {power: 0.786, time: 1.071}
    1410: {power: 1.000, time: 1.000}
  # Measured: the mean of 6 workloads.
  memory:
    510: {power: 0.519, time: 1.885}
    600: {power: 0.534, time: 1.761}
    690: {power: 0.576, time: 1.496}
    780: {power: 0.618, time: 1.314}
    870: {power: 0.656, time: 1.183}
    1005: {power: 0.699, time: 1.070}
    1095: {power: 0.730, time: 1.042}
    1185: {power: 0.784, time: 1.025}
    1275: {power: 0.845, time: 1.011}
    1410: {power: 1.000, time: 1.000}
  # Measured: NCCL's all-reduce, the mean of 4 workloads.
  communication:
    510: {power: 0.649, time: 1.774}
    705: {power: 0.670, time: 1.574}
    900: {power: 0.712, time: 1.293}
    1005: {power: 0.733, time: 1.202}
    1200: {power: 0.822, time: 1.061}
    1410: {power: 1.000, time: 1.000}
  # Measured: an A100, by Kyungmi Lee et al. (the EnergAIzer artifact). Its clock is this curve's knee.
  idle:
    210: {power: 0.660, time: 1.000}
    300: {power: 0.665, time: 1.000}
    390: {power: 0.668, time: 1.000}
    480: {power: 0.673, time: 1.000}
    570: {power: 0.674, time: 1.000}
    660: {power: 0.679, time: 1.000}
    750: {power: 0.688, time: 1.000}
    840: {power: 0.697, time: 1.000}
    990: {power: 0.713, time: 1.000}
    1080: {power: 0.740, time: 1.000}
    1170: {power: 0.781, time: 1.000}
    1260: {power: 0.834, time: 1.000}
    1410: {power: 1.000, time: 1.000}
  # Measured: the mean of 14 workloads.
  unknown:
    510: {power: 0.366, time: 2.268}
    600: {power: 0.391, time: 2.027}
    690: {power: 0.428, time: 1.781}
    780: {power: 0.460, time: 1.607}
    870: {power: 0.489, time: 1.474}
    960: {power: 0.526, time: 1.351}
    1080: {power: 0.578, time: 1.218}
    1170: {power: 0.663, time: 1.137}
    1260: {power: 0.780, time: 1.070}
    1410: {power: 1.000, time: 1.000}
