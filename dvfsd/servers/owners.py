"""Whose process may answer for a server. Any user can take the port of one that has stopped.

Such a stranger would be sent the server's API key, and could steer GPU clocks with false metrics.
"""

import os
import pwd
from collections.abc import Set

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import Server


class Owners:
    """Remembers who first listened for each server.

    It outlives a reload, or a stranger could become the first.
    """

    def __init__(self) -> None:
        self._first: dict[str, Set[int]] = {}  # By url.

    def trusts(self, server: Server, uids: Set[int]) -> bool:
        """Whether the port's owners are all root, dvfsd's own user or the server's configured `user`.

        An untrusted server is still read, but gets no key and steers only its own job's GPUs. This raises if
        the port has been taken from `user` or, with none configured, from its first owner.
        """
        others = uids - {0, os.geteuid()}  # These two could read the key and set the clocks by themselves.
        if server.user:
            if strangers := others - {_uid(server.user)}:
                raise DvfsdError(
                    f"its port belongs to {names(strangers)}, and not to {server.user}. "
                    "Stop that process, or correct `user`."
                )
            return True
        first = self._first.setdefault(server.url, uids) if uids else uids
        if strangers := others - first:
            raise DvfsdError(
                f"its port has passed from {names(first)} to {names(strangers)}. "
                "Stop that process or, if it is the server, name its `user`."
            )
        return not others


def names(uids: Set[int]) -> str:
    return " and ".join(f"the user {_name(uid)}" for uid in sorted(uids))


def _name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _uid(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except KeyError:
        raise DvfsdError(f"this node has no user {user}. Correct `user`, or give the number.") from None
