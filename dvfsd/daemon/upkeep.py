"""Checking the runtime directory each second, to adopt holds that were left there and replace deleted files.

A hold is a demand that GPUs run at full speed, which a command leaves as a file if no daemon answers. The
files replaced here are the instance lock, the sockets, and the saved holds and jobs. The journal of settings
is not among them, since each GPU's actuator replaces its own entries.
"""

import logging
import math

from dvfsd.actuator.lock import InstanceLock
from dvfsd.base.errors import DvfsdError
from dvfsd.daemon.control.commands import Commands
from dvfsd.daemon.control.server import ControlSockets

log = logging.getLogger(__name__)

CHECK_S = 1.0


class Upkeep:
    def __init__(self, lock: InstanceLock, sockets: ControlSockets, commands: Commands) -> None:
        self._lock = lock
        self._sockets = sockets
        self._commands = commands
        self._due_s = -math.inf
        self._problem = ""

    def check(self, now_s: float) -> None:
        if now_s < self._due_s:
            return
        self._due_s = now_s + CHECK_S
        try:
            # The lock comes first: if another daemon has taken it meanwhile, the sockets are that one's.
            # Each call returns whether it replaced a file, and `|` makes both run. After a failed check the
            # state may still be unsaved, so it is saved then too.
            if self._lock.take() | self._sockets.serve() or self._problem:
                self._commands.save_state()
                log.warning("files were deleted from the runtime directory, and have been put back")
            self._commands.take_left_holds()
            self._problem = ""
        except DvfsdError as error:
            if str(error) != self._problem:
                log.error("the runtime directory has lost files, so restart dvfsd: %s", error)
            self._problem = str(error)
