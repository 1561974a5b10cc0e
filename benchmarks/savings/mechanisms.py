"""Each mechanism of the law, how to switch it off, and the kind of case that shows what it earns."""

from math import inf
from typing import NamedTuple
from unittest import mock

from dvfsd.estimate.clock_gap import Gap
from dvfsd.estimate.regression import Normal
from dvfsd.estimate.response import Point
from dvfsd.estimate.rows import Row
from dvfsd.policy.adaptive.account import HORIZON_S, charges_on_one_node
from dvfsd.policy.adaptive.slots import STEP_S
from dvfsd.sampler.records import Amounts

NOTHING = Normal(0.0, 0.0)
ESTIMATE, LAW, TEAMS = "dvfsd.estimate.", "dvfsd.policy.adaptive.", "dvfsd.policy.adaptive.teams."


class Mechanism(NamedTuple):
    cases: str
    target: str
    off: object


def _point_by_work_alone(row: Row, amounts: Amounts) -> Point:
    return Point(row.cap_mhz, amounts, row.busy_s)


MECHANISMS = {
    "bytes check cycles": Mechanism(
        "slow lock", ESTIMATE + "time_model.TimeModel._clock_gap", lambda *_: Gap()
    ),
    "pipes": Mechanism("varied, slow lock", ESTIMATE + "time_model.TimeModel._by_pipes", None),
    "tilt": Mechanism("varied, clock", ESTIMATE + "response.TILT_SD", 1e-9),
    "unresolved gap": Mechanism("slow lock", ESTIMATE + "clock_gap.SEEN_GAP", 0.0),
    "gap without GPM": Mechanism(
        "throttled, slow lock", ESTIMATE + "time_model.TimeModel._gap_without_gpm", 0.0
    ),
    "starts and stops": Mechanism("bursts", ESTIMATE + "power_model.SKEW_S", 0.0),
    "idle noise": Mechanism("bursts", ESTIMATE + "time_model._point", _point_by_work_alone),
    "limit follows clock": Mechanism("faint work", "dvfsd.sampler.work.KEPT_SHARE", 1.0),
    "paired test": Mechanism("teams", TEAMS + "loads.MIN_STANDARD_ERRORS", 0.0),
    "weak first pass": Mechanism("short, slow lock", ESTIMATE + "regression.FIRST_PASS_TRUST", 1.0),
    "hysteresis": Mechanism("recorded", LAW + "keep.HYSTERESIS", 0.0),
    "least gain": Mechanism("recorded", LAW + "keep.MIN_GAIN", 0.0),
    "step in power": Mechanism("limited cards", ESTIMATE + "power_model.STEP_SD", 0.0),
    "no probes in debt": Mechanism("phases on nodes", LAW + "law.PROBING_ALLOWANCE", -1.0),
    "no easy phases in debt": Mechanism("phases on nodes", LAW + "account.DEEP_DEBT", inf),
    "reserve": Mechanism("short", LAW + "account.RESERVE_S", 0.0),
    "rarer references": Mechanism("long", LAW + "law.YOUNG_S", inf),
    "longer horizon": Mechanism("long", LAW + "account.HORIZON_OPEN_SHARE", 0.0),
    "dips": Mechanism("mixes", "dvfsd.sampler.work.STEADY_BUSY_PCT", inf),
    "two balances": Mechanism("noisy nodes", TEAMS + "nodes.charges", charges_on_one_node),
    "headroom": Mechanism("nodes with GPM", TEAMS + "nodes.headroom", lambda *_: 0.0),
    "following": Mechanism("nodes with GPM", TEAMS + "nodes.recent_slowdown", lambda *_: 0.0),
    "deeper probes": Mechanism("noisy nodes", TEAMS + "nodes.DEEPER_PROBES", 0),
    "masked probes": Mechanism("saturated nodes", TEAMS + "nodes.masked_slowdown", lambda *_: 0.0),
    "first reference": Mechanism("noisy nodes", TEAMS + "nodes.FIRST_REFERENCE_S", STEP_S),
    "longer probes": Mechanism("noisy nodes", TEAMS + "nodes.STEPS_WITHOUT_GPM", 1),
    "bursts of traffic": Mechanism("accumulating nodes", "dvfsd.sampler.work.STEADY_POLLS", inf),
    "slow accounts": Mechanism("fleet", TEAMS + "nodes.HORIZON_S", HORIZON_S),
    "FLOPs' excess": Mechanism("misleading bytes", ESTIMATE + "time_model.MIN_FLOPS_SHARE", inf),
    "light load": Mechanism("light work", ESTIMATE + "curve.FULL_LOAD", 1e-9),
    "excess on curves": Mechanism("other cards", ESTIMATE + "time_model.MIN_FLOPS_SHARE", inf),
    "load on curves": Mechanism("other cards", ESTIMATE + "curve.FULL_LOAD", 1e-9),
    "saturation": Mechanism("saturated", ESTIMATE + "curve.MASKED_SLOWDOWN", 0.0),
    "saturation in streams": Mechanism("streams", ESTIMATE + "curve.MASKED_SLOWDOWN", 0.0),
    "kinds": Mechanism("phases", ESTIMATE + "followed.FollowedKind.follows", lambda *_: True),
    "mixed windows": Mechanism("phases", ESTIMATE + "followed.PHASED_SHARE", inf),
    "hard phases": Mechanism("phases", LAW + "keep.HARD_PHASE", inf),
    "easy phases": Mechanism("phases", LAW + "keep.EASY_WINDOWS", inf),
    "throttled polls": Mechanism("mixes", "dvfsd.sampler.work.THROTTLE_DEPTH", inf),
    "test for change": Mechanism("changes", ESTIMATE + "change.ROW_COUNTS", ()),
    "heat": Mechanism("hot cards", ESTIMATE + "throttles.MIN_HOT_BUSY_SHARE", inf),
    "overlap": Mechanism("run time", ESTIMATE + "progress_model.ProgressModel.overlap", lambda *_: NOTHING),
    "longer references": Mechanism("slack", TEAMS + "team.UNEQUAL_WINDOWS", 0),
    "cheap caps": Mechanism("slack", TEAMS + "team.CHEAP", -inf),
    "unseen delay": Mechanism("slack", TEAMS + "team.UNSEEN_DELAY", 0.0),
    "probes into slack": Mechanism("opaque slack", TEAMS + "team.slack_probe_mhz", lambda *_: None),
    "slack as a prior": Mechanism("slack", TEAMS + "slack.SAME_SHARE", inf),
}


def without(name: str) -> object:
    """A context in which the mechanism is off."""
    return mock.patch(MECHANISMS[name].target, MECHANISMS[name].off)
