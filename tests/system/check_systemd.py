"""The shipped unit under a real systemd: `make test-systemd`. The steps are in guest_service.py."""

import pytest

from tests.system import guest_service, machine

pytestmark = pytest.mark.timeout(machine.BOOT_TIMEOUT_S + 300)


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    root = machine.copy_guest(tmp_path_factory.mktemp("guest"))
    machine.add_venv(root)
    return machine.boot(root, guest_service.__name__)


@pytest.mark.parametrize("step", [step.__name__ for step in guest_service.STEPS])
def test_the_service(console, step):
    machine.assert_passed(console, step)
