import pytest

from dvfsd.base.versioned import NewerFormat, Unreadable, Versioned, decode_versioned


class Note(Versioned, frozen=True):
    text: str


@pytest.mark.parametrize("newest_format", [1, 2])
def test_the_current_format_and_older_ones_are_read(newest_format):
    assert decode_versioned(b'{"text": "a", "format": 1}', Note, newest_format) == Note(1, "a")


def test_a_newer_format_of_another_shape_is_not_taken_for_damage():
    with pytest.raises(NewerFormat) as caught:
        decode_versioned(b'{"format": 2, "text": []}', Note, 1)
    assert caught.value.found == 2


DAMAGED = {
    "empty": b"",
    "cut short": b'{"format": 1, "te',
    "no format": b'{"text": "a"}',
    "format 0": b'{"format": 0, "text": "a"}',
    "wrong shape": b'{"format": 1, "text": 3}',
    "not UTF-8": b'{"format": 1, "text": "\xff"}',
    "nested without end": b'{"format": 1, "other": ' + b"[" * 100_000,
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_every_kind_of_damage_is_the_same_error(damage):
    with pytest.raises(Unreadable) as caught:
        decode_versioned(DAMAGED[damage], Note, 1)
    assert caught.type is Unreadable
