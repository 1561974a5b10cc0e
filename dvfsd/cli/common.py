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
# For the commands whose --simulate leaves the node's own configuration unread.
SimulationConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="The configuration. Default: /etc/dvfsd/config.yaml, or no file with --simulate.",
    ),
]
# Every command takes --config, so that a script can give all of them the same options.
UnreadConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Has no effect here. This command reads no configuration."),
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
    """Align plain text in columns, with no line wrapped. A missing value shows as a dash."""
    # These are imported late, since the daemon and a Slurm prolog use this module but print no table.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(name)) for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    lines = Console(width=sys.maxsize).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def rounded_share(share: float) -> float:
    """A share to a tenth of a percent. Adding zero keeps a tiny negative one from showing as -0.0%."""
    return round(share, 3) + 0.0


def format_percent(share: float | None) -> str | None:
    """Format a share as in "4.2%"."""
    return None if share is None else f"{rounded_share(share):.1%}"
