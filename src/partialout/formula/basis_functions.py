"""Polynomial and spline bases, which expand one variable into several columns.

Knots and coefficients are computed from the whole sample, never from the first block alone.
"""

from collections.abc import Callable
from functools import partial
from math import factorial

import numpy as np
lazy from scipy.interpolate import BSpline

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.execution.quantiles import SampleValues
from partialout.execution.reducers import DistinctValues, MinMax
from partialout.formula.expressions import evaluate_constant, make_overflow_error
from partialout.formula.parser import FormulaNode
from partialout.records import record
from partialout.text_formatting import format_list

MAX_BASIS_DEGREE = 20
MAX_SPLINE_DF = 200
_MAX_POWER_MAGNITUDE = 1e300
_BASIS_OPTION_NAMES = frozendict(
    {
        "poly": ("degree", "raw"),
        "bs": ("df", "knots", "degree"),
        "ns": ("df", "knots"),
        "cr": ("df", "knots"),
    }
)


@record()
class BasisExpansion:
    """A function that maps values, shape (rows,), to basis columns, shape (columns, rows)."""

    expand: Callable[[FloatArray], FloatArray]
    differentiate: Callable[[FloatArray], FloatArray]
    """The function that returns the columns' derivatives instead."""
    linear_index: int = 0
    """A column that the variable itself can replace without changing the span."""

    def __call__(self, values: FloatArray) -> FloatArray:
        return self.expand(values)


def fit_basis_function(
    call: FormulaNode, variable: SampleValues, observation_count: int
) -> tuple[int, BasisExpansion]:
    """Fit the basis `call`, such as `bs(age, df=5)`, to the values of `variable`.

    Returns:
        The number of basis columns, and the function that computes them.

    Raises:
        PartialOutError: If an option is invalid, or the values are too few or too large.
    """
    option_names = _BASIS_OPTION_NAMES[call.value]
    options = dict(zip(option_names, call.children[1:], strict=False)) | dict(
        call.keyword_arguments
    )
    if len(call.children) - 1 > len(option_names) or not set(options) <= set(option_names):
        raise PartialOutError(
            f"{call.label} accepts only the options {format_list(option_names)}.",
            code="invalid_function_option",
        )
    if len(options) < len(call.children) - 1 + len(call.keyword_arguments):
        raise PartialOutError(
            f"In {call.label}, an option is specified twice. Remove the duplicate.",
            code="invalid_function_option",
        )
    if call.value in ("ns", "cr") and not options:
        raise PartialOutError(
            f"{call.label} requires df or knots. For example, add df=4 or knots=[...].",
            code="invalid_function_option",
        )

    def parse_integer_option(name: str, default: int, minimum: int, maximum: int) -> int:
        """Return the option `name` or `default`, or raise unless it is an integer in range."""
        value = evaluate_constant(options[name], call) if name in options else default
        if not minimum <= value <= maximum or value % 1:
            raise PartialOutError(
                f"In {call.label}, {name} must be an integer in [{minimum}, {maximum}]; got "
                f"{value:g}.",
                code="invalid_function_option",
            )
        return int(value)

    degree = parse_integer_option("degree", 1 if call.value == "poly" else 3, 1, MAX_BASIS_DEGREE)
    if call.value == "poly":
        if "raw" in options and evaluate_constant(options["raw"], call):
            return degree, BasisExpansion(
                partial(_compute_raw_powers, degree), partial(_differentiate_raw_powers, degree)
            )
        return degree, _fit_orthogonal_polynomials(call, variable, observation_count, degree)

    value_range = variable.reduce_values(MinMax.from_values)
    if value_range.minimum == value_range.maximum:
        raise _make_too_few_values_error(call)
    if "knots" in options:
        interior_knots = _parse_knots(call, options["knots"], value_range)
    else:
        min_df = {"bs": degree, "ns": 1, "cr": 2}[call.value]
        interval_count = (
            parse_integer_option("df", 0 if call.value != "bs" else degree, min_df, MAX_SPLINE_DF)
            - min_df
            + 1
        )
        probabilities = np.arange(1, interval_count) / interval_count
        # The knots follow R, except that cr() follows mgcv and patsy, which use the quantiles of
        # the distinct values.
        if call.value == "cr":
            interior_knots = np.quantile(
                variable.reduce_values(DistinctValues).values, probabilities
            )
        else:
            interior_knots = _shift_boundary_knots(
                variable.compute_quantiles(observation_count, probabilities), value_range
            )
    # A user-specified knot on a boundary would only add an empty interval.
    interior_knots = interior_knots[
        (interior_knots > value_range.minimum) & (interior_knots < value_range.maximum)
    ]
    return _build_spline_basis(interior_knots, value_range, degree, is_natural=call.value != "bs")


