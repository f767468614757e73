"""`partialout ask`: a subcommand for each registered diagnostic, and for the fit and its stages."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from click import Choice, Command, Option

import partialout as po
from partialout.cli.model_options import MODEL_OPTION_GROUP, ModelOptions
from partialout.cli.options import OptionGroup, convert_option, define_command
from partialout.cli.output_options import (
    TEXT_OPTION_GROUP,
    PlotOptions,
    TextOptions,
    build_plot_option_group,
)
from partialout.toolkit.diagnostics import DIAGNOSTICS, Diagnostic

ASK_HELP = (
    "Run one diagnostic of the slope. Each takes the same data and model options as `fit`.\n\n"
    '\b\nTry: partialout ask decompose example:statecrime "murder ~ poverty + urban + single"'
)
_PLOT_OPTION_GROUP = build_plot_option_group()
_IV_STAGE_HELP = frozendict(
    first_stage="what is the slope of x on them?",
    reduced_form="what is the slope of y on them?",
    least_squares="what is the OLS slope?",
)
_IV_STAGE_OPTION = Option(
    ["--of"],
    type=Choice(_IV_STAGE_HELP),
    help="With instruments, run the diagnostic on this related least-squares fit.",
)


def build_ask_commands() -> list[Command]:
    """Return the subcommands of `partialout ask`, in the order of its help."""
    return [
        _build_command("slope", "What are the raw and the adjusted slope?", lambda fit: fit),
        *map(_build_diagnostic_command, DIAGNOSTICS),
        *(
            _build_command(stage, f"With instruments: {help_text}", attrgetter(stage))
            for stage, help_text in _IV_STAGE_HELP.items()
        ),
    ]


def _build_diagnostic_command(diagnostic: Diagnostic) -> Command:
    """Return the subcommand that calls the method of `Fit` that `diagnostic` declares."""

    def call_method(fit: po.Fit, **option_values: Any) -> object:
        return getattr(fit, diagnostic.name)(**diagnostic.parse_options(**option_values))

    options = [convert_option(declaration) for declaration in diagnostic.command_options]
    name = diagnostic.name.removeprefix("compute_")
    return _build_command(name, diagnostic.command_help, call_method, options)


def _build_command(
    name: str, help_text: str, compute_result: Callable[..., object], options: Sequence[Option] = ()
) -> Command:
    """Return the `ask` subcommand `name`, which fits the model and writes one result.

    The result is `compute_result(fit, **option_values)`, where `option_values` are the parsed
    `options`. The subcommand also accepts `--of` and the model, text and plot options.
    """

    def run_command(
        model_options: ModelOptions,
        text_options: TextOptions,
        plot_options: PlotOptions,
        of: str = "",
        **option_values: Any,
    ) -> None:
        text_options.validate_output_path(model_options.data)
        plot_options.validate_plot_path(model_options.data)
        with model_options.open_fit() as fit:
            result = compute_result(getattr(fit, of) if of else fit, **option_values)
            plot_options.save_plot(result)
            text_options.write_result(result)

    parameters: tuple[Option | OptionGroup, ...] = (
        *options,
        _IV_STAGE_OPTION,
        MODEL_OPTION_GROUP,
        TEXT_OPTION_GROUP,
        _PLOT_OPTION_GROUP,
    )
    return define_command(name.replace("_", "-"), *parameters, help_text=help_text)(run_command)
