"""Write the configuration's keys into the chart's schema, so that Helm refuses what the daemon would.

It also gives the chart dvfsd's version, which Helm can take only from Chart.yaml.
Run it after a change to the version or to dvfsd/config/schema.py: .venv/bin/python packaging/chart_schema.py
"""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import msgspec

from dvfsd import __version__
from dvfsd.config import hostlist, values
from dvfsd.config.records import Latency
from dvfsd.config.schema import Config, JobRule, ServerTarget

SCHEMA_FILE = Path(__file__).parent / "chart/values.schema.json"
CHART_FILE = Path(__file__).parent / "chart/Chart.yaml"

Schema = dict[str, Any]

# dvfsd reads every value as text, whatever type YAML gives it.
ANY_VALUE: Schema = {"type": ["string", "number", "boolean"]}
DECIMAL = r"(\d+\.?\d*|\.\d+)"
DAY = "(mon|tue|wed|thu|fri|sat|sun)[a-z]*"
# A record of these kinds does nothing without one of these keys.
NEEDS_ONE_OF: dict[type, list[str]] = {
    JobRule: ["slowdown_budget", "slowdown_of", "tune"],
    ServerTarget: [latency.value for latency in Latency],
}


def text(pattern: str) -> Schema:
    """dvfsd minds neither the letter case nor spaces around a value."""
    return {"type": ["string"], "pattern": rf"(?i)^\s*({pattern})\s*$"}


PARSED: dict[Callable[[str], object], Schema] = {
    values.parse_budget: text(
        rf"unlimited|\+?(0*(100(\.0*)?|\d?\d(\.\d*)?|\.\d+)\s*%|0*\.\d+|0+|{DECIMAL}e-\d+)"
    )
    | {"type": ["string", "number"], "minimum": 0, "exclusiveMaximum": 1},
    values.parse_latency: text(rf"\+?{DECIMAL}\s*m?s"),
    values.parse_wait: text(r"off|no|false|(\d+(\.\d+)? ?(min|[smhd]) ?)+")
    | {"type": ["string", "boolean"], "not": {"const": True}},
    values.parse_path: text("/.*"),
    values.parse_listen: text(r"([\w.-]+|\[[a-z0-9:.%]+\]):\d{1,5}"),
    values.parse_url: text("https?://[^@?# ]+"),
    values.parse_time_of_day: text(r"(([01]?\d|2[0-3]):[0-5]\d|24:00)(:00)?"),
    values.parse_days: text(rf"{DAY}(\s*[,-]\s*{DAY})*"),
    values.parse_timezone: text(r"[\w+-]+(/[\w+-]+)*"),
    values.parse_selector: text("[^,]+") | ANY_VALUE,
    hostlist.parse_hosts: text(r"[\w.*?,\s!\[\]-]+") | ANY_VALUE,
}


def schema_of(kind: Any) -> Schema:
    """This follows `_convert` in dvfsd/config/document.py."""
    origin, arguments = get_origin(kind), get_args(kind)
    if type(None) in arguments:
        schema = also(schema_of(arguments[0]), "null")
        if get_origin(arguments[1]) is dict:  # The key takes either a single value or keys of its own.
            return schema_of(arguments[1]) | also(schema, "object")
        return schema
    if origin is tuple:
        return one_or_many(schema_of(arguments[0]))
    if origin is dict:
        names = {"propertyNames": schema_of(arguments[0])}
        return {"type": ["object", "null"], **names, "additionalProperties": schema_of(arguments[1])}
    if origin is Annotated:
        parsed = PARSED.get(arguments[1]) or number(arguments[1])
        return one_or_many(parsed) if get_origin(arguments[0]) is tuple else parsed
    if issubclass(kind, msgspec.Struct):
        return record(kind)
    if issubclass(kind, Enum):
        return text("|".join(member.value for member in kind))
    return also(text("true|false|yes|no|on|off"), "boolean") if kind is bool else ANY_VALUE


def also(schema: Schema, *types: str) -> Schema:
    return schema | {"type": list(dict.fromkeys([*schema["type"], *types]))}


def one_or_many(item: Schema) -> Schema:
    """One item may stand for a list of one. Each keyword binds only values of its own type."""
    return also(item, "array", "null") | {"items": item}


def number(parser: Callable[[str], object]) -> Schema:
    """For a parser from `values.number` or `values.whole_number`. Any other is left to the daemon."""
    bounds = inspect.getclosurevars(parser).nonlocals if inspect.isfunction(parser) else {}
    if not {"low", "high", "unit"} <= bounds.keys():
        return ANY_VALUE
    kind = "integer" if parser.__qualname__.startswith(values.whole_number.__name__) else "number"
    written = text(rf"\+?{DECIMAL}(e[-+]?\d+)?\s*({bounds['unit']})?")
    return also(written, kind) | {"minimum": bounds["low"], "maximum": bounds["high"]}


def record(kind: type[msgspec.Struct]) -> Schema:
    fields = msgspec.structs.fields(kind)
    needs = [[field.name] for field in fields if field.required]
    needs += [NEEDS_ONE_OF[kind]] if kind in NEEDS_ONE_OF else []
    return {
        "type": ["object", "null"],
        "additionalProperties": False,
        "patternProperties": {f"(?i)^{field.name}$": schema_of(field.type) for field in fields},
        **({"allOf": [one_of(names) for names in needs]} if needs else {}),
    }


def one_of(names: Iterable[str]) -> Schema:
    """`required` takes no pattern, so the usual letter cases are listed."""
    spellings = (spelling for name in names for spelling in (name, name.capitalize(), name.upper()))
    return {"anyOf": [{"required": [spelling]} for spelling in spellings]}


def updated_text() -> str:
    """The file as it should be. Each key takes one line, and all that is written by hand comes before."""
    by_hand = SCHEMA_FILE.read_text().partition('    "configuration":')[0]
    keys = record(Config)["patternProperties"]
    lines = ",\n".join(f"        {json.dumps(key)}: {json.dumps(schema)}" for key, schema in keys.items())
    return f"""{by_hand}    "configuration": {{
      "description": "packaging/chart_schema.py writes this part.",
      "additionalProperties": false,
      "patternProperties": {{
{lines}
      }}
    }}
  }}
}}
"""


def updated_chart() -> str:
    return re.sub(r"(?m)^(version|appVersion): .*", rf'\1: "{__version__}"', CHART_FILE.read_text())


if __name__ == "__main__":
    SCHEMA_FILE.write_text(updated_text())
    CHART_FILE.write_text(updated_chart())
