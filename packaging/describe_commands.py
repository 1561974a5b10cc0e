"""The packages' man page and bash completion, both made from the command line's own tree of commands.

typer can complete a line too, but it starts Python and imports every command at each press of Tab.
"""

import inspect
from collections.abc import Iterator
from datetime import date
from typing import Any

from typer.main import get_command

from dvfsd import __version__
from dvfsd.cli.app import without_type
from dvfsd.cli.main import build_app

MAN_PAGE_END = r"""
.SH EXIT STATUS
The status is 0 when a command is done, 1 when it failed, and 2 for bad usage, configuration or input.
.SH FILES
.TP
.I /etc/dvfsd/config.yaml
The configuration.
.TP
.I /etc/dvfsd/slurm
The prolog and the epilog for Slurm.
.TP
.I /var/lib/dvfsd
The history and calibrated profiles.
.TP
.I /run/dvfsd
The daemon's sockets, and its journal of the settings that it has yet to undo.
.SH SEE ALSO
.BR nvidia\-smi (1),
.BR systemctl (1)
.PP
The manual starts at
.IR /usr/share/doc/dvfsd/docs/README.md .
"""

COMPLETION = """\
# bash completion for dvfsd. Where it offers nothing, bash offers the names of files.
_dvfsd() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} command=dvfsd word offers=
    # bash splits --mode=control into three words.
    if [[ $current == = ]]; then
        current=
    elif [[ $previous == = ]]; then
        previous=${COMP_WORDS[COMP_CWORD - 2]}
    fi
    for word in "${COMP_WORDS[@]:1:COMP_CWORD - 1}"; do
        [[ $word == -- ]] && return # The rest is the user's own command.
        case "$command $word" in
        @COMMANDS@) command+=" $word" ;;
        esac
    done
    case "$command|$previous|$current" in
@OFFERS@
    esac
    mapfile -t COMPREPLY < <(compgen -W "$offers" -- "$current")
}
complete -o default -F _dvfsd dvfsd
"""


def contexts(command: Any = None, name: str = "dvfsd", parent: Any = None) -> Iterator[Any]:
    """A click context for dvfsd itself and for each command under it. typer keeps their class private."""
    command = command or get_command(build_app())
    context = command.make_context(name, [], parent, resilient_parsing=True)
    context.info_name = f"{parent.info_name} {name}" if parent else name
    yield context
    for child_name, child in subcommands(context).items():
        yield from contexts(child, child_name, context)


def subcommands(context: Any) -> dict[str, Any]:
    return {name: each for name, each in getattr(context.command, "commands", {}).items() if not each.hidden}


def man_page() -> str:
    root, *commands = contexts()
    summary = root.command.help.rstrip(".")
    lines = [
        f'.TH DVFSD 1 {date.today()} "dvfsd {__version__}"',
        ".nh",  # A hyphen added to an option's name would mislead.
        ".ad l",
        ".SH NAME",
        rf"dvfsd \- {_roff(summary[0].lower() + summary[1:])}",
        ".SH SYNOPSIS",
        _usage(root),
        ".SH OPTIONS",
        *_parameters(root),
        ".SH COMMANDS",
    ]
    for context in commands:
        lines.append(f".SS {_usage(context)}")
        for paragraph in inspect.cleandoc(context.command.help).split("\n\n"):
            lines += [".PP", _roff(paragraph)]
        lines += _parameters(context)
    return "\n".join(lines) + MAN_PAGE_END


def _usage(context: Any) -> str:
    return _roff(" ".join((context.info_name, *context.command.collect_usage_pieces(context))))


def _parameters(context: Any) -> Iterator[str]:
    """Every command takes --help, which is listed only once."""
    for parameter in context.command.params if context.parent else context.command.get_params(context):
        if record := parameter.get_help_record(context):
            # A long list of choices may break after any of them.
            term = _roff(without_type(record[0])).replace("|", r"|\:")
            yield from (".TP", rf"\fB{term}\fR", _roff(record[1]))


def _roff(text: str) -> str:
    """Text on one line, none of which roff takes for an instruction or turns into a typographer's sign."""
    signs = {"\\": r"\e", "-": r"\-", "'": r"\(aq", '"': r"\(dq", "`": r"\(ga"}
    return r"\&" + " ".join(text.split()).translate(str.maketrans(signs))


def bash_completion() -> str:
    everything = list(contexts())
    commands = " | ".join(f'"{context.info_name}"' for context in everything[1:])
    offers = "\n".join(
        f'    {pattern}) offers="{" ".join(words)}" ;;'
        for each in everything
        for pattern, words in _offers(each)
    )
    return COMPLETION.replace("@COMMANDS@", commands).replace("@OFFERS@", offers)


def _offers(context: Any) -> Iterator[tuple[str, list[str]]]:
    """Patterns of "command|previous word|current word", with what to offer. The first that matches wins."""
    name, parameters = context.info_name, context.command.get_params(context)
    options = [each for each in parameters if each.param_type_name == "option" and not each.hidden]
    for option in options:
        if choices := [item.value for item in option.shell_complete(context, "") if item.value]:
            yield from ((f'"{name}|{flag}|"*', choices) for flag in option.opts)
    yield f'"{name}|"*"|-"*', sorted(flag for each in options for flag in (*each.opts, *each.secondary_opts))
    if names := list(subcommands(context)):
        yield f'"{name}|"*', names
