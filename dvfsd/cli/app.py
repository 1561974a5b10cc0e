"""How dvfsd sets typer up."""

from typing import Any

import typer
from typer.core import TyperCommand

AFTER_DASHES = "dvfsd.after_dashes"  # The key, in a context's `meta`, of the words that follow `--`.


def command_group(help: str, *, by_purpose: bool = False) -> typer.Typer:
    """Make a group of commands. With `by_purpose`, its help lists them under headings.

    Only typer's rich help can do that. Other help is plain, since the rich form also draws a box around each
    usage error, which suits no log.
    """
    return typer.Typer(
        help=help,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich" if by_purpose else None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


class Command(TyperCommand):
    """typer drops `--` from the arguments, but `hold` needs it to tell its GPUs from its command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[AFTER_DASHES] = args[args.index("--") + 1 :] if "--" in args else None
        return super().parse_args(ctx, args)
