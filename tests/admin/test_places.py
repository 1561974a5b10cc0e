import os
from pathlib import Path

import pytest

from dvfsd.admin import places
from dvfsd.config.schema import Config
from testbed.needs import need_root

NOBODY = 65534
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
    ("part", "mode", "readable"),
    [
        ("home", 0o750, False),
        ("home", 0o711, True),
        ("home/profiles", 0o711, False),
        ("home/profiles/card.yaml", 0o600, False),
        ("home/profiles/card.yaml", 0o644, True),
        ("home/profiles/notes.txt", 0o600, True),
    ],
)
def test_the_service_reads_only_what_permissions_let_it(tmp_path, monkeypatch, part, mode, readable):
    need_root()
    monkeypatch.setattr(places, "HIDDEN_BY_SANDBOX", ())
    folder = tmp_path / "home/profiles"
    folder.mkdir(parents=True)
    for name in ("card.yaml", "notes.txt"):
        (folder / name).touch()
    os.chown(tmp_path / part, NOBODY, NOBODY)
    (tmp_path / part).chmod(mode)
    (tmp_path / "link").symlink_to(folder)
    for path in (folder, tmp_path / "link"):
        assert (places.profile_dir_problem(Config(profile_dir=path)) == "") == readable


def test_a_chroot_without_proc_gets_no_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "MOUNTS", tmp_path / "absent")
    assert places.state_dir_warning(Config()) == ""
