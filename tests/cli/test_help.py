"""Every command's help. `make test-install` repeats this on the oldest typer allowed."""

import re

import pytest
import typer
from typer.testing import CliRunner

from dvfsd.cli.main import PURPOSES, build_app


def commands_under(command, words=()):
    yield words, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands_under(child, (*words, name))


COMMANDS = dict(commands_under(typer.main.get_command(build_app())))


def help_of(*words):
    result = CliRunner().invoke(
        build_app(*words[:1]), [*words, "-h"], prog_name="dvfsd", catch_exceptions=False
    )
    assert result.exit_code == 0
    return re.sub(r"\x1b\[[\d;]*m", "", result.output)  # Some CI services ask for colours.


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_help_describes_the_command_and_each_of_its_parameters(words):
    text, command = help_of(*words), COMMANDS[words]
    squeezed = "".join(text.split())  # Lines may be wrapped anywhere.
    assert text.strip().startswith(" ".join(("Usage: dvfsd", *words, "[OPTIONS]")))
    assert "".join(command.help.split()) in squeezed
    assert not re.search(r"<(str|bool|int|path|list)", text)
    for parameter in command.params:
        assert parameter.help, f"{parameter.name} has no help."
        assert "".join(parameter.help.split()) in squeezed
        assert all(flag in text for flag in parameter.opts if flag.startswith("--"))


def test_commands_are_grouped_by_purpose():
    panels = re.findall(r"^\W+ (\w[\w ]*) ─.*\n((?:│.*\n)+)", help_of(), re.MULTILINE)
    listed = {title: set(re.findall(r"^│ ([a-z][\w-]+)  ", rows, re.MULTILINE)) for title, rows in panels}
    assert listed == {**{purpose: set(group) for purpose, group in PURPOSES.items()}, "Options": set()}


def test_choices_defaults_and_optional_arguments_show_as_they_are_typed():
    assert "period|hour|" in help_of("report")
    assert "--mode observe|control" in help_of("run")
    assert "default: 3" in " ".join(help_of("verify").split())
    assert help_of("run").startswith("Usage: dvfsd run [OPTIONS] [NODE]\n")


@pytest.mark.parametrize("command", ["run", "report", "verify", "calibrate", "selftest", "record", "bench"])
def test_help_says_that_a_simulation_reads_no_configuration(command):
    assert "config.yaml, or no file with --simulate" in " ".join(help_of(command).split())


@pytest.mark.parametrize("command", ["verify", "calibrate"])
def test_help_shows_how_to_name_a_simulated_job(command):
    assert "--simulate NODE -- WORK SECONDS" in " ".join(help_of(command).split())


def test_a_usage_error_is_plain_text():
    result = CliRunner().invoke(build_app("job"), ["job", "start", "--bogus"])
    assert result.exit_code == 2
    assert "--bogus" in result.output and result.output.isascii()
