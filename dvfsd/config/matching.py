"""Which settings apply to one card.

An override is an entry under `gpus` in the configuration. A lever is the driver's control by which dvfsd
slows a card, such as locked clocks or the power limit.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from msgspec import Struct

from dvfsd.base.paths import node_name
from dvfsd.config import hostlist
from dvfsd.config.records import Mode, PolicyName, SlowdownOf, WorkClass
from dvfsd.config.schema import Config, Match, ServerTarget, with_names
from dvfsd.gpu.records import Card, Lever


class CardConfig(Struct, frozen=True):
    """The global settings with every matching override laid over them, in the file's order."""

    mode: Mode
    policy: PolicyName
    slowdown_budget: float
    slowdown_of: SlowdownOf
    latency_sensitive: bool
    tune_graphics: bool
    deep_idle_after: float
    host_watts_per_gpu: float
    fixed_clocks_mhz: Mapping[WorkClass, int]
    min_clocks_mhz: Mapping[WorkClass, int]
    profile: str | None = None
    lever: Lever | None = None


def matches(match: Match, card: Card) -> bool:
    exact = ((match.uuid, card.uuid), (match.board, card.board), (match.architecture, card.architecture))
    return (
        all(wanted is None or wanted.casefold() == actual.casefold() for wanted, actual in exact)
        and match.index in (None, card.index)
        and (match.name is None or fnmatchcase(card.name.casefold(), match.name.casefold()))
        and is_for_this_node(match)
    )


def is_for_this_node(match: Match) -> bool:
    return match.hostname is None or hostlist.includes(match.hostname, node_name())


def servers_here(config: Config) -> list[ServerTarget]:
    servers = with_names(config.servers)
    return [each for each in servers if not each.match or any(map(is_for_this_node, each.match))]


def modes_here(config: Config) -> set[Mode]:
    """The modes that this node's GPUs may be in, as far as can be told before any card is known."""
    modes = {config.mode}
    for override in config.gpus:
        if override.mode and is_for_this_node(override.match):
            # A match with no key but the hostname selects every GPU here, so no earlier mode is left.
            covers_node = override.match == Match(hostname=override.match.hostname)
            modes = {override.mode} if covers_node else modes | {override.mode}
    return modes


def for_card(config: Config, card: Card) -> CardConfig:
    settings = {name: getattr(config, name, None) for name in CardConfig.__struct_fields__}
    for override in config.gpus:
        if matches(override.match, card):
            for name, inherited in settings.items():
                if (value := getattr(override, name)) is not None:
                    settings[name] = inherited | value if isinstance(inherited, dict) else value
    return CardConfig(**settings)  # type: ignore[arg-type]


def lever_of(card: Card, config: Config) -> Lever:
    """The lever that is configured, or else the card's best. If the card lacks the configured one, NONE."""
    lever = for_card(config, card).lever or next(iter(card.levers), Lever.NONE)
    return lever if lever in card.levers else Lever.NONE
