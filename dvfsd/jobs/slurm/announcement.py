"""What a prolog tells dvfsd about a job. It is stored and sent in this form, so its fields must stay."""

from msgspec import Struct

from dvfsd.base.text import printable
from dvfsd.config.schema import Jobs
from dvfsd.jobs.choice import grant
from dvfsd.jobs.records import Job, JobKind, Run
from dvfsd.jobs.request import Allocation, Request
from dvfsd.jobs.slurm.comment import read_choice


class Announcement(Struct, frozen=True):
    """One job, as its prolog sees it. Text that this version of Slurm does not give is empty."""

    job_id: str
    announced_wall_s: float  # When its prolog ran on this node.
    gpus: Allocation = Allocation()
    sluid: str = ""  # The name of its cgroup, from Slurm 26.05.
    het_job_id: str = ""  # Shared by the parts of a heterogeneous job, which run as one.
    comment: str = ""  # Only the words that are meant for dvfsd.
    partition: str = ""
    qos: str = ""
    account: str = ""
    end_wall_s: float | None = None  # When its time limit runs out.
    node_count: int | None = None
    cluster: str = ""
    start_wall_s: float | None = None  # The start by the controller's clock, which Slurm gives from 23.02.

    @property
    def run(self) -> Run:
        """Tells this job from others with its number. The prolog's time stands in for a missing start."""
        return Run(self.cluster, self.start_wall_s or round(self.announced_wall_s, 3))

    def request(self) -> Request:
        return Request(
            job=Job(self.job_id, JobKind.SLURM),
            choice=read_choice(self.comment),
            gpus=self.gpus,
            alias=self.sluid,
            group=self.het_job_id or self.job_id,
            spans_nodes=(self.node_count or 1) > 1 or bool(self.het_job_id),
            run=self.run,
            start_wall_s=self.announced_wall_s,
            end_wall_s=self.end_wall_s,
            partition=self.partition,
            qos=self.qos,
            account=self.account,
        )

    def warning(self, allowed: Jobs) -> str:
        """One line for the log if the job does not get what its comment asks for, else nothing."""
        warnings = " and ".join(grant(read_choice(self.comment), allowed).warnings)
        return warnings and printable(f'job {self.job_id}: the comment "{self.comment}" {warnings}')
