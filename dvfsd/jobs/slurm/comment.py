"""A user's own choice, made with `--comment=dvfsd:off`, `dvfsd:on` or `dvfsd:10%`."""

import re

from dvfsd.config.values import parse_budget
from dvfsd.errors import InputError
from dvfsd.jobs.choice import Choice

MAX_DIRECTIVE_CHARS = 64  # Far more than a valid one needs; the rest would only fill the log.

# Sites use the comment for other tools too, so the directive may stand among other words. A comma or a full
# stop ends it unless a digit follows, so that "2,5%" is refused whole instead of being read as "2".
_DIRECTIVE = re.compile(r"(?<![\w/.-])dvfsd\s*[:=]\s*((?:[^\s,.;\"')\]]|[,.](?=\d))*(?:\s+%)?)", re.I)


def directives(comment: str) -> str:
    """The part of a comment that is meant for dvfsd. The rest is none of its business, and is not kept."""
    return " ".join(found[0] for found in _DIRECTIVE.finditer(comment))[:MAX_DIRECTIVE_CHARS]


def read_choice(comment: str) -> Choice:
    values = {value.lower() for value in _DIRECTIVE.findall(comment)}
    if not values:
        return Choice()
    if len(values) > 1:
        return Choice(warnings=("makes more than one choice, so the default applies",))
    (value,) = values
    if value in ("on", "off"):
        return Choice(tune=value == "on")
    try:
        return Choice(tune=True, slowdown_budget=parse_budget(value))
    except InputError:
        warning = "is not dvfsd:off, dvfsd:on or a budget like dvfsd:10%, so the default applies"
        return Choice(warnings=(warning,))
