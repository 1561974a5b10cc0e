"""Skipping a test that this machine cannot run, except in CI, where every test must run."""

import os
import shutil

import pytest


def need(condition: object, reason: str) -> None:
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must run this test, but it {reason}")
    pytest.skip(reason)


def need_program(name: str) -> str:
    """The program's path. An ordinary user's PATH often lacks the sbin directories."""
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    need(path, f"needs {name}")
    return str(path)


def need_root() -> None:
    need(os.geteuid() == 0, "needs root")
