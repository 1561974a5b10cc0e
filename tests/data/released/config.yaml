# config.yaml is valid. Hash: fa61f69a44be.
mode: control
policy: adaptive
slowdown_budget: 7%
latency_sensitive: false
host_watts_per_gpu: 150.0
fixed_clocks_mhz:
  memory: 1005
min_clocks_mhz:
  compute: 1200
gpu_power_budget_watts: 2400.0
power_groups:
- name: k80
  watts: 280.0
  match:
  - uuid: null
    index: null
    name: '*K80*'
    board: null
    architecture: null
  per_board: true
sync_group: default
listen: '[::1]:19480'
state_dir: /var/lib/dvfsd
profile_dir: /etc/dvfsd/profiles
gpus:
- match:
    uuid: null
    index: null
    name: '*1080 Ti*'
    board: null
    architecture: null
  mode: observe
  policy: null
  slowdown_budget: null
  latency_sensitive: null
  host_watts_per_gpu: null
  fixed_clocks_mhz: {}
  min_clocks_mhz: {}
  profile: null
  lever: power_limit
- match:
    uuid: null
    index: 3
    name: null
    board: null
    architecture: null
  mode: null
  policy: null
  slowdown_budget: unlimited
  latency_sensitive: true
  host_watts_per_gpu: null
  fixed_clocks_mhz: {}
  min_clocks_mhz: {}
  profile: null
  lever: null
jobs:
  opt_in: true
  allow_opt_out: true
  min_slowdown_budget: 0%
  max_slowdown_budget: 25%
  rules:
  - slowdown_budget: 0%
    partition: debug
    qos: null
    account: null
schedules:
- name: nights
  days:
  - mon
  - tue
  - wed
  - thu
  - fri
  start: '22:00'
  end: 06:00
  slowdown_budget: 10%
  gpu_power_budget_watts: null
timezone: Europe/Prague
history_days: 400
price_per_kwh: 0.25
currency: "\u20AC"
co2_grams_per_kwh: 350.0
