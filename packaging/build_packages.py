"""Builds the .deb and the .rpm: `make packages`, which docs/start/install.md explains.

Both hold one tree of files, which is laid out here. debhelper and rpmbuild then pack it, by the recipes in
debian/ and dvfsd.spec. Nothing in the tree is run or compiled, so the target's Python need not be at hand.
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
from email.utils import formatdate
from importlib.metadata import metadata
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

from describe_commands import bash_completion, man_page

from dvfsd import __version__
from dvfsd.admin.install import (
    PACKAGE_COMMAND,
    PACKAGE_HOME,
    SLURM_DIR,
    SLURM_SCRIPTS,
    UNIT,
    render_slurm_script,
    under,
)
from dvfsd.base.paths import CONFIG_FILE

PACKAGING = Path(__file__).resolve().parent
CHECKOUT = PACKAGING.parent
UV = (sys.executable, "-m", "uv", "--quiet")
# Compiled libraries must run on glibc 2.28, which is older than that of any system that the manual names.
WHEEL_PLATFORM = f"{platform.machine()}-manylinux_2_28"

LAUNCHER = f"""\
#!{PACKAGE_HOME}/bin/python -I
from dvfsd.cli.main import main

main()
"""


def run(*command: str | Path, folder: Path | None = None) -> None:
    if status := subprocess.run(command, cwd=folder).returncode:
        sys.exit(f"`{' '.join(map(str, command))}` failed with status {status}.")


def write(file: Path, text: str, mode: int = 0o644) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    file.chmod(mode)


def read(name: str) -> str:
    return (CHECKOUT / name).read_text(encoding="utf-8")


def lay_out_environment(home: Path, python: str, extras: str, work: Path) -> None:
    """A virtual environment on the system's Python, which keeps dvfsd's libraries apart from the system's."""
    run(*UV, "build", "--wheel", "--python", sys.executable, "--out-dir", work / "wheel", CHECKOUT)
    [wheel] = (work / "wheel").glob("*.whl")
    libraries = home / f"lib/python{python}/site-packages"
    # pip would choose the dependencies by the Python that runs it, where uv goes by the target's.
    target = ("--python-version", python, "--python-platform", WHEEL_PLATFORM, "--only-binary", ":all:")
    place = ("--python", sys.executable, "--target", libraries, "--link-mode", "copy")
    # A minimal system has no time zones, which schedules need.
    run(*UV, "pip", "install", *target, *place, f"{wheel}[{extras}]" if extras else wheel, "tzdata")

    # These hold paths of the machine that builds, or serve only uv.
    shutil.rmtree(libraries / "bin")
    for pattern in (".lock", "*.dist-info/direct_url.json", "*.dist-info/uv_cache.json"):
        for file in libraries.glob(pattern):
            file.unlink()

    write(home / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    write(home / "bin/package-steps", read("packaging/package-steps"), 0o755)
    (home / "bin/python").symlink_to(f"/usr/bin/python{python}")


def lay_out(tree: Path, python: str, extras: str, work: Path) -> None:
    """All of a package's files but the unit, whose place differs between systems."""
    lay_out_environment(under(tree, PACKAGE_HOME), python, extras, work)
    write(under(tree, Path(PACKAGE_COMMAND)), LAUNCHER, 0o755)
    write(under(tree, CONFIG_FILE), read("systemd/config.yaml"))
    for name in SLURM_SCRIPTS:
        write(under(tree, SLURM_DIR / name), render_slurm_script(name, [PACKAGE_COMMAND], None), 0o755)
    write(tree / "usr/lib/sysusers.d/dvfsd.conf", read("systemd/dvfsd.sysusers"))
    write(tree / "usr/share/man/man1/dvfsd.1", man_page())
    write(tree / "usr/share/bash-completion/completions/dvfsd", bash_completion())
    shutil.copytree(CHECKOUT / "docs", tree / "usr/share/doc/dvfsd/docs")
    for name in ("README.md", "CHANGELOG.md"):
        write(tree / "usr/share/doc/dvfsd" / name, read(name))
    run("chmod", "-R", "u=rwX,go=rX", tree)  # Whatever the builder's umask, root will run this code.


def build_deb(work: Path, python: str, maintainer: str) -> Path:
    source = work / "deb"
    debian = shutil.copytree(PACKAGING / "debian", source / "debian")
    shutil.copy(CHECKOUT / "systemd" / UNIT, debian)
    facts = {
        "version": __version__,
        "python": python,
        "maintainer": maintainer,
        "date": formatdate(localtime=True),
    }
    for name in ("control", "changelog"):
        write(debian / name, Template((debian / name).read_text(encoding="utf-8")).safe_substitute(facts))
    run("dpkg-buildpackage", "--build=binary", "--no-sign", folder=source)
    return next(work.glob("*.deb"))


def build_rpm(work: Path, python: str, maintainer: str) -> Path:
    macros = {
        "_topdir": work / "rpm",
        "tree": work / "tree",
        "checkout": CHECKOUT,
        "dvfsd_version": __version__,
        "target_python": python,
        "packager": maintainer,
    }
    defines = (f"--define={name} {value}" for name, value in macros.items())
    run("rpmbuild", "-bb", "--quiet", *defines, PACKAGING / "dvfsd.spec")
    return next(work.glob("rpm/RPMS/*/*.rpm"))


# By format: how it is built, the programs that this takes, and where those come from.
FORMATS = {
    "deb": (build_deb, ("dpkg-buildpackage", "dh"), "build-essential and debhelper"),
    "rpm": (build_rpm, ("rpmbuild",), "rpm on Debian and Ubuntu, or rpm-build on RHEL"),
}


def checked_arguments() -> argparse.Namespace:
    """The messages name the Makefile's variables, since that is where people give these."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="+", choices=FORMATS)
    parser.add_argument("--python", required=True, help="the version of the target's Python, such as 3.12")
    parser.add_argument("--maintainer", required=True, help="whom the packages name, as NAME <ADDRESS>")
    parser.add_argument("--extras", default="", help="dvfsd's extras to add, such as cuda12,plot")
    parser.add_argument("--out", type=Path, default=Path("dist"))
    given = parser.parse_args()

    if not re.fullmatch(r"3\.[1-9]\d", given.python):
        sys.exit(f"TARGET_PYTHON must be a version from 3.10 on, such as 3.12, and not {given.python!r}.")
    if not re.fullmatch(r"[^<>%\n]+ <[^<>%\s]+@[^<>%\s]+>", given.maintainer):
        sys.exit("A package must name who built it. Give MAINTAINER='Your Name <your address>'.")
    known = metadata("dvfsd").get_all("Provides-Extra")
    if unknown := set(filter(None, given.extras.split(","))) - set(known):
        sys.exit(f"EXTRAS takes some of {','.join(known)}, and not {min(unknown)!r}.")
    for name in given.formats:
        _, programs, source = FORMATS[name]
        if not all(map(shutil.which, programs)):
            sys.exit(f"To build the .{name}, install {source}. FORMATS=deb or FORMATS=rpm builds just one.")
    return given


def main() -> None:
    given = checked_arguments()
    given.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as folder:
        work = Path(folder)
        lay_out(work / "tree", given.python, given.extras, work)
        packages = [FORMATS[name][0](work, given.python, given.maintainer) for name in given.formats]
        for package in packages:
            print(f"Wrote {shutil.copy(package, given.out)}.")


if __name__ == "__main__":
    main()
