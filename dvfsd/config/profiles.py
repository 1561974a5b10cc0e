"""Profile files, and what they come to for one card.

A profile gives, for each class of work, a curve of power and time against the SM clock, the lowest clock to
use, and the clock for `policy: fixed`. dvfsd ships one for each family of cards. Calibrated profiles and the
operator's own are laid over that, class by class.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated

from msgspec import Struct

from dvfsd.base import paths
from dvfsd.base.errors import AbsentError, InputError
from dvfsd.base.mounts import require_mounted
from dvfsd.config import values
from dvfsd.config.curves import end_at, top_clock_mhz
from dvfsd.config.document import read_document
from dvfsd.config.matching import CardConfig, matches
from dvfsd.config.records import CurvePoint, Profile, WorkClass
from dvfsd.config.schema import Config, Match, Megahertz
from dvfsd.gpu.records import Card

FORMAT = 1
GENERIC = "generic"
SUFFIXES = (".yaml", ".yml")
MAX_RATIO = 100  # No clock can change power or time by anything near this factor.

Ratio = Annotated[float, values.number(1 / MAX_RATIO, MAX_RATIO)]


def _parse_format(text: str) -> int:
    if values.whole_number(1, 1_000_000)(text) > FORMAT:
        raise InputError(f"this profile is in format {text}, and dvfsd reads format {FORMAT}. Upgrade dvfsd.")
    return FORMAT


class Relative(Struct, frozen=True):
    power: Ratio
    time: Ratio = 1.0


class ProfileFile(Struct, frozen=True):
    format: Annotated[int, _parse_format] = FORMAT
    match: tuple[Match, ...] = ()  # The profile applies to a card that fits any of these.
    # The top clocks of the cards to which the profile's clocks apply as they stand.
    top_clocks_mhz: tuple[Megahertz, ...] = ()
    assumed: tuple[WorkClass, ...] = ()  # The classes whose curves nobody measured.
    fixed_clocks_mhz: dict[WorkClass, Megahertz] = {}
    min_clocks_mhz: dict[WorkClass, Megahertz] = {}
    curves: dict[WorkClass, dict[Megahertz, Relative]] = {}

    def __post_init__(self) -> None:
        for work_class, curve in self.curves.items():
            if len(curve) < 2:
                raise InputError(f"curves.{work_class.value}: a curve needs two clocks or more. Add one.")


class Source(Struct, frozen=True):
    path: Path
    file: ProfileFile

    @property
    def name(self) -> str:
        return self.path.stem


class Profiles(Struct, frozen=True):
    shipped: tuple[Source, ...]
    own: tuple[Source, ...]  # Calibrated ones, then the operator's, which win a tie.

    def layers(self, card: Card, chosen: str | None = None) -> list[Source]:
        """One shipped profile, which is complete, then those that are laid over it, weakest first."""
        family = _named(self.shipped, GENERIC) + _matching(self.shipped, card)
        if chosen is None:
            return family[-1:] + _matching(self.own, card)
        # A shipped profile that is chosen by name takes the place of the family's.
        return (family + _named(self.shipped, chosen))[-1:] + _named(self.own, chosen)

    def for_card(self, card: Card, card_config: CardConfig) -> Profile:
        layers = self.layers(card, card_config.profile)
        top_mhz = top_clock_mhz(card) or max(layers[0].file.top_clocks_mhz)
        fixed: dict[WorkClass, float] = {}
        floors: dict[WorkClass, float] = {}
        curves: dict[WorkClass, tuple[CurvePoint, ...]] = {}
        for file in (layer.file for layer in layers):
            scale = _scale(file, top_mhz)
            fixed |= {work_class: mhz * scale for work_class, mhz in file.fixed_clocks_mhz.items()}
            floors |= {work_class: mhz * scale for work_class, mhz in file.min_clocks_mhz.items()}
            curves |= {
                work_class: _curve(points, scale, top_mhz) for work_class, points in file.curves.items()
            }
        caps = _snap({**fixed, **card_config.fixed_clocks_mhz}, card, top_mhz)
        return Profile(
            name=layers[-1].name,
            fixed_clocks_mhz={work_class: mhz for work_class, mhz in caps.items() if mhz < top_mhz},
            min_clocks_mhz=_snap({**floors, **card_config.min_clocks_mhz}, card, top_mhz),
            curves=curves,
        )

    def assumed_classes(self, card: Card, card_config: CardConfig) -> list[WorkClass]:
        """The classes whose curve for this card was never measured, or is scaled from another chip's."""
        top_mhz = top_clock_mhz(card)
        assumed = {
            work_class: work_class in file.assumed or (top_mhz is not None and _scale(file, top_mhz) != 1)
            for file in (layer.file for layer in self.layers(card, card_config.profile))
            for work_class in file.curves
        }
        return [work_class for work_class in WorkClass if assumed[work_class]]


