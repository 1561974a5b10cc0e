"""A real daemon that controls stand-in cards, with clocks that the tests can predict."""

import time
from contextlib import contextmanager

from testbed.daemon import running_daemon, series_in
from testbed.standin import Code, StandinGpu

# Each is a supported clock of the stand-in's H100 and V100, and at or above their profiles' floors.
CAPS_MHZ = {"compute": 1410, "memory": 1215, "communication": 1125, "idle": 1140}
CONTROL = f"mode: control\npolicy: fixed\nfixed_clocks_mhz: {CAPS_MHZ}\n"
FRESH_S = 0.5  # A counter that moved between two scrapes within this time is up to date.
FAULTS = {
    "hung": StandinGpu.hang,
    "lost": lambda gpu: gpu.fail(Code.UNKNOWN),
    "nonsense": StandinGpu.report_nonsense,
}


def cap_of(gpu):
    return gpu.lock_mhz and gpu.lock_mhz[1]


def metric(daemon, gpu, name, **labels):
    return daemon.metric(f"dvfsd_gpu_{name}", gpu=str(gpu.index), **labels)


def info(daemon, gpu):
    [series] = daemon.metrics("dvfsd_gpu_info", uuid=gpu.uuid)
    return series.labels


def status(daemon, gpu):
    return daemon.status().gpus[gpu.index]


def log_lines(daemon, gpu, text=""):
    return [line for line in daemon.log().splitlines() if f"GPU {gpu.index}: " in line and text in line]


def wait_for_up(daemon, *values):
    """Wait for `dvfsd_gpu_up` of every card. On a busy machine, a scrape may be a second behind the cards."""

    def served():
        return {int(series.labels["gpu"]): series.value for series in daemon.metrics("dvfsd_gpu_up")}

    daemon.wait_until(lambda: served() == dict(enumerate(values)))


def wait_for_cap(daemon, work_class, *gpus):
    daemon.wait_until(lambda: all(cap_of(gpu) == CAPS_MHZ[work_class] for gpu in gpus))


def _age_s(daemon):
    """The time that the daemon has sampled, which on a busy machine is less than the time since its start."""
    return sum(series.value for series in daemon.metrics("dvfsd_gpu_class_seconds_total", gpu="0"))


def wait_for_age(daemon, age_s):
    daemon.wait_until(lambda: _age_s(daemon) >= age_s)


def let_run(daemon, duration_s):
    wait_for_age(daemon, _age_s(daemon) + duration_s)


def energies_j(daemon, gpu):
    """The energy served and the energy really used, read again until no delay has come between the two."""

    def fresh():
        start_s = time.monotonic()
        earlier_j = metric(daemon, gpu, "energy_joules_total")
        time.sleep(FRESH_S / 4)
        served_j, used_j = metric(daemon, gpu, "energy_joules_total"), gpu.energy_j
        return served_j != earlier_j and time.monotonic() - start_s < FRESH_S and (served_j, used_j)

    return daemon.wait_until(fresh)


def energy_ratio(daemon, gpu, during):
    """Energy served over energy really used, across a call of `during`."""
    served_before_j, used_before_j = energies_j(daemon, gpu)
    during()
    served_j, used_j = energies_j(daemon, gpu)
    return (served_j - served_before_j) / (used_j - used_before_j)


def rate(daemon, gpu, name, duration_s=3):
    """A counter's growth per sampled second, which a busy machine's late scrapes do not skew."""

    def totals():
        page = daemon.scrape()
        return [
            sum(series.value for series in series_in(page, f"dvfsd_gpu_{each}", gpu=str(gpu.index)))
            for each in (name, "class_seconds_total")
        ]

    before, before_s = totals()
    let_run(daemon, duration_s)
    after, after_s = totals()
    return (after - before) / (after_s - before_s)


@contextmanager
def capping(folder, *gpus, config="", env=None):
    """A daemon that has capped these cards, which run memory-bound work."""
    with running_daemon(folder, CONTROL + config, env=env) as daemon:
        wait_for_cap(daemon, "memory", *gpus)
        yield daemon
