"""The files that a calibration leaves: the profile, and beside it the sweep and the plot.

The sweep is a CSV file of the time and power measured at each clock. The profile is the YAML file of curves
and clocks that is fitted to it, and that the daemon loads for the cards which it matches.
"""

import glob
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from dvfsd import __version__
from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.paths import draft_of, replace_file
from dvfsd.base.text import printable
from dvfsd.calibrate.fit.cleaning import MIN_CLOCKS
from dvfsd.calibrate.fit.curves import ClassFit, Fit, fit_sweep
from dvfsd.calibrate.fit.profile_text import Origin, as_written, format_profile, mean_of
from dvfsd.calibrate.sweep.rows import SIMULATED, DroppedRun, SweepRow
from dvfsd.config.profiles import MAX_RATIO
from dvfsd.config.records import WorkClass
from dvfsd.config.schema import Match
from dvfsd.config.values import quoted
from dvfsd.gpu.records import Card

MAX_NAME_CHARS = 100  # A file name of this length is well within any file system's limit.
MAX_CLOCKS = 500  # No card has so many. There is a limit because the fit compares every pair.


class Results(Struct, frozen=True):
    fit: Fit
    simulated: bool
    match: Sequence[Match]
    profile: Path
    sweep: Path
    plot: Path | None  # None without matplotlib.


def file_name(*words: str) -> str:
    stem = "-".join(re.findall(r"[a-z0-9]+", " ".join(words).lower()))
    return f"{stem[:MAX_NAME_CHARS] or 'sweep'}.yaml"


def is_simulated(rows: Sequence[SweepRow]) -> bool:
    return any(row.source.lower() == SIMULATED for row in rows)


def rows_of_one_card(path: Path, rows: Sequence[SweepRow], wanted: str | None) -> list[SweepRow]:
    names = {row.card.casefold(): row.card for row in rows}
    listed = ", ".join(map(quoted, list(names.values())[:20]))
    if wanted is None and len(names) > 1:
        raise InputError(f"{path} covers several cards. Choose one with --card: {listed}.")
    if wanted is not None and wanted.casefold() not in names:
        raise InputError(f"{path} has no card {quoted(wanted)}. Choose one with --card: {listed}.")
    return [row for row in rows if wanted is None or row.card.casefold() == wanted.casefold()]


def match_card(card: Card) -> list[Match]:
    """The cards that the profile is for: this one, and others of its model until they have their own.

    A simulated card's profile matches no real card.
    """
    return [Match(uuid=card.uuid), *([] if card.simulated else [Match(name=glob.escape(card.name))])]


def match_sweep(rows: Sequence[SweepRow]) -> list[Match]:
    """Cards with the sweep's name in theirs, as a whole word: an A40 is no A4000."""
    name = glob.escape(printable(rows[0].card[:MAX_NAME_CHARS].partition("(")[0].strip()))
    return [Match(name=f"*{name}"), Match(name=f"*{name}[ -]*")] if name and not is_simulated(rows) else []


def check_writable(profile: Path) -> None:
    """Raise an error if the profile cannot be written, before a sweep's minutes are spent for nothing."""
    try:
        if profile.suffix.lower() in (".csv", ".png") or (profile.exists() and not profile.is_file()):
            raise InputError(f"{profile} cannot be a profile. Give --output a file name that ends in .yaml.")
        profile.parent.mkdir(parents=True, exist_ok=True)
        draft_of(profile).touch()
        draft_of(profile).unlink()
    except OSError as error:
        raise DvfsdError(f"cannot write {profile}: {error.strerror}. Use sudo, or --output.") from error


def files_in_the_way(profile: Path) -> list[Path]:
    beside = (profile.with_suffix(suffix) for suffix in (".csv", ".png"))
    return [path for path in (profile, *beside) if path.exists()]


def write_file(path: Path, content: bytes) -> Path:
    """Write in one step, since a daemon that is reloading must not meet half a profile."""
    try:
        # Readable whatever sudo's umask, since every user's `doctor` reads the profiles.
        return replace_file(path, content, 0o644)
    except OSError as error:
        raise DvfsdError(
            f"cannot write {path}: {error.strerror}. Choose another place with --output."
        ) from error


def write_results(
    rows: Sequence[SweepRow],
    match: Sequence[Match],
    profile: Path,
    sweep: Path,
    incomplete: Sequence[DroppedRun] = (),
) -> Results:
    """`incomplete` are the sweep's rows that could not be read as runs, of whichever card."""
    own = (run for run in incomplete if run.card.casefold() in ("", rows[0].card.casefold()))
    fit, simulated = _fit(rows, sweep), is_simulated(rows)
    written = {work_class: as_written(fitted) for work_class, fitted in fit.classes.items()}
    fit = replace(fit, classes=written, dropped=(*own, *fit.dropped))
    check_writable(profile)
    card = printable(rows[0].card[:MAX_NAME_CHARS]) or "An unnamed card"
    title = f"{card}: {'simulated' if simulated else 'measured'}"
    paragraphs = [
        f"{title}, and fitted by dvfsd {__version__} from {sweep.name}.",
        "A class that is absent here takes its numbers from the shipped profile.",
    ]
    origins = {
        work_class: Origin("Simulated" if simulated else "Measured", mean_of(fitted))
        for work_class, fitted in fit.classes.items()
    }
    classes = {
        work_class: _with_fixed_clock(work_class, fitted) for work_class, fitted in fit.classes.items()
    }
    write_file(profile, format_profile(paragraphs, match, classes, origins).encode())
    plot = None
    if find_spec("matplotlib"):
        from dvfsd.calibrate.fit.plot import plot_png

        plot = write_file(profile.with_suffix(".png"), plot_png(fit, title))
    return Results(fit, simulated, match, profile, sweep, plot)


def _with_fixed_clock(work_class: WorkClass, fitted: ClassFit) -> ClassFit:
    """Where no cap saves energy, name the top clock. Otherwise the shipped profile's cap would apply.

    Unknown work needs no entry, since no fit and no shipped profile gives it a fixed clock.
    """
    if fitted.fixed_mhz or work_class is WorkClass.UNKNOWN:
        return fitted
    return replace(fitted, fixed_mhz=fitted.curve[-1].sm_mhz)


def _fit(rows: Sequence[SweepRow], sweep: Path) -> Fit:
    if len({row.sm_mhz for row in rows}) > MAX_CLOCKS:
        raise InputError(f"{sweep} has more than the limit of {MAX_CLOCKS} different clocks. Round them.")
    fit = fit_sweep(rows)
    if not fit.classes:
        raise InputError(
            f"{sweep} has no workload with believable runs at {MIN_CLOCKS} clocks. Measure more."
        )
    # A profile that cannot be loaded would keep the daemon from starting.
    lowest = [fitted.curve[0] for fitted in fit.classes.values()]
    if any(max(1 / point.relative_power, point.relative_time) > MAX_RATIO for point in lowest):
        raise InputError(f"{sweep} varies more than {MAX_RATIO}-fold with the clock. Check its units.")
    return fit
