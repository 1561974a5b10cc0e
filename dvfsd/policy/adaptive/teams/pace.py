"""How fast a job on several GPUs goes. Each of its GPUs is booked with the job's delay, whoever caused it.

A team is one job's GPUs on this node. They are equals if they are known to have as much work as each other.
"""

from collections.abc import Collection
from functools import cached_property

from dvfsd.estimate.ranges import Ranged
from dvfsd.policy.adaptive.teams.blame import unexplained_slowdown
from dvfsd.policy.adaptive.teams.team import Team
from dvfsd.policy.tracked import Tracked
from dvfsd.sampler.sampler import POLL_S

# A GPU is taken to wait for another only if that one is at least this busy.
MIN_PACE_SETTER_SHARE = 0.8


class Pace:
    """What the job's GPUs on this node show at one poll."""

    def __init__(self, gpus: Collection[Tracked]) -> None:
        self._gpus = gpus
        self._busiest = max((gpu.watch for gpu in gpus), key=lambda watch: watch.busy_share, default=None)

    def busy_share(self, own: Tracked, own_share: float, team: Team | None) -> float:
        """The busy share to book for a GPU: its own or, if it waits for a busier GPU, that one's.

        A GPU that waits may take longer, as long as the job does not.
        `team` is None if the adaptive policy tunes none of the job's GPUs.
        """
        busiest, serving = self._busiest, own.terms.serving
        # Each engine of an inference server has its own queue, so one that is idle lacks requests.
        if serving and serving.load.engines > 1:
            return own_share
        if not (own_share and busiest and own.watch.busy_share < busiest.busy_share >= MIN_PACE_SETTER_SHARE):
            return own_share
        ends_apart_s = abs(busiest.last_window_s - own.watch.last_window_s)
        same_time = ends_apart_s + abs(busiest.window_length_s - own.watch.window_length_s) < POLL_S / 2
        if team and team.is_among_equals(own.terms.card.uuid):
            # Equal GPUs with bursts of work differ by chance, unless GPM has timed both over the same window.
            # GPM is NVML's set of fine counters, which Hopper and later cards have.
            waits = same_time and own.estimator.model.expected.has_gpm
        else:
            # A team compares its GPUs over many windows. It has not found these equal, so this one is taken
            # to wait. With no team, the only evidence is two windows that cover the same time.
            waits = same_time or team is not None
        return max(own_share, busiest.busy_share) if waits else own_share

    def slowdown(self, own: Tracked, cap_mhz: int, team: Team) -> Ranged:
        """The job's slowdown while this GPU has this cap, or 0 if no other GPU can be to blame for it.

        It is the larger of what the job's other nodes seem to cause, and what its slowest GPU here causes.
        """
        # Delay that this GPU's own cap does not explain is put down to the other nodes' caps.
        beyond_own = unexplained_slowdown(own.estimator.model) if own.terms.spans_nodes else 0.0
        by_nodes = Ranged()
        if beyond_own:
            by_nodes = Ranged(*(each + beyond_own for each in own.window_curve.ranged(cap_mhz)))
        # Equal GPUs share a cap, so the largest of their estimates would only be the noisiest.
        return by_nodes if team.is_among_equals(own.terms.card.uuid) else max(by_nodes, self._slowest)

    @cached_property
    def _slowest(self) -> Ranged:
        """The largest slowdown that any busy GPU's cap causes, or 0 if the job has only one GPU here."""
        busy = (gpu for gpu in self._gpus if gpu.watch.latest.is_busy and len(self._gpus) > 1)
        return max(
            (gpu.window_curve.ranged(gpu.watch.latest.setting.cap_mhz) for gpu in busy), default=Ranged()
        )
