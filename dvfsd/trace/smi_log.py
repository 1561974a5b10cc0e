"""Turning a log from `nvidia-smi --query-gpu=... --format=csv` into the rows of a trace.

A trace is dvfsd's own CSV format for recorded readings, which the policy can be replayed on.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.errors import InputError
from dvfsd.base.tables import NO_READING, OtherHeader, Row
from dvfsd.trace.columns import KILO


class Field(Struct, frozen=True):
    names: tuple[str, ...]  # The headings that nvidia-smi may give its column, the best first.
    unit: str = ""
    scale: float = 1  # The factor that converts to the trace's unit.


# These two tables give nvidia-smi's field for each column of a trace.
TEXTS = {
    "t_s": Field(("timestamp",)),
    "gpu_name": Field(("name", "gpu_name")),
    "uuid": Field(("uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id", "pci.bus", "serial", "gpu_serial")),
    "event_reasons": Field(("clocks_event_reasons.active", "clocks_throttle_reasons.active")),
}
NUMBERS = {
    "gpu": Field(("index",)),
    "util_gpu_pct": Field(("utilization.gpu",), "%"),
    "util_mem_pct": Field(("utilization.memory",), "%"),
    "sm_mhz": Field(("clocks.sm", "clocks.current.sm", "clocks.current.graphics", "clocks.gr"), "MHz"),
    "mem_mhz": Field(("clocks.mem", "clocks.current.memory"), "MHz"),
    "max_sm_mhz": Field(("clocks.max.sm", "clocks.max.graphics", "clocks.max.gr"), "MHz"),
    "power_mw": Field(("power.draw", "power.draw.average", "power.draw.instant"), "W", KILO),
    "power_limit_mw": Field(("power.limit", "enforced.power.limit", "power.default_limit"), "W", KILO),
    "default_power_limit_mw": Field(("power.default_limit",), "W", KILO),
    "temp_c": Field(("temperature.gpu",)),
}
FIELDS = TEXTS | NUMBERS
REQUIRED = ("t_s", "util_gpu_pct")
# What it costs if a log lacks the column.
WITHOUT = {
    "gpu_name": "the generic profile is used",
    "util_mem_pct": "work that waits for memory cannot be told from compute",
    "sm_mhz": "no cap or saving is shown",
    "max_sm_mhz": "the top clock is the highest that it shows, or the profile's if that is higher",
    "power_mw": "no energy or saving is shown, and compute counts as unknown",
    "power_limit_mw": "compute counts as unknown",
}
QUERY = ",".join(FIELDS[column].names[0] for column in ("t_s", "gpu", "util_gpu_pct", *WITHOUT))
NEW_LOG = f"`nvidia-smi --query-gpu={QUERY} --format=csv -lms 200`"

MAX_NAMED_ROWS = 5  # This many of the rows that are left out get a remark each. The rest are only counted.
NEXT_GPU_S = 0.05  # nvidia-smi goes from one GPU to the next sooner than this, and few logs repeat so soon.
_TIMESTAMP = re.compile(r"(\d{4})[/-](\d\d?)[/-](\d\d?)[ T](\d\d?):(\d\d):(\d\d(?:\.\d+)?)")
_BITS = re.compile(r"0x[0-9a-f]{1,16}", re.IGNORECASE)
_TIME_OR_NUMBER = re.compile(r"\d[\d\s/:.,TZ+-]*(%|W|MHz)?")
_TRACE_COLUMNS = {column: position for position, column in enumerate(FIELDS)}


def _is_header(names: Sequence[str]) -> bool:
    """Whether these are a log's headings, and not the command that made it, which names the fields too."""
    # Only distinctive names count. One with no dot, such as "index", could head a column of any table.
    known = {name for field in NUMBERS.values() for name in field.names if "." in name} | {"timestamp"}
    return any(name.partition("_[")[0] in known for name in names) and "--query" not in "".join(names)


def _is_message(cells: Sequence[str]) -> bool:
    """Whether a row is one of the driver's errors, which nvidia-smi prints among its readings."""
    return not any(_TIME_OR_NUMBER.fullmatch(cell.strip()) for cell in cells)


SMI_HEADER = OtherHeader(
    _is_header, "Add that column or, to a log from nvidia-smi, its header line.", _is_message
)


def as_trace_rows(first: Row, rows: Iterable[Row], remark: Callable[[str], None]) -> Iterator[Row]:
    """Translate `rows`, which begin with `first`. Afterwards, `remark` hears what they lacked."""
    log, width = _Log(first), max(first.columns.values()) + 1
    named: list[str] = []
    kept = left_out = 0
    for row in rows:
        if _is_message(row.cells):
            fault = f"holds no reading ({', '.join(row.cells).strip()[:80]!r})"
        elif len(row.cells) < width:
            fault = "was cut short"  # nvidia-smi writes in blocks, so stopping it can end a line anywhere.
        else:
            kept += 1
            yield log.translate(row)
            continue
        left_out += 1
        if left_out <= MAX_NAMED_ROWS:
            named.append(f"row {row.line} {fault}")
    if not kept:
        raise InputError(f"{first.path} has no whole row of readings: {named[0]}. Log again with {NEW_LOG}.")
    for clause in named:
        remark(f"{clause}, and is left out.")
    if left_out > len(named):
        remark(f"{left_out - len(named)} more rows like those are left out.")
    for sentence in log.remarks():
        remark(sentence)


