"""Single values, from the text that people type. Each parser raises InputError with the cause and the fix."""

import difflib
import math
import re
import zoneinfo
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import TypeVar

from dvfsd.base.errors import InputError
from dvfsd.config.records import Latency, Percentile

DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
DAYS = tuple(name[:3] for name in DAY_NAMES)
MAX_QUOTED_CHARS = 60  # An error quotes this much of a value, which identifies it and keeps to one line.
# One latency may have this many targets. Each is judged for every model and engine at every scrape.
MAX_TARGETS = 5
# These bound deep_idle_after. A wait below the minimum could put a card to sleep in a running job's pause.
MIN_WAIT_S, MAX_WAIT_S = 10.0, 7 * 86400.0

_NUMBER = r"[-+]?(?:[0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)"
_EXPONENT = r"(?:e[-+]?[0-9]{1,3})?"
_UNITS_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(min|[smhd]) ?")
_KEYED_TARGET = re.compile(r"[{\s]*(mean|p[0-9.]+)[\s:=]", re.IGNORECASE)  # The start of "p99: 500ms".
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_Choice = TypeVar("_Choice", bound=Enum)


def quoted(text: str) -> str:
    return repr(text if len(text) <= MAX_QUOTED_CHARS else text[:MAX_QUOTED_CHARS] + "...")


