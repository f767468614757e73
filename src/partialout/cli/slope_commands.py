"""The subcommand `slopes`."""

from collections.abc import Sequence
from re import Pattern
from typing import Any

import partialout as po
from partialout import PartialOutError
from partialout.cli import options
from partialout.cli.column_patterns import make_pattern_option
from partialout.cli.model_options import select_model_options
from partialout.cli.options import define_command, make_option, make_repeatable_option
from partialout.cli.output_options import (
    TEXT_OPTION_GROUP,
    PlotOptions,
    TextOptions,
    build_plot_option_group,
)
from partialout.toolkit.diagnostics import parse_label_pairs


@define_command(
    "slopes",
    options.DATA_ARGUMENT,
    make_repeatable_option("-y COLUMN", "An outcome."),
    make_pattern_option("--pattern --y-pattern y_pattern GLOB", "Use as outcomes the columns"),
    make_repeatable_option("-x COLUMN", "A column whose slope is estimated."),
    make_pattern_option("--x-pattern GLOB", "Use as x the columns"),
    *select_model_options(
        "controls", "absorb", "log", "categorical", "contrast", "where", "weights", "counts",
        "time", "panel", "cluster", "strata", "vcov", "lags", "level", "labels",
    ),
    make_option(
        "--correction NAME", "For multiple tests: holm, fdr, permutation or none.", default="holm"
    ),
    make_option("--permutations N", "The number of resamples for permutation.", default=999),
    make_option("--seed N", "The seed of those resamples.", default=0),
    *options.FILE_OPTIONS,
    make_option("--journal", "Write a regression table with an outcome in each column."),
    make_option("--stars", "Mark the corrected p values in that table with stars."),
    make_option("--digits N", "The number of decimal places in that table."),
    TEXT_OPTION_GROUP,
    build_plot_option_group(
        make_option("--kind KIND", "The plot kind: forest, compare or volcano.")
    ),
)  # fmt: skip
def run_slopes(
    data: str,
    text_options: TextOptions,
    plot_options: PlotOptions,
    correction: str,
    y: Sequence[str] = (),
    x: Sequence[str] = (),
    y_pattern: Sequence[Pattern[str]] = (),
    x_pattern: Sequence[Pattern[str]] = (),
    journal: bool = False,
    stars: bool = False,
    digits: int | None = None,
    **option_values: Any,
) -> None:
    """Print the slope of each of many outcomes on each of many x."""
    if not ((y or y_pattern) and (x or x_pattern)):
        raise PartialOutError(
            "Specify the outcomes with -y or --pattern, and x with -x or --x-pattern.",
            code="model_not_specified",
        )
    text_options.validate_output_path(data)
    plot_options.validate_plot_path(data)
    if "labels" in option_values:
        option_values["labels"] = parse_label_pairs(option_values["labels"], "--labels")
    result = po.fit_slopes(
        data,
        [*y, *y_pattern],
        [*x, *x_pattern],
        correction=None if correction == "none" else correction,
        **options.merge_na_options(option_values),
    )
    plot_options.save_plot(result)
    is_journal = journal or stars or digits is not None
    text_options.write_result(
        result.build_journal_table(stars=stars, digits=digits) if is_journal else result
    )
