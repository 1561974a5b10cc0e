"""The one reader of JSON with a `format` number: the journal, holds, announced jobs and the socket."""

from typing import Annotated, TypeVar

import msgspec

T = TypeVar("T")


class Unreadable(ValueError):
    """The bytes are not JSON of the expected shape."""


class NewerFormat(Unreadable):
    """A later release wrote the bytes, so they may well be sound."""

    def __init__(self, found: int) -> None:
        super().__init__("a newer dvfsd wrote it")
        self.found = found


class Versioned(msgspec.Struct, frozen=True):
    format: Annotated[int, msgspec.Meta(ge=1)]


def decode_versioned(data: bytes | str, shape: type[T], newest_format: int) -> T:
    """Decode JSON of this shape, or raise Unreadable or NewerFormat.

    The format is read first, since a newer one may have any shape and must not pass for damage.
    """
    try:
        found = msgspec.json.decode(data, type=Versioned).format
        if found <= newest_format:
            return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unreadable(str(error)) from error
    raise NewerFormat(found)
