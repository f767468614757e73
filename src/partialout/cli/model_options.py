"""The options that specify the model: one for each keyword of `partialout.fit`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from click import Argument, Parameter
lazy import dask.dataframe as dask_dataframe
lazy import distributed

import partialout as po
from partialout import PartialOutError
from partialout.cli import options
from partialout.cli.options import OptionGroup, make_option, make_repeatable_option
from partialout.toolkit.choices import list_vcov_choices
from partialout.toolkit.diagnostics import parse_label_pairs
lazy from partialout.toolkit.files import read_column_names
lazy from partialout.toolkit.text import format_list

_MAX_LISTED_COLUMNS = 40


class ModelOptions:
    """The arguments of `partialout.fit`, parsed from the command line."""

    def __init__(self, data: str, scheduler: str | None = None, **keywords: Any) -> None:
        self.data = data
        self.scheduler = scheduler
        self.fit_keywords = options.merge_na_options(keywords)
        if "at" in keywords:
            self.fit_keywords["at"] = _parse_at_options(keywords["at"])
        if "labels" in keywords:
            self.fit_keywords["labels"] = parse_label_pairs(keywords["labels"], "--labels")

    @contextmanager
    def open_fit(self) -> Iterator[po.Fit]:
        """Fit the model and yield the fit. Any Dask client stays open until the context exits.

        Raises:
            PartialOutError: If the options specify no complete model, or if the fit fails.
        """
        specified_keys = self.fit_keywords.keys() & {"formula", "y", "x"}
        if specified_keys == {"y"}:
            raise PartialOutError(
                "-x is required with -y. Specify the column whose slope to estimate.",
                code="model_not_specified",
            )
        if specified_keys == {"x"}:
            raise PartialOutError(
                "-y is required with -x. Specify the outcome column.", code="model_not_specified"
            )
        if not specified_keys:
            raise PartialOutError(
                "No model is specified. Pass a quoted formula after the data, such as "
                '"y ~ x + z", or name the columns with -y, -x and --control.'
                f"{self._format_column_list()}",
                code="model_not_specified",
            )
        with self._open_data() as data:
            yield po.fit(data=data, **self.fit_keywords)

    def _format_column_list(self) -> str:
        """Return a sentence that lists the data's columns, or "" if they are unknown."""
        column_names = read_column_names(self.data, self.fit_keywords)
        names_text = format_list(map(repr, column_names), _MAX_LISTED_COLUMNS)
        return f" The columns are {names_text}." if names_text else ""

    @contextmanager
    def _open_data(self) -> Iterator[Any]:
        """Yield the data's path or, if `scheduler` is set, a Dask frame on that cluster.

        Raises:
            PartialOutError: If Dask is not installed, cannot connect, or cannot read the data.
        """
        if self.scheduler is None:
            yield self.data
            return
        try:
            # Reading the lazily imported names loads Dask.
            read_parquet, create_client = dask_dataframe.read_parquet, distributed.Client
        except ImportError as error:
            raise PartialOutError(
                "--scheduler requires Dask. Install partialout with its [dask] extra.",
                code="dask_not_installed",
            ) from error
        try:
            client = create_client(self.scheduler, timeout=10)
        except (OSError, ValueError) as error:
            raise PartialOutError(
                f"Cannot connect to a Dask scheduler at {self.scheduler}. Check the address.",
                code="scheduler_unreachable",
            ) from error
        with client:
            try:
                frame = read_parquet(self.data)
            except (OSError, ValueError) as error:
                raise PartialOutError(
                    f"Dask cannot read {self.data}. Use Parquet files that every worker can "
                    f"access at that path. {error}",
                    code="partition_unreadable",
                ) from error
            yield frame


def _parse_at_options(values: Sequence[str]) -> str | dict[str, str]:
    """Return the `at` keyword for the `values` of --at: one word, or COLUMN=VALUE pairs."""
    if len(values) == 1 and "=" not in values[0]:
        return values[0]
    if not all("=" in value for value in values):
        raise PartialOutError(
            "--at must be one of average, treated and reference, or else only COLUMN=VALUE pairs; "
            f"got {format_list(map(repr, values))}.",
            code="conflicting_parameters",
        )
    return {name.strip(): text.strip() for name, text in (value.split("=", 1) for value in values)}


_MODEL_PARAMETERS = (
    options.DATA_ARGUMENT,
    Argument(
        ["formula"],
        required=False,
        help='The model, such as "y ~ x + z | firm". By default, the first term is x.',
    ),
    make_option("-y COLUMN", "The outcome column, if no formula is given."),
    make_option("-x COLUMN", "The column, or the formula's term, whose slope is estimated."),
    options.CONTROL_OPTION,
    options.ABSORB_OPTION,
    make_repeatable_option(
        "--moderator --moderators moderators COLUMN", "Control for it, and let it change the slope."
    ),
    make_repeatable_option(
        "--at WHERE",
        "Where to evaluate a slope that varies: average, treated, reference or COLUMN=VALUE.",
    ),
    make_repeatable_option("--log COLUMN", "Use the natural logarithm of this column."),
    make_repeatable_option("--categorical COLUMN", "Treat this numeric column as categorical."),
    make_option(
        "--contrast LEVEL REFERENCE", "For a categorical x, compare LEVEL with REFERENCE.", nargs=2
    ),
    make_repeatable_option(
        "--base TERM", "A control or absorbed effect that the raw slope also adjusts for."
    ),
    make_repeatable_option(
        "--instrument --instruments instruments COLUMN", "Use this column as an instrument for x."
    ),
    make_option(
        "--where TEST", "Use only the rows that satisfy this condition, such as 'year > 2003'."
    ),
    options.WEIGHTS_OPTION,
    make_option(
        "--counts COLUMN",
        "The column of frequency weights: the number of observations in each row.",
    ),
    make_option(
        "--time COLUMN",
        "The column that orders the rows, for lag() and serially correlated errors.",
    ),
    make_option("--panel COLUMN", "The column that identifies the units observed over time."),
    make_option(
        "--cluster COLUMN",
        "Cluster the standard errors by this column. Repeat it for two-way clustering.",
        multiple=True,
    ),
    make_option(
        "--strata COLUMN", "The column of a survey's strata. --cluster is then the sampling unit."
    ),
    make_option(
        "--vcov KIND",
        f"The covariance estimator: {', '.join(list_vcov_choices())}.",
        default="auto",
    ),
    make_option(
        "--lags N", "The maximum lag of serial correlation, in periods, for a --vcov such as NW."
    ),
    make_option("--level SHARE", "The confidence level of the intervals.", default=0.95),
    *options.FILE_OPTIONS,
    make_option("--x-unit WORD", "The unit of x, for sentences and axis labels."),
    make_option("--y-unit WORD", "The unit of y, for sentences and axis labels."),
    make_repeatable_option(
        "--labels NAME=TEXT", "The display name of a column or a level, such as educ=Schooling."
    ),
    make_option(
        "--scheduler ADDRESS", "Read the Parquet data on the Dask cluster that has this scheduler."
    ),
)
MODEL_OPTION_GROUP = OptionGroup("model_options", ModelOptions, _MODEL_PARAMETERS)


def select_model_options(*keywords: str) -> list[Parameter]:
    """Return the options for those `keywords` of `partialout.fit`."""
    return [parameter for parameter in _MODEL_PARAMETERS if parameter.name in keywords]
