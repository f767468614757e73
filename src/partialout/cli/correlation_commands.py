"""The subcommand `correlations`."""

from collections.abc import Sequence
from re import Pattern
from typing import Any

from click import Argument

import partialout as po
from partialout.cli import options
from partialout.cli.column_patterns import make_pattern_option
from partialout.cli.options import define_command, make_option, make_repeatable_option
from partialout.cli.output_options import (
    TEXT_OPTION_GROUP,
    PlotOptions,
    TextOptions,
    build_plot_option_group,
)


@define_command(
    "correlations",
    options.DATA_ARGUMENT,
    Argument(["column"], nargs=-1, help="The columns to correlate."),
    make_pattern_option("--pattern GLOB", "Also correlate the columns"),
    make_repeatable_option(
        "--control controls COLUMN", "Control for this column, instead of for the other columns."
    ),
    make_option("--no-controls", "Adjust only for --absorb, and not for the other columns."),
    options.ABSORB_OPTION,
    options.WEIGHTS_OPTION,
    make_option("--cluster COLUMN", "The column whose groups are the independent units."),
    make_option("--where TEST", "Use only the rows that satisfy this condition."),
    make_option("--method NAME", "pearson or spearman.", default="pearson"),
    make_option("--correction NAME", "For multiple tests: holm, fdr or none.", default="holm"),
    make_option("--level SHARE", "The confidence level of the intervals.", default=0.95),
    *options.FILE_OPTIONS,
    TEXT_OPTION_GROUP,
    build_plot_option_group(),
)
def run_correlations(
    data: str,
    text_options: TextOptions,
    plot_options: PlotOptions,
    correction: str,
    column: Sequence[str] = (),
    pattern: Sequence[Pattern[str]] = (),
    no_controls: bool = False,
    **option_values: Any,
) -> None:
    """Print the raw and partial correlations of all pairs of columns."""
    text_options.validate_output_path(data)
    plot_options.validate_plot_path(data)
    if no_controls:
        option_values.setdefault("controls", [])
    result = po.compute_partial_correlations(
        data,
        [*column, *pattern],
        correction=None if correction == "none" else correction,
        **options.merge_na_options(option_values),
    )
    plot_options.save_plot(result)
    text_options.write_result(result)
