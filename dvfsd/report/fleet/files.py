"""Reading the file that a node's `dvfsd report --json` printed."""

import json
from pathlib import Path

import msgspec

from dvfsd.base.errors import InputError
from dvfsd.base.text import printable
from dvfsd.base.versioned import NewerFormat, Unreadable, decode_versioned
from dvfsd.report.export import FORMAT
from dvfsd.report.figures import Row
from dvfsd.report.fleet.records import Node, NodeReport
from dvfsd.report.fleet.upgrade import bring_up_to_date
from dvfsd.report.groupings import GROUPINGS

MAX_BYTES = 192 * 2**20  # A year of a busy node's jobs fills about 150 MB.


def read_node(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise _refusal(path, f"is past the limit of {MAX_BYTES >> 20} MiB. Ask for a shorter period.")
        if not data or data.isspace():
            raise _refusal(path, "is empty. Did `dvfsd report` fail on its node? Collect it again.")
        report = _decode(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise _refusal(path, f"cannot be read: {error.strerror}. Name the nodes' JSON files.") from None
    except NewerFormat:
        raise _refusal(path, "is from a newer dvfsd. Merge with that version.") from None
    except (Unreadable, UnicodeError) as error:
        fix = "It must hold what one `dvfsd report --json` printed, with no prefix from pdsh or other output."
        raise _refusal(path, f"is not a node's report ({error}). {fix}") from None
    if report.node is None:
        raise _refusal(path, "is a merged report already. Name the nodes' own files.")
    if not all(map(_is_possible, [report.total, *report.jobs.most_slowed, *report.rows])):
        raise _refusal(path, "holds figures that contradict each other. Collect it again.")
    own_sums = GROUPINGS[report.by].own_sums
    if any(getattr(row, name) is msgspec.UNSET for name in own_sums for row in report.rows):
        raise _refusal(path, f"lacks some figures of a {report.by.value}. Collect it again.")
    bring_up_to_date(report, path)
    return Node(path, report.node, report)


def _decode(text: str) -> NodeReport:
    """Decode a report. `decode_versioned` reads the text twice, so it only explains a file that fails."""
    try:
        return msgspec.json.decode(text, type=NodeReport)
    except (msgspec.DecodeError, RecursionError):
        return decode_versioned(text, NodeReport, FORMAT)


def _is_possible(row: Row) -> bool:
    """Energy needs a baseline, and capped time needs GPU time, since a report divides by those."""
    return bool(row.estimated_baseline_joules or not row.energy_joules) and bool(
        row.gpu_seconds or not row.capped_seconds
    )


def _refusal(path: Path, problem: str) -> InputError:
    return InputError(printable(f"{path} {problem}"))
