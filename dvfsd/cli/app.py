"""How dvfsd sets typer up."""

import re
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

AFTER_DASHES = "dvfsd.after_dashes"  # The key, in a context's `meta`, of the words that follow `--`.


def command_group(help: str, *, by_purpose: bool = False) -> typer.Typer:
    """Make a group of commands. With `by_purpose`, its help lists them under headings.

    Only typer's rich help can do that. Other help is plain, since the rich form also draws a box around each
    usage error, which suits no log.
    """
    return typer.Typer(
        cls=Group,
        help=help,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich" if by_purpose else None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def without_type(term: str) -> str:
    """Strip the Python type, such as `<str>`, that typer's help puts after an argument."""
    return re.sub(r" <[^|]*>$", "", term)


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        """The group's flags with no metavar, as the rich help would mark each as taking a `<bool>`."""
        flags = super().get_params(ctx)
        for flag in flags:
            flag.metavar = ""
        return flags


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List arguments and options as typer does, but without their Python types.

        A type such as `<str>` tells an operator nothing, and typer has no setting that leaves it out.
        """
        for kind in ("argument", "option"):
            records = (
                each.get_help_record(ctx) for each in self.get_params(ctx) if each.param_type_name == kind
            )
            if rows := [(without_type(term), text) for term, text in filter(None, records)]:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Keep the words after `--`, since typer drops that, and `hold` needs it to find its command."""
        ctx.meta[AFTER_DASHES] = args[args.index("--") + 1 :] if "--" in args else None
        return super().parse_args(ctx, args)
