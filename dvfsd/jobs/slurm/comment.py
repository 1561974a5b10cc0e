"""A user's own choice, made with `--comment=dvfsd:off`, `dvfsd:on`, `dvfsd:10%` or `dvfsd:10%:run_time`."""

import re

from dvfsd.base.errors import InputError
from dvfsd.config.records import SlowdownOf
from dvfsd.config.values import parse_budget
from dvfsd.jobs.choice import Choice

MAX_DIRECTIVE_CHARS = 64  # A valid directive is far shorter, and more would only fill the log.

# The measure says what a budget is a share of: the GPU's busy time, or the job's run time.
_MEASURE = r"(?:slowdown[_-]of=)?(busy|run)[_-]?time"
# Sites use the comment for other tools too, so the directive may stand among other words. A comma or a full
# stop ends it unless a digit follows, so that "2,5%" is refused whole instead of being read as "2". Nor does
# a comma end it before a measure.
_DIRECTIVE = re.compile(
    r"(?<![\w/.-])dvfsd\s*[:=]\s*"
    rf"(?P<value>(?:[^\s,.;\"')\]]|[,.](?=\d))*(?:\s+%)?(?:[:,]{_MEASURE}(?![\w=:-]))?)",
    re.I,
)
_ENDS_IN_MEASURE = re.compile(rf"(?:^|[:,]){_MEASURE}$")


def directives(comment: str) -> str:
    """The part of a comment that is meant for dvfsd. The rest is none of its business, and is not kept."""
    return " ".join(found[0] for found in _DIRECTIVE.finditer(comment))[:MAX_DIRECTIVE_CHARS]


def read_choice(comment: str) -> Choice:
    """Parse a job's comment. A measure may follow the budget, or stand in a directive of its own."""
    values, measures = set(), set()
    for directive in _DIRECTIVE.finditer(comment):
        value = directive["value"].lower()
        if measure := _ENDS_IN_MEASURE.search(value):
            measures.add(SlowdownOf(f"{measure[1]}_time"))
            value = value[: measure.start()]
        if value or not measure:
            values.add(value)
    if not (values or measures):
        return Choice()
    if len(values) > 1 or len(measures) > 1:
        return Choice(warnings=("makes more than one choice, so the default applies",))
    value, slowdown_of = next(iter(values), "on"), next(iter(measures), None)
    if value in ("on", "off"):
        return Choice(tune=value == "on", slowdown_of=slowdown_of)
    try:
        return Choice(tune=True, slowdown_budget=parse_budget(value), slowdown_of=slowdown_of)
    except InputError:
        forms = "dvfsd:off, dvfsd:on or a budget like dvfsd:10% or dvfsd:10%:run_time"
        return Choice(warnings=(f"is not {forms}, so the default applies",))
