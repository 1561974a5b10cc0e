"""Following one node's pods in the API server. No other module imports the client, which is an extra.

A pod's request is what it asks of dvfsd. Leader and worker pods are those of a LeaderWorkerSet, in which the
leader serves the metrics for its whole group.
"""

import asyncio
import random
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from lightkube import KubeConfig
from lightkube.config.client_adapter import AsyncClient, ConnectionParams
from msgspec import Struct

from dvfsd.base.errors import DvfsdError
from dvfsd.jobs.kubernetes.pods import led_by, pod_request
from dvfsd.jobs.request import Request

# A connection that dies silently looks like a quiet node, so each one is replaced after this long.
SESSION_S = 300
# The server is asked to end a watch this much sooner, since it then sends the version to go on from.
SESSION_MARGIN_S = 30
FIRST_RETRY_S = 1.0
LAST_RETRY_S = 30.0
MAX_EVENT_BYTES = 4 * 2**20  # By default, etcd stores no object over 1.5 MiB.
PODS_PATH = "api/v1/pods"
ANY_VERSION = "0"  # Asks for a list from the server's cache. With no version, it would read etcd.
EXPIRED = 410  # The server answers with this HTTP status if the resource version is too old to watch from.


class _Version(Struct, frozen=True, rename="camel"):
    resource_version: str = ANY_VERSION


class _List(Struct, frozen=True):
    metadata: _Version
    items: list[msgspec.Raw] | None = None  # Decoded one at a time, to keep few in memory.


class _Event(Struct, frozen=True):
    type: str
    object: dict[str, Any]


class PodWatch:
    """After each change, calls `listener` on a thread of its own with every pod's request, by job id.

    While the server cannot be followed the listener hears nothing, so what it was last told stands.
    """

    def __init__(
        self, node_name: str, kubeconfig: Path | None, listener: Callable[[Mapping[str, Request]], None]
    ) -> None:
        self._kubeconfig = kubeconfig
        self._listener = listener
        self._own = _Selection(f"spec.nodeName={node_name}", kubeconfig, self._take_pods)
        self._pods: Mapping[str, Request] = {}
        # A worker pod takes its terms from its group's leader pod, which may be on any node, so each leader
        # has a watch of its own. Both of these dicts are keyed by the leader's namespace and name.
        self._leaders: dict[tuple[str, str], Request | None] = {}
        self._followed: dict[tuple[str, str], tuple[_Selection, asyncio.Task[None]]] = {}
        self._event_loop = asyncio.new_event_loop()
        self._task = self._event_loop.create_task(self._own.follow())
        threading.Thread(target=self._run, name="pods", daemon=True).start()

    @property
    def problem(self) -> str:
        followed = self._followed.copy().values()  # The watch's thread may change it meanwhile.
        return self._own.problem or next((leader.problem for leader, _ in followed if leader.problem), "")

    def close(self) -> None:
        """End the watch without waiting, so the listener may yet be called."""
        self._event_loop.call_soon_threadsafe(self._task.cancel)

    def _run(self) -> None:
        self._event_loop.run_until_complete(asyncio.wait([self._task]))
        for _, task in self._followed.values():
            task.cancel()
            self._event_loop.run_until_complete(asyncio.wait([task]))
        self._event_loop.run_until_complete(self._event_loop.shutdown_asyncgens())
        self._event_loop.close()

    def _take_pods(self, pods: Mapping[str, Request]) -> None:
        self._pods = pods
        wanted = {(pod.namespace, pod.leader) for pod in pods.values() if pod.leader}
        for key in self._followed.keys() - wanted:
            _, task = self._followed.pop(key)
            task.cancel()
            self._leaders.pop(key, None)
        for key in wanted - self._followed.keys():
            selector = f"metadata.namespace={key[0]},metadata.name={key[1]}"
            leader = _Selection(selector, self._kubeconfig, partial(self._take_leader, key))
            self._followed[key] = leader, self._event_loop.create_task(leader.follow())
        self._notify_listener()

    def _take_leader(self, key: tuple[str, str], pods: Mapping[str, Request]) -> None:
        self._leaders[key] = next(iter(pods.values()), None)
        self._notify_listener()

    def _notify_listener(self) -> None:
        leaders = self._leaders
        self._listener(
            {key: led_by(pod, leaders.get((pod.namespace, pod.leader))) for key, pod in self._pods.items()}
        )


