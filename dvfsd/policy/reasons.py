"""Why the adaptive policy chose a cap."""

from enum import Enum


class Cause(str, Enum):
    REFERENCE = "reference"
    PROBE = "probe"
    MEASURED = "measured"
    SATURATED = "saturated"
    SLACK = "slack"
    SAFE_BOUND = "safe_bound"
    NO_SAVING = "no_saving"


class BoundReason(str, Enum):
    """Why a GPU may not go below the safe bound: the lowest cap at which any work keeps the budget."""

    LATENCY_SENSITIVE = "a GPU of the job is latency-sensitive"
    CLOCK_ADRIFT = "the job spans nodes and this node's clock is not synchronised"
    NO_REFERENCE = "this work has yet to be measured with all of the job's GPUs at full speed"
    NO_SIGNAL = "no counter shows this work's progress"