class _Log:
    def __init__(self, first: Row) -> None:
        self._found = {
            column: found for column, field in FIELDS.items() if (found := _find(field, first.columns))
        }
        if lacking := [FIELDS[column].names[0] for column in REQUIRED if column not in self._found]:
            raise InputError(f"{first.path} lacks {' and '.join(lacking)}. Log again with {NEW_LOG}.")
        self._positions = dict(self._found.values())
        self._start_s: float | None = None
        self._latest_s: dict[object, float] = {}  # By GPU.
        self._seen: set[str] = set()  # The columns that have had a reading.

    def translate(self, row: Row) -> Row:
        row = self._without_units(row)
        values: dict[str, object] = {}
        for column, (name, _) in self._found.items():
            if column in NUMBERS and (number := row.number(name)) is not None:
                values[column] = number * NUMBERS[column].scale
            elif column in TEXTS and (text := row.text(name)).lower() not in NO_READING:
                values[column] = text
        self._seen.update(values)
        if "event_reasons" in values:
            values["event_reasons"] = _bits(row, self._found["event_reasons"][0])
        values["t_s"] = self._time_s(row, values.get("uuid", values.get("gpu")))
        if "sm_mhz" not in self._found:
            # No cap can be chosen without the clock that the work ran at, so the top clock is dropped too.
            values.pop("max_sm_mhz", None)
        cells = [str(values.get(column, "")) for column in FIELDS]
        return Row(row.path, row.line, _TRACE_COLUMNS, cells, decimal_mark=".")

    def remarks(self) -> list[str]:
        sentences = [
            f"the log lacks {FIELDS[column].names[0]}, so {consequence}."
            for column, consequence in WITHOUT.items()
            if column not in self._seen
        ]
        return [*sentences, f"a full log comes from {NEW_LOG}."] if sentences else []

    def _without_units(self, row: Row) -> Row:
        """The row by the names of nvidia-smi's fields, so that an error names the column as the user does."""
        cells = list(row.cells)
        for column, (_, position) in self._found.items():
            if position < len(cells):
                cell = cells[position].strip()
                # Brackets hold the reason for having no reading, such as [Not Supported] or [GPU is lost].
                cells[position] = "" if cell.startswith("[") else cell.removesuffix(FIELDS[column].unit)
        return replace(row, columns=self._positions, cells=cells)

    def _time_s(self, row: Row, gpu: object) -> float:
        """Seconds since the first row."""
        now_s = _seconds(row)
        if self._start_s is None:
            self._start_s = now_s
        since_s = now_s - self._latest_s.get(gpu, -math.inf)
        self._latest_s[gpu] = now_s
        if gpu is None and 0 <= since_s < NEXT_GPU_S:
            raise row.error(
                "timestamp",
                "this row is so soon after the last that it may be another GPU's, and the log lacks index, "
                "uuid and pci.bus_id to tell. Add an index column",
            )
        if since_s <= 0:
            raise row.error(
                "timestamp",
                f"{row.text('timestamp')} is no later than this GPU's row before. Sort the rows by time "
                "or, if the clock was set back or logs were joined, split the file here",
            )
        return round(now_s - self._start_s, 6)


def _find(field: Field, columns: Mapping[str, int]) -> tuple[str, int] | None:
    """The field's name and position in a header, with or without its unit."""
    for name in field.names:
        for heading in (name, f"{name}_[{field.unit.lower()}]"):
            if heading in columns:
                return name, columns[heading]
    return None


def _seconds(row: Row) -> float:
    """A row's timestamp in seconds. It is read as UTC, since only differences matter."""
    text = row.text("timestamp")
    if match := _TIMESTAMP.fullmatch(text):
        year, month, day, hour, minute = map(int, match.groups()[:5])
        with suppress(ValueError):
            return datetime(year, month, day, hour, minute, tzinfo=timezone.utc).timestamp() + float(match[6])
    raise row.error(
        "timestamp",
        f"{text[:40]!r} is not a time like 2025/03/31 14:05:09.200. Use the log as it was written",
    )


def _bits(row: Row, column: str) -> int:
    if not _BITS.fullmatch(text := row.text(column)):
        raise row.error(column, f"{text[:40]!r} is not a mask like 0x0000000000000004. Leave it empty")
    return int(text, 16)
