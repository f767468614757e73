"""Floating-point limits: the rounding tolerance of each column, and checks of magnitude."""

from dataclasses import replace

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, FloatArray
from partialout.linalg.least_squares import Regression, RoundingTolerance, orthogonalize_columns
from partialout.linalg.projection import Moments, Projection
from partialout.sample import Sample
from partialout.sample.messages import MAX_MAGNITUDE, MIN_MAGNITUDE, make_magnitude_error

_MAX_EXACT_FLOAT32_INTEGER = 2.0**24
_MAX_RELATIVE_ROUNDING = 1e-3
"""The maximum rounding error of a column, relative to its centered norm."""


def compute_rounding_tolerance(sample: Sample, projection: Projection) -> RoundingTolerance:
    """Return the tolerances below which each design column's residual counts as rounding error.

    A float32 column has a wider tolerance. If the rank of the design depends on that, an extra pass
    finds the float32 columns that hold only exactly representable integers, and treats those as
    float64.

    Raises:
        PartialOutError: If a column's magnitude would overflow or underflow when squared.
    """
    moments = projection.moments
    if max(map(abs, sample.shift.tolist())) > MAX_MAGNITUDE:
        raise make_magnitude_error(sample.column_names[int(np.abs(sample.shift).argmax())])
    tolerance = RoundingTolerance.from_moments(moments, sample.shift, sample.single_precision_mask)
    if min(tolerance.float64_tolerances.tolist()) < MIN_MAGNITUDE:
        _reject_underflow(sample, moments)
    if not any(sample.single_precision_mask):
        return tolerance
    # Detecting integer columns takes a pass, so do it only if the rank depends on the result.
    column_indices = range(len(sample.column_names))
    float64_tolerance = replace(tolerance, float32_tolerances=tolerance.float64_tolerances)
    float32_tolerance = replace(tolerance, is_float32=np.ones(len(column_indices), np.bool_))
    basis = orthogonalize_columns(projection.r_factor, column_indices, float64_tolerance)
    if (
        basis.independent_columns
        == orthogonalize_columns(
            projection.r_factor, column_indices, float32_tolerance
        ).independent_columns
    ):
        return tolerance

    def count_inexact_values(block: Block) -> FloatArray:
        unshifted_values = block.values + sample.shift[:, None]
        return np.asarray(
            (
                (unshifted_values % 1 != 0)
                | (np.abs(unshifted_values) > _MAX_EXACT_FLOAT32_INTEGER)
            ).sum(axis=1)
        )

    is_inexact = sample.single_precision_mask & (
        sample.reduce_blocks(count_inexact_values, "checking precision") > 0
    )
    tolerance = RoundingTolerance.from_moments(moments, sample.shift, is_inexact)
    # A polynomial's large coefficients cancel, and so does the rounding error that they appear to
    # amplify. So a column whose residual norm exceeds the maximum rounding is never treated as
    # redundant.
    residual_norms = np.zeros(len(column_indices))
    residual_norms[basis.independent_columns] = (
        1 / basis.combinations[:, basis.independent_columns].diagonal()
    )
    return replace(
        tolerance, is_float32=is_inexact & (residual_norms <= _compute_max_rounding(moments))
    )


def _compute_max_rounding(moments: Moments) -> FloatArray:
    """Return the largest residual norm that can count as rounding error, shape (columns,)."""
    return _MAX_RELATIVE_ROUNDING * np.sqrt(
        np.maximum(moments.centered_cross_products.diagonal(), 0.0)
    )


def is_x_residual_rounding_error(
    sample: Sample, moments: Moments, tolerance: RoundingTolerance, regression: Regression
) -> bool:
    """Return whether x's residual in `regression` is only float32 rounding error."""
    if not any(sample.single_precision_mask):
        return False
    assert sample.roles.focal is not None
    x_index = regression.basis.independent_columns[-1]
    residual_norm = regression.x_residual_ss**0.5
    x_source_columns = sample.roles.focal.source_columns
    column_tolerances = tolerance.float32_tolerances.copy()
    for index, name in sample.block_builder.design.passthrough_columns:
        # A term computed from a column inherits its rounding error exactly.
        if name in x_source_columns:
            column_tolerances[index] = tolerance.float64_tolerances[index]
    return bool(
        residual_norm
        <= min(
            np.abs(regression.x_residual) @ column_tolerances,
            _compute_max_rounding(moments)[x_index],
        )
    )


def reject_extreme_slope(sample: Sample, regression: Regression, y_index: int) -> None:
    """Raise `PartialOutError` if the slope's variance could overflow or underflow.

    That is the case if the ratio of y's to x's residual norm in `regression` is nonzero and outside
    (`MIN_MAGNITUDE`, `MAX_MAGNITUDE`). `y_index` is the index of y's design column, which the
    message names.
    """
    if (
        regression.y_residual_ss
        and not MIN_MAGNITUDE**2
        < regression.y_residual_ss / regression.x_residual_ss
        < MAX_MAGNITUDE**2
    ):
        raise PartialOutError(
            f"{sample.column_names[y_index]} and "
            f"{sample.column_names[regression.basis.independent_columns[-1]]} differ too much in "
            f"size (by about {1 / MIN_MAGNITUDE:g} times or more). Rescale one of them.",
            code="values_out_of_range",
        )


def _reject_underflow(sample: Sample, moments: Moments) -> None:
    """Raise for a column that appears constant only because its squares underflow."""
    magnitudes = np.abs(sample.shift)
    is_underflowing = (
        (magnitudes > 0)
        & (magnitudes < MIN_MAGNITUDE)
        & (moments.cross_products.diagonal() < moments.total_weight * MIN_MAGNITUDE**2)
    )
    if is_underflowing.any():
        raise make_magnitude_error(sample.column_names[int(is_underflowing.argmax())])
