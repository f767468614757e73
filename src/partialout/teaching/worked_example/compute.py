"""The numbers of the worked calculation: values of the first rows, and sums over all rows."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import nan, sqrt
from typing import Any

import numpy as np

from partialout.datasets import get_example_path
from partialout.estimation.equations import (
    FittedEquation,
    compute_fitted_equation,
    compute_outcome_equation,
)
from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.execution.reducers import TopK
from partialout.linalg.fixed_effects.layout import compute_column_sums, get_group_sum_table

# Below these fractions of its inputs' magnitude, a result is rounding error and is set to 0.
_ROUNDING_TOLERANCE = 1e-13
_FIXED_EFFECTS_TOLERANCE = 1e-10
_SUM_TOLERANCE_MULTIPLIER = 100  # A sum over rows accumulates more rounding error.


@dataclass(frozen=True)
class RowGroups:
    """The fixed-effect group of each displayed row, in a fit with one absorbed effect.

    For each displayed row, `codes` has its group's code, `names` the group's label, and `sizes` the
    group's row count in the whole sample.
    """

    codes: IntArray
    names: Sequence[str]
    sizes: FloatArray

    @property
    def first_rows(self) -> IntArray:
        """The index of each group's first displayed row, in ascending order."""
        return np.sort(np.unique(self.codes, return_index=True)[1])


@dataclass(frozen=True)
class AuxiliaryRegression:
    """The regression of one design column on a set of other columns."""

    fitted_line: FittedEquation
    residuals: FloatArray
    """The residuals, shape (displayed rows,)."""
    residual_sum: float
    """The weighted sum of the residuals over all rows."""
    residual_squares: float
    """The weighted sum of the squared residuals over all rows."""


@dataclass(frozen=True)
class CombinedInstrument:
    """The single instrument v that the worked example uses for an instrumented fit.

    With one instrument column, v is that column. With several, v is their linear combination with
    the first-stage coefficients.
    """

    coefficients: Mapping[int, float]
    """The first-stage coefficient of each instrument in v, by column index."""
    residuals: FloatArray
    """The residuals of v on the controls, shape (displayed rows,)."""
    residual_squares: float
    first_stage_slope: float
    """The slope of x's residual on v's residual. It is 1 if v combines several instruments."""


