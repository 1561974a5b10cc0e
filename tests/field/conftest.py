import itertools
import zlib

import pytest

from testbed.standin.state import DRIVERS


@pytest.fixture
def standin(standin, request):
    """Cards take the drivers in turn, and each test starts at its own. None need run three times."""
    first = zlib.crc32(request.node.name.encode()) % len(DRIVERS)
    standin.drivers = itertools.islice(itertools.cycle(DRIVERS), first, None)
    return standin
