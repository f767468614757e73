"""The subcommands `steps`, `simulate`, `scenario` and `explore`."""

import sys
from pathlib import Path
from typing import Any
lazy import tempfile
lazy import webbrowser

from click import Argument

import partialout as po
from partialout import PartialOutError
from partialout.cli.model_options import MODEL_OPTION_GROUP, ModelOptions
from partialout.cli.options import (
    LABEL_OPTION,
    define_command,
    make_option,
    make_output_option,
    print_output_path,
)
from partialout.cli.output_options import (
    PLOT_KIND_OPTION,
    TEXT_OPTION_GROUP,
    PlotOptions,
    TextOptions,
    build_plot_option_group,
)
lazy from partialout.toolkit.files import validate_output_file, write_table, write_text
lazy from partialout.toolkit.pages import build_explorer_page, format_simulation_title

_SEED_OPTION = make_option(
    "--seed N", "The random seed. The same seed gives the same data.", default=1
)
_SAMPLE_OUTPUT_OPTION = make_output_option(
    "Save the data to this .csv, .parquet, .xlsx or .dta file."
)


@define_command(
    "steps",
    make_option("--rows N", "The number of rows that the tables show.", default=10),
    LABEL_OPTION,
    make_option("--questions", "Append exercises and their answers."),
    make_option("--worksheet", "Write a worksheet with blanks instead."),
    make_option("--answer-key", "Write the worksheet's answer key instead."),
    make_option("--story TEXT", "A description of the data, which opens the document."),
    MODEL_OPTION_GROUP,
    TEXT_OPTION_GROUP,
)
def run_steps(
    model_options: ModelOptions,
    text_options: TextOptions,
    worksheet: bool = False,
    answer_key: bool = False,
    **option_values: Any,
) -> None:
    """Write the slope's calculation as a worked example."""
    if ("questions" in option_values) + worksheet + answer_key > 1:
        raise PartialOutError(
            "--questions, --worksheet and --answer-key are mutually exclusive. "
            "Run the command once for each.",
            code="conflicting_parameters",
        )
    text_options.validate_output_path(model_options.data)
    with model_options.open_fit() as fit:
        worked_example = fit.steps(**option_values)
    text_options.write_result(
        worked_example.worksheet()
        if worksheet
        else worked_example.answer_key()
        if answer_key
        else worked_example
    )


@define_command(
    "simulate",
    make_option("--slope-x NUMBER", "The true slope of y on x.", required=True),
    make_option("--slope-z NUMBER", "The true slope of y on z.", required=True),
    make_option(
        "--correlation NUMBER",
        "The correlation of x and z, strictly between -1 and 1.",
        required=True,
    ),
    make_option("-n --n N", "The number of rows.", default=100),
    make_option("--noise NUMBER", "The standard deviation of the noise in y.", default=1.0),
    _SEED_OPTION,
    _SAMPLE_OUTPUT_OPTION,
    build_plot_option_group(PLOT_KIND_OPTION),
)
def run_simulate(
    plot_options: PlotOptions, output: str | None = None, **option_values: Any
) -> None:
    """Simulate y, x and z with known slopes. Without -o or --plot, print them as CSV."""
    plot_options.validate_plot_path()
    _validate_sample_path(output)
    frame = po.simulate(**option_values)
    if plot_options.plot_path is not None:
        title = format_simulation_title(
            option_values["slope_x"], option_values["slope_z"], option_values["correlation"]
        )
        plot_options.save_plot(po.fit("y ~ x + z", frame, vcov="iid"), title=title)
    elif output is None:
        print(frame.write_csv(), end="")
    _save_sample(frame, output)


@define_command(
    "scenario",
    Argument(
        ["name"],
        help="The scenario: confounder, mediator, collider, noisy_control, curved or simpson.",
    ),
    make_option(
        "--strength NUMBER",
        "The strength of the side paths between x and y, from 0 to 10.",
        default=1.0,
    ),
    make_option("-n --n N", "The number of rows.", default=200),
    _SEED_OPTION,
    _SAMPLE_OUTPUT_OPTION,
    build_plot_option_group(),
)
def run_scenario(
    plot_options: PlotOptions, output: str | None = None, **option_values: Any
) -> None:
    """Show when adjusting helps or misleads. The data have a known true effect."""
    plot_options.validate_plot_path()
    _validate_sample_path(output)
    scenario = po.scenario(**option_values)
    print(scenario)
    plot_options.save_plot(scenario)
    _save_sample(scenario.data, output)


def _validate_sample_path(output_path: str | None) -> None:
    """Raise if `output_path` is set and is not a valid path for a data file."""
    if output_path is not None:
        validate_output_file(output_path, "table")


def _save_sample(frame: Any, output_path: str | None) -> None:
    """Write `frame` to `output_path` and report it on standard error, unless the path is None."""
    if output_path is not None:
        write_table(frame, output_path)
        print_output_path(output_path)


@define_command(
    "explore",
    make_output_option(
        "The .html file to write. By default, a temporary file is opened in a browser."
    ),
)
def run_explore(output: str | None = None) -> None:
    """Write the classroom explorer, an offline HTML page."""
    output_path = Path(output or Path(tempfile.mkdtemp(prefix="partialout-"), "explorer.html"))
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise PartialOutError(
            f"--output must have the extension .html or .htm; got {output_path}.",
            code="wrong_output_extension",
        )
    write_text(build_explorer_page(), output_path)
    print_output_path(output_path)
    if output is None and not webbrowser.open(output_path.as_uri()):
        print("No browser was found. Open that file in one.", file=sys.stderr)
