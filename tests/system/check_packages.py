"""The .deb and the .rpm: `make test-packages`. They are installed only in a chroot or in QEMU."""

import gzip
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dvfsd import __version__
from dvfsd.cli.main import COMMANDS
from testbed.daemon import CHECKOUT
from testbed.needs import need_program
from tests.system import guest_package, machine
from tests.system.machine import GUEST_PYTHON, run

BUILD = (sys.executable, CHECKOUT / "packaging/build_packages.py")
# lintian refuses an address with no domain. This one is reserved, and so is nobody's.
MAINTAINER = ("--maintainer", "Test build <build@dvfsd.example>")
BUNDLE = re.compile(r"usr/lib/dvfsd/lib/python[\d.]+/site-packages/(?!dvfsd/)")
# What the chroot runs can neither outlive it nor reach a network.
OWN_NAMESPACES = ("unshare", "--mount", "--net", "--pid", "--fork", "--kill-child")
ENABLED = "etc/systemd/system/multi-user.target.wants/dvfsd.service"

pytestmark = pytest.mark.timeout(machine.BOOT_TIMEOUT_S + 300)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    for program in ("dh", "rpmbuild"):
        need_program(program)
    dist = tmp_path_factory.mktemp("dist")
    run(*BUILD, "deb", "rpm", "--python", GUEST_PYTHON, *MAINTAINER, "--out", dist, umask=0o077)
    return {package.suffix: package for package in dist.iterdir()}


@pytest.fixture(scope="module")
def unpacked(packages, tmp_path_factory):
    tree = tmp_path_factory.mktemp("unpacked") / "deb"
    run("dpkg-deb", "--raw-extract", packages[".deb"], tree)
    return tree


@pytest.fixture
def root(tmp_path):
    yield machine.copy_guest(tmp_path)
    shutil.rmtree(tmp_path)


def inside(root, *command):
    return (*OWN_NAMESPACES, "chroot", root, "env", "-i", "PATH=/usr/sbin:/usr/bin", *command)


def unpack_rpm(package, folder):
    need_program("cpio")
    archive = subprocess.run(["rpm2cpio", package], capture_output=True, check=True).stdout
    subprocess.run(["cpio", "--quiet", "-id"], input=archive, cwd=folder, check=True)


def contents(tree, *folders):
    files = (file for folder in folders for file in (tree / folder).rglob("*") if not file.is_symlink())
    return {file.relative_to(tree): file.is_file() and file.read_bytes() for file in files}


def test_lintian_finds_no_error_but_in_the_bundled_libraries(packages):
    output = run(need_program("lintian"), "--fail-on", "none", packages[".deb"])
    errors = [line for line in output.splitlines() if line.startswith("E: ")]
    assert errors, "lintian has always found libyaml inside PyYAML, so it may not have run"
    bundling = re.compile(rf"E: dvfsd: (embedded-library \S+|unstripped-binary-or-object) \[{BUNDLE.pattern}")
    assert [error for error in errors if not bundling.match(error)] == []


def test_both_packages_hold_the_files_that_install_service_writes(packages, unpacked, tmp_path):
    unpack_rpm(packages[".rpm"], tmp_path)
    shared = ("etc", "usr/bin", "usr/lib/dvfsd", "usr/lib/sysusers.d", "usr/share/bash-completion")
    assert contents(tmp_path, *shared) == contents(unpacked, *shared)
    for tree in (unpacked, tmp_path):
        [unit] = tree.glob("**/lib/systemd/system/dvfsd.service")
        for packaged, source in [
            (unit, "dvfsd.service"),
            (tree / "etc/dvfsd/config.yaml", "config.yaml"),
            (tree / "usr/lib/sysusers.d/dvfsd.conf", "dvfsd.sysusers"),
        ]:
            assert packaged.read_text() == (CHECKOUT / "systemd" / source).read_text()
        page = gzip.decompress((tree / "usr/share/man/man1/dvfsd.1.gz").read_bytes()).decode()
        assert f'"dvfsd {__version__}"' in page
        assert (tree / "usr/share/doc/dvfsd/CHANGELOG.md").is_file()  # The manual's upgrade steps lead there.


def test_the_packages_hold_no_path_of_the_machine_that_built_them(packages, unpacked):
    places = [str(place).encode() for place in (CHECKOUT, sys.prefix, "file:///tmp")]
    files = contents(unpacked, "DEBIAN", "etc", "usr/bin", "usr/lib")
    assert [name for name, data in files.items() if data and any(place in data for place in places)] == []


