"""What the estimator is told about a GPU, and what it says that a setting did.

The estimator infers from a GPU's counters what a cap on its clock costs in time and saves in energy. A
profile holds the curves expected of the card's model, and a lever is the driver's control that sets a cap.
"""

import math
from enum import Enum
from typing import NamedTuple, Protocol

from msgspec import Struct

from dvfsd.config.records import Profile, SlowdownOf
from dvfsd.gpu.records import Card, Lever


class Subject(Protocol):
    """The GPU that is estimated, and the measure in which its slowdown is wanted."""

    @property
    def card(self) -> Card: ...

    @property
    def profile(self) -> Profile: ...

    @property
    def lever(self) -> Lever: ...

    @property
    def slowdown_of(self) -> SlowdownOf: ...


class BaselineSource(str, Enum):
    """How the baseline is known, which is the time and energy of the same work with no cap."""

    REFERENCE = "reference"  # Measured on this work, in windows with no cap.
    PROFILE = "profile"  # Modelled from the profile's curves.


class Traffic(Enum):
    """How an inference server's requests come."""

    REPLIES = "replies"  # They come whatever the server's speed, and each is answered token by token.
    PROMPTS = "prompts"  # They come whatever its speed, and end with their first token, as in prefill.
    CLOSED_LOOP = "closed_loop"  # Each client waits for its reply, so a slower server gets fewer of them.

    @property
    def keeps_pace(self) -> bool:
        """Whether a slower card takes no longer over all of the requests."""
        return self is not Traffic.CLOSED_LOOP


class Load(Struct, frozen=True):
    """What has been asked of an inference server so far. If it has several engines, it is their mean."""

    end_s: float = -math.inf  # The time of the last scrape that is counted.
    requests: float = 0.0
    replies_s: float = 0.0  # The time that their replies would take one by one, with no cap.
    step_s: float = math.inf  # The shortest time per token, which is that of a reply alone with no cap.
    engines: int = 1  # As many as its page shows queues.


class Doubt(NamedTuple):
    """How far below and above an estimate the truth may lie, where the counters leave that open."""

    below: float = 0.0
    above: float = 0.0


class Effect(Struct, frozen=True):
    """What the setting in force is estimated to do to the work, against no cap."""

    slowdown: float = 0.0  # Extra busy time, as a share of the uncapped time.
    energy_ratio: float = 1.0  # Energy used, over what the same work would have cost.
    source: BaselineSource = BaselineSource.REFERENCE
    # The share of the extra busy time that overlaps the host's work, and so adds no run time.
    overlap: float = 0.0
    # In seconds of delay for each busy second. The delay is of busy time or of run time, as the budget is.
    delay_doubt: Doubt = Doubt()
    saving_doubt_w: Doubt = Doubt()
