"""The power budgets that the configuration puts on a node's cards, and whether they can be kept.

A budget bounds the sum of its cards' power limits. It is for the whole node, or for a power group of matching
cards. A `window` is a schedule, such as one for peak hours, which may replace the node's budget.
"""

from collections.abc import Collection, Mapping

from dvfsd.base.errors import InputError
from dvfsd.base.text import printable
from dvfsd.config.matching import matches
from dvfsd.config.schema import NODE_BUDGET, Config, Schedule
from dvfsd.gpu.records import Card, Lever
from dvfsd.policy.records import PowerBudget


def power_budgets(
    config: Config, cards: Collection[Card], window: Schedule | None = None
) -> tuple[PowerBudget, ...]:
    budgets = []
    if node_w := (window and window.gpu_power_budget_watts) or config.gpu_power_budget_watts:
        budgets.append(PowerBudget(NODE_BUDGET, frozenset(card.uuid for card in cards), node_w))
    for group in config.power_groups:
        members: dict[str, set[str]] = {}
        for card in cards:
            if any(matches(match, card) for match in group.match):
                name = f"{group.name}/{_board_name(card, cards)}" if group.per_board else group.name
                members.setdefault(name, set()).add(card.uuid)
        budgets += [PowerBudget(name, frozenset(uuids), group.watts) for name, uuids in members.items()]
    return tuple(budget for budget in budgets if budget.uuids)


def _board_name(card: Card, cards: Collection[Card]) -> str:
    """A name for the card's board, or its UUID where the board id is missing or misleading.

    Separate cards behind one PCIe switch have the same board id.
    """
    ambiguous = card.alone_on_board and sum(other.board == card.board for other in cards) > 1
    return card.uuid if ambiguous or not card.board else card.board


def check_power_budgets(config: Config, cards: Collection[Card]) -> None:
    for window in (None, *config.schedules):
        for budget in power_budgets(config, cards, window):
            least_w = sum(lowest_limit_w(card) for card in cards if card.uuid in budget.uuids)
            if budget.limit_w < least_w:
                key = "gpu_power_budget_watts" + (f" of schedule '{window.name}'" if window else "")
                if budget.name != NODE_BUDGET:
                    key = f"power group '{budget.name}'"
                raise InputError(
                    f"{printable(key)} is {budget.limit_w:g} W, but the lowest "
                    f"power limits of its GPUs add up to {least_w:g} W. Raise it to at least that."
                )


def has_power_lever(card: Card) -> bool:
    return Lever.POWER_LIMIT in card.levers and card.min_power_limit_w is not None


def lowest_limit_w(card: Card) -> float:
    """The least that a card takes from a budget. If dvfsd cannot set its limit, that is the default one."""
    return (card.min_power_limit_w if has_power_lever(card) else card.default_power_limit_w) or 0.0


def room_in_w(budget: PowerBudget, limits_w: Mapping[str, float]) -> float:
    return budget.limit_w - sum(limit_w for uuid, limit_w in limits_w.items() if uuid in budget.uuids)
