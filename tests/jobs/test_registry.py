import pytest
from msgspec.structs import replace

from dvfsd.jobs.presence import LINGER_S
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.registry import MAX_JOBS, OVERDUE_S, VACATED_S, JobRegistry
from tests.support.jobs import START_WALL_S, at, process, requested, see, slurm

TRAINING, HELPER, NEXT = process(10), process(20), process(30)


@pytest.fixture
def registry():
    return JobRegistry()


def lead(registry, uuid="GPU-0"):
    tenant = registry.occupancy(uuid, at(0)).lead
    return tenant and tenant.job


def test_the_lead_holds_through_a_failed_list_a_blip_and_a_helper(registry):
    lists = [[TRAINING], None, None, [], [TRAINING], [HELPER, TRAINING], [TRAINING, HELPER], [TRAINING]]
    for second, jobs in enumerate(lists):
        see(registry, jobs, second)
        assert lead(registry) == TRAINING
    see(registry, None, 3600)
    assert lead(registry) == TRAINING


def test_a_helper_that_visits_during_a_pause_does_not_lead(registry):
    see(registry, [TRAINING], 0)
    see(registry, [TRAINING, HELPER], 30, busy=False)
    assert lead(registry) == TRAINING
    see(registry, [TRAINING], 31)
    assert lead(registry) == TRAINING


def test_a_successor_leads_at_once_and_an_empty_gpu_soon_has_no_lead(registry):
    see(registry, [TRAINING], 0)
    see(registry, [NEXT], 0.2)
    assert lead(registry) == NEXT
    see(registry, [], 1 + LINGER_S, busy=False)
    assert lead(registry) is None


def test_each_job_beside_a_resident_process_leads_in_turn(registry):
    see(registry, [HELPER], 0, busy=False)
    for second, job in ((10, TRAINING), (100, NEXT)):
        see(registry, [job, HELPER], second, busy=False)
        see(registry, [job, HELPER], second + 5)
        assert lead(registry) == job


def test_a_schedulers_job_leads_before_a_plain_process(registry):
    see(registry, [HELPER], 0)
    see(registry, [slurm("7"), HELPER], 1)
    assert lead(registry) == slurm("7")


def test_processes_with_no_cgroup_belong_to_the_job_that_was_given_the_gpu(registry):
    registry.start(requested("7", 0))
    assert see(registry, [TRAINING, HELPER], index=0) == (slurm("7"),)
    assert see(registry, [TRAINING], index=1) == (TRAINING,)


def test_a_process_that_could_be_either_of_two_jobs_counts_as_both(registry):
    registry.start(requested("7", 0))
    registry.start(requested("8", 0))
    assert see(registry, [TRAINING]) == (slurm("7"), slurm("8"))


def test_a_job_long_past_its_limit_stops_claiming_other_processes(registry):
    registry.start(requested("7", 0, end_wall_s=START_WALL_S + 60))
    assert see(registry, [TRAINING]) == (slurm("7"),)
    registry.expire(at(61 + OVERDUE_S))
    assert see(registry, [TRAINING], 62 + OVERDUE_S) == (TRAINING,)


def test_an_opaque_cgroup_name_becomes_the_jobs_number(registry):
    registry.start(requested("7", 0, sluid="sAAAAAAAAAAAAA"))
    registry.start(requested("8", 0, sluid="sBBBBBBBBBBBBB"))
    registry.start(requested("9", 1))
    opaque = [slurm("s" + letter * 13) for letter in "ABC"]
    assert see(registry, opaque, index=0) == (slurm("7"), slurm("8"), opaque[2])
    assert see(registry, opaque[2:], index=1) == (slurm("9"),)


def test_what_a_process_shows_of_itself_beats_the_allocation(registry):
    registry.start(requested("7", 0))
    jobs = (slurm("8"), Job("pod-1", JobKind.POD))
    assert see(registry, jobs) == jobs
    assert registry.occupancy("GPU-0", at(0)).jobs == jobs


@pytest.mark.parametrize("jobs", [None, ()])
def test_an_allocated_gpu_is_its_jobs_before_any_process_shows(registry, jobs):
    registry.start(requested("7", 0))
    assert see(registry, jobs) == jobs
    assert lead(registry) == slurm("7")


def test_the_end_of_a_job_vacates_what_it_was_given_and_what_it_used(registry):
    registry.start(requested("7", 0))
    for index, jobs in enumerate(([], [slurm("7")], [slurm("8")])):
        see(registry, jobs, index=index)
    assert registry.end("7", at(1)) == ("GPU-0", "GPU-1")
    assert registry.end("7", at(1)) == ()
    assert (lead(registry, "GPU-0"), lead(registry, "GPU-1")) == (None, None)
    assert [registry.occupancy(f"GPU-{index}", at(2)).just_vacated for index in range(3)] == [
        True,
        True,
        False,
    ]
    assert not registry.occupancy("GPU-0", at(1 + VACATED_S)).just_vacated


def test_jobs_whose_epilog_never_came_give_way_and_are_bounded(registry):
    for number in range(MAX_JOBS + 1):
        registry.start(requested(str(number), 0))
    newest = slurm(str(MAX_JOBS))
    see(registry, [newest])
    assert registry.occupancy("GPU-0", at(0)).jobs == (newest,)
    assert registry.request("0") is None
    assert registry.request("1") is not None


def test_a_job_past_its_limit_is_forgotten_only_once_it_has_left(registry):
    registry.start(requested("7", 0, end_wall_s=START_WALL_S + 60))
    late_s = 61 + OVERDUE_S
    see(registry, [slurm("7")], late_s)
    registry.expire(at(late_s))
    assert registry.request("7") is not None
    see(registry, [], late_s + 60)
    registry.expire(at(late_s + 60))
    assert registry.request("7") is None


def test_a_job_whose_epilog_never_came_loses_the_gpu_to_its_successor_and_keeps_its_choice(registry):
    registry.start(requested("7", 0, 1, comment="dvfsd:off"))
    registry.start(requested("8", 0))
    see(registry, [], index=1)
    see(registry, [slurm("8")])
    assert see(registry, [slurm("8"), HELPER], 1) == (slurm("8"),)
    see(registry, [], 2 + LINGER_S)
    assert [registry.occupancy(f"GPU-{index}", at(9)).jobs for index in (0, 1)] == [
        (slurm("8"),),
        (slurm("7"),),
    ]
    assert registry.request("7").choice.tune is False


def test_a_late_epilog_leaves_the_next_job_alone(registry):
    registry.start(requested("7", 0))
    registry.start(requested("8", 0))
    see(registry, [slurm("8")])
    assert registry.end("7", at(1)) == ()
    assert not registry.occupancy("GPU-0", at(1)).just_vacated


def test_a_prolog_that_its_epilog_overtook_claims_nothing_but_a_requeued_job_does(registry):
    registry.end("7", at(1))
    registry.start(requested("7", 0))
    assert see(registry, [NEXT], 2) == (NEXT,)
    registry.start(replace(requested("7", 0), start_wall_s=at(3).wall_s))
    assert see(registry, [NEXT], 4) == (slurm("7"),)


def test_ended_jobs_are_not_remembered_for_ever(registry):
    for number in range(MAX_JOBS + 1):
        registry.end(str(number), at(number))
    for job_id in "01":  # A prolog from before the job's end counts only if that end is forgotten.
        registry.start(replace(requested(job_id, 0), start_wall_s=at(-1).wall_s))
    assert [bool(registry.request(job_id)) for job_id in "01"] == [True, False]
