"""Why the adaptive policy chose a cap.

The adaptive policy measures running work to find the clock cap of least energy within the slowdown budget. A
cause is the fixed word by which logs and history group its decisions.
"""

from enum import Enum


class Cause(str, Enum):
    # A few seconds with no cap, to measure the work at full speed.
    REFERENCE = "reference"
    # A few seconds in which a GPU of the job tries a lower clock.
    PROBE = "probe"
    # The usual case: the cap is the best that the model of the work shows.
    MEASURED = "measured"
    # The cap has a margin, since the counter that would show a slowdown is at its maximum.
    SATURATED = "saturated"
    # The GPU waits for a slower one of its job, and is capped so that it just keeps up.
    SLACK = "slack"
    # The cap may go no lower than the safe bound, for one of the reasons below.
    SAFE_BOUND = "safe_bound"
    # Full speed, since no lower clock is known to save energy within the budget.
    NO_SAVING = "no_saving"


class BoundReason(str, Enum):
    """Why a GPU may not go below the safe bound: the lowest cap at which any work keeps the budget."""

    LATENCY_SENSITIVE = "a GPU of the job is latency-sensitive"
    CLOCK_ADRIFT = "the job spans nodes and this node's clock is not synchronised"
    NO_REFERENCE = "this work has yet to be measured with all of the job's GPUs at full speed"
    NO_SIGNAL = "no counter shows this work's progress"
