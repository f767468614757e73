"""The public functions `fit`, `compare` and `example`."""

from collections.abc import Hashable, Mapping
from typing import Any

lazy import polars as pl

from partialout.estimation.fitting import fit_model, project_source
from partialout.estimation.settings import InferenceSettings
from partialout.execution.threads import enter_job
from partialout.formula.arguments import parse_labels
from partialout.formula.model_spec import ColumnNames, build_fit_spec
from partialout.interpretation.user_labels import validate_labels
from partialout.io.file_options import NAArgument
from partialout.results import Fit
from partialout.sample.data_input import open_model_source, resolve_file_options
from partialout.validation import make_parameter_error
lazy from partialout.datasets import get_example_path
lazy from partialout.diagnostics.specifications.result import (
    SpecificationsResult,
    run_fit_comparison,
)


def fit(
    formula: str | None = None,
    data: Any = None,
    *,
    y: Hashable | None = None,
    x: Hashable | None = None,
    controls: ColumnNames = None,
    absorb: ColumnNames = None,
    moderators: ColumnNames = None,
    at: str | Mapping[Any, object] | None = None,
    log: ColumnNames = None,
    categorical: ColumnNames = None,
    weights: Hashable | None = None,
    cluster: ColumnNames = None,
    strata: Hashable | None = None,
    where: str | None = None,
    counts: Hashable | None = None,
    time: Hashable | None = None,
    panel: Hashable | None = None,
    contrast: tuple[object, object] | None = None,
    base: ColumnNames = None,
    instruments: ColumnNames = None,
    vcov: str | None = "auto",
    lags: int | None = None,
    level: float = 0.95,
    na: NAArgument = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    summary_rows: str = "auto",
    x_unit: str | None = None,
    y_unit: str | None = None,
    labels: Mapping[Any, str | Mapping[Any, str]] | None = None,
) -> Fit:
    """Estimate the slope of y on x, with both residualized on the same controls and rows.

    Args:
        formula: The model, such as `"y ~ x + z + C(g) | firm + year"`. The first term is x.
        data: A pandas, polars or pyarrow frame, a dict of columns, a path, or `"example:NAME"`.
            A Parquet glob or directory, a polars `LazyFrame` or a Dask frame is streamed.
        y: The outcome column, in place of a formula.
        x: The column whose slope is estimated or, with a formula, the term.
        controls: The columns to control for. Text and categorical columns are dummy-coded.
        absorb: The columns whose groups each get an intercept (fixed effects).
        moderators: The controls that are also interacted with x, as in `x * (age + site)`.
        at: Where a slope that varies is evaluated: `"average"` over all rows, averaged over the
            `"treated"` or `"reference"` level of x, or at values such as `{"age": 40}` and averaged
            over the other moderators. By default, the slope is x's coefficient.
        log: The columns among y, x and the controls to log-transform, like `log()` in a formula.
        categorical: The numeric columns among x and the controls to dummy-code, like `C()`.
        weights: The column of analytic weights.
        cluster: One or two columns to cluster the standard errors by; `"a^b"` for a combination.
        strata: The column of a survey's strata, for design-based errors (`vcov="survey"`).
            `cluster` is then the sampling unit, and `where` selects a subpopulation.
        where: A condition that selects rows, such as `'year > 2003 & region != "North"'`.
        counts: The column of frequency weights: the number of observations in each row.
        time: The column that orders the rows, for `lag()` and for serially correlated errors.
        panel: The column that identifies the units that are observed over time.
        contrast: For a categorical x, a level and its reference level: `("small", "regular")`.
        base: The controls and absorbed effects that the raw slope also controls for.
        instruments: The columns that instrument x, in two-stage least squares.
        vcov: The covariance estimator: `"iid"`, `"HC0"` to `"HC3"`, `"CR1"` to `"CR3"`, `"NW"`,
            `"DK"`, `"EWC"` or `"AR1"`. `"auto"` selects one for each estimate.
        lags: The maximum lag of serial correlation, in periods, for `"NW"` and `"DK"`.
        level: The confidence level of the intervals, between 0 and 1.
        na: The strings that denote a missing value in a file. A list replaces the default list,
            and `{"salary": ["pending"]}` adds to it for one column.
        sheet: The workbook sheet to read.
        encoding: The text encoding of a file, such as `"cp1250"`. By default it is detected.
        decimal: A file's decimal mark, `"."` or `","`, for cells such as `1,129` that fit both.
        summary_rows: `"auto"` leaves out a file's totals and other summary rows; `"keep"` does not.
        x_unit: The unit of x, for sentences and axes. `"log"` marks an already logged column.
        y_unit: The unit of y, for sentences and axes. `"log"` marks an already logged column.
        labels: Display names of columns, terms and levels, for sentences, tables and plots:
            `{"qsmk": "Quit smoking", "sex[F]": "Women"}`. `.table` keeps the data's names.

    Returns:
        A `Fit` with the adjusted and raw slopes, and methods for plots and diagnostics.

    Raises:
        PartialOutError: If the arguments or data are invalid. The message names the fix.
    """
    if formula is not None and not isinstance(formula, str):
        raise make_parameter_error(
            "formula",
            "a string",
            formula,
            "The formula comes first and the data second: fit('y ~ x + z', data), "
            "or fit(data=data, y='y', x='x', controls=['z']).",
        )
    labels = parse_labels(labels)
    file_options = resolve_file_options(data, locals())
    spec = build_fit_spec(
        formula, _select_non_default_keywords(locals() | file_options.to_keywords())
    )
    settings = InferenceSettings.from_arguments(spec, vcov, lags, level, x_unit, y_unit)
    with enter_job():
        source = open_model_source(spec, data, file_options)
        projections = project_source(source, spec)
        validate_labels(projections.sample)
        return Fit(fit_model(projections, settings))


def _select_non_default_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword-only `arguments` of `fit` that are neither None nor their default."""
    return {
        name: value
        for name, default in (fit.__kwdefaults__ or {}).items()
        if (value := arguments[name]) is not None
        and not (type(value) is type(default) and value == default)
    }


def compare(
    fits: Mapping[str, Fit],
    *,
    stars: bool = False,
    labels: Mapping[str, str] | None = None,
    digits: int | None = None,
) -> SpecificationsResult:
    """Return a table with one column for each of `fits`, in the format of `Fit.specifications`.

    The result has a note if the fits use different rows.

    Args:
        fits: The fits to compare, by column heading.
        stars: Whether the table marks significance with stars.
        labels: The display name of each term to rename in the table.
        digits: The number of decimal places in the table.

    Raises:
        PartialOutError: If `fits` is not a non-empty mapping of names to `Fit` objects.
    """
    if not isinstance(fits, Mapping) or not all(
        isinstance(named_fit, Fit) for named_fit in fits.values()
    ):
        suggested_fix = 'For example: compare({"short": short_fit, "long": long_fit}).'
        raise make_parameter_error("fits", "a mapping of names to Fit objects", fits, suggested_fix)
    fitted_models = {str(name): named_fit._fitted_model for name, named_fit in fits.items()}
    return run_fit_comparison(fitted_models, stars=stars, labels=labels, digits=digits)


def example(name: str) -> pl.DataFrame:
    """Load a bundled data set as a polars frame.

    `name` is "students", "penguins", "statecrime" or "gapminder". `fit` also reads one directly, as
    `data="example:NAME"`.
    """
    return pl.read_csv(get_example_path(name), infer_schema_length=None, glob=False)
