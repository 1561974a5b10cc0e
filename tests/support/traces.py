"""The traces recorded on a real H100, their model-labelled classes, and the commands that read them."""

import csv
import json
from pathlib import Path

from typer.testing import CliRunner

from dvfsd.cli.main import build_app

TRACES = Path(__file__).parents[1] / "data" / "traces"


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows, **dialect):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def accepted_classes():
    return {row["workload"]: row["accepted_classes"].split("|") for row in read_rows(TRACES / "labels.csv")}


def without(name, folder, *prefixes):
    """A copy of a trace that lacks the columns with these prefixes."""
    rows = read_rows(TRACES / f"{name}.csv")
    kept = [{column: cell for column, cell in row.items() if not column.startswith(prefixes)} for row in rows]
    return write_rows(folder / f"{name}.csv", kept)


def invoke(*arguments):
    """Run a command in this process, and return what it printed. Its errors are raised."""
    words = [str(argument) for argument in arguments]
    result = CliRunner().invoke(build_app(words[0]), words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def replayed(*arguments):
    return [json.loads(line) for line in invoke("replay", "--json", *arguments).splitlines()]
