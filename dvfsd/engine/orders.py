"""What is to be done to each GPU, as a result of the engine's decisions."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.records import Mode
from dvfsd.engine.engine import Engine
from dvfsd.gpu.records import FULL_SPEED, Lever, Setting
from dvfsd.policy.records import Decision


class Orders(Struct, frozen=True):
    # The driver's control that sets the cap. None leaves the GPU alone, as when it is only observed, or has
    # been lent to a command such as `calibrate`.
    lever: Lever | None = None
    setting: Setting = FULL_SPEED
    budgeted: bool = False  # Whether its power limit keeps a group of GPUs within a shared power budget.
    reloads: int = 0  # How often the configuration was reloaded. Each time, a refused lever is tried again.

    def unwatched(self) -> "Orders":
        """What is left of these orders while the loop has stalled: full speed, within any power budget."""
        return replace(self, setting=Setting(None, self.setting.power_limit_w if self.budgeted else None))


HANDS_OFF = Orders()


def orders_for(engine: Engine, decisions: Mapping[str, Decision], reloads: int = 0) -> dict[str, Orders]:
    """By UUID, the orders for each GPU in control mode. Any other GPU is to be left alone."""
    budgeted = engine.budgeted if engine.power_budgets else ()
    return {
        uuid: Orders(terms.lever, decisions[uuid].setting, uuid in budgeted, reloads)
        for uuid, terms in engine.terms.items()
        if terms.mode is Mode.CONTROL
    }