def _shift_boundary_knots(knots: FloatArray, value_range: MinMax) -> FloatArray:
    """Return `knots`, with those on a boundary of `value_range` moved inward, as R does.

    Tied values can put a quantile knot on a boundary. Such a knot moves an eighth of the distance
    to the nearest knot that is not on that boundary or, if there is none, to the opposite boundary.
    """
    for boundary, opposite_boundary in (
        (value_range.minimum, value_range.maximum),
        (value_range.maximum, value_range.minimum),
    ):
        candidate_knots = np.append(knots[knots != boundary], opposite_boundary)
        nearest_knot = candidate_knots[np.abs(candidate_knots - boundary).argmin()]
        knots = np.where(knots == boundary, boundary + (nearest_knot - boundary) / 8, knots)
    return knots


def _compute_raw_powers(degree: int, values: FloatArray) -> FloatArray:
    """Return the powers 1 to `degree` of `values`, with shape (`degree`, rows).

    Magnitudes are clipped at `_MAX_POWER_MAGNITUDE` to stay finite. The fit later rejects such
    values as out of range, when it computes the cross-products.
    """
    with np.errstate(over="ignore"):
        return np.clip(
            values ** np.arange(1, degree + 1)[:, None], -_MAX_POWER_MAGNITUDE, _MAX_POWER_MAGNITUDE
        )


def _differentiate_raw_powers(degree: int, values: FloatArray) -> FloatArray:
    """Return the derivatives of the powers 1 to `degree` of `values`, shape (`degree`, rows)."""
    exponents = np.arange(degree)[:, None]
    return np.asarray((exponents + 1) * values**exponents)


def _fit_orthogonal_polynomials(
    call: FormulaNode, variable: SampleValues, observation_count: int, degree: int
) -> BasisExpansion:
    """Return a function that evaluates orthogonal polynomials of degree 1 to `degree`.

    Over the values of `variable`, the columns have norm 1 and are orthogonal to one another and to
    the intercept, as in R's `poly`. Raise `PartialOutError` if the values overflow, or if too few
    of them are distinct.
    """
    mean = variable.compute_sums(lambda values: [values / observation_count])[0]
    # The (center, norm) pair of each step of the three-term recurrence.
    recurrence: list[tuple[float, float]] = []

    def evaluate_polynomials(
        values: FloatArray, recurrence: list[tuple[float, float]]
    ) -> FloatArray:
        """Return the polynomials of degree 0 to len(`recurrence`), shape (degrees, rows)."""
        basis = np.zeros((len(recurrence) + 2, len(values)))
        basis[1], previous_norm = observation_count**-0.5, 0.0
        for j, (center, norm) in enumerate(recurrence, 1):
            basis[j + 1] = (
                (values - mean - center) * basis[j] - previous_norm * basis[j - 1]
            ) / norm
            previous_norm = norm
        return basis[1:]

    def compute_moments(
        values: FloatArray, recurrence: list[tuple[float, float]]
    ) -> list[FloatArray]:
        squared_values = evaluate_polynomials(values, recurrence)[-1] ** 2
        return [squared_values, squared_values * (values - mean)]

    center = variable.compute_sums(partial(compute_moments, recurrence=[]))[1]
    for _ in range(degree):
        sum_of_squares, first_moment = variable.compute_sums(
            partial(compute_moments, recurrence=[*recurrence, (center, 1.0)])
        )
        if not np.isfinite(first_moment):
            raise make_overflow_error(call)
        if not sum_of_squares > 1e-20 * (recurrence[0][1] ** 2 if recurrence else 0.0):
            raise _make_too_few_values_error(call)
        recurrence.append((center, sum_of_squares**0.5))
        center = first_moment / sum_of_squares

    def differentiate_polynomials(values: FloatArray) -> FloatArray:
        basis = evaluate_polynomials(values, recurrence)
        derivatives, previous_norm = np.zeros((degree + 2, len(values))), 0.0
        for j, (center, norm) in enumerate(recurrence, 1):
            derivatives[j + 1] = (
                basis[j - 1]
                + (values - mean - center) * derivatives[j]
                - previous_norm * derivatives[j - 1]
            ) / norm
            previous_norm = norm
        return derivatives[2:]

    return BasisExpansion(
        lambda values: evaluate_polynomials(values, recurrence)[1:], differentiate_polynomials
    )


