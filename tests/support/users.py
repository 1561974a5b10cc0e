"""Acting as an ordinary user, in a child of a test that runs as root."""

import os

from dvfsd.base.errors import DvfsdError

NOBODY = 65534


def as_user(action, groups=()):
    """What the action gives an ordinary user in these groups, as text, or else its error."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.setgroups(groups)
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            os.write(writing, str(action()).encode())
        except (DvfsdError, OSError) as error:
            os.write(writing, str(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return text
