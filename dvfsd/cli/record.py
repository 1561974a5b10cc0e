"""`dvfsd record`: write the GPUs' counters to a trace, by reads alone."""

import csv
import math
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.cli.choosing import GpusOption, NodeArgument, SimulateOption, open_gpus, simulated_node
from dvfsd.cli.common import SimulationConfigOption
from dvfsd.cli.duration import seconds_in
from dvfsd.cli.settings import load_config_or_defaults
from dvfsd.daemon.control.client import NoDaemonError, request
from dvfsd.daemon.control.protocol import Status, StatusRequest
from dvfsd.drivers import open_driver
from dvfsd.sampler.recording import Caps, Rows, poll_rows
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sim.clock import SimulatedClock
from dvfsd.sim.nodes import NODES
from dvfsd.trace.columns import MAX_BYTES, trace_columns

MAX_POLL_BYTES = 2**16  # One poll's rows take less than this, even with 64 GPUs.


def record(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The trace to write.")],
    node: NodeArgument = None,
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 30, 90s or 5m. Default: until Ctrl-C.")
    ] = None,
    gpus: GpusOption = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite FILE if it exists.")] = False,
    simulate: SimulateOption = False,
    config: SimulationConfigOption = None,
) -> None:
    """Write a trace of the GPUs' counters, for `dvfsd replay`. Changes no setting."""
    # No setting is used here. This only reports a bad configuration.
    load_config_or_defaults(config, simulated=simulate)
    seconds = None if duration is None else seconds_in(duration)
    if simulate and node and str(file) in NODES:  # `record --simulate h100 FILE` has the two swapped.
        file, node = Path(node), str(file)
    simulated = simulated_node(node, simulate)
    # A simulation of known length need not wait for real time.
    clock = SimulatedClock() if simulated and seconds else None
    now_s, sleep = (clock.now_s, clock.sleep) if clock else (time.monotonic, time.sleep)
    driver = open_driver(simulated, now_s)
    with closing(driver):
        chosen = open_gpus(driver, gpus)
        # No daemon caps this simulated node, so `dict` stands in as a function that returns no caps.
        polls = poll_rows(chosen, seconds or math.inf, now_s, sleep, dict if simulated else _caps)
        rows = _write(file, trace_columns([gpu.card for gpu in chosen]), polls, force=force)
    print(f"Wrote {rows} rows{' of a SIMULATED node' if simulated else ''} to {file}.")


def _write(file: Path, columns: Sequence[str], polls: Iterator[Rows], *, force: bool) -> int:
    written = size = 0
    # SIGTERM ends the recording as cleanly as Ctrl-C does.
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            file.open("w" if force else "x", encoding="utf-8", newline="") as out,
            suppress(KeyboardInterrupt),
        ):
            writer = csv.DictWriter(out, columns, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            print(f"Recording to {file}. Ctrl-C ends it.", file=sys.stderr)
            for rows in polls:
                size += sum(map(writer.writerow, rows))
                written += len(rows)
                out.flush()
                if size > MAX_BYTES - MAX_POLL_BYTES:
                    print(f"Stopped at {MAX_BYTES >> 20} MiB, the most that replay reads.", file=sys.stderr)
                    break
    except FileExistsError as error:
        raise InputError(f"{file} exists. Choose another name, or overwrite it with --force.") from error
    except OSError as error:
        raise DvfsdError(f"cannot write {file}: {error.strerror}. Choose another place.") from error
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    return written


def _caps() -> Caps | None:
    """The caps that a running daemon has set, or None if it does not answer. A card cannot report its cap."""
    try:
        status = request(StatusRequest(), Status, simulated=False, timeout_s=POLL_S / 2)
    except NoDaemonError:
        return {}
    except DvfsdError:
        return None
    return {gpu.uuid: gpu.clock_cap_mhz for gpu in status.gpus}
