"""Sets of nodes, written as Slurm and pdsh write them, with a shell's wildcards too."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import islice

from dvfsd.base.errors import InputError
from dvfsd.config.values import parse_name, quoted

MAX_NAMES = 20_000  # This is more nodes than the largest clusters have, and still takes under a second.
MAX_RANGES = 200  # `expand` recurses once for each pair of brackets.


def expand(hostlist: str) -> Iterator[str]:
    """The names in a list such as "gpu[01-03,07],login"."""
    for item in re.findall(r"(?:[^,\[]|\[[^]]*\])+", hostlist):
        ranged = re.fullmatch(r"(.*?)\[([\d,-]+)\](.*)", item)
        if not ranged:
            yield item
            continue
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranged[2]):
            for number in range(int(first), int(last or first) + 1):
                yield from expand(f"{ranged[1]}{number:0{len(first)}}{ranged[3]}")


def parse_hosts(text: str) -> str:
    hosts = re.sub(r"\s*,\s*", ",", parse_name(text).lower())
    if not re.fullmatch(r"(?:[\w.*?,-]|\[[\w!,-]+\])+", hosts, re.ASCII):
        raise InputError(f'{quoted(text)} is not a pattern of hosts. Write it like "gpu*" or "gpu[01-16]".')
    for numbers in re.findall(r"\[([\d,-]+)\]", hosts):
        _check_numbers(numbers)
    if hosts.count("[") > MAX_RANGES or any(islice(expand(hosts), MAX_NAMES, None)):
        raise InputError(f"{quoted(text)} is past the limit of {MAX_NAMES:,} names or {MAX_RANGES} ranges.")
    return hosts


def _check_numbers(numbers: str) -> None:
    if numbers.isdigit() and len(numbers) > 1:
        raise InputError(
            f"{quoted(f'[{numbers}]')} is one number to Slurm, and a choice of digits to a shell. "
            "Drop the brackets, or put commas between the choices."
        )
    for part in numbers.split(","):
        ends = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not ends or int(ends[1]) > int(ends[2] or ends[1]):
            raise InputError(f"{quoted(f'[{numbers}]')} is not a rising range. Write it like [01-16,20].")


@lru_cache
def includes(hosts: str, name: str) -> bool:
    """Whether the node is among them, by its whole name or by the part before its domain."""
    names = {name.lower(), name.lower().partition(".")[0]}
    return any(
        fnmatchcase(each, host) if set(host) & set("*?[") else each == host
        for host in expand(hosts)
        for each in names
    )