def _parse_knots(call: FormulaNode, knots_node: FormulaNode, value_range: MinMax) -> FloatArray:
    """Return the sorted knots in `knots_node`, an option of `call`.

    Raise `PartialOutError` if a knot is outside `value_range`, or there are over `MAX_SPLINE_DF`.
    """
    knot_nodes = (
        knots_node.children
        if knots_node.kind == "list" or knots_node.is_call_to("c")
        else (knots_node,)
    )
    knots = np.sort([evaluate_constant(knot, call) for knot in knot_nodes])
    if len(knots) > MAX_SPLINE_DF or not np.all(
        (knots >= value_range.minimum) & (knots <= value_range.maximum)
    ):
        raise PartialOutError(
            f"In {call.label}, knots must be at most {MAX_SPLINE_DF} values, all within the "
            f"variable's range: {value_range.minimum:g} to {value_range.maximum:g}.",
            code="invalid_function_option",
        )
    return knots


def _build_spline_basis(
    interior_knots: FloatArray, value_range: MinMax, degree: int, *, is_natural: bool
) -> tuple[int, BasisExpansion]:
    """Return the column count of a B-spline basis of `degree`, and a function that evaluates it.

    The boundary knots are the ends of `value_range`. The first B-spline is omitted, because it is
    redundant given the intercept. If `is_natural`, the second derivative is constrained to 0 at
    both boundaries, which removes two more columns.
    """
    # Values are rescaled to [0, 1], so that the basis does not depend on their units.
    minimum, width = value_range.minimum, value_range.maximum - value_range.minimum
    knots = np.concatenate(
        [[0.0] * (degree + 1), (interior_knots - minimum) / width, [1.0] * (degree + 1)]
    )
    spline_count = len(knots) - degree - 1
    coefficients = np.eye(spline_count)[:, 1:]
    if is_natural:
        curvature = BSpline(knots, coefficients, degree)([0.0, 1.0], nu=2)
        coefficients = coefficients @ np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]
    # Between two knots only degree + 1 B-splines are nonzero. Evaluating their polynomials alone is
    # several times faster than scipy's `BSpline` or `PPoly`.
    starts = np.unique(knots)[:-1]
    first_indices = knots.searchsorted(starts, "right") - degree - 1
    offsets = np.arange(degree + 1)[:, None]
    splines = BSpline(knots, np.eye(spline_count), degree)
    taylor_coefficients = np.array(
        [
            splines(starts, nu=order)[np.arange(len(starts)), first_indices + offsets]
            / factorial(order)
            for order in range(degree + 1)
        ]
    )  # Shape (powers, nonzero B-splines, intervals).

    def evaluate_polynomials(polynomials: FloatArray, values: FloatArray) -> FloatArray:
        positions = (values - minimum) / width
        intervals = (positions >= starts[1:, None]).sum(axis=0, dtype=np.uint16).astype(np.intp)
        positions -= starts.take(intervals)
        basis = np.zeros((spline_count, len(values)))
        flat_indices = first_indices.take(intervals) * len(values) + np.arange(len(values))
        for offset in range(degree + 1):
            spline_values = polynomials[-1, offset].take(intervals)
            for power_coefficients in polynomials[-2::-1, offset]:
                spline_values *= positions
                spline_values += power_coefficients.take(intervals)
            basis[offset:].ravel()[flat_indices] = spline_values
        return coefficients.T @ basis if is_natural else basis[1:]

    # The variable is the sum of the B-splines times their Greville abscissae.
    linear_weights = np.convolve(knots[1:-1], np.ones(degree), "valid") @ coefficients
    return coefficients.shape[1], BasisExpansion(
        partial(evaluate_polynomials, taylor_coefficients),
        partial(evaluate_polynomials, taylor_coefficients[1:] * offsets[1:, None] / width),
        int(np.abs(linear_weights).argmax()),
    )


def _make_too_few_values_error(call: FormulaNode) -> PartialOutError:
    return PartialOutError(
        f"{call.children[0].label} has too few distinct values for {call.label}. "
        "Lower the degree, or use the column untransformed.",
        code="too_few_distinct_values",
    )
