# The cautious profile, for any card that no other one matches (a Titan Z, or a card newer than dvfsd).
#
# Every number here is assumed; none was measured. The clocks are for a card that tops out at 2000 MHz, and
# dvfsd scales them to the real one: 1500 means three quarters of its top clock. The floors are higher, and
# the curves promise less, than on the data-centre cards that were measured. `dvfsd calibrate` measures yours.
format: 1
top_clocks_mhz: [2000]
assumed: [compute, memory, communication, idle, unknown]

# Compute-bound and unknown work are absent, so the fixed policy leaves them at full speed.
fixed_clocks_mhz:
  memory: 1700
  communication: 1700
  idle: 1200

min_clocks_mhz:
  compute: 1500
  memory: 1400
  communication: 1400
  idle: 1200
  unknown: 1500

# Power, and time for the same work, relative to the top clock.
curves:
  compute:
    1200: {power: 0.57, time: 1.67}
    1400: {power: 0.67, time: 1.43}
    1600: {power: 0.77, time: 1.25}
    1800: {power: 0.88, time: 1.11}
    2000: {power: 1.00, time: 1.00}
  memory:
    1200: {power: 0.71, time: 1.10}
    1400: {power: 0.77, time: 1.06}
    1600: {power: 0.84, time: 1.04}
    1800: {power: 0.92, time: 1.02}
    2000: {power: 1.00, time: 1.00}
  communication:
    1200: {power: 0.81, time: 1.10}
    1400: {power: 0.85, time: 1.06}
    1600: {power: 0.90, time: 1.04}
    1800: {power: 0.95, time: 1.02}
    2000: {power: 1.00, time: 1.00}
  idle:
    1200: {power: 0.81, time: 1.00}
    1400: {power: 0.85, time: 1.00}
    1600: {power: 0.89, time: 1.00}
    1800: {power: 0.94, time: 1.00}
    2000: {power: 1.00, time: 1.00}
  unknown:
    1200: {power: 0.57, time: 1.67}
    1400: {power: 0.67, time: 1.43}
    1600: {power: 0.77, time: 1.25}
    1800: {power: 0.88, time: 1.11}
    2000: {power: 1.00, time: 1.00}
