"""The rounding of the worked example, which lets a reader reproduce each table by hand.

Equations and data are rounded first. Fitted values and residuals are then computed from the rounded
numbers, with enough decimals to stay within two units in the last place of their exact values.
"""

from dataclasses import replace
from math import ceil, floor, isfinite, log10

import numpy as np

from partialout.estimation.equations import FittedEquation
from partialout.execution.blocks import FloatArray
from partialout.rendering.numbers import format_number_column
from partialout.teaching.worked_example.compute import AuxiliaryRegression, WorkedCalculation

FLOAT_DIGITS = 15
"""The number of significant digits that a float preserves."""


def count_decimals(magnitude: float, digits: int = 4) -> int:
    """Return the number of decimals that gives `magnitude` at least `digits` significant digits.

    The result is negative only from 1e12, where numbers are written with an exponent.
    """
    decimals = digits - 1 - floor(log10(abs(magnitude) or 1))
    return decimals if abs(magnitude) >= 1e12 else max(decimals, 0)


def round_values(values: FloatArray, decimals: int) -> FloatArray:
    """Return `values` rounded to `decimals`. Unlike `np.round`, this is exact at every scale."""
    return np.array([round(value, decimals) for value in values.tolist()])


def round_column(values: FloatArray, digits: int = 4) -> FloatArray:
    """Return `values` rounded to the decimals that give the largest one `digits` digits."""
    return round_values(values, count_decimals(np.abs(values).max(initial=0), digits))


def round_significant(value: float, digits: int = 4) -> float:
    """Return `value` rounded to `digits` significant digits, or to an integer if that has more."""
    return round(float(value), count_decimals(value, digits)) if isfinite(value) else value


def format_rounded_column(values: FloatArray) -> list[str]:
    """Format `values`, which are already rounded, with all their digits.

    If all are below 10,000 they get no thousands separator, because they may be years.
    """
    texts = format_number_column(values, FLOAT_DIGITS)
    return [text.replace(",", "") for text in texts] if all(abs(values) < 1e4) else texts


def format_rounded(value: float) -> str:
    """Format `value`, which is already rounded, with all its digits."""
    return format_rounded_column(np.array([value]))[0]


def format_value(value: float, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, in the style of `format_rounded_column`."""
    return format_rounded(round_significant(value, digits))


class RoundedCalculation:
    """The displayed values of one `WorkedCalculation`. Each mapping's key is a column index.

    Attributes:
        decimals: The number of decimals of y, x, the instrument and each control.
        equations: The regressions on the controls, with rounded coefficients.
        values: The rounded columns, each of shape (displayed rows,).
        fitted_values: The values of `equations` at `values`. With fixed effects, which an equation
            does not list, they are the exact fitted values, rounded.
        weights: The rounded row weights, shape (displayed rows,).
        residuals: `values` less `fitted_values`.
    """

    def __init__(self, calculation: WorkedCalculation) -> None:
        self._calculation = calculation
        regressions, controls = calculation.control_regressions, calculation.control_indices
        self._has_fixed_effects = bool(calculation.fit.sample.absorbed_effects)
        self.decimals = {
            index: self.count_residual_decimals(index, regression)
            for index, regression in regressions.items()
        }
        self.equations = {
            index: self.round_equation(regression.fitted_line, self.decimals[index])
            for index, regression in regressions.items()
        }
        for control in controls:
            spread = (
                calculation.cross_products[control, control] / calculation.fit.total_weight
            ) ** 0.5
            self.decimals[control] = max(
                count_decimals(spread, 3),
                *(
                    self._count_factor_decimals(
                        equation.coefficients[control], self.decimals[index]
                    )
                    for index, equation in self.equations.items()
                ),
            )
        self.weights = round_column(calculation.weights)
        self.values = {
            index: round_values(calculation.values[index], decimals)
            for index, decimals in self.decimals.items()
        }
        self.fitted_values = {index: self._compute_fitted_values(index) for index in regressions}
        self.residuals = {
            index: round_values(self.values[index] - fitted_values, self.decimals[index])
            for index, fitted_values in self.fitted_values.items()
        }

    def count_residual_decimals(self, index: int, regression: AuxiliaryRegression) -> int:
        """Return the decimals that give 4 digits to the largest displayed residual of `index`.

        Without a nonzero displayed residual, the root mean square residual is used, and in a
        perfect fit the column's standard deviation.
        """
        calculation = self._calculation
        scale = (
            np.abs(regression.residuals).max(initial=0)
            or (regression.residual_squares / calculation.fit.total_weight) ** 0.5
            or calculation.fit.column_sds[index]
        )
        magnitude = np.abs(calculation.values[index]).max(initial=abs(calculation.means[index]))
        return count_decimals(max(scale, 1e-10 * magnitude))

    def round_equation(self, equation: FittedEquation, decimals: int) -> FittedEquation:
        """Return `equation` rounded so that it gives the displayed rows' values to `decimals`.

        Each coefficient keeps at least 4 significant digits.
        """
        calculation = self._calculation
        if self._has_fixed_effects:
            magnitudes = np.abs(calculation.deviations).max(axis=1, initial=0)
        else:
            magnitudes = np.abs(np.column_stack([calculation.values, calculation.means])).max(
                axis=1
            )
        coefficients = [
            round(value, max(count_decimals(value), self._count_factor_decimals(factor, decimals)))
            for value, factor in zip(equation.coefficients.tolist(), magnitudes, strict=True)
        ]
        return replace(
            equation,
            intercept=round(float(equation.intercept), decimals),
            coefficients=np.array(coefficients),
        )

    def _count_factor_decimals(self, other_factor: float, product_decimals: int) -> int:
        """Return the decimals of a factor whose product with `other_factor` has `product_decimals`.

        Over all terms of an equation, the rounding errors of these factors total at most a quarter
        of a unit in the last place.
        """
        term_count = max(len(self._calculation.control_indices), 1)
        return product_decimals + ceil(log10(2 * term_count * abs(other_factor) or 1e-300))

    def _compute_fitted_values(self, index: int) -> FloatArray:
        """Return the displayed fitted values of column `index`, shape (displayed rows,)."""
        calculation, equation = self._calculation, self.equations[index]
        fitted_values = calculation.compute_fitted_values(index)
        # A perfect fit must keep residuals of exactly 0.
        if not self._has_fixed_effects and calculation.control_regressions[index].residual_squares:
            fitted_values = np.full_like(fitted_values, equation.intercept)
            for control in calculation.control_indices:
                fitted_values += equation.coefficients[control] * self.values[control]
        return round_values(fitted_values, self.decimals[index])
