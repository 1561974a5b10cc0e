# dvfsd's configuration. Every key is optional, and one file can serve every kind of node.
# After a change: `dvfsd check-config`, then `systemctl reload dvfsd`.

# observe changes nothing on any GPU, and predicts the saving. control sets clocks.
mode: observe

# The extra time that a job may be given in return for less energy. "unlimited" means least energy.
slowdown_budget: 5%

# What that is a share of: the GPU's busy_time, or the job's whole run_time. run_time saves more where GPUs wait
# for the host, but suits only jobs that run to an end, and not servers or notebooks.
slowdown_of: busy_time

## The rest are examples. Remove the first "# " of a line to use it.

## The node's draw apart from its GPUs, per GPU. A slower job keeps that running for longer too.
# host_watts_per_gpu: 150

## For serving: never go below the clock that is safe without measuring, and never cap an idle GPU.
# latency_sensitive: true

## For a model that is seldom asked: lower the memory clock too, at up to 0.5 s for the next request.
# deep_idle_after: 5m

## Metrics are served on loopback unless you say otherwise.
# listen: 0.0.0.0:19480

## History and calibrated profiles. After moving it, run `dvfsd install-service` again.
# state_dir: /var/lib/dvfsd

## For all of the node's GPUs together. It lapses when dvfsd stops, so it protects no breaker.
# gpu_power_budget_watts: 2400

## Exceptions for some GPUs, by uuid, index or name.
# gpus:
#   - match: {name: "*1080 Ti*"}
#     mode: observe

## Slurm jobs. Users choose with --comment=dvfsd:off, dvfsd:10% or dvfsd:10%:run_time.
# jobs:
#   opt_in: false
#   max_slowdown_budget: 25%
#   rules:
#     - partition: debug
#       tune: false
#     - partition: batch
#       slowdown_of: run_time

## Another budget at certain times.
# schedules:
#   - name: nights
#     start: "22:00"
#     end: "06:00"
#     slowdown_budget: 10%

## For `dvfsd report`.
# price_per_kwh: 0.25
# currency: EUR
# co2_grams_per_kwh: 350
