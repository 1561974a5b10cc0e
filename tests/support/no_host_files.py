"""Makes the files of a dvfsd that is installed on this machine look absent to the tests.

Python children run a copy of this file as their `sitecustomize`, so it imports next to nothing.
"""

import errno
import os
import sys

HIDDEN = ("/etc/dvfsd/", "/var/lib/dvfsd/")
REFUSAL = "No such file or directory, as far as the tests know"
_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "sqlite3.connect"}  # Each starts with a path.


def install():
    sys.addaudithook(_audit)
    os.stat, os.lstat = _guarded(os.stat), _guarded(os.lstat)  # These two raise no audit event.


def _refuse_hidden(path):
    if isinstance(path, str | bytes | os.PathLike) and f"{os.fsdecode(path)}/".startswith(HIDDEN):
        raise FileNotFoundError(errno.ENOENT, REFUSAL, path)


def _audit(event, args):
    if event in _EVENTS:
        _refuse_hidden(args[0])


def _guarded(real):
    @staticmethod  # Python 3.10's pathlib keeps os.stat in a class, where a plain function would be bound.
    def stat(path, **options):
        _refuse_hidden(path)
        return real(path, **options)

    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):  # shutil asks.
        if real in abilities:
            abilities.add(stat)
    return stat


if __name__ == "sitecustomize":
    install()
