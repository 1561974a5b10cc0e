"""Which processes are a server's own, in a tree of processes that is written to a folder."""

import pytest

from dvfsd.servers.family import family_among

# A trainer, 10, starts a server, 11, whose engine has a worker. It also starts a second trainer, 14.
PARENTS = {10: 1, 11: 10, 12: 11, 13: 12, 14: 10, 20: 1}
GONE = 99


@pytest.mark.parametrize(("parent", "family"), [("python", {11, 13}), ("mpirun", {10, 11, 13, 14})])
def test_a_servers_processes_are_those_that_it_started_or_its_fellow_ranks(tmp_path, parent, family):
    for pid, parent_pid in PARENTS.items():
        (tmp_path / str(pid)).mkdir()
        name = parent if pid == 10 else "python"
        (tmp_path / f"{pid}/stat").write_text(f"{pid} ({name}) S {parent_pid}" + " 0" * 20)
    assert family_among({10, 11, 13, 14, 20, GONE}, 11, tmp_path) == family
