"""The sweep format: a CSV file of run time and power for each workload at each clock."""

import csv
import io
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from dvfsd.base.errors import InputError
from dvfsd.base.tables import Row, read_table, spreadsheet_text

# This holds about 30,000 rows, ten times the largest published sweep that we know of.
MAX_BYTES = 4 * 1024 * 1024
MIN_MHZ, MAX_MHZ = 100, 10_000  # Wide, to catch a column in GHz or Hz.
MAX_MAGNITUDE = 1e18  # Any unit fits, and no product or ratio overflows.

MEASURED = "dvfsd"  # The sources of dvfsd's own sweeps.
SIMULATED = "dvfsd-simulated"


class SweepRow(msgspec.Struct, frozen=True, kw_only=True):
    source: str
    card: str
    workload: str  # A name such as "memory/stream" declares the class of the work.
    sm_mhz: int
    mem_mhz: int | None = None
    time_s: float  # The time taken by a fixed amount of work.
    power_w: float
    dram_util: float | None = None  # This and the rest are shares of the card's peak.
    sm_util: float | None = None
    fp_util: float | None = None
    tensor_util: float | None = None


class DroppedRun(msgspec.Struct, frozen=True):
    card: str
    workload: str
    sm_mhz: int | None
    reason: str


def read_sweep(
    path: Path, time_column: str = "time_s", drop: Callable[[DroppedRun], None] = lambda run: None
) -> list[SweepRow]:
    """Every complete row. `drop` is given each that has no clock, time or power."""
    table = read_table(path, kind="sweep", required=("sm_mhz", time_column, "power_w"), max_bytes=MAX_BYTES)
    rows = []
    for run in (_read_row(row, time_column) for row in table):
        if isinstance(run, DroppedRun):
            drop(run)
        else:
            rows.append(run)
    if not rows:
        raise InputError(
            f"{path} has no row with all of sm_mhz, {time_column} and power_w. "
            "A sweep needs the time and the power that a fixed amount of work took at each clock."
        )
    return rows


def format_sweep(rows: Iterable[SweepRow]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(SweepRow.__struct_fields__)
    writer.writerows(map(_cell, msgspec.structs.astuple(row)) for row in rows)
    return text.getvalue()


def _cell(value: str | float | None) -> str:
    if isinstance(value, str):
        return spreadsheet_text(value)
    return "" if value is None else f"{value:.7g}"


def _read_row(row: Row, time_column: str) -> SweepRow | DroppedRun:
    needed = {column: _positive(row, column) for column in ("sm_mhz", time_column, "power_w")}
    sm_mhz, time_s, power_w = needed.values()
    if sm_mhz is None or time_s is None or power_w is None:
        lacking = " or ".join(column for column, value in needed.items() if value is None)
        clock_mhz = None if sm_mhz is None else round(sm_mhz)
        return DroppedRun(
            row.text("card"), row.text("workload"), clock_mhz, f"row {row.line} has no {lacking}"
        )
    if not MIN_MHZ <= sm_mhz <= MAX_MHZ:
        raise row.error("sm_mhz", f"{sm_mhz:g} is not a clock in MHz. Use values from {MIN_MHZ} to {MAX_MHZ}")
    mem_mhz = _positive(row, "mem_mhz")
    return SweepRow(
        source=row.text("source"),
        card=row.text("card"),
        workload=row.text("workload"),
        sm_mhz=round(sm_mhz),
        mem_mhz=None if mem_mhz is None else round(mem_mhz),
        time_s=time_s,
        power_w=power_w,
        dram_util=row.number("dram_util"),
        sm_util=row.number("sm_util"),
        fp_util=row.number("fp_util"),
        tensor_util=row.number("tensor_util"),
    )


def _positive(row: Row, column: str) -> float | None:
    """A cell's value, or None unless it is positive, since scripts write 0 or -1 for a run that failed."""
    value = row.number(column)
    if value is None or value <= 0:
        return None
    if not 1 / MAX_MAGNITUDE <= value <= MAX_MAGNITUDE:
        raise row.error(column, f"{value:g} is out of range. Check its unit")
    return value
