"""From the configuration file to a Config, and back to what a person would write."""

import hashlib
import os
from pathlib import Path
from typing import Any

import msgspec

from dvfsd.base import paths
from dvfsd.base.access import how_to_get_access
from dvfsd.base.errors import AbsentError
from dvfsd.base.mounts import require_mounted
from dvfsd.config.document import read_document
from dvfsd.config.records import Latency
from dvfsd.config.schema import Config
from dvfsd.config.values import format_budget, format_latency, format_wait

DEFAULTS = Config()
HASH_DIGITS = 12  # This many digits of a hash tell a fleet's configurations apart at a glance.


def config_file(path: Path | None) -> Path | None:
    """The file to read. Only the default one may be absent, and a broken link is not absent."""
    if path is not None:
        return path
    try:
        os.lstat(paths.CONFIG_FILE)
    except FileNotFoundError:
        require_mounted(paths.CONFIG_FILE)
        return None
    except OSError:
        pass  # Reading it will name the cause.
    return paths.CONFIG_FILE


class PrivateConfigError(AbsentError):
    """The node's own configuration is closed to this user."""


def load_config(path: Path | None, defaults: Config = DEFAULTS) -> Config:
    file = config_file(path)
    if file and path is None and _is_closed(file):
        raise PrivateConfigError(
            f"you may not read {file}, since it can name accounts and servers. {how_to_get_access()}"
        )
    return read_document(file, defaults) if file else defaults


def _is_closed(file: Path) -> bool:
    """Whether this is an ordinary user who may not read the file.

    Many commands then go on with the defaults. For root, a file that cannot be read must stay an error.
    """
    return os.geteuid() != 0 and os.access(file, os.F_OK) and not os.access(file, os.R_OK)


def as_document(config: Config) -> dict[str, Any]:
    """Plain values that load as the same configuration."""
    document: dict[str, Any] = _readable(msgspec.to_builtins(config, enc_hook=str))
    return document


def config_hash(config: Config) -> str:
    """A short hash that is the same for any two files that mean the same."""
    return hashlib.sha256(msgspec.json.encode(as_document(config), order="sorted")).hexdigest()[:HASH_DIGITS]


def _readable(value: Any, key: str = "") -> Any:
    """Write latencies, waits and budgets with their units, as in 25ms, 5m and 5%."""
    if isinstance(value, dict):
        # Under a latency the keys are statistics such as p99, so the latency's own key is passed down.
        return {name: _readable(item, key if key in tuple(Latency) else name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_readable(item) for item in value]
    # Only numbers get a unit. That spares a pod's label that has the name of one of the keys below.
    if not isinstance(value, int | float):
        return value
    if key in tuple(Latency):
        return format_latency(value)
    if key == "deep_idle_after":
        return format_wait(value)
    return format_budget(value) if key.endswith("slowdown_budget") else value
