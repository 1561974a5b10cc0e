"""The `dvfsd` command: which subcommands exist, and how errors reach the user."""

import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from dvfsd import __version__
from dvfsd.errors import DvfsdError

# Each command's module, which holds a function (or a group) of the command's name.
COMMANDS = {
    "run": "run",
    "status": "status",
    "doctor": "doctor",
    "check-config": "check_config",
    "restore": "restore",
    "hold": "hold",
    "resume": "hold",
    "job": "job",
    "record": "record",
    "replay": "replay",
    "report": "report",
    "bench": "bench",
    "selftest": "selftest",
    "verify": "verify",
    "calibrate": "calibrate",
    "install-service": "service",
    "uninstall-service": "service",
    "write-monitoring": "write_monitoring",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dvfsd {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Save energy on NVIDIA GPUs by lowering clocks within a slowdown budget."""


def build_app(first_argument: str = "") -> typer.Typer:
    """Import only the command that was named, which keeps the daemon small and a Slurm prolog quick."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in [first_argument] if first_argument in COMMANDS else COMMANDS:
        command = getattr(import_module(f"dvfsd.cli.{COMMANDS[name]}"), name.replace("-", "_"))
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # As JSON must be, in any locale.
    # The value of --simulate is optional, which the parser can only take as a separate word.
    options_end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    sys.argv[:options_end] = [
        word
        for argument in sys.argv[:options_end]
        for word in (argument.split("=", 1) if argument.startswith("--simulate=") else [argument])
    ]
    try:
        build_app(sys.argv[1] if len(sys.argv) > 1 else "")(prog_name="dvfsd")
    except DvfsdError as error:
        print(f"dvfsd: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
