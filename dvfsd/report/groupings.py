"""The ways in which a report's rows can be grouped."""

from collections.abc import Mapping
from enum import Enum

from msgspec import Struct

from dvfsd.ledger.records import ANSWERS


class By(str, Enum):
    PERIOD = "period"  # Hours, days or months, whichever fits.
    HOUR = "hour"
    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    YEAR = "year"
    GPU = "gpu"
    CLASS = "class"
    JOB = "job"
    ACCOUNT = "account"
    PARTITION = "partition"
    NAMESPACE = "namespace"
    SERVER = "server"
    NODE = "node"


BY_TIME = (By.PERIOD, By.HOUR, By.DAY, By.WEEK, By.MONTH, By.YEAR)
# Each of these values is also the name of a label that the history keeps for a job.
BY_JOB_LABEL = (By.ACCOUNT, By.PARTITION, By.NAMESPACE)


class Order(str, Enum):
    """Each value is what follows ORDER BY in the query for the rows."""

    KEY = "key"
    MOST_ENERGY_FIRST = "energy_j DESC, key"
    # `place` is the position at which a row was first inserted.
    AS_LOADED = "place"


class Grouping(Struct, frozen=True):
    noun: str  # What one row is, in a title or a message.
    order: Order
    # Sums that only this grouping's rows have. Each is a field of Row, and a column of its query.
    own_sums: tuple[str, ...] = ()
    # Each of these fields of Row is one of `own_sums` divided by another.
    own_ratios: Mapping[str, tuple[str, str]] = {}
    # A label that means something only on its own node gets the node's name before it in a merged report.
    local_labels: bool = False

    @property
    def title(self) -> str:
        return self.noun[0].upper() + self.noun[1:]


# A judged request or token was compared with a latency target, and a timely one met it.
_SERVER_RATIOS = {
    "joules_per_token": ("token_energy_joules", "tokens"),
    "timely_requests_ratio": ("timely_requests", "judged_requests"),
    "timely_tokens_ratio": ("timely_tokens", "judged_tokens"),
}

GROUPINGS = {
    **{by: Grouping(by.value, Order.KEY) for by in (*BY_TIME, By.CLASS, By.NODE)},
    **{by: Grouping(by.value, Order.MOST_ENERGY_FIRST) for by in (By.JOB, *BY_JOB_LABEL)},
    By.GPU: Grouping("GPU", Order.AS_LOADED, local_labels=True),
    By.SERVER: Grouping("server", Order.MOST_ENERGY_FIRST, own_sums=ANSWERS, own_ratios=_SERVER_RATIOS),
}
