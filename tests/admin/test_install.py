import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dvfsd.admin import install
from dvfsd.base.access import GROUP
from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.paths import shipped
from dvfsd.cli.service import install_service, uninstall_service
from dvfsd.config.load import load_config
from dvfsd.config.schema import Config
from testbed.daemon import wait_until
from testbed.needs import need, need_program, need_root

# By systemd's NEWS file, the newest of these is PrivateMounts, from 239. Check there before adding one.
DIRECTIVES_OF_239 = re.compile(
    "Description|After|Before|Wants|StartLimitIntervalSec|Type|Exec(StartPre|Start|Reload|StopPost)"
    "|WatchdogSec|TimeoutStopSec|Restart(|Sec|PreventExitStatus)|SyslogIdentifier|RuntimeDirectory(|Preserve)"
    "|StateDirectory|CapabilityBoundingSet|NoNewPrivileges|Private(Tmp|Mounts)|LockPersonality|WantedBy"
    "|Protect(System|Home|ControlGroups|KernelModules|KernelTunables)"
    "|Restrict(AddressFamilies|Namespaces|Realtime)|SystemCall(Architectures|Filter|ErrorNumber)"
    "|RestrictSUIDSGID"  # This is from 242, but Red Hat added it to the 239 of RHEL 8.
)


def files(root):
    return {path: (path.read_bytes(), path.stat().st_mode) for path in root.rglob("*") if path.is_file()}


def analyze(*arguments):
    program = need_program("systemd-analyze")
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    need("--offline" in usage, "needs systemd-analyze 250 or later")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def test_installing_again_changes_nothing_and_keeps_the_operators_configuration(tmp_path):
    install_service(root=tmp_path)
    (tmp_path / "etc/dvfsd/config.yaml").write_text("mode: control\n")
    before = files(tmp_path)
    install_service(root=tmp_path)
    assert files(tmp_path) == before
    assert (
        f"ExecStart={sys.executable} -I -m dvfsd run\n"
        in install.under(tmp_path, install.UNIT_FILE).read_text()
    )


def test_uninstalling_removes_only_the_services_files_and_may_be_repeated(tmp_path):
    install_service(root=tmp_path)
    (tmp_path / "var/lib/dvfsd/history.sqlite").write_text("kept")
    kept = files(tmp_path)
    for file in (install.UNIT_FILE, install.DROP_IN_FILE, install.SYSUSERS_FILE):
        del kept[install.under(tmp_path, file)]
    for _ in range(2):
        uninstall_service(root=tmp_path)
        assert files(tmp_path) == kept


def test_systemd_makes_the_group_that_the_daemon_looks_for(tmp_path):
    need_root()
    install_service(root=tmp_path)
    subprocess.run([need_program("systemd-sysusers"), f"--root={tmp_path}", "dvfsd.conf"], check=True)
    assert (tmp_path / "etc/group").read_text().startswith(f"{GROUP}:")


def test_a_package_takes_over_from_an_earlier_installation_and_keeps_its_places(tmp_path, monkeypatch):
    config = tmp_path / "site.yaml"
    config.write_text("state_dir: /srv/dvfsd\n")
    install_service(config, root=tmp_path)
    monkeypatch.setattr(sys, "prefix", str(install.PACKAGE_HOME))
    install_service(config, root=tmp_path)
    assert not install.under(tmp_path, install.UNIT_FILE).exists()
    drop_in = install.under(tmp_path, install.DROP_IN_FILE).read_text()
    assert f"ExecStart=\nExecStart=/usr/bin/dvfsd run --config {config}\n" in drop_in
    assert "ReadWritePaths=-/srv/dvfsd\n" in drop_in
    assert [path for path, (text, _) in files(tmp_path).items() if sys.executable.encode() in text] == []


def test_a_machine_without_systemd_gets_one_message(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DvfsdError, match="no systemctl"):
        install.systemctl("enable", install.UNIT)


def test_a_bad_configuration_installs_nothing(tmp_path):
    (tmp_path / "bad.yaml").write_text("slowdown_budget: 5\n")
    with pytest.raises(InputError, match="ambiguous"):
        install_service(config=tmp_path / "bad.yaml", root=tmp_path / "root")
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize("folder", ["venv", "my venv 100% $HOME é"])
def test_systemd_accepts_the_unit_and_scores_it_well_wherever_dvfsd_is(tmp_path, folder):
    python = tmp_path / folder / "python"
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    unit = tmp_path / install.UNIT
    command, site = [str(python), "-m", "dvfsd"], python.parent
    # systemd reads a drop-in as if it followed the unit.
    unit.write_text(
        install.render_unit(command) + install.render_drop_in(command, site / "c.yaml", site, site)
    )
    verified = analyze("verify", "--recursive-errors=no", unit)
    assert verified.returncode == 0, verified.stderr
    scored = analyze("security", "--offline=true", "--threshold=35", unit)
    assert scored.returncode == 0, scored.stdout


