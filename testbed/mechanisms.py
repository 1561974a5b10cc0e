"""Each mechanism of the adaptive law, how to switch it off, and the kind of case that shows what it earns."""

from math import inf
from typing import NamedTuple
from unittest import mock

from msgspec.structs import replace

from dvfsd.policy.adaptive.account import HORIZON_S
from dvfsd.policy.adaptive.measure import Measurement
from dvfsd.policy.adaptive.work_model import WorkModel
from dvfsd.records import Effect

LAW, SAMPLER = "dvfsd.policy.adaptive.", "dvfsd.sampler.work."


class Mechanism(NamedTuple):
    cases: str
    target: str
    off: object


MECHANISMS = {
    "fastest work": Mechanism("clock", LAW + "work_model.WorkModel.worst_bound", WorkModel.safe_bound),
    "slowdown in dips": Mechanism("clock", LAW + "measure.DIP", inf),
    "lag of power": Mechanism("recorded", LAW + "work_model.POWER_LAG", 0.0),
    "hysteresis": Mechanism("recorded", LAW + "law.CLEARLY", 0.0),
    "surprise": Mechanism("phases", LAW + "measure.SURPRISE", inf),
    "lost signal": Mechanism("phases", LAW + "evidence.BLIND_DELAY_S", inf),
    "saturation": Mechanism("steady", LAW + "curve.HIDDEN_SLOWDOWN", 0.0),
    "profile as a prior": Mechanism("recorded", LAW + "curve.PROFILE_ERROR", 100.0),
    "small margin": Mechanism("recorded", LAW + "account.SMALL_MARGIN", 0.0),
    "brief unpriced spells": Mechanism("nodes", LAW + "measure.UNPRICED_SPREAD", 0.0),
    "unpriced time by the profile": Mechanism(
        "recorded",
        LAW + "measure.Measurement",
        lambda *parts: replace(Measurement(*parts), unpriced_share=0.0),
    ),
    "lasting errors": Mechanism("recorded", LAW + "measure.MOST_CORRELATION", 0.0),
    "outliers": Mechanism("recorded", LAW + "work_model.OUTLIER", 1000.0),
    "strongest kind": Mechanism("phases", LAW + "work_model.COMMON", 0.5),
    "blocks": Mechanism("recorded", LAW + "regression.BLOCK_S", 0.0),
    "dips": Mechanism("recorded", SAMPLER + "DIP", 1.0),
    "regular dips": Mechanism("slack", LAW + "work_model.DIP_COST", -inf),
    "rounding": Mechanism("steady", SAMPLER + "ROUNDING_PCT", 0.0),
    "weak signals": Mechanism("steady", SAMPLER + "STRONG", 1e-9),
    "clock of the arithmetic": Mechanism("recorded", SAMPLER + "MEMORY_DISCOUNT", 0.0),
    "light load": Mechanism("steady", LAW + "work_model.LOADED_POWER", 0.0),
    "new power limit": Mechanism("throttled", LAW + "evidence._under_limit", lambda evidence, _: evidence),
    "lighter work": Mechanism("recorded", LAW + "evidence._would_run_faster", lambda evidence: False),
    "heat": Mechanism("throttled", LAW + "evidence._with_heat", lambda evidence, *_: evidence),
    "sprints": Mechanism("throttled", LAW + "teamwork._effect_of_sprint", lambda *_: Effect()),
    "waking": Mechanism("idle", LAW + "evidence.SLOWEST_REFRESH_S", 0.0),
    "rare references": Mechanism("unlimited", LAW + "slots.RARE_ROUNDS", 1),
    "jobs on several nodes": Mechanism("nodes", LAW + "team.Team.spans_nodes", False),
    "slow account": Mechanism("nodes", LAW + "account.SHARED_HORIZON_S", HORIZON_S),
    "convexity": Mechanism("nodes", LAW + "curve.Curve._by_lower_caps", lambda *_: inf),
    "probing past the budget": Mechanism("nodes", LAW + "probes.TOO_SLOW_ON_NODES", 1.0),
    "longer references": Mechanism("slack", LAW + "law.MANY_WINDOWS", 0),
    "probing together": Mechanism("slack", LAW + "probes.ALIKE", -inf),
    "free caps": Mechanism("slack", LAW + "probes.FREE", -inf),
    "waits at the edges": Mechanism("slack", LAW + "measure.WAIT_S", 0.0),
    "waiting idle": Mechanism("slack", LAW + "work_model.WAITING_SHARE", 0.0),
}


def without(name: str) -> object:
    """A context in which the mechanism is off."""
    return mock.patch(MECHANISMS[name].target, MECHANISMS[name].off)
