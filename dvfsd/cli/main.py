"""The `dvfsd` command: which subcommands exist, and how errors reach the user."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from dvfsd import __version__
from dvfsd.base.errors import DvfsdError
from dvfsd.cli.app import Command, command_group
from dvfsd.cli.output import standard_output

# Under each heading of the help, each command is mapped to its module, which defines it under its own name.
PURPOSES = {
    "Save energy": {"run": "run", "hold": "hold", "resume": "hold", "restore": "restore"},
    "See what it does": {
        "status": "status",
        "report": "report",
        "merge-reports": "merge_reports",
        "record": "record",
        "replay": "replay",
    },
    "Check and measure": {
        "doctor": "doctor",
        "selftest": "selftest",
        "verify": "verify",
        "calibrate": "calibrate",
        "bench": "bench",
    },
    "Set up": {
        "check-config": "check_config",
        "reload": "reload",
        "install-service": "service",
        "uninstall-service": "service",
        "write-monitoring": "write_monitoring",
        "job": "job",
    },
}
COMMANDS = {name: (purpose, module) for purpose, group in PURPOSES.items() for name, module in group.items()}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dvfsd {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""


def build_app(first_argument: str = "") -> typer.Typer:
    """Build the command line.

    If a command is named, only that one is imported, which keeps the daemon small and a Slurm prolog quick.
    """
    named = first_argument in COMMANDS
    app = command_group(
        "Save energy on NVIDIA GPUs by lowering clocks within a slowdown budget.", by_purpose=not named
    )
    app.callback()(_root)
    for name in [first_argument] if named else COMMANDS:
        purpose, module = COMMANDS[name]
        command = getattr(import_module(f"dvfsd.cli.{module}"), name.replace("-", "_"))
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=purpose)
        else:
            app.command(name, cls=Command, rich_help_panel=purpose)(command)
    return app


def main() -> None:
    # The value of --simulate is optional, which the parser can only take as a separate word.
    options_end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    sys.argv[:options_end] = [
        word
        for argument in sys.argv[:options_end]
        for word in (argument.split("=", 1) if argument.startswith("--simulate=") else [argument])
    ]
    try:
        with standard_output():
            build_app(sys.argv[1] if len(sys.argv) > 1 else "")(prog_name="dvfsd")
    except DvfsdError as error:
        print(f"dvfsd: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except MemoryError as error:
        error.__traceback__ = None  # Its frames hold what filled the memory.
        print("dvfsd: there is not enough memory. Allow more, or give it smaller files.", file=sys.stderr)
        sys.exit(DvfsdError.exit_status)
