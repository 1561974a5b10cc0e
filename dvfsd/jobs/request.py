"""What a Slurm prolog tells dvfsd about a job."""

from collections.abc import Iterable

from msgspec import Struct

from dvfsd.records import Card


class Allocation(Struct, frozen=True):
    """A job's GPUs, in whichever terms Slurm's configuration gives them."""

    uuids: tuple[str, ...] = ()
    minor_numbers: tuple[int, ...] = ()  # The N of /dev/nvidiaN.
    positions: tuple[int, ...] = ()  # In NVML's order, among the cards that Slurm manages.
    among_minor_numbers: tuple[int, ...] = ()  # Those cards, unless it manages all.

    def includes(self, card: Card, cards: Iterable[Card]) -> bool:
        if card.uuid in self.uuids or card.minor_number in self.minor_numbers:
            return True
        managed = self.among_minor_numbers
        left_out = [other.index for other in cards if managed and other.minor_number not in managed]
        position = card.index - sum(index < card.index for index in left_out)
        return card.index not in left_out and position in self.positions


class Announcement(Struct, frozen=True):
    """Text that this version of Slurm does not give is empty."""

    job_id: str
    announced_wall_s: float
    gpus: Allocation = Allocation()
    sluid: str = ""  # The name of its cgroup, from Slurm 26.05.
    het_job_id: str = ""  # Shared by the parts of a heterogeneous job, which run as one.
    comment: str = ""  # Only the words that are meant for dvfsd.
    partition: str = ""
    qos: str = ""
    account: str = ""
    end_wall_s: float | None = None  # When its time limit runs out.
    node_count: int | None = None
