"""Options that choose which node and which of its GPUs a command reads."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from dvfsd.base.errors import DvfsdError, GpuError, InputError
from dvfsd.gpu.protocol import Driver, Gpu

DEFAULT_NODE = "dgx2"
SIMULATED_NOTICE = "SIMULATED: these figures come from a model, not from a GPU."

NodeArgument = Annotated[
    str | None, typer.Argument(metavar="NODE", help=f"After --simulate, the node. Default: {DEFAULT_NODE}.")
]
SimulateOption = Annotated[bool, typer.Option("--simulate", help="Use a simulated node, and no real GPU.")]
GpusOption = Annotated[
    list[str] | None,
    typer.Option("--gpu", metavar="GPU", help="An index or a UUID; may be repeated. Default: every GPU."),
]


def simulated_node(node: str | None, simulate: bool, default: str = DEFAULT_NODE) -> str | None:
    """The name of the node to simulate, or None for the real one."""
    if node is not None and not simulate:
        raise InputError(f"{node!r} needs an option before it, such as --simulate. See --help.")
    return (node or default) if simulate else None


def open_gpus(driver: Driver, names: Sequence[str] | None) -> list[Gpu]:
    """The GPUs with these indices or UUIDs, or with no names, every GPU that answers.

    Any other card may be under someone's job, and is asked for its UUID at most.
    """
    wanted = {part.strip().casefold() for name in names or () for part in name.split(",")}
    by_uuid = not all(name.isdigit() for name in wanted)
    gpus = []
    for index in range(driver.connect()):
        try:
            if not wanted or str(index) in wanted or (by_uuid and driver.uuid(index).casefold() in wanted):
                gpus.append(driver.open(index))
        except GpuError as error:
            if str(index) in wanted:
                raise
            print(f"Skipping GPU {index}: {error}", file=sys.stderr)
    aliases = [{str(gpu.card.index), gpu.card.uuid.casefold()} for gpu in gpus]
    if unknown := wanted.difference(*aliases):
        raise InputError(f"there is no GPU {min(unknown)!r}. `dvfsd doctor` lists this node's GPUs.")
    if not gpus:
        raise DvfsdError("no GPU answers. Run `dvfsd doctor` to see why.")
    return gpus
