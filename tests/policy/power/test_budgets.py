"""Which budgets a configuration gives, and which it may not."""

import pytest
from msgspec.structs import replace

from dvfsd.base.errors import InputError
from dvfsd.config.schema import Config, Match, PowerGroup, Schedule
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.gpu.records import Card, Lever
from dvfsd.policy.power.budgets import check_power_budgets, power_budgets


def k80(index):
    levers = (Lever.APPLICATION_CLOCKS, Lever.POWER_LIMIT)
    return Card(
        f"GPU-{index}", index, "Tesla K80", board=f"b{index // 2}", min_power_limit_w=100, levers=levers
    )


K80S = [k80(index) for index in range(4)]
PAIR = PowerGroup("pair", 500, (Match(index=0), Match(index=1)))


def test_each_board_gets_its_own_budget_and_a_window_replaces_the_nodes():
    groups = (
        PowerGroup("k80", 250, (Match(name="*K80"),), per_board=True),
        PowerGroup("none", 1, (Match(index=9),)),
    )
    window = Schedule("peak", gpu_power_budget_watts=450)
    budgets = power_budgets(Config(gpu_power_budget_watts=600, power_groups=groups), K80S, window)
    assert [(budget.name, sorted(budget.uuids), budget.limit_w) for budget in budgets] == [
        ("node", ["GPU-0", "GPU-1", "GPU-2", "GPU-3"], 450),
        ("k80/b0", ["GPU-0", "GPU-1"], 250),
        ("k80/b1", ["GPU-2", "GPU-3"], 250),
    ]


def test_cards_behind_one_switch_are_not_one_board(standin):
    for kind, board in (("k80", 1), ("k80", 1), ("v100", 2), ("v100", 2), ("v100", 3)):
        standin.add(kind, board=board)
    driver = NvmlDriver()
    cards = [driver.open(index).card for index in range(driver.connect())]
    config = Config(power_groups=(PowerGroup("each", 250, (Match(name="*"),), per_board=True),))
    assert {budget.name: len(budget.uuids) for budget in power_budgets(config, cards, None)} == {
        "each/0x1": 2,
        f"each/{cards[2].uuid}": 1,
        f"each/{cards[3].uuid}": 1,
        "each/0x3": 1,
    }


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config(gpu_power_budget_watts=399), "gpu_power_budget_watts is 399 W.* 400 W"),
        (Config(power_groups=(replace(PAIR, watts=150),)), "power group 'pair' is 150 W.* 200 W"),
        (Config(schedules=(Schedule("peak", gpu_power_budget_watts=10),)), "schedule 'peak' is 10 W"),
    ],
)
def test_a_budget_below_the_cards_minimum_is_refused(config, message):
    check_power_budgets(Config(gpu_power_budget_watts=400), K80S)
    with pytest.raises(InputError, match=message):
        check_power_budgets(config, K80S)
