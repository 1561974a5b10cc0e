"""Help pages. typer's own show Python's types, and differ from one of its releases to the next."""

import inspect
from collections.abc import Callable, Iterator
from enum import Enum, EnumMeta
from typing import Any, TypeVar, cast, get_args, get_type_hints

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from dvfsd.base.errors import InputError
from dvfsd.config.values import parse_choice

# Newer releases of typer keep click's classes private, so contexts and formatters are typed as Any.
AFTER_DASHES = "dvfsd.after_dashes"  # The key in a context's `meta` of the words that follow `--`.
HELP_COLUMNS = 100

Function = TypeVar("Function", bound=Callable[..., Any])


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[AFTER_DASHES] = args[args.index("--") + 1 :] if "--" in args else None
        try:
            return super().parse_args(ctx, list(args))
        except typer.BadParameter:
            self._check_choices(ctx, args)
            raise

    def _check_choices(self, ctx: Any, args: list[str]) -> None:
        """Refuse a wrong choice in the configuration's words, which offer the nearest right one."""
        given, _, _ = self.make_parser(ctx).parse_args(args)
        for option in self.params:
            text = given.get(str(option.name))
            if isinstance(option, TyperOption) and isinstance(text, str) and (enum := _enum(self, option)):
                try:
                    parse_choice(enum, text)
                except InputError as error:
                    raise InputError(f"{option.opts[0]} {error}") from None

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(_usage(each) for each in self.params if isinstance(each, TyperArgument))]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_page(self, ctx, formatter, {"Arguments": list(_arguments(self))})


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        by_purpose: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            purpose = getattr(command, "rich_help_panel", None)
            summary = (command.help or "").partition(". ")[0].partition("\n\n")[0].rstrip(".")
            by_purpose.setdefault(purpose or "Commands", []).append((name, f"{summary}."))
        _write_page(self, ctx, formatter, by_purpose)


class App(typer.Typer):
    """A group of commands, all with these help pages."""

    def __init__(self, help: str) -> None:
        super().__init__(
            cls=Group,
            help=help,
            add_completion=False,
            no_args_is_help=True,
            pretty_exceptions_enable=False,
            rich_markup_mode=None,
            context_settings={"help_option_names": ["-h", "--help"], "max_content_width": HELP_COLUMNS},
        )

    def command(self, name: str | None = None, **settings: Any) -> Callable[[Function], Function]:
        return super().command(name, cls=Command, **settings)


def _write_page(
    command: Command | Group, ctx: Any, formatter: Any, sections: dict[str, list[tuple[str, str]]]
) -> None:
    command.format_usage(ctx, formatter)
    formatter.write_paragraph()
    formatter.write_text(inspect.cleandoc(command.help or ""))
    options = [*_options(command), ("-h, --help", "Show this help.")]
    for title, rows in {**sections, "Options": options}.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)


def _usage(argument: TyperArgument) -> str:
    name = _value_name(argument)
    return name if argument.required or name.startswith("[") else f"[{name}]"


def _arguments(command: Command) -> Iterator[tuple[str, str]]:
    # Under a recent click, an old typer loses an argument's help, so it is read from where it was declared.
    hints = inspect.get_annotations(inspect.unwrap(cast(Any, command.callback)))
    for argument in command.params:
        if isinstance(argument, TyperArgument):
            _, declared = get_args(hints[str(argument.name)])
            yield _value_name(argument), declared.help


def _options(command: Command | Group) -> Iterator[tuple[str, str]]:
    for option in command.params:
        if isinstance(option, TyperOption) and not option.hidden:
            value = "" if option.is_flag else f" {_value_name(option)}"
            default = getattr(option.default, "value", option.default)  # An enum shows as it is typed.
            choices = ", ".join(member.value for member in _enum(command, option) or ())
            sentences = (
                option.help,
                choices and f"One of: {choices}.",
                value and default and f"Default: {default}.",
            )
            yield ", ".join((*option.opts, *option.secondary_opts)) + value, " ".join(filter(None, sentences))


def _enum(command: Command | Group, option: TyperOption) -> type[Enum] | None:
    hint = get_type_hints(command.callback)[str(option.name)]
    enums: list[Any] = [each for each in (hint, *get_args(hint)) if isinstance(each, EnumMeta)]
    return enums[0] if enums else None


def _value_name(parameter: TyperArgument | TyperOption) -> str:
    return parameter.metavar or str(parameter.name).upper()
