"""What a scheduler says of a job, in the same terms for Slurm and for Kubernetes."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from dvfsd.gpu.records import Card
from dvfsd.jobs.choice import Choice
from dvfsd.jobs.records import Job, Run


class Allocation(Struct, frozen=True):
    """A job's GPUs, in whichever terms Slurm's configuration gives them."""

    uuids: tuple[str, ...] = ()
    minor_numbers: tuple[int, ...] = ()  # The N of /dev/nvidiaN.
    positions: tuple[int, ...] = ()  # Their places in NVML's order, among the cards that Slurm manages.
    among_minor_numbers: tuple[int, ...] = ()  # The cards that Slurm manages, if that is not all of them.

    def includes(self, card: Card, cards: Iterable[Card]) -> bool:
        if card.uuid in self.uuids or card.minor_number in self.minor_numbers:
            return True
        # Slurm does not count the cards that it does not manage, so each of those before this card puts its
        # position one below its NVML index.
        managed = self.among_minor_numbers
        left_out = [other.index for other in cards if managed and other.minor_number not in managed]
        position = card.index - sum(index < card.index for index in left_out)
        return card.index not in left_out and position in self.positions


class Request(Struct, frozen=True):
    """One job, with what its user asks of dvfsd. Text that its scheduler does not give is empty."""

    job: Job
    choice: Choice = Choice()  # As its user wrote it. The operator's limits may change while the job runs.
    gpus: Allocation = Allocation()  # Empty when only its processes show where it runs.
    alias: str = ""  # The name of its cgroup, where that is not its id.
    group: str = ""  # Jobs that are parts of one larger job have the same group, on every node.
    spans_nodes: bool = False
    run: Run | None = None  # Tells apart Slurm jobs that had the same id. A pod's id is never used again.
    start_wall_s: float = 0.0  # When its prolog ran here.
    end_wall_s: float | None = None  # When its time limit runs out.
    partition: str = ""
    qos: str = ""
    account: str = ""
    namespace: str = ""
    pod: str = ""
    leader: str = ""  # For a LeaderWorkerSet's worker, the pod that serves the group's metrics.
    labels: Mapping[str, str] = {}

    @property
    def billed_to(self) -> dict[str, str]:
        """What history keeps of the job beside its id, for reports to group by."""
        labels = {
            "account": self.account,
            "partition": self.partition,
            "namespace": self.namespace,
            "pod": self.pod,
        }
        return {label: value for label, value in labels.items() if value}
