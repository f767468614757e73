"""A library-independent description of a fitted linear model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.notes import Note

type ExternalCovariance = tuple[dict[str, Any], list[Note], float | None]
"""A covariance estimator: `ExternalModel`'s `fit_options`, `se_conventions` and correction."""


class Coefficient(NamedTuple):
    """A regressor's estimate and standard error, as the external library reports them."""

    estimate: float
    se: float


class FixedEffect(NamedTuple):
    """An absorbed effect: the column of its groups, and the columns of its varying slopes."""

    group_column: str
    slope_columns: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ExternalModel:
    """The data, specification and results of a model that another library fitted.

    Attributes:
        library: The library's name, for notes and error messages.
        data: A pandas frame of the estimation sample. It has every column that `fit_options`
            and `fixed_effects` name.
        formula: The model's formula, or None if it cannot be evaluated on `data`.
        design: A pandas frame of the library's own numeric columns, in the row order of `data`:
            the outcome, each regressor except the constant, then the excluded instruments.
        coefficients: The results by regressor name, without the constant.
        fit_options: The keywords of `partialout.fit` for the weights and the covariance estimator.
        parameter_count: K in the library's small-sample correction.
        inference_df: The degrees of freedom of its p values; infinite for the normal distribution.
        se_conventions: The known differences in its definition of the standard error.
        variance_correction: The small-sample factor by which it multiplies the uncorrected
            variance; for classical errors, the reciprocal of the residual degrees of freedom.
            None if its estimator differs from partialout's by more than a scalar.
        fixed_effects: The absorbed effects.
        has_recomputed_columns: Whether a varying slope had to be evaluated again, so that its
            values may not be those that the library used.
        endogenous: The instrumented regressor, if there is one.
        instruments: The columns of `design` that are excluded instruments.
    """

    library: str
    data: Any
    formula: str | None
    design: Any
    coefficients: Mapping[str, Coefficient]
    fit_options: Mapping[str, Any]
    parameter_count: int
    inference_df: float
    se_conventions: Sequence[Note]
    variance_correction: float | None
    fixed_effects: Sequence[FixedEffect] = ()
    has_recomputed_columns: bool = False
    endogenous: str | None = None
    instruments: Sequence[str] = ()


def add_column(data: Any, name: str, values: Any) -> str:
    """Add `values` to the pandas frame `data` in place, and return the column's name.

    Underscores are appended to `name` while it denotes a column with different values. A column of
    that name with equal values is reused.
    """
    while name in data and not np.array_equal(data[name], values):
        name += "_"
    if name not in data:
        data[name] = np.asarray(values)
    return name


def make_unsupported_error(feature: str) -> PartialOutError:
    """Return the error for a model class or covariance estimator that has no equivalent here."""
    return PartialOutError(
        f"{feature} is not supported: partialout covers linear least squares with classical, "
        "robust, clustered, Newey-West or Driscoll-Kraay errors. "
        "Refit the model with one of these.",
        code="unsupported_model_feature",
    )


def make_no_intercept_error() -> PartialOutError:
    """Return the error for a model without an intercept."""
    return PartialOutError(
        "The model has no intercept, and partialout always has one. Refit it with a constant.",
        code="intercept_required",
    )
