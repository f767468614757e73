"""The options that select a result's text format, output file and plot file."""

import json
from pathlib import Path
from typing import Any

from click import Choice, Option

from partialout import PartialOutError
from partialout.cli.options import (
    TITLE_OPTION,
    OptionGroup,
    make_option,
    make_output_option,
    print_output_path,
)
lazy from partialout.toolkit.files import validate_output_file, write_text

_FORMAT_BY_SUFFIX = frozendict({
    ".txt": "text", ".json": "json", ".md": "markdown", ".tex": "latex", ".html": "html",
    ".htm": "html", ".xlsx": "excel",
})  # fmt: skip


class TextOptions:
    """The output format and file for a result's text and tables.

    If `format` is omitted, it follows the extension of `output`. Without `output`, it is "text", or
    "latex" if `table_only` is true. The constructor raises `PartialOutError` if the format cannot
    be inferred or conflicts with the other arguments.
    """

    def __init__(
        self, format: str | None = None, table_only: bool = False, output: str | None = None
    ) -> None:
        default_format = "latex" if table_only else "text"
        format = format or (
            default_format if output is None else _FORMAT_BY_SUFFIX.get(Path(output).suffix.lower())
        )
        if format is None:
            raise PartialOutError(
                f"Cannot infer a format from the file name {output}. Specify --format, or use the "
                "extension .txt, .json, .md, .tex, .html or .xlsx.",
                code="wrong_output_extension",
            )
        if table_only and format != "latex":
            raise PartialOutError(
                f"--table-only requires --format latex; got {format}.",
                code="conflicting_parameters",
            )
        if format == "excel" and not (output or "").lower().endswith(".xlsx"):
            raise PartialOutError(
                "--format excel requires an output file. Specify an .xlsx file with -o.",
                code="wrong_output_extension",
            )
        self.output_format = format
        self.table_only = table_only
        self.output_path = output

    def validate_output_path(self, data_path: str) -> None:
        """Raise `PartialOutError` if `output_path` is invalid or would overwrite `data_path`.

        Do nothing if `output_path` is None.
        """
        if self.output_path is not None:
            validate_output_file(self.output_path, "text", data_path)

    def write_result(self, result: Any) -> None:
        """Write `result` in `output_format` to `output_path`, or to standard output if None."""
        if self.output_path is None:
            print(self._format_result(result))
            return
        if self.output_format == "excel":
            result.to_excel(self.output_path)
        else:
            write_text(self._format_result(result) + "\n", self.output_path)
        print_output_path(self.output_path)

    def _format_result(self, result: Any) -> str:
        """Return `result` as text in `output_format`, which must not be "excel"."""
        table_only = self.table_only
        formatter_by_format = {
            "text": result.__str__,
            "json": lambda: format_json(result.to_dict()),
            "markdown": result.to_markdown,
            "latex": lambda: result.to_latex(standalone=not table_only, table_only=table_only),
            "html": result.to_html,
        }
        return str(formatter_by_format[self.output_format]())


class PlotOptions:
    """The file for a result's plot, and the `save_plot` keywords from the command line.

    The constructor raises `PartialOutError` if `keywords` are given without a `plot` file.
    """

    def __init__(self, plot: str | None = None, **keywords: Any) -> None:
        if plot is None and keywords:
            flag = next(iter(keywords)).replace("_", "-")
            raise PartialOutError(
                f"--{flag} requires --plot. Add --plot FILE to save a plot.",
                code="missing_required_parameter",
            )
        if keywords.get("caption") == "":
            keywords["caption"] = False
        self.plot_path, self.plot_keywords = plot, keywords

    def validate_plot_path(self, data_path: str | None = None) -> None:
        """Raise `PartialOutError` if `plot_path` is invalid or would overwrite `data_path`.

        Do nothing if `plot_path` is None.
        """
        if self.plot_path is not None:
            validate_output_file(self.plot_path, "plot", data_path)

    def save_plot(self, result: Any, **defaults: Any) -> None:
        """Save the plot of `result` to `plot_path`, and report the path on standard error.

        `defaults` are keywords for `result.save_plot`, which `plot_keywords` override. Do nothing
        if `plot_path` is None.
        """
        if self.plot_path is not None:
            result.save_plot(self.plot_path, **defaults | self.plot_keywords)
            print_output_path(self.plot_path)


def format_json(values: dict[str, Any]) -> str:
    """Return `values` as indented JSON. NaN and infinite floats raise ValueError."""
    return json.dumps(values, indent=2, allow_nan=False)


def build_plot_option_group(*extra_options: Option) -> OptionGroup:
    """Return the group of options common to all plots, plus a command's `extra_options`."""
    options = (
        make_option("--plot FILE", "Save a plot to this .png, .svg, .pdf or .html file."),
        *extra_options,
        TITLE_OPTION,
        make_option("--x-label TEXT", "The label of the x axis."),
        make_option("--y-label TEXT", "The label of the y axis."),
        make_option("--caption TEXT", 'The caption under the plot, or "" for none.'),
    )
    return OptionGroup("plot_options", PlotOptions, options)


PLOT_KIND_OPTION = make_option(
    "--kind KIND",
    "The plot kind: overlay, residual, compare, marginal, stages, grid, removal, means, shares, "
    "instrument or 3d. By default, it is selected to suit the fit.",
)
_TEXT_OPTIONS = (
    Option(
        ["--format"],
        type=Choice(dict.fromkeys(_FORMAT_BY_SUFFIX.values())),
        help="The output format. By default, it follows the extension of -o, or else is text.",
    ),
    make_option("--table-only", "Write only the LaTeX table, for use with \\input."),
    make_output_option("Write to this file instead of standard output."),
)
TEXT_OPTION_GROUP = OptionGroup("text_options", TextOptions, _TEXT_OPTIONS)