def test_a_path_that_systemd_cannot_run_is_refused():
    with pytest.raises(DvfsdError, match="quote or backslash"):
        install.render_unit(["/opt/it's/python"])


def test_the_unit_needs_only_systemd_239():
    directives = re.findall(r"^(\w+)=", (shipped("systemd") / install.UNIT).read_text(), re.M)
    assert "ExecStopPost" in directives
    assert [name for name in directives if not DIRECTIVES_OF_239.fullmatch(name)] == []


def test_an_installed_slurm_script_passes_odd_paths_whole(runtime_dir):
    need_program("setsid")
    echo = [sys.executable, "-ISc", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    script = install.render_slurm_script("epilog", echo, Path("/etc/it's $a; file"))
    subprocess.run(["sh", "-c", script], check=True)
    printed = wait_until((runtime_dir / "epilog.log").read_text)
    assert json.loads(printed) == ["job", "end", "--config", "/etc/it's $a; file"]


def test_the_example_configuration_is_the_default_and_its_examples_are_valid(tmp_path):
    example = shipped("systemd") / "config.yaml"
    assert load_config(example) == Config()
    _, examples = example.read_text().split("\n## ", 1)
    (tmp_path / "all.yaml").write_text("#" + re.sub(r"^# ", "", examples, flags=re.M))
    assert load_config(tmp_path / "all.yaml").jobs.rules[0].partition == "debug"


def test_code_that_only_root_can_change_is_fit_to_run_as_root_and_other_code_is_not(tmp_path):
    install.check_fit_for_root([Path("/usr/bin/env")])
    tmp_path.chmod(0o777)
    with pytest.raises(DvfsdError, match=f"other than root can change {tmp_path}"):
        install.check_fit_for_root([tmp_path])


def test_code_that_the_sandbox_would_hide_is_refused():
    with pytest.raises(DvfsdError, match="sandbox hides /tmp"):
        install.check_fit_for_root([Path("/tmp")])


def test_an_image_is_set_up_for_its_own_configuration(tmp_path):
    (tmp_path / "etc/dvfsd").mkdir(parents=True)
    (tmp_path / "etc/dvfsd/config.yaml").write_text("state_dir: /srv/dvfsd\n")
    install_service(root=tmp_path)
    assert "ReadWritePaths=-/srv/dvfsd\n" in install.under(tmp_path, install.DROP_IN_FILE).read_text()
    assert (tmp_path / "srv/dvfsd").is_dir()


def test_the_unit_waits_for_every_mount_that_it_needs_and_never_gives_up(tmp_path):
    config = tmp_path / "site.yaml"
    config.write_text("state_dir: /.srv/my-state é%\nprofile_dir: /apps/../site/profiles\n")
    install_service(config, root=tmp_path)
    unit = "".join(
        install.under(tmp_path, file).read_text() for file in (install.UNIT_FILE, install.DROP_IN_FILE)
    )
    places = [Path(sys.executable).parent, tmp_path, "/.srv", "/.srv/my-state é%", "/site", "/site/profiles"]
    escape = [need_program("systemd-escape"), "--path", "--suffix=mount", *places]
    mounts = set(subprocess.run(escape, capture_output=True, text=True, check=True).stdout.split())
    for directive in ("Wants", "After"):
        assert mounts <= set(" ".join(re.findall(rf"^{directive}=(.*)", unit, re.M)).split())
    assert "\nRequires" not in unit
    assert "StartLimitIntervalSec=0\n" in unit


def test_a_configuration_that_the_service_could_not_rely_on_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(install, "write_files", lambda *_: pytest.fail("it went on to install"))
    config = tmp_path / "config.yaml"
    config.write_text("state_dir: /tmp/dvfsd-state\n")
    config.chmod(0o666)
    with pytest.raises(DvfsdError, match=f"can change {config}.*Copy the configuration"):
        install_service(config)
    monkeypatch.setattr(install, "CONFIG_FILE", config)
    with pytest.raises(DvfsdError, match=r"sandbox hides /tmp.*Set state_dir"):
        install_service()
    config.write_text("profile_dir: /var/tmp/profiles\n")
    with pytest.raises(DvfsdError, match="cannot read profile_dir: its sandbox hides /var/tmp"):
        install_service()


def test_a_root_that_cannot_be_written_gets_one_message(tmp_path):
    (tmp_path / "etc").touch()
    with pytest.raises(DvfsdError, match=f"cannot write under {tmp_path}: .*sudo"):
        install_service(root=tmp_path)
