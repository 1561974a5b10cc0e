"""Reading CSV as programs write it and as spreadsheets save it again.

The `csv` module splits the rows. This adds what it lacks: encodings, decimal commas, and errors that name
the row and the column.
"""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from msgspec import Struct

from dvfsd.base.errors import InputError
from dvfsd.base.text import printable

DELIMITERS = ",;\t"
MAX_TITLE_LINES = 20  # How far down the header may be.
# This is a hundred times the widest row of a trace. It is limited since parsing copies a row many times.
MAX_ROW_CHARS = 2**16
CHUNK_BYTES = 2**16
CHUNK_LINES = 64
NO_READING = frozenset({"", "n/a", "[n/a]", "#n/a", "na", "nan", "null", "none", "-"})

# A spreadsheet runs a cell that begins with = + @ or -. In some countries each semicolon begins a new cell.
_FORMULA_START = re.compile(r'(^|;)(?=[ "]*[=+@-])')
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
# By grouping mark, a whole number with its thousands grouped, such as 1,234,567.
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


def spreadsheet_text(text: str) -> str:
    """Text for a cell, such that a spreadsheet does not run it as a formula."""
    if text.isalnum():  # This fast path takes most job ids, of which a report may have a hundred thousand.
        return text
    return _FORMULA_START.sub(r"\1'", printable(text).strip())


class Row(Struct, frozen=True):
    path: Path
    line: int
    columns: Mapping[str, int]  # The position of each, by its name in lower case.
    cells: Sequence[str]  # Fewer than the header has, if the row ends early.
    decimal_mark: str | None  # None if the file shows neither, or both.

    def text(self, column: str) -> str:
        """The cell's text, or an empty string if the row has no such cell.

        A leading apostrophe is dropped, since it only marks the cell as text for a spreadsheet.
        """
        position = self.columns.get(column, len(self.cells))
        return " ".join(self.cells[position].split()).removeprefix("'") if position < len(self.cells) else ""

    def number(self, column: str) -> float | None:
        """The cell's value, or None if it is empty or the table has no such column."""
        cell = self.text(column)
        if cell.lower() in NO_READING:
            return None
        if self.decimal_mark == "." and _NUMBER.fullmatch(cell) and math.isfinite(value := float(cell)):
            return value  # This fast path takes nearly every cell, of which a trace has millions.
        if self.decimal_mark is None and _GROUPED[","].fullmatch(cell):
            raise self.error(
                column, f"the comma in {cell!r} may mark decimals or thousands. Write it without"
            )
        decimal_mark, grouping_mark = (",", ".") if self.decimal_mark == "," else (".", ",")
        whole, mark, fraction = cell.replace("\N{MINUS SIGN}", "-").partition(decimal_mark)
        if _GROUPED[grouping_mark].fullmatch(grouped := whole.replace(" ", grouping_mark)):
            whole = grouped.replace(grouping_mark, "")
        plain = f"{whole}.{fraction}" if mark else whole
        if not _NUMBER.fullmatch(plain) or not math.isfinite(value := float(plain)):
            raise self.error(column, f"{cell[:40]!r} is not a number. Write a plain one, or leave it empty")
        return value

    def error(self, column: str, problem: str) -> InputError:
        return InputError(f"{self.path}, row {self.line}, column {column}: {problem}.")


class OtherHeader(Struct, frozen=True):
    """A header that will do in place of one with the required columns."""

    accepts: Callable[[Sequence[str]], bool]
    advice: str  # For a file that has neither.
    # Whether a row is a message from the program that wrote the file. Such a row may have any width.
    is_message: Callable[[Sequence[str]], bool] = lambda cells: False


NO_OTHER_HEADER = OtherHeader(lambda names: False, "Add that column.")


class _Lines(Iterator[str]):
    """A file's lines, none of which is read past the limit. With quotes, one row can span many lines."""

    def __init__(self, path: Path, text: IO[str]) -> None:
        self._path, self._text = path, text
        self._number = self._row_chars = 0

    def __next__(self) -> str:
        if not (line := self._text.readline(MAX_ROW_CHARS + 1)):
            raise StopIteration
        self._number += 1
        self._row_chars += len(line)
        if self._row_chars > MAX_ROW_CHARS:
            raise InputError(
                f"{self._path}, row {self._number} is over the limit of {MAX_ROW_CHARS:,} characters. "
                "Is it the right file, and is each quote closed?"
            )
        return line

    def end_row(self) -> None:
        self._row_chars = 0

    def one_by_one(self) -> Iterator[str]:
        """The lines, each of which counts as a whole row against the limit."""
        for line in self:
            self.end_row()
            yield line

    def rewind(self) -> None:
        self._text.seek(0)
        self._number = self._row_chars = 0