def calibrated_dir(config: Config) -> Path:
    return config.state_dir / "profiles"


def load_profiles(config: Config) -> Profiles:
    require_mounted(config.profile_dir)
    # A state directory that cannot be listed must not stop the daemon; the operator's own folder may.
    calibrated = _read_folder(calibrated_dir(config), ignore=OSError)
    profiles = Profiles(_shipped(), calibrated + _read_folder(config.profile_dir))
    names = sorted({source.name.lower() for source in profiles.shipped + profiles.own})
    for position, override in enumerate(config.gpus):
        if override.profile is not None and override.profile.lower() not in names:
            raise AbsentError(
                f"gpus[{position}].profile in the configuration: no profile named "
                f"{values.quoted(override.profile)} is shipped or in {config.profile_dir}. "
                + values.suggest(override.profile, names)
            )
    return profiles


def least_top_mhz(card: Card) -> int:
    """The lowest top clock in the shipped profile of the card's family, or 0 if it has no family."""
    families = [source.file for source in _matching(_shipped(), card)]
    return min(families[-1].top_clocks_mhz, default=0) if families else 0


def profile_files(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir(), key=lambda path: path.stem)
    # Editors and file managers leave hidden files beside the real ones.
    return [path for path in entries if path.suffix.lower() in SUFFIXES and not path.name.startswith(".")]


@cache
def _shipped() -> tuple[Source, ...]:
    """The shipped profiles change only with the code, and parsing them takes most of a reload's time."""
    return _read_folder(paths.shipped("profiles"))


def _read_folder(folder: Path, ignore: type[OSError] = FileNotFoundError) -> tuple[Source, ...]:
    try:
        files = profile_files(folder)
    except ignore:
        return ()
    except OSError as error:
        raise AbsentError(
            f"cannot list the profiles in {folder}: {error.strerror}. Check profile_dir."
        ) from None
    return tuple(Source(path, read_document(path, ProfileFile())) for path in files)


def _named(sources: tuple[Source, ...], name: str) -> list[Source]:
    return [source for source in sources if source.name.lower() == name.lower()]


def _matching(sources: tuple[Source, ...], card: Card) -> list[Source]:
    """The profiles that apply to the card, the most specific last."""
    ranks = [
        [_specificity(match) for match in source.file.match if matches(match, card)] for source in sources
    ]
    ranked = [(max(found), source) for found, source in zip(ranks, sources, strict=True) if found]
    return [source for _, source in sorted(ranked, key=lambda pair: pair[0])]


def _specificity(match: Match) -> list[bool]:
    # Lists compare item by item, so a UUID outranks all of the later keys together.
    return [key is not None for key in (match.uuid, match.index, match.board, match.name, match.architecture)]


def _scale(file: ProfileFile, top_mhz: int) -> float:
    """The factor by which a profile's clocks are scaled for a card with this top clock.

    A card within the profile's range of top clocks is taken to have the same chip, so the clocks hold as they
    stand. For any other card they are assumed to move in proportion to the top clock.
    """
    if not file.top_clocks_mhz:
        return 1.0
    # This is 1 within the profile's range of top clocks, and otherwise the ratio to its nearer end.
    return top_mhz / min(max(top_mhz, min(file.top_clocks_mhz)), max(file.top_clocks_mhz))


def _curve(points: Mapping[int, Relative], scale: float, top_mhz: int) -> tuple[CurvePoint, ...]:
    scaled = {round(mhz * scale): point for mhz, point in points.items()}
    return end_at([CurvePoint(mhz, scaled[mhz].power, scaled[mhz].time) for mhz in sorted(scaled)], top_mhz)


def _snap(clocks_mhz: Mapping[WorkClass, float], card: Card, top_mhz: int) -> dict[WorkClass, int]:
    """Round up to supported clocks, so that no class runs slower than was asked."""
    return {
        work_class: min(
            (step for step in card.clocks_mhz or (round(mhz),) if round(mhz) <= step <= top_mhz),
            default=top_mhz,
        )
        for work_class, mhz in clocks_mhz.items()
    }
