"""From Slurm's GPU numbers to devices.

A GRES number is a position in the node's list of GPUs in gres.conf, which may leave some out. The list
keeps the file's order unless AutoDetect is on. Then Slurm sorts it by device file, and again by the GPU's own
place in `Links`, which AutoDetect=nvml sets to NVML's index.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from dvfsd.config.hostlist import expand
from dvfsd.gpu.records import Card
from dvfsd.jobs.request import Allocation

_DEVICE = re.compile(r"nvidia(\d+)$")
_SETTING = re.compile(r"(\w+)\s*=\s*\"?([^\s\"]+)")
_INCLUDE = re.compile(r"^\s*include\s+(\S+)", re.I | re.M)


def allocation(numbers: Sequence[int], gres_conf: Path, node: str) -> Allocation:
    """The devices that these GRES numbers stand for on this node.

    With no gres.conf, or none of this node's GPUs in it, number N is /dev/nvidiaN.
    """
    lines = [line for line in _lines(gres_conf) if node in expand(line.get("nodename", node))]
    gpus = [line for line in lines if line.get("name", "").lower() == "gpu"]
    if any("multiplefiles" in line for line in gpus):
        return Allocation()  # Each MIG slice has a number, so only processes can show which card is whose.
    places = [
        (_place_in_links(line), int(device[1]))
        for line in gpus
        for device in filter(None, map(_DEVICE.search, expand(line.get("file", ""))))
    ]
    # A node's own AutoDetect overrides the global one. The global line has no other key, so it sorts first.
    settings = [line["autodetect"] for line in sorted(lines, key=len) if "autodetect" in line]
    detection = settings[-1].lower() if settings else "off"
    minors = [minor for _, minor in (places if detection == "off" else sorted(places))]
    if detection == "nvml":
        return Allocation(positions=tuple(numbers), among_minor_numbers=tuple(minors))
    if minors:
        given = tuple(minors[number] for number in numbers if number < len(minors))
        return Allocation(minor_numbers=given, among_minor_numbers=tuple(minors))
    return Allocation(minor_numbers=tuple(numbers))


def certain_part(gpus: Allocation, cards: Iterable[Card]) -> Allocation:
    """What is left of an allocation once the cards are known.

    Slurm gives each MIG slice that it detects a number, in an order that it does not document. So if it may
    manage a card under MIG, no number names a card for certain.
    """
    managed = gpus.among_minor_numbers
    sliced = any(card.mig and (not managed or card.minor_number in managed) for card in cards)
    return Allocation(uuids=gpus.uuids) if sliced else gpus


def _lines(gres_conf: Path) -> list[dict[str, str]]:
    """Each line of gres.conf as a dict with keys in lower case, after putting in the included files."""
    text = _INCLUDE.sub(lambda found: _text(gres_conf.parent / found[1]), _text(gres_conf))
    return [{key.lower(): value for key, value in _SETTING.findall(line)} for line in text.splitlines()]


def _text(file: Path) -> str:
    """The file without its comments and with continued lines joined, or nothing if it cannot be read."""
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""
    return re.sub(r"\\[ \t]*\n", "", re.sub(r"#.*", "", text))


def _place_in_links(line: dict[str, str]) -> int:
    """The GPU's own position in `Links`, which counts its links to each GPU and has -1 for itself."""
    links = line.get("links", "").split(",")
    return links.index("-1") if "-1" in links else 0