def read_table(
    path: Path, *, kind: str, required: Sequence[str], max_bytes: int, other: OtherHeader = NO_OTHER_HEADER
) -> Iterator[Row]:
    """The rows under the header, which is the first line that names the required columns."""
    try:
        with _rereadable(path, max_bytes + 1) as file:
            if file.seek(0, io.SEEK_END) > max_bytes:
                limit = f"{max_bytes / 2**20:g} MiB"
                raise InputError(f"{path} is over the limit of {limit} for a {kind}. Split it.")
            file.seek(0)
            with io.TextIOWrapper(file, encoding="utf-8-sig", newline="") as text:
                lines = _Lines(path, text)
                header = _find_header(path, lines.one_by_one(), kind, required, other)
                yield from _rows(path, lines, other, *header)
    except OSError as error:
        raise InputError(f"cannot read the {kind} {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text. Save the {kind} as CSV in UTF-8. Windows PowerShell's `>` writes "
            "UTF-16: convert that with `Get-Content OLD | Set-Content -Encoding utf8 NEW`."
        ) from error
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV {kind}: {error}. Save it again as CSV.") from error


@contextmanager
def _rereadable(path: Path, most_bytes: int) -> Iterator[IO[bytes]]:
    """Open a file so that it can be read twice, first for its decimal mark. A pipe is copied to a file."""
    with path.open("rb") as file:
        if path.is_file():
            yield file
            return
        with TemporaryFile() as copy:
            while copy.tell() < most_bytes and (chunk := file.read(CHUNK_BYTES)):
                copy.write(chunk)
            yield copy


def _rows(
    path: Path, lines: _Lines, other: OtherHeader, header_line: int, delimiter: str, header: list[str]
) -> Iterator[Row]:
    columns = {name: position for position, name in enumerate(header) if name}
    decimal_mark = _decimal_mark(lines.one_by_one(), delimiter)
    lines.rewind()
    for _ in range(header_line):
        next(lines.one_by_one())
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    for cells in reader:
        lines.end_row()
        line = header_line + reader.line_num
        if not "".join(cells).strip() or cells[0].startswith("# "):
            continue
        if _names(cells[:1]) == header[:1] and _names(cells) == header:
            continue  # The header repeats where two files were joined.
        if "".join(cells[len(header) :]).strip() and not other.is_message(cells):
            raise InputError(
                f"{path}, row {line} has {len(cells)} cells under a header of {len(header)}. "
                f"Put quotes around any cell that holds {delimiter!r}."
            )
        yield Row(path, line, columns, cells, decimal_mark)


def _decimal_mark(lines: Iterator[str], delimiter: str) -> str | None:
    """Find the file's decimal mark, from numbers such as 0,125 or 1,5 in which it cannot group thousands."""
    # `edge` matches what may stand on either side of a cell. Where commas divide the cells, a decimal comma
    # can appear only between quotes, and without one the mark is a point.
    edge, candidates = ('"', ",") if delimiter == "," else (f'[{delimiter}"\r\n]', ",.")
    found: set[str] = set()
    while chunk := "".join(islice(lines, CHUNK_LINES)):
        for mark in set(candidates) - found:
            number = rf"0\{mark}\d+|\d[\d.,]{{0,20}}\{mark}(\d\d?|\d{{4,20}})"
            if re.search(rf"{edge}-?({number})([eE][+-]?\d+)?{edge}", f"\n{chunk}\n"):
                found.add(mark)
    if len(found) == 1:
        return found.pop()
    return "." if delimiter == "," else None


def _find_header(
    path: Path, lines: Iterator[str], kind: str, required: Sequence[str], other: OtherHeader
) -> tuple[int, str, list[str]]:
    """Return the header's line number, the delimiter and the names of the columns."""
    missing = list(required)
    for number, line in zip(range(1, MAX_TITLE_LINES + 1), lines, strict=False):
        delimiter = max(DELIMITERS, key=line.count)
        header = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        # The error names what is missing from the line that came closest to being a header.
        missing = min(missing, [name for name in required if name not in header], key=len)
        if missing and not other.accepts(header):
            continue
        named = [name for name in header if name]
        if len(set(named)) < len(named):
            raise InputError(f"{path}, row {number} names a column twice. Remove one of the two.")
        return number, delimiter, header
    raise InputError(f"{path} is not a {kind}: no header names {', '.join(missing)}. {other.advice}")


def _names(cells: Sequence[str]) -> list[str]:
    return ["_".join(cell.lower().split()) for cell in cells]
