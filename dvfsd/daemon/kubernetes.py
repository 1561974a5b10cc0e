"""The daemon on a Kubernetes node: its pods' requests, and its own ConfigMap.

A pod's request is what it asks of dvfsd in its annotations, such as a slowdown budget.
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from dvfsd.base.errors import InputError
from dvfsd.base.paths import node_name
from dvfsd.base.text import printable
from dvfsd.config.schema import Kubernetes
from dvfsd.daemon.loop import Loop
from dvfsd.jobs.choice import grant
from dvfsd.jobs.request import Request

if TYPE_CHECKING:
    from dvfsd.jobs.kubernetes.watch import PodWatch

log = logging.getLogger(__name__)


def check_client(settings: Kubernetes) -> None:
    if settings.watch and not find_spec("lightkube"):
        raise InputError("kubernetes.watch needs the client. Install dvfsd with its `kubernetes` extra.")


class Pods:
    """Passes on to the loop what the API server says of this node's pods, if the configuration asks."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._settings = Kubernetes()
        self._watch: PodWatch | None = None
        self._warnings: dict[str, str] = {}  # By job id, what has been logged.

    def follow(self, settings: Kubernetes) -> None:
        if settings == self._settings:
            return
        self.close()
        self._settings = settings

        # Each update lists every pod, so a loop that is behind needs only the latest.
        latest: deque[Mapping[str, Request] | None] = deque(maxlen=1)
        posted = threading.Event()

        def take() -> None:
            posted.clear()
            if latest:
                self._take(settings, latest.pop())

        def tell(pods: Mapping[str, Request] | None) -> None:
            latest.append(pods)
            if not posted.is_set():
                posted.set()
                self._loop.post(take)

        # With an empty dict, each pod runs at full speed until the API server has listed it. None says that
        # no list will come.
        tell({} if settings.watch else None)
        if settings.watch:
            from dvfsd.jobs.kubernetes.watch import PodWatch  # Late, since its client may not be installed.

            self._watch = PodWatch(node_name().lower(), settings.kubeconfig, tell)

    @property
    def problem(self) -> str:
        cause = watch.problem if (watch := self._watch) else ""
        return cause and printable(
            f"cannot follow the Kubernetes API ({cause}). Pods that are known keep their settings, "
            "and new ones run at full speed."
        )

    def close(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()

    def _take(self, settings: Kubernetes, pods: Mapping[str, Request] | None) -> None:
        if settings is not self._settings:  # This update is from a watch that has since been closed.
            return
        engine = self._loop.engine
        engine.set_pods(pods)
        logged, self._warnings = self._warnings, {}
        for job_id, pod in (pods or {}).items():
            if warning := " and ".join(grant(pod.choice, engine.config.jobs).warnings):
                self._warnings[job_id] = warning
                if warning != logged.get(job_id):
                    log.warning("%s", printable(f"pod {pod.namespace}/{pod.pod} {warning}"))


class ConfigMap:
    """Notices when the ConfigMap that holds the configuration has changed.

    The kubelet updates a ConfigMap's files by pointing the link "..data" beside them at a new folder.
    """

    def __init__(self, config_file: Path) -> None:
        self._link = config_file.parent / "..data"
        self._version = self._link.resolve() if os.path.lexists(self._link) else None

    def changed(self) -> bool:
        """Whether the link has moved since the last call. For a file outside a ConfigMap, no disk is read."""
        before = self._version
        self._version = before and self._link.resolve()
        return self._version != before
