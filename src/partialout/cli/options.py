"""Factories for subcommands and options, and the options that several subcommands share."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from click import Argument, Command, Option, Parameter

from partialout.toolkit.diagnostics import BENCHMARK_OPTION, LEAVE_OUT_OPTION, CommandOption

_SETTINGS_BY_METAVAR: frozendict[str, dict[str, Any]] = frozendict(
    {"N": {"type": int}, "NUMBER": {"type": float}, "": {"is_flag": True, "default": None}}
)


class OptionGroup(NamedTuple):
    """A set of `options` whose parsed values a command receives as a single argument.

    The argument is called `name`, and its value is `factory(**option_values)`.
    """

    name: str
    factory: Callable[..., object]
    options: Sequence[Parameter]


def define_command(
    command_name: str, *declarations: Parameter | OptionGroup, help_text: str | None = None
) -> Callable[[Callable[..., None]], Command]:
    """Return a decorator that makes a subcommand, whose help is `help_text` or the docstring.

    An omitted option without a default is not passed to the function, so the library's default
    applies. Each `OptionGroup` in `declarations` is passed as one argument. A `KeyboardInterrupt`
    exits with status 130.
    """
    option_groups = [
        declaration for declaration in declarations if isinstance(declaration, OptionGroup)
    ]
    # Ungrouped options come first in the help.
    options = [declaration for declaration in declarations if isinstance(declaration, Parameter)]
    options += [option for group in option_groups for option in group.options]

    def decorate_function(function: Callable[..., None]) -> Command:
        def run_command(**parsed_values: Any) -> None:
            arguments = {
                name: value for name, value in parsed_values.items() if value not in (None, ())
            }
            for name, factory, group_options in option_groups:
                arguments[name] = factory(
                    **{
                        option.name: arguments.pop(option.name)
                        for option in group_options
                        if option.name in arguments
                    }
                )
            try:
                function(**arguments)
            # Shells expect status 130 for SIGINT; click would exit with 1.
            except KeyboardInterrupt:
                sys.exit(130)

        return Command(
            command_name, callback=run_command, params=options, help=help_text or function.__doc__
        )

    return decorate_function


def make_option(usage: str, help_text: str, **settings: Any) -> Option:
    """Return the click option that `usage` describes, such as "-o --output FILE".

    Uppercase tokens form the metavar: N parses an integer, NUMBER parses a float, and an option
    without a metavar is a flag. A lowercase token without a leading dash overrides the parameter
    name. `settings` are passed to `click.Option`.
    """
    tokens = usage.split()
    metavar = " ".join(filter(str.isupper, tokens))
    settings = {"show_default": True, **_SETTINGS_BY_METAVAR.get(metavar, {}), **settings}
    flags = [token for token in tokens if not token.isupper()]
    return Option(flags, metavar=metavar or None, help=help_text, **settings)


def make_repeatable_option(usage: str, help_text: str, **settings: Any) -> Option:
    """Return an option like `make_option` does, but one that may occur several times."""
    return make_option(usage, f"{help_text} May be repeated.", multiple=True, **settings)


def convert_option(declaration: CommandOption) -> Option:
    """Return the click option for a `declaration` in the registry of diagnostics."""
    make_click_option = make_repeatable_option if declaration.is_repeatable else make_option
    # click distinguishes a default of None from no default.
    settings = {} if declaration.default is None else {"default": declaration.default}
    return make_click_option(
        declaration.usage, declaration.help, required=declaration.is_required, **settings
    )


def make_output_option(help_text: str, **settings: Any) -> Option:
    """Return the `-o`/`--output` option with `help_text`."""
    return make_option("-o --output FILE", help_text, **settings)


def merge_na_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `keywords` with the pairs of `--na-in` as the mapping `na`, whose "*" is `--na`."""
    markers_by_column: dict[str, list[str]] = {}
    for column, marker in keywords.pop("na_in", ()):
        markers_by_column.setdefault(column, []).append(marker)
    if markers_by_column and "na" in keywords:
        markers_by_column["*"] = keywords["na"]
    return keywords | {"na": markers_by_column} if markers_by_column else keywords


def print_output_path(path: object) -> None:
    """Report on standard error that `path` was written."""
    print(f"Wrote {path}", file=sys.stderr)


DATA_ARGUMENT = Argument(
    ["data"],
    help="The data: a file, a Parquet directory or glob, - for standard input, or example:NAME.",
)
CONTROL_OPTION = make_repeatable_option("--control controls COLUMN", "Control for this column.")
ABSORB_OPTION = make_repeatable_option(
    "--absorb COLUMN", "Absorb a fixed effect for each group of this column."
)
WEIGHTS_OPTION = make_option("--weights COLUMN", "The column of analytic weights.")
FILE_OPTIONS = (
    make_repeatable_option(
        "--na TEXT", "A string that denotes a missing value. It replaces the default list."
    ),
    make_repeatable_option(
        "--na-in COLUMN TEXT", "A further string that denotes a missing value in COLUMN.", nargs=2
    ),
    make_option("--sheet NAME", "The sheet of a workbook to read."),
    make_option(
        "--encoding NAME", "The file's text encoding, such as cp1250. By default it is detected."
    ),
    make_option(
        "--decimal MARK", "The decimal mark, . or , for cells such as 1,129 that fit both."
    ),
    make_option(
        "--summary-rows CHOICE", "auto (the default) leaves out a file's totals; keep uses them."
    ),
)
LABEL_OPTION = make_option("--label COLUMN", "The column whose values label the rows.")
REPORT_BENCHMARK_OPTION = convert_option(BENCHMARK_OPTION)
REPORT_LEAVE_OUT_OPTION = convert_option(LEAVE_OUT_OPTION)
TITLE_OPTION = make_option("--title TEXT", "The title of the plot or report.")
