"""What packaging/describe_commands.py makes of the command line, as man and bash read it."""

import os
import runpy
import subprocess

import pytest

from dvfsd.cli.main import COMMANDS
from testbed.daemon import CHECKOUT
from testbed.needs import need_program

DESCRIBE = runpy.run_path(str(CHECKOUT / "packaging/describe_commands.py"))


def test_man_shows_every_command_and_option_with_its_help():
    command = [need_program("man"), "--warnings", "--local-file", "-"]
    env = os.environ | {"MANWIDTH": "2000", "LC_ALL": "C.UTF-8"}
    shown = subprocess.run(command, input=DESCRIBE["man_page"](), env=env, capture_output=True, text=True)
    assert (shown.returncode, shown.stderr) == (0, "")
    page = " ".join(shown.stdout.split())
    assert all(f"dvfsd {name} [OPTIONS]" in page for name in [*COMMANDS, "job start"])
    assert "<str>" not in page
    for context in list(DESCRIBE["contexts"]())[1:]:
        assert " ".join(context.command.help.split()) in page
        for option in (each for each in context.command.params if each.param_type_name == "option"):
            assert option.hidden or (option.opts[0] in page and " ".join(option.help.split()) in page)


@pytest.mark.parametrize(
    ("words", "offers"),
    [
        ([""], set(COMMANDS)),
        (["rep"], {"report", "replay"}),
        (["--v"], {"--version"}),
        (["run", "--m"], {"--mode"}),
        (["run", "--mode", ""], {"observe", "control"}),
        (["run", "--mode", "="], {"observe", "control"}),
        (["run", "--simulate", "--mode", "=", "c"], {"control"}),
        (["job", "s"], {"start"}),
        (["job", "start", "--co"], {"--config"}),
        (["report", "--by", "job", "--cs"], {"--csv"}),
        (["run", "--config", ""], set()),
        (["hold", "--", "./job", "--"], set()),
    ],
)
def test_bash_completes_commands_options_and_choices(words, offers):
    press_tab = 'COMP_WORDS=(dvfsd "$@"); COMP_CWORD=$#; _dvfsd; echo "${COMPREPLY[@]}"'
    command = [need_program("bash"), "-c", DESCRIBE["bash_completion"]() + press_tab, "bash", *words]
    assert set(subprocess.check_output(command, text=True).split()) == offers
