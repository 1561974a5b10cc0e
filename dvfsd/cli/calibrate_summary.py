"""What `dvfsd calibrate` prints when it has written a profile.

A profile has curves of power and time against the clock, one for each class of work. They are fitted to a
sweep, which is a set of runs at a range of clocks.
"""

from collections.abc import Iterable, Iterator, Sequence

from dvfsd.base.text import printable
from dvfsd.calibrate.comparison import Comparison
from dvfsd.calibrate.fit.curves import FIXED_SLOWDOWN, ClassFit, saving
from dvfsd.calibrate.fit.results import Results
from dvfsd.calibrate.sweep.rows import DroppedRun
from dvfsd.cli.choosing import SIMULATED_NOTICE
from dvfsd.cli.common import format_table, print_json
from dvfsd.cli.comparisons import comparison_fields
from dvfsd.config.curves import point_at
from dvfsd.config.profiles import SUFFIXES, calibrated_dir
from dvfsd.config.schema import Config

HEADER = (
    "class",
    "workloads",
    "against",
    "least energy at",
    "saving",
    "run-time slowdown",
    f"saving within {FIXED_SLOWDOWN:.0%} more run time",
)


def print_summary(results: Results, comparisons: Sequence[Comparison], config: Config, json: bool) -> None:
    fit = results.fit
    if json:
        files = {"profile": results.profile, "sweep": results.sweep, "plot": results.plot}
        classes = {work_class.value: _fields(fitted) for work_class, fitted in fit.classes.items()}
        left_out = {"skipped": fit.skipped, "dropped": fit.dropped}
        compared = comparison_fields(comparisons)
        print_json({"simulated": results.simulated, **files, "classes": classes, **left_out, **compared})
        return
    print(format_table(HEADER, ((each.value, *_cells(fitted)) for each, fitted in fit.classes.items())))
    lines = ["", "The least-energy clock is only a floor: the adaptive policy stops where the budget does."]
    if results.simulated:
        lines.append(SIMULATED_NOTICE)
    lines += _dropped_lines(fit.dropped)
    lines += [
        f"Sweep:   {results.sweep}",
        f"Plot:    {results.plot or 'none, since matplotlib (the plot extra) is missing'}",
        f"Profile: {results.profile}",
        _how_to_use(results, config),
    ]
    print("\n".join(map(printable, lines)))


def _dropped_lines(runs: Iterable[DroppedRun]) -> Iterator[str]:
    clocks_mhz: dict[tuple[str, str], set[int | None]] = {}
    for run in runs:
        clocks_mhz.setdefault((run.workload, run.reason), set()).add(run.sm_mhz)
    for (workload, reason), clocks in clocks_mhz.items():
        listed = ", ".join(map(str, sorted(filter(None, clocks))))
        yield f"Left out: {workload or 'the workload'}{listed and f' at {listed} MHz'}, since {reason}."


def _fields(fitted: ClassFit) -> dict[str, float | None]:
    best = point_at(fitted.curve, fitted.min_mhz)
    return {
        "top_clock_mhz": fitted.curve[-1].sm_mhz,
        "min_clock_mhz": fitted.min_mhz,
        "saving_ratio": saving(best),
        "slowdown_ratio": best.relative_time - 1,
        "fixed_clock_mhz": fitted.fixed_mhz,
        "workloads": fitted.workloads,
    }


def _cells(fitted: ClassFit) -> tuple[object, ...]:
    best = point_at(fitted.curve, fitted.min_mhz)
    fixed = point_at(fitted.curve, fitted.fixed_mhz) if fitted.fixed_mhz else None
    return (
        fitted.workloads,
        f"{fitted.curve[-1].sm_mhz} MHz",
        f"{best.sm_mhz} MHz{' (the lowest swept)' if best.sm_mhz == fitted.curve[0].sm_mhz else ''}",
        f"{saving(best):.1%}",
        f"{best.relative_time - 1:.1%}",
        fixed and f"{saving(fixed):.1%} at {fixed.sm_mhz} MHz",
    )


def _how_to_use(results: Results, config: Config) -> str:
    if results.simulated:
        return "It applies to no real card."
    cards = " or ".join(each.uuid or repr(each.name) for each in results.match)
    scope = f"It applies to {cards}." if cards else "It has no `match`, so choose it with a `profile` key."
    folders = (calibrated_dir(config).resolve(), config.profile_dir.resolve())
    if results.profile.resolve().parent in folders and results.profile.suffix in SUFFIXES:
        return f"{scope} The daemon reads it at its next start, or on `systemctl reload dvfsd`."
    return f"{scope} To use it, put it in {config.profile_dir} and reload the daemon."