@dataclass(frozen=True)
class WorkedCalculation:
    """All numbers that the worked example of `fit` shows.

    Per-row arrays cover only the displayed rows, which are the first rows of the sample. Means,
    sums and cross-products are weighted and cover all rows. In the docstrings below, r_y, r_x and
    r_v are the residuals of y, x and the instrument v on the controls.
    """

    fit: FittedModel
    row_labels: Sequence[str]
    """The displayed rows' names, numbered as in every other table and plot."""
    index_labels: Sequence[Any]
    """The displayed rows' labels for a data frame; see `Sample.get_row_labels`."""
    weights: FloatArray
    """The row weights, shape (displayed rows,). They are 1 in an unweighted fit."""
    values: FloatArray
    """The design matrix, shape (columns, displayed rows)."""
    deviations: FloatArray
    """`values` less the column means or the absorbed effects, shape (columns, displayed rows)."""
    control_regressions: Mapping[int, AuxiliaryRegression]
    """The regressions on the controls, by column index: of y, x and a single instrument."""
    instrument: CombinedInstrument | None
    full_regression: AuxiliaryRegression
    """The regression of y on x and the controls, whose residuals are the errors e."""
    row_groups: RowGroups | None
    """The groups of the displayed rows, or None unless there is exactly one fixed-effect term."""
    means: FloatArray
    """The column means, shape (columns,)."""
    cross_products: FloatArray
    """The cross-products of the deviations, shape (columns, columns)."""
    error_cross_products: FloatArray
    """The cross-product of the errors with each uncentered column, shape (columns,)."""
    max_group_error_sum: float
    """The largest absolute sum of the errors within an absorbed group."""

    @property
    def control_indices(self) -> list[int]:
        """The indices of the control columns, including the other levels of a categorical x."""
        return self.fit.regression.control_basis.independent_columns

    @property
    def x_residuals(self) -> FloatArray:
        """The residuals r_x of x on the controls, shape (displayed rows,)."""
        return self.control_regressions[self.fit.x_index].residuals

    @property
    def y_residuals(self) -> FloatArray:
        """The residuals r_y of y on the controls, shape (displayed rows,)."""
        return self.control_regressions[self.fit.y_index].residuals

    @property
    def slope(self) -> float:
        """The coefficient of x in the full regression."""
        return float(self.full_regression.fitted_line.coefficients[self.fit.x_index])

    @property
    def slope_denominator(self) -> float:
        """The slope's denominator: Σ r_x², or Σ r_v r_x with an instrument."""
        if self.instrument is None:
            return self.control_regressions[self.fit.x_index].residual_squares
        return self.instrument.first_stage_slope * self.instrument.residual_squares

    @property
    def slope_numerator(self) -> float:
        """The slope's numerator: Σ r_x r_y, or Σ r_v r_y with an instrument."""
        return self.slope * self.slope_denominator

    @property
    def x_total_squares(self) -> float:
        """The weighted sum of squared deviations of x from its overall mean, over all rows."""
        return float(self.fit.column_sds[self.fit.x_index] ** 2 * self.fit.total_weight)

    @property
    def x_residual_share(self) -> float:
        """The fraction of `x_total_squares` that remains after partialling out the controls."""
        return min(
            self.control_regressions[self.fit.x_index].residual_squares / self.x_total_squares, 1.0
        )

    @property
    def y_only_adjusted_slope(self) -> float:
        """The slope that results from removing the controls from y but not from x.

        It has the same numerator as `slope`, but `x_total_squares` as its denominator.
        """
        return self.slope * self.x_residual_share

    @property
    def classical_se(self) -> float:
        """The slope's classical (iid) standard error, even if the fit uses another `vcov`.

        It is NaN if the fit has no residual degrees of freedom.
        """
        regression, df = self.fit.regression, self.fit.residual_df
        return (regression.residual_ss / (df * regression.x_residual_ss)) ** 0.5 if df > 0 else nan

    @property
    def naive_se(self) -> float:
        """The standard error that a regression of y's residuals on x's residuals would report.

        It is `classical_se` computed with n − 1 degrees of freedom, for n observations. That
        ignores the coefficients that were partialled out.
        """
        return self.classical_se * sqrt(
            self.fit.residual_df / (self.fit.sample.observation_count - 1)
        )

    @property
    def reduced_form_slope(self) -> float:
        """The slope of y's residuals on the instrument's residuals. Requires an instrument."""
        assert self.instrument is not None
        return self.slope_numerator / self.instrument.residual_squares

    @property
    def subtracted_means(self) -> FloatArray:
        """The amounts subtracted from `values` to give `deviations`, with the same shape.

        They are the column means or, if the fit has fixed effects, each row's fitted effects.
        """
        return self.values - self.deviations

    @property
    def full_fitted_values(self) -> FloatArray:
        """The fitted values of the full regression, shape (displayed rows,)."""
        return np.asarray(self.values[self.fit.y_index] - self.full_regression.residuals)

    @property
    def weighted_x_squares(self) -> FloatArray:
        """Each displayed row's weight times its squared x residual, shape (displayed rows,)."""
        return self.weights * self.x_residuals**2

    def compute_fitted_values(self, column: int) -> FloatArray:
        """Return the fitted values of `column` on the controls, shape (displayed rows,)."""
        return np.asarray(self.values[column] - self.control_regressions[column].residuals)

    def compute_level_means(self, column: int) -> FloatArray:
        """Return the mean of `column` at each level of the only control, which is categorical."""
        equation = self.control_regressions[column].fitted_line
        return np.asarray(
            equation.intercept + np.append(0.0, equation.coefficients[self.control_indices])
        )

    def compute_slope_on_x(self, column: int) -> float:
        """Return the slope of the simple regression of `column` on x."""
        return float(
            self.cross_products[column, self.fit.x_index]
            / self.cross_products[self.fit.x_index, self.fit.x_index]
        )


