"""The subcommands `app`, `fit`, `report` and `residualize`."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from re import Pattern
from typing import Any

from click import Argument, IntRange

import partialout as po
from partialout.cli import options
from partialout.cli.column_patterns import make_pattern_option
from partialout.cli.model_options import MODEL_OPTION_GROUP, ModelOptions
from partialout.cli.options import (
    define_command,
    make_option,
    make_output_option,
    make_repeatable_option,
    print_output_path,
)
from partialout.cli.output_options import (
    PLOT_KIND_OPTION,
    PlotOptions,
    build_plot_option_group,
    format_json,
)
lazy from partialout.app import serve_app
lazy from partialout.toolkit.files import validate_output_file
lazy from partialout.toolkit.text import escape_control_characters


@define_command(
    "app",
    Argument(["file"], required=False, help="The data file to open at startup, or example:NAME."),
    make_option(
        "--browser/--no-browser", "Open the app in a browser, or only print its URL.", default=True
    ),
    make_option(
        "--port N",
        "The port to listen on. By default, any free port is used.",
        type=IntRange(0, 65535),
    ),
)
def run_app(**option_values: Any) -> None:
    """Start the local web app, which needs no formula."""
    # On a busy machine, OpenBLAS's threads can wait seconds for one another, which delays an
    # answer. It reads this variable when numpy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    serve_app(**option_values)


@define_command(
    "fit",
    make_option("--json", "Print the result as JSON."),
    make_option("--summary", "Also print the coefficient table of the full regression."),
    MODEL_OPTION_GROUP,
    build_plot_option_group(
        PLOT_KIND_OPTION,
        make_option("--color COLUMN", "Color the points by this column."),
        make_option("--within", "Also draw the line within each group of --color."),
        options.LABEL_OPTION,
        make_option("--top N", "The number of rows to label in the plot."),
        make_option("--bins N", "Also draw the means of N bins."),
        make_option(
            "--add-mean/--centre", "Add the means back to the residuals, or center them on zero."
        ),
        make_option("--equal-scales", "Give a unit the same length in every panel."),
    ),
)
def run_fit(
    model_options: ModelOptions,
    plot_options: PlotOptions,
    json: bool = False,
    summary: bool = False,
) -> None:
    """Print the raw and adjusted slopes. With --plot, save a plot too."""
    plot_options.validate_plot_path(model_options.data)
    with model_options.open_fit() as fit:
        summary_result = fit.summary() if summary else None
        plot_options.save_plot(fit)
        if json:
            summary_fields = (
                {} if summary_result is None else {"summary": summary_result.to_dict()["table"]}
            )
            print(format_json(fit.to_dict() | summary_fields))
        else:
            print(fit if summary_result is None else f"{fit}\n\n{summary_result}")


@define_command(
    "report",
    make_output_option("The .html file to write.", required=True),
    options.LABEL_OPTION,
    options.REPORT_LEAVE_OUT_OPTION,
    options.REPORT_BENCHMARK_OPTION,
    make_option("--aggregates-only", "Show only aggregates, and no value from a single row."),
    options.TITLE_OPTION,
    MODEL_OPTION_GROUP,
)
def run_report(model_options: ModelOptions, output: str, **option_values: Any) -> None:
    """Write the fit and its diagnostics to one offline HTML page."""
    validate_output_file(output, "report", model_options.data)
    with model_options.open_fit() as fit:
        fit.report(output, command=_format_redacted_command(model_options, output), **option_values)
        print(fit)
    print_output_path(output)


def _format_redacted_command(model_options: ModelOptions, output: str) -> str:
    """Return the current command line, redacted for inclusion in a shared report.

    The data path and `output` are reduced to their file names, and `--scheduler` is removed
    together with its address.
    """
    replacements = {path: Path(path).name for path in (model_options.data, output)}
    replacements |= {
        f"{flag}{output}": f"{flag}{replacements[output]}" for flag in ("-o", "--output=")
    }
    omitted_arguments = {
        "--scheduler",
        model_options.scheduler,
        f"--scheduler={model_options.scheduler}",
    }
    return shlex.join(
        [
            "partialout",
            *(
                replacements.get(argument, argument)
                for argument in sys.argv[1:]
                if argument not in omitted_arguments
            ),
        ]
    )


@define_command(
    "residualize",
    options.DATA_ARGUMENT,
    Argument(["column"], nargs=-1, help="The columns to residualize."),
    make_pattern_option("--pattern GLOB", "Also residualize the columns"),
    make_output_option("The .csv, .parquet, .xlsx or .dta file to write.", required=True),
    options.CONTROL_OPTION,
    options.ABSORB_OPTION,
    options.WEIGHTS_OPTION,
    make_repeatable_option(
        "--preserve COLUMN", "Fit this column along with the controls, but keep its part."
    ),
    make_option(
        "--missing RULE",
        "listwise drops a row with a missing value from every column, columnwise only from that "
        "column.",
        default="listwise",
    ),
    make_option("--add-mean", "Add each column's mean to its residuals."),
    make_option(
        "--suffix TEXT",
        "Keep the original columns, and add their residuals under names with this suffix.",
    ),
    *options.FILE_OPTIONS,
)
def run_residualize(
    data: str,
    output: str,
    column: Sequence[str] = (),
    pattern: Sequence[Pattern[str]] = (),
    **option_values: Any,
) -> None:
    """Copy the data with residuals. They replace each COLUMN, unless --suffix is given."""
    for note in po.residualize_file(
        data, [*column, *pattern], output, **options.merge_na_options(option_values)
    ):
        print(escape_control_characters(note), file=sys.stderr)
    print_output_path(output)
