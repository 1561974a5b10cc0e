import pytest
from msgspec.structs import replace

from dvfsd.jobs import store
from tests.support.jobs import announced


def test_announcements_come_back_oldest_first_until_taken(runtime_dir):
    jobs = [
        replace(announced(job_id, 0, comment="dvfsd:off"), announced_wall_s=n)
        for n, job_id in enumerate("931")
    ]
    for job in jobs:
        store.save_announcement(job)
    assert store.load_announcements() == jobs
    assert store.take_announcement("3") == jobs.pop(1)
    assert store.take_announcement("3") is None
    assert store.load_announcements() == jobs


def test_files_are_bounded_when_no_epilog_comes(runtime_dir, monkeypatch):
    monkeypatch.setattr(store, "MAX_JOBS", 3)
    for number in range(10):
        store.save_announcement(announced(str(number)))
    assert len(list((runtime_dir / "jobs").iterdir())) == 3


@pytest.mark.parametrize(
    "content",
    [b"", b'{"format": 1, "jo', b"\xff", b'{"format": 2, "job": {"job_id": "8", "announced_wall_s": 1}}'],
)
def test_a_torn_or_newer_file_is_reported_and_left(runtime_dir, caplog, content):
    store.save_announcement(announced("7"))
    bad = runtime_dir / "jobs/8.json"
    bad.write_bytes(content)
    assert store.load_announcements() == [announced("7")]
    assert store.take_announcement("8") is None
    assert bad.read_bytes() == content
    assert "8.json" in caplog.text