def is_students_example(fit: FittedModel) -> bool:
    """Return whether `fit` is the model `y ~ x + z`, fitted to the bundled `students` data.

    The data are recognized by comparing their values, so a copy from any source also matches.
    """
    sample, terms = fit.sample, [fit.y_term, fit.x_term, *fit.controls]
    if (
        sample.observation_count != 5
        or [term.label for term in terms] != ["y", "x", "z"]
        or len(sample.column_names) != 3
    ):
        return False
    rows = list(csv.DictReader(get_example_path("students").read_text("utf-8").splitlines()))
    expected = [[float(row[name]) for row in rows] for name in sample.column_names]
    (values,) = sample.collect_arrays(lambda block: [block.values], "reading")
    return values.shape == (3, 5) and np.allclose(values + sample.shift[:, None], expected)


def compute_worked_calculation(
    fit: FittedModel, row_count: int, label: str | None
) -> WorkedCalculation:
    """Return the numbers of the worked example of `fit`, displaying its first `row_count` rows.

    One pass over the sample collects those rows and the sums for the orthogonality check. Values
    that differ from zero only by rounding error are set to 0. `label` is the column that supplies
    the row labels, or None for the default labels.
    """
    sample, regression, layout = fit.sample, fit.regression, fit.fixed_effects.layout
    ols_regression = fit.estimator.solve_ols(fit).regression
    coefficients = {
        column: float(regression.x_residual[column])
        for term in fit.instruments
        for column in term.columns
        if regression.x_residual[column]
    }
    # The instrumented x is v's residual times the first stage's slope.
    first_stage_slope = sum(coefficients.values()) if len(coefficients) == 1 else 1.0
    v_residual = regression.x_residual / first_stage_slope
    v_squares = regression.x_residual_ss / first_stage_slope**2
    combinations = np.array(
        [regression.residual, ols_regression.y_residual, ols_regression.x_residual, v_residual]
    )
    # Indices into `combinations`.
    error_index, y_residual_index, x_residual_index, v_residual_index = range(4)
    compute_residuals, effect_table = (
        fit.partial_out_effects(*combinations),
        fit.projection.effect_table,
    )

    def reduce_block(block: Block) -> tuple[Any, ...]:
        residuals, head_slice = compute_residuals(block), slice(max(row_count, 1))
        head_block = _take_first_rows(block, head_slice)
        deviations = head_block.values.copy()
        layout.subtract_effects(head_block, effect_table, deviations)
        weights = head_block.apply_weights(np.ones(len(head_block)))
        codes = (
            head_block.fixed_effects[fit.fixed_effects.main_term_index][0]
            if layout.term_slices
            else np.zeros(len(head_block), np.uint32)
        )
        payloads = (
            head_block.row_indices,
            weights,
            head_block.values,
            deviations,
            residuals[:, head_slice],
            codes,
        )
        return (
            TopK(head_slice.stop, -head_block.row_indices.astype(np.float64), *payloads),
            compute_column_sums(block, residuals),
            block.values @ block.apply_weights(residuals[error_index]),
            layout.compute_group_sums(block, residuals[error_index : error_index + 1]),
        )

    first_rows, residual_sums, error_products, group_sums = sample.reduce_blocks(
        reduce_block, "working"
    )
    row_indices, weights, values, deviations, displayed_residuals, codes = (
        payload[..., :row_count] for payload in first_rows.payloads
    )

    relative_tolerance = (
        _ROUNDING_TOLERANCE if fit.fixed_effects.schur_solver is None else _FIXED_EFFECTS_TOLERANCE
    )
    norms, sqrt_total_weight = (
        np.sqrt(fit.moments.cross_products.diagonal()),
        np.sqrt(fit.total_weight),
    )
    tolerances = relative_tolerance * (np.abs(combinations) @ norms)
    sum_tolerances = _SUM_TOLERANCE_MULTIPLIER * tolerances
    displayed_residuals = _remove_rounding_errors(
        displayed_residuals, tolerances[:, None] / sqrt_total_weight
    )
    residual_totals = _remove_rounding_errors(residual_sums, sum_tolerances * sqrt_total_weight)
    r_factor = fit.projection.r_factor
    product_magnitudes = np.outer(norms, np.linalg.norm(r_factor, axis=0))

    residualized_columns = {
        fit.y_index: (y_residual_index, ols_regression.y_residual_ss),
        fit.x_index: (x_residual_index, ols_regression.x_residual_ss),
    }
    if len(coefficients) == 1:
        residualized_columns[min(coefficients)] = (v_residual_index, v_squares)
    return WorkedCalculation(
        fit=fit,
        row_labels=sample.format_short_row_names(row_indices, label) if row_count else [],
        index_labels=list(sample.get_row_labels(row_indices, label)) if row_count else [],
        weights=weights,
        values=_remove_rounding_errors(
            values + sample.shift[:, None], 1e-15 * norms[:, None] / sqrt_total_weight
        ),
        deviations=_remove_rounding_errors(
            deviations, relative_tolerance * norms[:, None] / sqrt_total_weight
        ),
        control_regressions={
            column: AuxiliaryRegression(
                compute_fitted_equation(fit, column, combinations[residual_index]),
                displayed_residuals[residual_index]
                if residual_ss
                else np.zeros_like(displayed_residuals[residual_index]),
                float(residual_totals[residual_index]),
                residual_ss,
            )
            for column, (residual_index, residual_ss) in residualized_columns.items()
        },
        instrument=CombinedInstrument(
            coefficients, displayed_residuals[v_residual_index], v_squares, first_stage_slope
        )
        if coefficients
        else None,
        full_regression=AuxiliaryRegression(
            compute_outcome_equation(fit),
            displayed_residuals[error_index],
            float(residual_totals[error_index]),
            regression.residual_ss,
        ),
        row_groups=_find_row_groups(fit, codes.astype(np.intp)),
        means=_remove_rounding_errors(
            fit.column_means, _ROUNDING_TOLERANCE * norms / sqrt_total_weight
        ),
        cross_products=_remove_rounding_errors(
            r_factor.T @ r_factor, _ROUNDING_TOLERANCE * (product_magnitudes + product_magnitudes.T)
        ),
        error_cross_products=_remove_rounding_errors(
            error_products + sample.shift * residual_sums[error_index],
            sum_tolerances[error_index] * (norms + np.abs(sample.shift) * sqrt_total_weight),
        ),
        max_group_error_sum=float(
            _remove_rounding_errors(
                np.abs(get_group_sum_table(group_sums)),
                sum_tolerances[error_index] * sqrt_total_weight,
            ).max()
        ),
    )


