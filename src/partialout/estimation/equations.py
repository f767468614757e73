"""The intercept and coefficients of a regression, derived from its residual combination."""

from dataclasses import dataclass

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import FloatArray


@dataclass(frozen=True)
class FittedEquation:
    """The intercept and coefficients of a regression of one design column on other columns.

    A value that is within rounding error of 0 is stored as exactly 0.
    """

    intercept: float
    """The constant. It is not meaningful with absorbed effects, where each group has its own."""
    coefficients: FloatArray
    """The coefficient of each design column, shape (columns,); 0 for those not in the equation."""


def compute_fitted_equation(fit: FittedModel, column: int, residual: FloatArray) -> FittedEquation:
    """Return the intercept and coefficients of a regression of the design column `column`.

    `residual`, shape (columns,), specifies the regression: it holds the weights on the design
    columns of `fit` that give the regression's residual. Results within rounding error of 0 are set
    to 0.
    """
    column_sds = fit.column_sds
    tolerance = 1e-13 * column_sds[column]
    coefficients = fit.make_unit_vector(column) - residual
    coefficients[np.abs(coefficients) * column_sds < tolerance] = 0.0
    intercept_terms = (fit.make_unit_vector(column) - coefficients) * fit.column_means
    intercept = float(intercept_terms.sum())
    is_rounding_error = abs(intercept) < tolerance + 1e-14 * np.abs(intercept_terms).sum()
    return FittedEquation(0.0 if is_rounding_error else intercept, coefficients)


def compute_outcome_equation(fit: FittedModel) -> FittedEquation:
    """Return the equation of y on x and the controls of `fit`."""
    return compute_fitted_equation(
        fit, fit.y_index, fit.make_unit_vector(fit.y_index) - fit.regression.coefficients
    )
