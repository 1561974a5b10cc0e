"""A pod's own choice, made with annotations such as `dvfsd/slowdown-budget: 10%`."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from ipaddress import IPv4Address, IPv6Address
from itertools import islice
from typing import Any

from dvfsd.base.errors import InputError
from dvfsd.config import values
from dvfsd.config.records import Latency, Server, SlowdownOf
from dvfsd.jobs.choice import Choice

PREFIX = "dvfsd/"
MAX_VALUE_CHARS = 200  # A longer value is ignored. Kubernetes itself allows 256 KiB.
MAX_WARNINGS = 3  # A pod may have thousands of annotations, and its line in the log must stay short.

_TARGETS = {latency.value.replace("_", "-"): latency for latency in Latency}
_PORT, _PATH = "metrics-port", "metrics-path"


def _parse_path(text: str) -> str:
    """Check a url's path. The leading slash keeps it from becoming a part of the host or port."""
    if not re.fullmatch(r"/[\w./-]*", text, re.A):
        raise InputError(f"{values.quoted(text)} is not a path. Write it like /metrics.")
    return text


_PARSERS: dict[str, Callable[[str], Any]] = {
    "tune": values.parse_boolean,
    "slowdown-budget": values.parse_budget,
    "slowdown-of": partial(values.parse_choice, SlowdownOf),
    "latency-sensitive": values.parse_boolean,
    **dict.fromkeys(_TARGETS, values.parse_targets),
    _PORT: values.whole_number(1, 65535),
    _PATH: _parse_path,
}


def read_choice(
    annotations: Mapping[str, str], job_id: str, address: IPv4Address | IPv6Address | None, host_network: bool
) -> Choice:
    """Parse a pod's annotations. One that cannot be used is left out with a warning, and the rest count.

    `address` is the pod's, once it has one. No annotation has a say in which host is scraped.
    """
    written = {key.removeprefix(PREFIX): text for key, text in annotations.items() if key.startswith(PREFIX)}
    asked, warnings = _parse(written)
    targets = {latency: asked[name] for name, latency in _TARGETS.items() if name in asked}
    # Keeping one target of two, or reading another page than was meant, could break what the pod asked for.
    intact = all(name in asked for name in (*_TARGETS, _PORT, _PATH) if name in written)
    server = None
    if targets and host_network:
        warnings.append("has latency targets that are ignored (with hostNetwork, its address is not its own)")
    elif targets and _PORT not in written:
        warnings.append(f"has latency targets that are ignored (they need {PREFIX}{_PORT})")
    elif targets and intact and address:
        host = f"[{address}]" if address.version == 6 else address
        url = f"http://{host}:{asked[_PORT]}{asked.get(_PATH, '/metrics')}"
        means_s, percentiles = values.split_targets(targets)
        server = Server(url, means_s, job_id=job_id, percentiles=percentiles, name=job_id)
    has_targets = not written.keys().isdisjoint(_TARGETS)  # Even an ignored one shows that it is a server.
    if asked.get("slowdown-of") is SlowdownOf.RUN_TIME and (has_targets or asked.get("latency-sensitive")):
        warnings.append(f"has a {PREFIX}slowdown-of that is ignored (run_time would hide its latency)")
    opts_in = targets or "slowdown-budget" in asked or "slowdown-of" in asked
    return Choice(
        # Asking for a target, a budget or a measure opts the pod in, unless `tune` says otherwise.
        tune=asked.get("tune", True if opts_in else None),
        slowdown_budget=asked.get("slowdown-budget"),
        slowdown_of=SlowdownOf.BUSY_TIME if has_targets else asked.get("slowdown-of"),
        latency_sensitive=asked.get("latency-sensitive", False),
        server=server,
        warnings=tuple(warnings),
    )


def _parse(written: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    warnings = [
        f"has the unknown annotation {PREFIX}{name} ({values.suggest(name, _PARSERS)})"
        for name in islice(sorted(written.keys() - _PARSERS.keys()), MAX_WARNINGS)
    ]
    asked = {}
    for name in filter(written.__contains__, _PARSERS):
        try:
            if len(written[name]) > MAX_VALUE_CHARS:
                raise InputError(f"it is longer than {MAX_VALUE_CHARS} characters.")
            asked[name] = _PARSERS[name](written[name].strip())
        except InputError as error:
            warnings.append(f"has a {PREFIX}{name} that is ignored ({error})")
    return asked, warnings