def suggest(text: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a wrong word, or else all of them."""
    choices, word = list(choices), text.lower()[:MAX_QUOTED_CHARS]
    near = difflib.get_close_matches(word, choices, n=1) or [choice for choice in choices if word in choice]
    return f"Did you mean {near[0]!r}?" if len(near) == 1 else f"Use one of: {', '.join(choices)}."


def parse_budget(text: str) -> float:
    """A slowdown budget as a share, which is infinite for "unlimited"."""
    word = text.strip().lower()
    if word == "unlimited":
        return math.inf
    if percent := re.fullmatch(rf"({_NUMBER})\s*%", word):
        share = float(f"{percent[1]}e-2")  # Dividing by 100 would make 1.1% differ from 0.011.
    elif re.fullmatch(_NUMBER + _EXPONENT, word):
        share = float(word)
        if 1 <= share <= 100:
            raise InputError(f"{quoted(text)} is ambiguous. Write {share:g}% or {share / 100:g}.")
    else:
        raise InputError(f"{quoted(text)} is not a slowdown budget. Write it like 5%, 0.05 or unlimited.")
    if not 0 <= share <= 1:
        raise InputError(f"{quoted(text)} is out of range. Write 0% to 100%, or unlimited.")
    return share


def format_budget(share: float) -> str:
    return "unlimited" if math.isinf(share) else f"{share * 100:.6f}".rstrip("0").rstrip(".") + "%"


def duration_s(text: str) -> float | None:
    """The seconds in a time such as 90s or 1h30m, or None if it is not one."""
    cleaned = text.strip().lower()
    spans = _SPAN.findall(cleaned)
    if not spans or _SPAN.sub("", cleaned):
        return None
    return sum(float(number) * _UNITS_S[unit] for number, unit in spans)


def parse_wait(text: str) -> float:
    """Parse a wait into seconds, which are infinite for "off".

    A tool that rewrites YAML may turn that word into "false", so that counts too.
    """
    if _BOOLEANS.get(text.strip().lower()) is False:
        return math.inf
    if (seconds := duration_s(text)) is None:
        raise InputError(
            f"{quoted(text)} is not a length of time. Write it like 90s, 5m or 1h, or write off."
        )
    if not MIN_WAIT_S <= seconds <= MAX_WAIT_S:
        raise InputError(f"{quoted(text)} is out of range. Use a time from 10s to 7d, or off.")
    return seconds


def format_wait(seconds: float) -> str:
    if math.isinf(seconds):
        return "off"
    return f"{seconds / 60:.0f}m" if seconds % 60 == 0 else f"{seconds:.9g}s"


def parse_latency(text: str) -> float:
    """Parse a latency into seconds. A bare number is refused, since 25 could be meant in either unit."""
    if _KEYED_TARGET.match(text):
        raise InputError(
            f"{quoted(text)} is read as one value, not as a key and its latency. "
            "Write it like {p99: 500ms}, with no quotes and a space after the colon."
        )
    found = re.fullmatch(rf"({_NUMBER})\s*(ms|s)", text.strip().lower())
    if not found:
        raise InputError(f"{quoted(text)} is not a latency. Write it with its unit, like 25ms or 1.5s.")
    seconds = float(f"{found[1]}e-3" if found[2] == "ms" else found[1])
    if not 1e-6 <= seconds <= 3600:
        raise InputError(f"{quoted(text)} is out of range. Use a value from 0.001ms to 3600s.")
    return seconds


def parse_statistic(text: str) -> str:
    """What a latency target is for: "mean", or a percentile such as "p99.9"."""
    word = text.strip().lower()
    if word == "mean":
        return word
    if re.search(r":\S", word):  # YAML takes all of "p99:500ms" for a key.
        raise InputError(f"{quoted(text)} has no space after its colon. Write it like {{p99: 500ms}}.")
    if not re.fullmatch(r"p[0-9]{1,2}(\.[0-9]{1,4})?", word) or not float(word[1:]):
        raise InputError(
            f"{quoted(text)} is neither mean nor a percentile. Write one like p95, p99 or p99.9."
        )
    if (percent := float(word[1:])) < 1:
        meant = f"p{100 * percent:g} for the quantile {percent:g}" if percent >= 0.01 else "one like p99"
        raise InputError(f"{quoted(text)} is ambiguous, since a percentile is out of 100. Write {meant}.")
    return f"p{percent:g}"


def parse_targets(text: str) -> float | dict[str, float]:
    """Parse one target for the mean, as in "25ms", or several targets, as in "{mean: 25ms, p95: 50ms}"."""
    if not (re.search("[:=]", text) or _KEYED_TARGET.match(text)):
        return parse_latency(text)
    pairs = [re.split("[:=]", item) for item in text.strip("{} ").split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(
            f"{quoted(text)} needs a colon in each target, and a comma between two. "
            'Write it like "mean: 25ms, p95: 50ms".'
        )
    targets = {parse_statistic(key): parse_latency(value) for key, value in pairs}
    if len(targets) < len(pairs):
        raise InputError(f"{quoted(text)} repeats a key. Keep one.")
    return _few(targets)


def _few(targets: Mapping[str, float]) -> dict[str, float]:
    if len(targets) > MAX_TARGETS:
        raise InputError(f"a latency has more than the limit of {MAX_TARGETS} targets. Keep fewer.")
    return dict(targets)


def split_targets(
    written: Mapping[Latency, float | Mapping[str, float] | None],
) -> tuple[dict[Latency, float], tuple[Percentile, ...]]:
    """The targets for means, and those for percentiles."""
    means_s, percentiles = {}, []
    for latency, targets in written.items():
        keyed = {"mean": targets} if isinstance(targets, float | int) else _few(targets or {})
        for key, seconds in keyed.items():
            if key == "mean":
                means_s[latency] = seconds
            else:
                percentiles.append(Percentile(latency, float(key[1:]), seconds))
    return means_s, tuple(percentiles)


def format_latency(seconds: float) -> str:
    return f"{seconds * 1000:.12g}ms" if seconds < 1 else f"{seconds:.12g}s"


def number(low: float, high: float, unit: str = "") -> Callable[[str], float]:
    """A parser of numbers in this range, which may be followed by their unit."""

    def parse(text: str) -> float:
        found = re.fullmatch(rf"({_NUMBER}{_EXPONENT})\s*(?:{unit})?", text, re.IGNORECASE)
        if not found:
            raise InputError(f"{quoted(text)} is not a number. Use digits, with a point for decimals.")
        if not low <= float(found[1]) <= high:
            span = f"{low:,} to {high:,} {unit}".strip()
            raise InputError(f"{quoted(text)} is out of range. Use a value from {span}.")
        return float(found[1])

    return parse


def whole_number(low: int, high: int, unit: str = "") -> Callable[[str], int]:
    def parse(text: str) -> int:
        value = number(low, high, unit)(text)
        if not value.is_integer():
            raise InputError(f"{quoted(text)} is not a whole number. Round it.")
        return int(value)

    return parse


def parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise InputError(f"{quoted(text)} is neither true nor false. Write one of those.")
    return _BOOLEANS[text.lower()]


def parse_choice(choices: type[_Choice], text: str) -> _Choice:
    try:
        return choices(text.lower())
    except ValueError:
        hint = suggest(text, (choice.value for choice in choices))
        raise InputError(f"{quoted(text)} is not one of the choices. {hint}") from None


def parse_name(text: str) -> str:
    if not text or not text.isprintable():
        raise InputError(f"{quoted(text)} cannot be a name. Write one line of text.")
    return text


def parse_selector(text: str) -> str:
    """The one name by which a rule picks jobs, such as that of a partition or a namespace."""
    if "," in text:  # Slurm's own way to write a list, which would match no job here.
        raise InputError(f"{quoted(text)} is a list. Write one rule for each name.")
    return parse_name(text)


def parse_path(text: str) -> Path:
    # A relative path would mean one place to the service and another to `dvfsd report`.
    if not text.startswith("/") or not text.isprintable():
        raise InputError(f"{quoted(text)} is not an absolute path. Write it in full, starting with /.")
    return Path(text)


def split_listen(text: str) -> tuple[str, int]:
    """The host and port of an address to listen on."""
    found = re.fullmatch(r"(?:([a-z0-9_.-]{1,253})|\[([a-z0-9:.%]+)\]):([0-9]{1,5})", text.lower())
    if not found or int(found[3]) > 65535:
        raise InputError(
            f"{quoted(text)} is not an address and port. "
            'Write it like 127.0.0.1:19480, 0.0.0.0:19480 or "[::1]:19480".'
        )
    return found[1] or found[2], int(found[3])


def parse_listen(text: str) -> str:
    split_listen(text)
    return text.lower()


def parse_url(text: str) -> str:
    """Parse the url of a page of metrics. It is logged and shown, so it may carry no secret."""
    text, mark, query = text.partition("?")
    # The only query allowed is that by which llama.cpp's router chooses a model.
    for_router = re.fullmatch(r"model=[\w.:/%+~-]{1,200}(&autoload=(false|0))?", query, re.A)
    if re.search("[@#]", text) or (mark and not for_router):
        raise InputError(
            "a url may have no user, password or fragment, and no query but ?model=NAME. "
            "Put a key in key_file."
        )
    host = r"(?:[a-z0-9_-]{1,63}\.){0,8}[a-z0-9_-]{1,63}\.?|\[[0-9a-f:.]{2,45}\]"
    found = re.fullmatch(rf"(https?://(?:{host})(?::([0-9]{{1,5}}))?)(/[!-~]{{0,200}})?", text, re.I | re.A)
    if not found or not 0 < int(found[2] or 80) <= 65535:
        raise InputError(f"{quoted(text)} is not a url. Write it like http://127.0.0.1:8000/metrics.")
    return found[1].lower() + (found[3] if found[3] not in (None, "/") else "/metrics") + mark + query


_SERIES = r'[a-zA-Z_][\w:]{0,199}(?:\{[a-zA-Z]\w*="[^"\\ ]+"(?:, ?[a-zA-Z]\w*="[^"\\ ]+")*\})?'


def parse_series(text: str) -> str:
    """The name of a metric, perhaps with the labels that pick some of its series."""
    labels = re.findall(r'(\w+)="', text)
    if not (re.fullmatch(_SERIES, text, re.A) and text.isprintable() and len(set(labels)) == len(labels)):
        raise InputError(
            f'{quoted(text)} is not a series. Write it like queue_size or requests{{state="new"}}.'
        )
    return text


def parse_timed_series(text: str) -> str:
    """The metric that gives a latency: a histogram, a summary, or two counters written as "time / count"."""
    return " / ".join(parse_series(each.strip()) for each in text.split(" / ", 1))


def parse_time_of_day(text: str) -> str:
    found = re.fullmatch(r"([0-9]{1,2}):([0-5][0-9])(?::00)?", text)
    if not found or (int(found[1]), int(found[2])) > (24, 0):
        raise InputError(f"{quoted(text)} is not a time of day. Use the 24-hour clock, like 06:30 or 22:00.")
    return f"{int(found[1]):02}:{found[2]}"


def parse_days(text: str) -> tuple[str, ...]:
    """Days of the week, from names and ranges such as "mon-thu, Sunday"."""
    chosen: set[int] = set()
    for item in text.split(","):
        first, dash, last = item.partition("-")
        start, end = _weekday(first), _weekday(last if dash else first)
        # A range may wrap past Sunday, as in fri-mon.
        chosen.update((start + step) % 7 for step in range((end - start) % 7 + 1))
    return tuple(DAYS[day] for day in sorted(chosen))


def _weekday(text: str) -> int:
    word = text.strip().lower()
    if word[:3] not in DAYS or not DAY_NAMES[DAYS.index(word[:3])].startswith(word):
        raise InputError(f"{quoted(word)} is not a day. Write days like [sat, sun] or mon-fri.")
    return DAYS.index(word[:3])


def parse_timezone(text: str) -> str:
    zones = {zone.lower(): zone for zone in zoneinfo.available_timezones()}
    if text.lower() not in zones:
        raise InputError(f"{quoted(text)} is not a time zone known here. Write it like Europe/Prague or UTC.")
    return zones[text.lower()]
