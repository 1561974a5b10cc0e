"""Runs in the virtual machine of check_packages.py: the life of the .deb, by the manual's commands."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from testbed.standin import Code
from tests.system.guest import (
    CONFIG_FILE,
    NOBODY,
    VENV,
    VENV_DVFSD,
    as_member,
    configure,
    journal,
    run,
    slurm_job,
    take,
    unit,
    unlocked,
    wait_for_caps,
    wait_until,
)

PACKAGE = Path("/srv/dvfsd.deb")
NEXT_PACKAGE = Path("/srv/dvfsd-next.deb")  # It has a later version, and another example configuration.
APT_INSTALL = ("apt-get", "-qq", "install", "-o", "Dpkg::Options::=--force-confold")


def installed():
    return run("dpkg-query", "--show", "--showformat=${db:Status-Status}", "dvfsd") == "installed"


def cards():
    return json.loads(run("dvfsd", "status", "--json", user=NOBODY))["gpus"]


def starts_and_only_observes(node):
    run(*APT_INSTALL, PACKAGE)
    assert (unit("ActiveState"), unit("UnitFileState")) == ("active", "enabled")
    with slurm_job(node.gpus[0], 76):
        wait_until(lambda: cards()[0]["job_ids"] == ["76"])
        assert [card["mode"] for card in cards()] == ["observe", "observe"]
    assert node.writes() == []


def upgrades_under_a_running_job(node):
    with slurm_job(node.gpus[0], 77):
        configure(1200)
        configuration = CONFIG_FILE.read_text()
        run("systemctl", "reload", "dvfsd")
        wait_for_caps(node, 1200)

        # These are the two halves of an upgrade, between which a large one can spend minutes.
        run("dpkg", "--unpack", NEXT_PACKAGE)
        assert unit("ActiveState") == "inactive"
        assert unlocked(node)
        run("dpkg", "--force-confold", "--configure", "dvfsd")

        assert CONFIG_FILE.read_text() == configuration
        wait_for_caps(node, 1200)
        wait_until(lambda: cards()[0]["job_ids"] == ["77"])
    # Job 76 ended before the upgrade, so only the history from before can hold it.
    report = json.loads(run("dvfsd", "report", "--by", "job", "--json", **as_member()))
    assert {"76", "77"} <= {row["key"] for row in report["rows"] if row["energy_joules"] > 0}, report


def stays_while_a_card_cannot_be_restored(node):
    wait_for_caps(node, 1200)
    node.gpus[1].fail(Code.UNKNOWN, "ResetGpuLockedClocks")
    refused = subprocess.run(["dpkg", "--remove", "dvfsd"], capture_output=True, text=True)
    assert refused.returncode != 0
    assert f"could not restore {node.gpus[1].uuid}" in refused.stderr, refused.stderr
    assert installed()
    assert unit("ActiveState") == "active"
    node.gpus[1].recover()
    wait_for_caps(node, 1200)


def removal_restores_every_card_and_keeps_the_data(node):
    run("dpkg", "--remove", "dvfsd")
    assert unlocked(node)
    assert unit("ActiveState") == "inactive"
    assert not Path("/usr/lib/dvfsd").exists()
    assert CONFIG_FILE.exists()
    run("/etc/dvfsd/slurm/prolog")  # Slurm would drain the node if this failed.

    run("dpkg", "--purge", "dvfsd")
    assert not CONFIG_FILE.exists()
    assert not list(Path("/etc/systemd/system").rglob("dvfsd*"))
    assert Path("/var/lib/dvfsd/history.sqlite").exists()


def takes_over_from_install_service(node):
    """The configuration and the history are both in places of the site's own."""
    site = Path("/srv/site.yaml")
    site.write_text("mode: control\npolicy: fixed\nfixed_clocks_mhz: {memory: 1005}\nstate_dir: /srv/state\n")
    Path("/usr/bin/dvfsd").symlink_to(VENV / "bin/dvfsd")
    run(*VENV_DVFSD, "install-service", "--config", site)
    wait_for_caps(node, 1005)

    run(*APT_INSTALL, PACKAGE)
    run("dvfsd", "install-service", "--config", site)

    shutil.rmtree(VENV)
    assert not unit("FragmentPath").startswith("/etc/")
    assert (unit("ActiveState"), unit("UnitFileState")) == ("active", "enabled")
    assert Path(f"/proc/{unit('MainPID')}/cmdline").read_text().startswith("/usr/lib/dvfsd/bin/python")
    assert "/usr/bin/dvfsd job start --config /srv/site.yaml" in Path("/etc/dvfsd/slurm/prolog").read_text()
    assert all(map(Path.exists, Path("/etc/systemd/system").rglob("dvfsd*")))  # No link is left dangling.
    wait_for_caps(node, 1005)

    written_ns = Path("/srv/state/history.sqlite").stat().st_mtime_ns
    run("dvfsd", "uninstall-service")
    assert unlocked(node)
    assert (unit("ActiveState"), unit("UnitFileState")) == ("inactive", "disabled")
    assert Path("/srv/state/history.sqlite").stat().st_mtime_ns > written_ns
    assert "Traceback" not in journal()


STEPS = (
    starts_and_only_observes,
    upgrades_under_a_running_job,
    stays_while_a_card_cannot_be_restored,
    removal_restores_every_card_and_keeps_the_data,
    takes_over_from_install_service,
)

if __name__ == "__main__":
    os.environ["DEBIAN_FRONTEND"] = "noninteractive"
    take(STEPS)
