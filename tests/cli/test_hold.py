import pytest

from dvfsd.cli.hold import hold, parse_duration, resume
from dvfsd.errors import InputError


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("30m", 1800), (" 30 MIN ", 1800), ("1.5h", 5400), ("1h30m", 5400), ("1d 2h", 93600)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "-5m", "5ms", "1h30", "infs", "soon"])
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(InputError, match="Give it a unit"):
        parse_duration(text)


@pytest.mark.parametrize("command", [hold, resume])
def test_an_unclear_target_is_refused(command):
    with pytest.raises(InputError, match="not both"):
        command(gpus=["0"], job="7")
    with pytest.raises(InputError, match="is empty"):
        command(job="")