def _take_first_rows(block: Block, row_slice: slice) -> Block:
    """Return the rows `row_slice` of `block`, with their weights and fixed-effect codes."""
    return replace(
        block,
        values=block.values[:, row_slice].copy(),
        weights=None if block.weights is None else block.weights[row_slice],
        fixed_effects={
            term: (codes[row_slice], None if slope_values is None else slope_values[row_slice])
            for term, (codes, slope_values) in block.fixed_effects.items()
        },
        retained_offsets=None
        if block.retained_offsets is None
        else block.retained_offsets[row_slice],
    )


def _find_row_groups(fit: FittedModel, codes: IntArray) -> RowGroups | None:
    """Return the group names and sizes for `codes`, the displayed rows' fixed-effect codes.

    Return None unless `fit` has exactly one fixed-effect term.
    """
    sample = fit.sample
    if len(fit.fixed_effects.layout.term_slices) != 1:
        return None
    levels = sample.source.get_levels(sample.absorbed_effects[0].effect.group_columns)
    names = levels.format_labels(codes) if len(codes) else []
    return RowGroups(codes, names, sample.effect_cells[0].group_row_counts[codes])


def _remove_rounding_errors(values: FloatArray, tolerance: FloatArray | float) -> FloatArray:
    """Return a copy of `values` in which entries within `tolerance` of zero are exactly 0."""
    return np.where(np.abs(values) <= tolerance, 0.0, values)
