"""Every command's help. `make test-install` repeats this on the oldest typer allowed."""

import re

import pytest
import typer
from typer.testing import CliRunner

from dvfsd.cli.main import PURPOSES, build_app

APP = build_app()


def commands_under(command, words=()):
    yield words, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands_under(child, (*words, name))


COMMANDS = dict(commands_under(typer.main.get_command(APP)))


def help_of(*words):
    result = CliRunner().invoke(APP, [*words, "-h"], prog_name="dvfsd", catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_help_names_every_option_and_no_python_type(words):
    text = help_of(*words)
    assert text.startswith(" ".join(("Usage: dvfsd", *words, "[OPTIONS]")))
    assert not re.search(r"<\w+[\w\[\] ]*>|\[\[|\]\]|[{}]|\bNone\b", text)
    assert max(map(len, text.splitlines())) <= 80
    assert " ".join(COMMANDS[words].help.split()) in " ".join(text.split())
    assert "\n  -h, --help" in text, "Make a group of commands with dvfsd.cli.help.App."
    assert not re.search(r"^  \S+( \S+)* *\n(?! {3})", text, re.MULTILINE), (
        "An option or argument has no help."
    )
    for parameter in COMMANDS[words].params:
        assert all(f"\n  {flag}" in text for flag in parameter.opts if flag.startswith("--"))


def test_commands_are_grouped_by_purpose():
    sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", help_of(), re.MULTILINE)
    listed = {title: set(re.findall(r"^  ([a-z][\w-]+)  ", rows, re.MULTILINE)) for title, rows in sections}
    assert listed == {**{purpose: set(group) for purpose, group in PURPOSES.items()}, "Options": set()}


def test_choices_defaults_and_optional_arguments_show_as_they_are_typed():
    assert "One of: period, hour," in " ".join(help_of("report").split())
    assert "Default: 3." in " ".join(help_of("verify").split())
    assert help_of("run").startswith("Usage: dvfsd run [OPTIONS] [NODE]\n")
    assert help_of("calibrate").startswith("Usage: dvfsd calibrate [OPTIONS] [-- COMMAND]\n")
