"""Undoing what the journal lists, and nothing else unless the operator names it.

The journal is the record on disk of each lever (a control of the driver's, such as the power limit) that
dvfsd has moved. To claim a card is to take the file lock that lets only one process change it.
"""

from collections.abc import Mapping, Set
from functools import partial

from msgspec import Struct

from dvfsd.actuator import levers
from dvfsd.actuator.journal import Journal
from dvfsd.base.deadline import each_in_time
from dvfsd.base.errors import DvfsdError, reportable
from dvfsd.gpu.protocol import Controls, Driver
from dvfsd.gpu.records import Lever

DEADLINE_S = 4.0  # A healthy card is restored in well under a second, and a hung one may take minutes.
# With no persistence mode, opening the driver wakes every card, which takes a second or two for each.
CONNECT_DEADLINE_S = 30.0


class Restored(Struct, frozen=True):
    restored: tuple[str, ...] = ()
    failed: Mapping[str, str] = {}  # This says why each failed, by UUID. They stay in the journal.


def undo_entries(journal: Journal, uuid: str, controls: Controls) -> None:
    """Undo a card that the caller has claimed. One lever's failure does not hold up another."""
    errors = []
    for entry in journal.entries():
        if entry.uuid == uuid:
            try:
                levers.undo(controls, entry)
                journal.remove(entry)
            except DvfsdError as error:
                errors.append(error)
    if errors:
        raise errors[0]


def restore_card(journal: Journal, uuid: str, controls: Controls) -> None:
    if any(entry.uuid == uuid for entry in journal.entries()):
        with journal.claim(uuid):
            undo_entries(journal, uuid, controls)


def reset_lever(driver: Driver, journal: Journal, index: int, uuid: str, lever: Lever) -> None:
    """On a card that the caller has claimed, put a lever at the driver's default, whoever moved it."""
    controls = driver.controls(index)
    undo_entries(journal, uuid, controls)  # This comes first, or a later undo would put back what this lifts.
    if lever in levers.LOCKS:
        levers.move(controls, lever, levers.UNLOCKED)
        return
    card = driver.open(index).card
    if lever is Lever.APPLICATION_CLOCKS and card.default_sm_mhz:
        controls.set_application_clocks(controls.application_clocks_mhz()[0], card.default_sm_mhz)
    elif lever is Lever.POWER_LIMIT and card.default_power_limit_w:
        controls.set_power_limit(card.default_power_limit_w)
    else:
        raise DvfsdError(f"the driver gives no default {lever.value} for GPU {index}. See `dvfsd doctor`.")


def restore_journal(
    driver: Driver,
    journal: Journal,
    deadline_s: float = DEADLINE_S,
    connect_deadline_s: float = CONNECT_DEADLINE_S,
) -> Restored:
    """Restore all the cards at once, each on a thread that is abandoned if its call hangs."""
    uuids = {entry.uuid for entry in journal.entries()}
    if not uuids:
        return Restored()
    [count] = each_in_time([driver.connect], connect_deadline_s)
    if isinstance(count, DvfsdError):
        return Restored(failed=dict.fromkeys(sorted(uuids), str(count)))

    # Indices change, and a lookup by UUID can fail for another card's fault. So ask each index who it is.
    # A card leaves `problems` once it is restored. An empty string means that no index has had its UUID.
    problems = dict.fromkeys(uuids, "")
    outcomes = each_in_time(
        [partial(_restore_index, driver, journal, i, uuids, problems) for i in range(count)], deadline_s
    )
    absent = "it was not among the GPUs that answered" + "".join(
        f"; GPU {index}: {str(error).rstrip('.')}" for index, error in enumerate(outcomes) if error
    )
    # The dict is copied, since an abandoned thread may still change it.
    failed = {uuid: problem or absent for uuid, problem in sorted(problems.copy().items())}
    return Restored(tuple(sorted(uuids - failed.keys())), failed)


def _restore_index(
    driver: Driver, journal: Journal, index: int, uuids: Set[str], problems: dict[str, str]
) -> None:
    uuid = driver.uuid(index)
    if uuid not in uuids:
        return
    # This is set first, so that it stands if the call below hangs.
    problems[uuid] = "the driver did not answer in time"
    try:
        restore_card(journal, uuid, driver.controls(index))
        del problems[uuid]
    except Exception as error:
        problems[uuid] = str(reportable(error))
