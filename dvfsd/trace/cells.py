"""How each kind of value is written to a trace's cells, and read back from them.

A trace is a CSV file of recorded GPU readings. Each function here returns a `Cells`, which pairs the writer
and the reader of one value, so that the two cannot drift apart.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from dvfsd.base.tables import Row, spreadsheet_text
from dvfsd.gpu.records import Link, Traffic

MAX_CLOCK_MHZ = 10_000
MAX_PROCESSES = 1024


class Cells(Struct, frozen=True):
    """The columns that hold one value. A value of None is an empty cell in each of them."""

    columns: tuple[str, ...]
    write: Callable[[Any], Sequence[object]]  # It is never given None.
    read: Callable[[Row], Any]

    def written(self, value: object) -> dict[str, object]:
        """The value's cells, by column."""
        cells = [None] * len(self.columns) if value is None else self.write(value)
        return dict(zip(self.columns, cells, strict=True))


def number(column: str, unit: float = 1, digits: int | None = None) -> Cells:
    """A column with a number. `unit` is its unit in the record's terms: 1000 for kilobytes held as bytes."""

    def read(row: Row) -> float | None:
        value = row.number(column)
        return None if value is None else value * unit

    return Cells((column,), lambda value: [round(value / unit, digits)], read)


def thousandths(column: str) -> Cells:
    """A column in thousandths of the record's unit, such as milliwatts for watts."""

    def read(row: Row) -> float | None:
        value = row.number(column)
        return None if value is None else value / 1000

    return Cells((column,), lambda value: [round(value * 1000)], read)


def energy_counter(column: str) -> Cells:
    """A column with the energy counter, in millijoules.

    A spreadsheet rounds a long count to 1.23457E+11. Such a cell is skipped, and power is integrated.
    """
    exact = thousandths(column)
    return Cells(
        (column,), exact.write, lambda row: None if "e+" in row.text(column).lower() else exact.read(row)
    )


def integer(column: str) -> Cells:
    def read(row: Row) -> int | None:
        value = row.number(column)
        return None if value is None else round(value)

    return Cells((column,), lambda value: [value], read)


def clock(column: str) -> Cells:
    """A clock that dvfsd relies on. Unlike a bad reading, an impossible one is an error."""
    whole = integer(column)

    def read(row: Row) -> int | None:
        mhz: int | None = whole.read(row)
        if mhz is not None and not 0 < mhz <= MAX_CLOCK_MHZ:
            raise row.error(column, f"no GPU runs at {mhz:g} MHz. Give the clock in MHz, or leave it empty")
        return mhz

    return Cells((column,), whole.write, read)


def flag(column: str, if_empty: bool | None = False) -> Cells:
    def read(row: Row) -> bool | None:
        if (word := row.text(column).lower()) in ("true", "false"):
            return word == "true"
        value = row.number(column)
        return if_empty if value is None else bool(value)

    return Cells((column,), lambda value: [int(value)], read)


def text(column: str) -> Cells:
    return Cells((column,), lambda value: [spreadsheet_text(value)], lambda row: row.text(column))


def process_count(column: str) -> Cells:
    """A column with the number of processes, which are read back with made-up ids."""
    whole = integer(column)

    def read(row: Row) -> tuple[int, ...] | None:
        count = whole.read(row)
        return tuple(range(1, count + 1)) if count is not None and 0 <= count <= MAX_PROCESSES else None

    return Cells((column,), lambda pids: [len(pids)], read)


def traffic(pattern: str, unit: float, digits: int | None = None) -> Cells:
    """Two columns with a link's traffic. The pattern gives their names, with {} in place of tx and rx."""
    sent, received = (number(pattern.format(direction), unit, digits) for direction in ("tx", "rx"))

    def read(row: Row) -> Traffic | None:
        tx, rx = sent.read(row), received.read(row)
        return None if tx is None or rx is None else Traffic(tx, rx)

    return Cells(
        (*sent.columns, *received.columns),
        lambda rates: [*sent.write(rates.tx_bytes_s), *received.write(rates.rx_bytes_s)],
        read,
    )


def by_link(parts: Mapping[Link, Cells]) -> Cells:
    """A mapping with a value for each link. A link whose cells are empty is left out of it."""
    return Cells(
        columns_of(parts.values()),
        lambda values: [
            cell for link, part in parts.items() for cell in part.written(values.get(link)).values()
        ],
        lambda row: {link: value for link, part in parts.items() if (value := part.read(row)) is not None},
    )


def record(kind: Callable[..., object], fields: Mapping[str, Cells]) -> Cells:
    """A record within the record. If all of its cells are empty, it is read back as None."""
    empty = kind()

    def read(row: Row) -> object:
        found = kind(**read_fields(fields, row))
        return None if found == empty else found

    return Cells(columns_of(fields.values()), lambda value: list(write_fields(fields, value).values()), read)


def columns_of(parts: Iterable[Cells]) -> tuple[str, ...]:
    return tuple(column for part in parts for column in part.columns)


def write_fields(fields: Mapping[str, Cells], source: object) -> dict[str, object]:
    """The cells, by column, that hold these fields of a record."""
    row: dict[str, object] = {}
    for name, part in fields.items():
        row |= part.written(getattr(source, name))
    return row


def read_fields(fields: Mapping[str, Cells], row: Row) -> dict[str, Any]:
    return {name: part.read(row) for name, part in fields.items()}
