"""Options and printing that commands share."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from dvfsd.base.text import printable

JSON_FORMAT = 1

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="The configuration. Default: /etc/dvfsd/config.yaml."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(document: Mapping[str, object]) -> None:
    """Print one object on one line, with its format version."""
    print(msgspec.json.encode({"format": JSON_FORMAT, **document}, enc_hook=str).decode())


def warn(warning: str) -> None:
    """Print one line on standard error, if there is a warning. A full log must not fail the command."""
    if warning:
        with suppress(OSError):
            print(f"dvfsd: {printable(warning)}", file=sys.stderr)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Align plain text in columns. A missing value shows as a dash."""
    lines = [list(header), *(["-" if cell is None else printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
