"""Reading a YAML file into typed records.

The record's types decide what a value means, and YAML's guesses are never used: it would read 22:00 as 1320,
`no` as false and 0700 as 448. A field annotated with a function is parsed by that function.
"""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

import msgspec
import yaml

from dvfsd.base.errors import AbsentError, InputError
from dvfsd.base.text import printable
from dvfsd.config.values import parse_boolean, parse_choice, parse_name, quoted, suggest

MAX_BYTES = 128 * 1024  # This is fifty times a long configuration, and is still parsed in about a second.
MAX_DEPTH = 16  # The deepest key lies 5 levels down, and PyYAML recurses once for each level.
MAX_VALUES = 20_000  # Values are counted with aliases expanded, which is what stops an alias bomb.

_NULLS = ("", "~", "null")
_QUOTE_HINT = "Indent with spaces, put a space after each colon, and quote text that starts with * or [."

_Record = TypeVar("_Record", bound=msgspec.Struct)


class _NodeError(Exception):
    """An error in the document, with the line and the key at which it lies."""

    def __init__(self, node: yaml.Node, key: str, cause: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {f'{key}: ' if key else ''}{cause}")


def read_document(path: Path, defaults: _Record) -> _Record:
    """These defaults, with each top-level key that the file sets replaced whole."""
    root, record = _compose(path), type(defaults)
    try:
        return record(**msgspec.structs.asdict(defaults) | (_fields(root, record, "") if root else {}))
    except _NodeError as node_error:
        raise InputError(printable(f"{path}, {node_error}")) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _compose(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise AbsentError(
            f"cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB. Is it the right file?")
    try:
        root: yaml.Node | None = _BoundedLoader(path, data).get_single_node()
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{path}{where}: this is not valid YAML ({cause}). {_QUOTE_HINT}") from None
    except (yaml.YAMLError, ValueError, OverflowError):  # PyYAML lets the last two out of a bad \U escape.
        raise InputError(f"{path} holds characters that are not text. Save it as UTF-8.") from None
    return root


class _BoundedLoader(yaml.BaseLoader):
    """Refuses a document that is past a limit as it is parsed, before the rest of it is read."""

    def __init__(self, path: Path, data: bytes) -> None:
        super().__init__(data)
        self._path = path
        self._values = 0
        self._sizes: dict[str | None, int] = {}  # The number of values in each anchor's collection.
        # Each enclosing collection's anchor, and the count of values before it.
        self._opened: list[tuple[str | None, int]] = []

    def get_event(self) -> yaml.Event:
        event: yaml.Event = super().get_event()  # type: ignore[no-untyped-call]
        self._count(event)
        if len(self._opened) > MAX_DEPTH:
            raise InputError(
                f"{self._path} is nested deeper than the limit of {MAX_DEPTH} levels. Check its brackets."
            )
        if self._values > MAX_VALUES:
            raise InputError(
                f"{self._path} holds more than the limit of {MAX_VALUES:,} values once its aliases are "
                "expanded. Shorten it."
            )
        return event

    def _count(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.CollectionStartEvent):
            self._opened.append((event.anchor, self._values))
            self._sizes[event.anchor] = MAX_VALUES  # A collection that holds itself has no end.
            self._values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = self._opened.pop()
            self._sizes[anchor] = self._values - before
        elif isinstance(event, yaml.NodeEvent):
            self._values += self._sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.value.lower() in _NULLS


def _convert(node: yaml.Node, kind: Any, key: str) -> Any:
    """Convert a node to the type `kind`. `key` is its path in the document, for errors."""
    origin, arguments = get_origin(kind), get_args(kind)
    if type(None) in arguments:
        # The type is `X | None`, or `X | dict | None`, where the form of the node chooses between the two.
        keyed = isinstance(node, yaml.MappingNode) and get_origin(arguments[1]) is dict
        return None if _is_null(node) else _convert(node, arguments[1 if keyed else 0], key)
    if origin is tuple:
        return tuple(_convert(item, arguments[0], f"{key}[{n}]") for n, item in enumerate(_items(node)))
    if origin is dict:
        entries = _entries(node, arguments[0], key)
        return {
            name: _convert(value, arguments[1], f"{key}.{at.value}") for name, (at, value) in entries.items()
        }
    try:
        if origin is None and issubclass(kind, msgspec.Struct):
            return kind(**_fields(node, kind, key))
        return _parse(node, kind)
    except InputError as error:
        raise _NodeError(node, key, str(error)) from None


def _parse(node: yaml.Node, kind: Any) -> Any:
    if get_origin(kind) is Annotated:
        result, parser = get_args(kind)
        # A parser that returns a tuple is given a YAML list as one text, with commas between the items.
        return parser(",".join(map(_text, _items(node))) if get_origin(result) is tuple else _text(node))
    if issubclass(kind, Enum):
        return parse_choice(kind, _text(node))
    return parse_boolean(_text(node)) if kind is bool else parse_name(_text(node))


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise InputError("this takes a single value, not a list or keys. For several, write one entry each.")
    if _is_null(node):
        raise InputError("this has no value. Give it one, or remove the line.")
    try:  # JSON writes a character past U+FFFF as two escapes, and PyYAML leaves them apart.
        text = str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise InputError(
            "this has a \\u escape for half of a character. Type the character itself."
        ) from None
    if "\0" in text:
        raise InputError("this has a NUL character. Remove its escape.")
    return text.strip()


def _items(node: yaml.Node) -> list[yaml.Node]:
    """A list's items. One item may stand for a list of one."""
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return [] if _is_null(node) else [node]


def _entries(node: yaml.Node, key_kind: Any, key: str) -> dict[Any, tuple[yaml.Node, yaml.Node]]:
    """A mapping's pairs of nodes, by their parsed key."""
    if _is_null(node):  # What is left of a section whose lines are all commented out.
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise _NodeError(node, key, "this takes keys and values. Write each as `key: value`, with the space.")
    entries: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
    for at, value in node.value:
        name = _convert(at, key_kind, key)
        if name in entries:
            first = entries[name][0].start_mark.line + 1
            raise _NodeError(at, key, f"the key {quoted(at.value)} is repeated from line {first}. Keep one.")
        entries[name] = at, value
    return entries


def _fields(node: yaml.Node, record: type[msgspec.Struct], key: str) -> dict[str, Any]:
    known = {field.name: field for field in msgspec.structs.fields(record)}
    entries = _entries(node, Annotated[str, str.lower], key)
    fields = {}
    # A profile's `format` key, its version, is read first. A file that is too new then says so, and is not
    # refused for some key that is unknown here.
    for name, (at, value) in sorted(entries.items(), key=lambda entry: entry[0] != "format"):
        if name not in known:
            raise _NodeError(at, key, f"the key {quoted(at.value)} is unknown. {suggest(name, known)}")
        inner_key = f"{key}.{name}" if key else name
        if known[name].required and _is_null(value):  # An empty `match:` would select every GPU.
            raise _NodeError(value, inner_key, "this has no value. Give it one.")
        fields[name] = _convert(value, known[name].type, inner_key)
    for field in known.values():
        if field.required and field.name not in fields:
            raise _NodeError(node, key, f"the key {field.name!r} is missing. Add it.")
    return fields