class _Selection:
    """The pods that fit one field selector."""

    def __init__(
        self, selector: str, kubeconfig: Path | None, listener: Callable[[Mapping[str, Request]], None]
    ) -> None:
        self.problem = ""
        self._selector = selector
        self._kubeconfig = kubeconfig
        self._listener = listener
        self._known: dict[str, Request] = {}
        self._version = ANY_VERSION  # The resource version of the latest list or event.

    async def follow(self) -> None:
        """List the pods and then watch them until cancelled, with exponential backoff after a failure."""
        retry_s, resumable = FIRST_RETRY_S, False
        while True:
            began_s = time.monotonic()
            try:
                resumable = await self._session(relist=not resumable)
            except Exception as error:  # No error of TLS, HTTP, the credentials or the API may end this loop.
                self.problem = str(error).partition("\n")[0] or type(error).__name__
                resumable = False
            ran_long = time.monotonic() - began_s > LAST_RETRY_S
            resumable &= ran_long  # Behind a proxy that cuts every watch short, only lists show changes.
            retry_s = FIRST_RETRY_S if ran_long else min(2 * retry_s, LAST_RETRY_S)
            # Every node loses the server at the same moment, and they must not all come back together.
            await asyncio.sleep(random.uniform(retry_s / 2, retry_s))

    async def _session(self, *, relist: bool) -> bool:
        """Watch over one connection. Return whether the next watch can resume from it, with no new list."""
        # lightkube's defaults would fall back on the user's kubeconfig, and on a proxy from the environment.
        path = self._kubeconfig
        credentials = KubeConfig.from_file(path) if path else KubeConfig.from_service_account()
        if (context := credentials.get()) is None:
            raise DvfsdError(f"{path} has no current-context")
        # The requests are made here, since lightkube's list takes no version and its watch has no backoff.
        async with AsyncClient(context, ConnectionParams(trust_env=False)) as client:
            if relist:
                await asyncio.wait_for(self._list(client), SESSION_S)
            with suppress(asyncio.TimeoutError):
                return await asyncio.wait_for(self._watch(client), SESSION_S)
        return True

    async def _list(self, client: Any) -> None:
        # Naming the last version keeps a server whose cache lags from undoing what is known.
        query = {"fieldSelector": self._selector, "resourceVersion": self._version}
        response = await client.get(PODS_PATH, params=query)
        if not response.is_success:
            self._version = ANY_VERSION  # A cluster that was restored from a backup may never reach it.
            raise _refusal(response)
        listing = msgspec.json.decode(response.content, type=_List)
        pods = (pod_request(msgspec.json.decode(item)) for item in listing.items or ())
        self._known, self._version = {pod.job.id: pod for pod in pods}, listing.metadata.resource_version
        self._listener(self._known.copy())

    async def _watch(self, client: Any) -> bool:
        query = {
            "fieldSelector": self._selector,
            "resourceVersion": self._version,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": SESSION_S - SESSION_MARGIN_S,
        }
        async with client.stream("GET", PODS_PATH, params=query, timeout=SESSION_S) as response:
            if response.status_code == EXPIRED:
                return False
            if not response.is_success:
                await response.aread()
                raise _refusal(response)
            self.problem = ""
            async with aclosing(_events(response.aiter_bytes())) as events:
                async for event in events:
                    if event.type == "ERROR":  # Nearly always, the version has expired.
                        return False
                    self._take(event)
        return True

    def _take(self, event: _Event) -> None:
        self._version = msgspec.convert(event.object["metadata"], _Version).resource_version
        if event.type == "BOOKMARK":
            return
        pod = pod_request(event.object)
        if event.type == "DELETED":
            self._known.pop(pod.job.id, None)
        elif self._known.get(pod.job.id) != pod:
            self._known[pod.job.id] = pod
        else:
            return  # Most changes are to parts that dvfsd does not read.
        self._listener(self._known.copy())


async def _events(chunks: AsyncIterator[bytes]) -> AsyncGenerator[_Event, None]:
    """Decode a watch's stream, which has one event on each line.

    It is split as bytes, since text would also be split at the other line breaks that a pod's fields may
    hold.
    """
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(bytes.strip, lines):
            yield msgspec.json.decode(line, type=_Event)
        if len(rest) > MAX_EVENT_BYTES:
            raise DvfsdError(f"an event is over the limit of {MAX_EVENT_BYTES >> 20} MiB")


def _refusal(response: Any) -> DvfsdError:
    with suppress(msgspec.DecodeError, LookupError, TypeError):
        return DvfsdError(msgspec.json.decode(response.content)["message"])
    return DvfsdError(f"it answered with status {response.status_code}")
