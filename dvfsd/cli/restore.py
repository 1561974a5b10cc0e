"""`dvfsd restore`.

dvfsd records each setting in a journal before it makes it, so that it can be undone after a crash. A lever is
one of the driver's controls, such as locked clocks or the power limit.
"""

import os
from typing import Annotated

import typer

from dvfsd.actuator.journal import Journal
from dvfsd.actuator.lock import instance_lock
from dvfsd.actuator.restore import restore_journal
from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.paths import SYSTEM_RUNTIME_DIR, runtime_dir
from dvfsd.base.text import printable
from dvfsd.cli.common import JsonOption, UnreadConfigOption, print_json, warn
from dvfsd.drivers import open_driver
from dvfsd.gpu.records import Lever


def restore(
    gpus: Annotated[
        list[str] | None,
        typer.Argument(metavar="GPU", help="With --reset: indices or UUIDs. Default: every GPU."),
    ] = None,
    reset: Annotated[
        Lever | None,
        typer.Option(
            metavar="LEVER",
            help="Put this lever at its default, though no journal lists it. One of: "
            "locked_clocks, memory_lock, application_clocks, power_limit.",
        ),
    ] = None,
    config: UnreadConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Undo every setting that dvfsd left on a GPU. A broken configuration does not stop this.

    If the journal was deleted, `dvfsd doctor` names what is left, and the --reset that lifts it.
    """
    if reset is Lever.NONE or (gpus and not reset):
        raise InputError("give --reset with locked_clocks, memory_lock, application_clocks or power_limit.")
    # A user has a journal of their own. Finding that empty must not hide what root's still lists.
    directory = runtime_dir()
    if (
        not os.environ.get("DVFSD_RUNTIME_DIR")
        and os.geteuid() != 0
        and Journal(SYSTEM_RUNTIME_DIR).entries()
    ):
        raise DvfsdError(f"only root can undo the journal in {SYSTEM_RUNTIME_DIR}. Run `sudo dvfsd restore`.")
    journal = Journal(directory)
    if reset:
        # This is imported late, so that undoing a crash needs little code.
        from dvfsd.admin.leftovers import reset_cards

        result = reset_cards(open_driver(), journal, reset, gpus or ())
    else:
        with instance_lock(directory):
            result = restore_journal(open_driver(), journal)

    if json:
        print_json({"restored": result.restored, "failed": result.failed})
    elif result.restored:
        print("\n".join(f"Restored {printable(uuid)}." for uuid in result.restored))
    elif not result.failed:
        print("Nothing to restore.")

    if result.restored and not reset and not os.access(journal.folder, os.W_OK):
        warn(f"{journal.folder} is read-only, so it still lists what was restored.")

    if result.failed:
        by_problem: dict[str, list[str]] = {}
        for uuid, problem in result.failed.items():
            by_problem.setdefault(problem.rstrip("."), []).append(printable(uuid))
        lines = [f"could not restore {', '.join(uuids)}: {problem}." for problem, uuids in by_problem.items()]
        advice = [] if reset else ["The journal is kept. Run `dvfsd restore` again, or start dvfsd."]
        raise DvfsdError("\n".join([*lines, *advice]))
