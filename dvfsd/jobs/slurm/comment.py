"""A user's own choice, made with `--comment=dvfsd:off`, `dvfsd:on` or `dvfsd:10%`."""

import re

from msgspec import Struct

from dvfsd.config.schema import Jobs
from dvfsd.config.values import parse_budget
from dvfsd.errors import InputError
from dvfsd.jobs.request import Announcement
from dvfsd.text import printable

MAX_DIRECTIVE_CHARS = 64  # Far more than a valid one needs; the rest would only fill the log.

# Sites use the comment for other tools too, so the directive may stand among other words. A comma or a full
# stop ends it unless a digit follows, so that "2,5%" is refused whole instead of being read as "2".
_DIRECTIVE = re.compile(r"(?<![\w/.-])dvfsd\s*[:=]\s*((?:[^\s,.;\"')\]]|[,.](?=\d))*(?:\s+%)?)", re.I)


class Choice(Struct, frozen=True):
    tune: bool | None = None  # None: the user has not chosen.
    slowdown_budget: float | None = None
    warning: str = ""


def directives(comment: str) -> str:
    """The part of a comment that is meant for dvfsd. The rest is none of its business, and is not kept."""
    return " ".join(found[0] for found in _DIRECTIVE.finditer(comment))[:MAX_DIRECTIVE_CHARS]


def read_choice(comment: str, allowed: Jobs) -> Choice:
    """What the comment asks for, as far as the operator allows it."""
    values = {value.lower() for value in _DIRECTIVE.findall(comment)}
    if not values:
        return Choice()
    if len(values) > 1:
        return Choice(warning="makes more than one choice, so the default applies")
    (value,) = values
    if value == "on":
        return Choice(tune=True)
    if value == "off":
        if allowed.allow_opt_out or allowed.opt_in:
            return Choice(tune=False)
        return Choice(warning="opts out, which jobs.allow_opt_out forbids, so the default applies")
    try:
        asked = parse_budget(value)
    except InputError:
        return Choice(warning="is not dvfsd:off, dvfsd:on or a budget like dvfsd:10%, so the default applies")
    granted = min(max(asked, allowed.min_slowdown_budget), allowed.max_slowdown_budget)
    warning = f"is outside the operator's bounds, so its budget is {granted * 100:g}%"
    return Choice(tune=True, slowdown_budget=granted, warning="" if granted == asked else warning)


def comment_warning(announcement: Announcement, allowed: Jobs) -> str:
    """One line for the log if the job does not get what its comment asks for, else nothing."""
    warning = read_choice(announcement.comment, allowed).warning
    return warning and printable(f'job {announcement.job_id}: the comment "{announcement.comment}" {warning}')
