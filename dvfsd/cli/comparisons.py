"""How `calibrate` and `verify` show the estimated slowdown beside the measured slowdown.

The measured slowdown comes from timing whole runs, so it and the estimates are of run time.
"""

from collections.abc import Sequence

from dvfsd.calibrate.comparison import Comparison, accuracy
from dvfsd.cli.common import format_percent, format_table

HEADER = ("workload", "cap", "measured run-time slowdown", "likeliest estimate", "upper estimate")


def comparison_fields(comparisons: Sequence[Comparison]) -> dict[str, object]:
    return {"comparisons": comparisons, "accuracy": accuracy(comparisons)}


def comparison_text(comparisons: Sequence[Comparison]) -> str:
    lines = [format_table(HEADER, map(_cells, comparisons)), ""]
    if found := accuracy(comparisons):
        lines.append(
            f"The estimates are of run time too. Their mean error was {100 * found.mean_error_ratio:.2f} "
            f"points and their worst {100 * found.worst_error_ratio:.2f}. The upper estimate covered the "
            f"measured slowdown in {found.covered} of {found.compared}."
        )
    remarks = dict.fromkeys(each.remark for each in comparisons if each.remark)
    lines += [f"A dash means no estimate, since {', or '.join(remarks)}."] if remarks else []
    return "\n".join(lines)


def _cells(each: Comparison) -> tuple[str | None, ...]:
    ratios = (each.measured_ratio, each.likeliest_ratio, each.upper_ratio)
    return each.workload, f"{each.cap_mhz} MHz", *map(format_percent, ratios)
