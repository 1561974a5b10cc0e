import re
from pathlib import Path

import pytest

from dvfsd.admin import places
from dvfsd.config.schema import Config
from dvfsd.paths import shipped

MOUNTS = r"""20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
30 20 0:40 / /site rw shared:2 - autofs systemd-1 rw
31 30 0:41 / /site rw - lustre server:/fs rw
32 31 8:2 / /site/local rw - xfs /dev/sdb rw
33 20 0:42 / /our\040share rw - fuse.glusterfs server:/volume rw
"""


@pytest.mark.parametrize(
    ("state_dir", "shared"),
    [("/site/dvfsd", True), ("/our share", True), ("/site/local/dvfsd", False), ("/sites/dvfsd", False)],
)
def test_a_state_dir_on_the_network_gets_a_warning(tmp_path, monkeypatch, state_dir, shared):
    (tmp_path / "mounts").write_text(MOUNTS)
    monkeypatch.setattr(places, "MOUNTS", tmp_path / "mounts")
    assert bool(places.state_dir_warning(Config(state_dir=Path(state_dir)))) == shared


@pytest.mark.parametrize(
    ("folder", "readable"),
    [("hidden", False), ("hidden/later", False), ("link", False), ("linked_file", False), ("private", True)],
)
def test_the_service_reads_all_that_its_sandbox_does_not_hide(tmp_path, monkeypatch, folder, readable):
    monkeypatch.setattr(places, "HIDDEN_BY_SANDBOX", (tmp_path / "hidden",))
    for name in ("hidden", "linked_file", "private"):
        (tmp_path / name).mkdir(0o700)
    (tmp_path / "link").symlink_to("hidden")
    (tmp_path / "linked_file/card.yaml").symlink_to("../hidden/card.yaml")
    assert (places.profile_dir_problem(Config(profile_dir=tmp_path / folder)) == "") == readable


def test_no_permission_stops_the_service_from_reading():
    unit = (shipped("systemd") / "dvfsd.service").read_text()
    assert re.search("^CapabilityBoundingSet=.*CAP_DAC_READ_SEARCH", unit, re.MULTILINE)
