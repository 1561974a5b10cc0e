"""How the estimator sees a GPU that waits for another GPU of its job. The policy finds out which ones do.

Such a GPU has slack: it can slow down somewhat without slowing the job. It may wait in a kernel that spins,
which the counters show as work. GPM is NVML's set of fine counters, which show each arithmetic pipe.
"""

from msgspec import Struct

from dvfsd.estimate.rows import Row
from dvfsd.sampler.records import Amounts, WorkDone


class Slack(Struct, frozen=True):
    load_ratio: float = 1.0  # The time that this GPU's work takes, over that of the job's busiest GPU.
    waits: bool = False


def less_waits(work: Row | WorkDone, *, has_gpm: bool) -> Amounts:
    """The bytes and cycles of a GPU that waits for its peers, without those that its waits may have added.

    With GPM, spinning shows as integer cycles, so `arithmetic` keeps only its floating-point part. Without
    GPM it shows as a dip of utilization.memory, which is counted as cycles, so only the bytes are kept. Those
    cycles would pass for work, though a cap shortens the waits and so makes them fewer.
    """
    if not has_gpm:
        return work.bytes_only
    return work.amounts._replace(arithmetic=min(work.flops, work.amounts.arithmetic))
