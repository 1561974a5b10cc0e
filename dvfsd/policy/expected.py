"""What a profile's curves expect of a lower clock. Used only where nothing has been measured."""

from dvfsd.config.curves import point_at
from dvfsd.records import BaselineSource, Effect, Profile, Terms, WorkClass


def expected_ratios(
    profile: Profile, work_class: WorkClass, from_mhz: float, to_mhz: float
) -> tuple[float, float]:
    """The power and the run time at `to_mhz`, each over its value at `from_mhz`."""
    if not 0 < to_mhz < from_mhz:
        return 1.0, 1.0
    before, after = (point_at(profile.curves[work_class], round(mhz)) for mhz in (from_mhz, to_mhz))
    most = 1.0 if work_class is WorkClass.IDLE else from_mhz / to_mhz
    time_ratio = min(max(after.relative_time / before.relative_time, 1.0), most)
    return after.relative_power / before.relative_power, time_ratio


def pays_for_host(terms: Terms, gpu_w: float, power_ratio: float, time_ratio: float) -> bool:
    """Whether a cap saves more on the GPU than the longer run costs on the host."""
    return (gpu_w * power_ratio + terms.host_w) * time_ratio <= gpu_w + terms.host_w


def modelled_effect(profile: Profile, work_class: WorkClass, from_mhz: float, to_mhz: float) -> Effect:
    power_ratio, time_ratio = expected_ratios(profile, work_class, from_mhz, to_mhz)
    return Effect(time_ratio - 1, power_ratio * time_ratio, BaselineSource.PROFILE)
