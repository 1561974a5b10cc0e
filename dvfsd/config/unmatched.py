"""Matches in the configuration that select no GPU. That is no error, since one file serves many nodes."""

import re
from collections.abc import Collection

from dvfsd.base.paths import node_name
from dvfsd.base.text import printable
from dvfsd.config.matching import is_for_this_node, matches
from dvfsd.config.schema import Config, Match
from dvfsd.gpu.records import Card


def unmatched(config: Config, cards: Collection[Card]) -> dict[str, bool]:
    """A sentence on each match that selects no GPU, mapped to whether it looks like a mistake.

    It looks like one if its name is only a part of a card's name.
    """
    places = [(f"gpus[{number}]", override.match) for number, override in enumerate(config.gpus)]
    places += [
        (f"power group '{group.name}'", match) for group in config.power_groups for match in group.match
    ]
    notes = {}
    for place, match in places:
        if not is_for_this_node(match):
            notes[printable(f"{place} is for other hosts than this one, {node_name()}.")] = False
        elif cards and not any(matches(match, card) for card in cards):
            words = re.compile(rf"\b{re.escape(match.name or '')}\b", re.IGNORECASE)
            others = [card.name for card in cards if not matches(Match(name=match.name), card)]
            if partial := next(filter(words.search, others), None):
                note = f'{place} matches no GPU here. For the {partial}, write name: "*{match.name}*".'
            else:
                note = f"{place} has a match that selects no GPU here."
            notes[printable(note)] = partial is not None
    return notes