def test_the_targets_python_chooses_the_libraries_and_the_dependency(tmp_path):
    run(*BUILD, "rpm", "--python", "3.12", *MAINTAINER, "--out", tmp_path)
    [package] = tmp_path.glob(f"dvfsd-{__version__}-*.rpm")
    requires = run("rpm", "--query", "--package", "--requires", package).split()
    assert {name for name in requires if "python" in name} == {"python3.12"}
    compiled = re.findall(r"cpython-(\d+)-.*\.so", run("rpm", "--query", "--package", "--list", package))
    assert set(compiled) == {"312"}


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--python", "3.9", "from 3.10 on"),
        ("--python", "python3.12", "such as 3.12"),
        ("--maintainer", "", "MAINTAINER="),
        ("--extras", "cuda11", "not 'cuda11'"),
    ],
)
def test_a_bad_argument_builds_nothing(option, value, cause, tmp_path):
    command = [*BUILD, "deb", "--python", GUEST_PYTHON, *MAINTAINER, "--out", tmp_path, option, value]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, list(tmp_path.iterdir())) == (1, [])
    assert cause in refused.stderr


def test_the_unpacked_rpm_tunes_a_simulated_node_for_an_ordinary_user(packages, root):
    unpack_rpm(packages[".rpm"], root)
    script = """
        ip link set lo up && mount -t proc proc "$1/proc" &&
        exec chroot --userspec=65534:65534 "$1" env -i PATH=/usr/bin HOME=/tmp sh -c '
            dvfsd run --mode control --simulate h100 &
            until dvfsd status --json | grep "clock_cap_mhz.: *[1-9]"; do kill -0 $! || exit; sleep 1; done
            kill $! && wait $!'
    """
    assert "clock_cap_mhz" in run(
        "timeout", "-s", "KILL", "120", *OWN_NAMESPACES, "sh", "-c", script, "-", root
    )


@pytest.mark.parametrize("kind", [".deb", ".rpm"])
def test_in_a_chroot_a_package_installs_upgrades_and_goes_without_starting(kind, packages, root):
    """rpm runs its scripts in a Debian here, and so cannot check its dependencies."""
    shutil.copy(packages[".deb"], root / "srv/dvfsd.deb")
    rpm = (*OWN_NAMESPACES, "rpm", "--root", root, "--dbpath", "/var/lib/rpm", "--nodeps")
    install, remove = {
        ".deb": (
            inside(root, "dpkg", "--install", "/srv/dvfsd.deb"),
            inside(root, "dpkg", "--purge", "dvfsd"),
        ),
        ".rpm": ((*rpm, "--upgrade", "--replacepkgs", packages[".rpm"]), (*rpm, "--erase", "dvfsd")),
    }[kind]
    run(*install, umask=0o077)
    assert (root / ENABLED).is_symlink()
    assert not (root / "run/dvfsd").exists()
    assert re.search(r"^dvfsd:x:\d+:$", (root / "etc/group").read_text(), re.MULTILINE)
    [bytecode] = root.glob("usr/lib/dvfsd/lib/*/site-packages/dvfsd/cli/__pycache__/run.*.pyc")
    assert bytecode.stat().st_mode & bytecode.parent.stat().st_mode & 0o004
    assert all(name in run(*inside(root, "dvfsd", "--help")) for name in COMMANDS)

    (root / "etc/dvfsd/config.yaml").write_text("mode: control\n")
    run(*inside(root, "systemctl", "disable", "dvfsd"))
    run(*install)
    assert (root / "etc/dvfsd/config.yaml").read_text() == "mode: control\n"
    assert not (root / ENABLED).is_symlink()

    # This journal lists caps, and no driver is here to lift them.
    shutil.copytree(CHECKOUT / "tests/data/released/run", root / "run/dvfsd")
    refused = subprocess.run(remove, capture_output=True, text=True)
    assert refused.returncode != 0
    assert "the package stays" in refused.stderr
    assert run(*inside(root, "dvfsd", "--version")) == f"dvfsd {__version__}\n"

    shutil.rmtree(root / "run/dvfsd")
    run(*remove)
    assert not (root / "usr/lib/dvfsd").exists()


@pytest.fixture(scope="module")
def console(packages, unpacked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    root = machine.copy_guest(folder)
    machine.add_venv(root)
    shutil.rmtree(root / "var/lib/apt/lists")  # An emulated apt would spend minutes on Debian's catalogue.
    shutil.copy(packages[".deb"], f"{root}{guest_package.PACKAGE}")
    Path(f"{root}{guest_package.PACKAGE}").chmod(0o644)

    later = shutil.copytree(unpacked, folder / "later", symlinks=True)
    control = later / "DEBIAN/control"
    control.write_text(control.read_text().replace(f"Version: {__version__}", f"Version: {__version__}.1"))
    with (later / "etc/dvfsd/config.yaml").open("a") as example:
        example.write("# A later release has more to say.\n")
    run("dpkg-deb", "-Znone", "--build", later, f"{root}{guest_package.NEXT_PACKAGE}")
    return machine.boot(root, guest_package.__name__)


@pytest.mark.parametrize("step", [step.__name__ for step in guest_package.STEPS])
def test_the_deb_under_systemd(console, step):
    machine.assert_passed(console, step)
