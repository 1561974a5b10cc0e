"""Reading NVIDIA's own power features on Blackwell and later cards, which dvfsd shows but never changes.

A workload power profile is a preset that tunes the card for one kind of work. Power smoothing keeps the
card's draw up when its load drops, so a cap may save less than predicted.
"""

import math
import re
import time
from ctypes import byref

import pynvml as nv

from dvfsd.gpu.nvml.calls import Handle, fact, field_values
from dvfsd.gpu.records import PowerFeatures

PERIOD_S = 15.0  # They are read again this often, since a site's Slurm prolog may change them for each job.
# The profiles' names are indexed by their bits, as in nvml.h.
PROFILES = (
    *("max_p", "max_q", "compute", "memory_bound", "network", "balanced", "llm_inference", "llm_training"),
    *("rbm", "dcpcie", "hmma_sparse", "hmma_dense", "sync_balanced", "hpc", "mig", "max_q_1"),
    *("network_bound", "high_throughput_inference", "medium_throughput_inference", "low_latency_inference"),
    *("training", "inference", "max_q_2", "max_q_3", "low_priority_background"),
)
SMOOTHING_FIELD = 251  # The number of NVML's field that says whether power smoothing is on.
# NVML 12.9 and the first 13.0 numbered that field differently, and gave its number to a thermal counter.
RENUMBERED_SMOOTHING_FIELD = 256
RENUMBERED_FROM, RENUMBERED_UNTIL = (575,), (580, 82)  # The driver versions that come with those.


class PowerFeaturesReader:
    def __init__(self, handle: Handle, driver_version: str) -> None:
        self._handle = handle
        self._smoothing_field = _smoothing_field(driver_version)
        self._features = PowerFeatures()
        self._due_s = -math.inf

    def __call__(self) -> dict[str, PowerFeatures]:
        """The features, under the name of their field in a `Sample`."""
        if (now_s := time.monotonic()) >= self._due_s:
            self._due_s = now_s + PERIOD_S
            self._features = PowerFeatures(
                profiles=fact(_enforced_profiles, self._handle),
                smoothing=fact(_is_smoothing, self._handle, self._smoothing_field),
            )
        return {"power_features": self._features}


def _enforced_profiles(handle: Handle) -> tuple[str, ...]:
    current = nv.c_nvmlWorkloadPowerProfileCurrentProfiles_v1_t()
    nv.nvmlDeviceWorkloadPowerProfileGetCurrentProfiles(handle, byref(current))
    # The mask comes as an array of 32-bit words, the lowest first.
    mask = sum(word << 32 * place for place, word in enumerate(current.enforcedProfilesMask.mask))
    bits = (bit for bit in range(mask.bit_length()) if mask >> bit & 1)
    return tuple(PROFILES[bit] if bit < len(PROFILES) else f"profile_{bit}" for bit in bits)


def _smoothing_field(driver_version: str) -> int:
    version = tuple(map(int, re.findall(r"\d+", driver_version)))
    return RENUMBERED_SMOOTHING_FIELD if RENUMBERED_FROM <= version < RENUMBERED_UNTIL else SMOOTHING_FIELD


def _is_smoothing(handle: Handle, field: int) -> bool:
    return bool(field_values(handle, field)[0])
