"""Fisher's randomization test of a two-level x, and the interval that inverts it.

The null hypothesis is that x has the same effect b in every row. y − b·x is then fixed, and each
assignment permutes the units' paths of x. The statistic is the partial correlation of that outcome
with the reassigned x, which ranks assignments as the classical t statistic does. It is linear in b
and needs only sums by cell, so no assignment reads the rows.

The reassigned x is residualized on the controls exactly, and on the absorbed effects by demeaning
once for each. That is exact for one effect or a balanced panel. Otherwise the statistic is still
the same function of every assignment, so the test keeps its level.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, inf, nan
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array

from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.diagnostics.uncertainty import permutations
from partialout.diagnostics.uncertainty.assignment_design import AssignmentDesign, fill_paths
from partialout.estimation.cluster_candidates import find_groupings
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope, is_x_categorical
from partialout.estimation.panel_weights import build_treatment_predicate
from partialout.estimation.slope import InvertedTestSlope
from partialout.estimation.solution import ModelSolution, solve_model
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.execution.reducers import GroupSums

_MAX_ASSIGNED_VALUES = 100_000_000  # Assignments × cells.
_MAX_STORED_VALUES = 10_000_000  # Cells × sums.
_MAX_BATCH_VALUES = 100_000
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class RandomizationTest:
    """The result of the test, and the design that it assumed."""

    slope: InvertedTestSlope
    design: AssignmentDesign
    unit_count: int
    block_columns: tuple[str, ...]
    """The groupings within which the paths are permuted."""
    assignment_count: int
    """The number of assignments compared, including the observed one."""
    is_exhaustive: bool


@dataclass(frozen=True)
class _Cells:
    """The cells that have rows. Each array's first axis has one item for each cell."""

    units: IntArray
    periods: IntArray
    treatments: FloatArray
    weights: FloatArray
    sums: FloatArray
    """The weighted sums of the model's residual, x's residual and each orthonormal control."""
    codes_by_grouping: dict[str, IntArray]
    """The codes of each grouping that is constant within every cell."""


def supports_randomization(fit: FittedModel) -> bool:
    """Return whether x has two levels and its slope is an overall least-squares gap."""
    if not (fit.estimator.is_least_squares and len(fit.x_term.columns) == 1):
        return False
    scope, is_product = find_slope_scope(fit), len(fit.x_term.term.factors) > 1
    return (
        is_x_categorical(fit)
        and fit.regression.residual_ss > 0
        and (scope.point is None or scope.point.rows == "average")
        # A product's own factors are controls, as in treated × post.
        and (replace(scope, x_dependent_terms=()) if is_product else scope).is_overall_slope
    )


def run_randomization_test(
    fit: FittedModel, design: AssignmentDesign, draw_count: int, seed: int
) -> RandomizationTest | None:
    """Test the slope of `fit` against every assignment, or `draw_count` if there are more.

    Return None if `design` permits only the observed assignment. Raise `ComputeLimitError` if the
    cells are too many for that number of assignments.
    """
    sample, x_terms = fit.sample, find_slope_scope(fit).recentered_terms
    if design.unit_column is None:
        _validate_size(sample.observation_count * draw_count, _MAX_ASSIGNED_VALUES)
    model: ModelSolution = fit
    if x_terms:  # Under the null hypothesis, the effect does not vary with the moderators.
        roles = replace(sample.roles, controls=tuple(t for t in fit.controls if t not in x_terms))
        model = solve_model(replace(sample, roles=roles), fit.projection_cache)
    effect_keys = [effect.effect.group_columns for effect in sample.absorbed_effects]
    effect_names = sorted({"^".join(key) for key in effect_keys})
    groupings = {grouping.name for grouping in find_groupings(fit.projection_cache.sample)}
    cells = _collect_cells(fit, model, design, sorted(groupings.union(effect_names, *effect_keys)))
    paths, labels = _find_paths(cells)
    block_columns, blocks = _find_blocks(cells, labels, effect_names * (not design.period_column))
    if (possible_count := permutations.count_permutations(labels, blocks)) == 1:
        return None
    _validate_size(
        min(possible_count, draw_count) * len(labels) * paths.shape[1], _MAX_ASSIGNED_VALUES
    )

    unit_order, blocks = _sort_units(cells, labels, blocks)
    cells, labels = replace(cells, units=unit_order.argsort()[cells.units]), labels[unit_order]
    compute_statistics = _build_statistic_function(cells, paths, labels, effect_names)
    batch_size = max(_MAX_BATCH_VALUES // (len(labels) * paths.shape[1]), 8)
    if is_exhaustive := possible_count <= draw_count + 1:
        batches = permutations.iter_all_permutations(labels, blocks, batch_size)
    else:
        batches = permutations.iter_random_permutations(
            labels, blocks, batch_size, draw_count, seed
        )
    if not (observed := compute_statistics(labels[None])).size:
        return None
    statistics = np.hstack([observed] * (not is_exhaustive) + [*map(compute_statistics, batches)])
    slope = _invert_test(fit, model.slope, observed[:, 0], statistics)
    return RandomizationTest(
        slope, design, len(labels), block_columns, statistics.shape[1], is_exhaustive
    )


def _validate_size(value_count: int, max_count: int) -> None:
    if value_count > max_count:
        raise ComputeLimitError(
            f"The randomization test supports at most {max_count:,} values; got {value_count:,}.",
            code="randomization_limit",
        )


def _collect_cells(
    fit: FittedModel, model: ModelSolution, design: AssignmentDesign, groupings: list[str]
) -> _Cells:
    """Return the cells of `design`, with the residuals of `model`, from one pass over the rows."""
    sample, regression, code_count = fit.sample, model.regression, len(groupings)
    for name in dict.fromkeys([*design.columns, *groupings]):
        sample = sample.with_group_column(name)[0]
    combinations = [regression.residual, regression.x_residual]
    combinations += list(regression.control_basis.combinations)
    shape = design.get_shape(fit) if design.unit_column else (sample.observation_count, 1)
    _validate_size(shape[0] * shape[1] * (len(combinations) + 2 * code_count), _MAX_STORED_VALUES)
    evaluate_residuals = model.partial_out_effects(*combinations)
    get_treated_mask = build_treatment_predicate(fit)

    def compute_values(block: Block) -> FloatArray:
        """Return each observation's 1, x, codes, squared codes, weight and weighted residuals."""
        ones = np.ones(len(block))
        codes = np.reshape([block.extra_columns[name] for name in groupings], (-1, len(block)))
        weights = block.divide_by_frequency(block.apply_weights(ones))
        indicators = [ones, get_treated_mask(block), codes, codes.astype(np.float64) ** 2]
        return np.vstack([*indicators, weights, weights * evaluate_residuals(block)])

    if design.unit_column is None:
        [values] = sample.collect_arrays(
            lambda block: [compute_values(block).repeat(block.frequencies.astype(np.intp), axis=1)],
            "randomizing",
        )
        grid = values.T[:, None]
    else:
        grid = sample.reduce_blocks(
            lambda block: GroupSums.from_codes(
                design.compute_cell_codes(block, shape),
                shape[0] * shape[1],
                compute_values(block),
                block.frequency_weights,
            ),
            "randomizing",
        ).table.reshape(*shape, -1)
        has_rows = grid[..., 0] > 0
        grid = grid[has_rows.any(axis=1)][:, design.sort_periods(fit, has_rows.any(axis=0))]
    units, periods = np.nonzero(grid[..., 0])
    counts, treated_counts, code_sums, square_sums, weights, sums = np.split(
        grid[units, periods], np.cumsum([1, 1, code_count, code_count, 1]), axis=1
    )
    codes = np.rint(code_sums / counts)
    is_constant = ((codes * counts == code_sums) & (codes**2 * counts == square_sums)).all(axis=0)
    codes_by_grouping = {
        name: np.unique_inverse(codes[:, index]).inverse_indices
        for index, name in enumerate(groupings)
        if is_constant[index]
    }
    treatments = (treated_counts / counts)[:, 0]
    return _Cells(units, periods, treatments, weights[:, 0], sums, codes_by_grouping)


def _find_paths(cells: _Cells) -> tuple[FloatArray, IntArray]:
    """Return the distinct paths, shape (paths, periods), and each unit's index among them.

    A unit with missing periods takes, of the paths that match it, the one that matches most units.
    """
    treatments = np.full((cells.units.max() + 1, cells.periods.max() + 1), nan)
    treatments[cells.units, cells.periods] = cells.treatments
    paths, labels = np.unique(fill_paths(treatments), axis=0, return_inverse=True)
    if np.isnan(treatments).any():
        _validate_size(len(labels) * len(paths), _MAX_STORED_VALUES)
        is_match = (treatments == 1) @ (1 - paths.T) + (treatments == 0) @ paths.T == 0
        labels = (is_match * is_match.sum(axis=0)).argmax(axis=1)
    return paths, labels


def _find_blocks(
    cells: _Cells, labels: IntArray, effect_names: list[str]
) -> tuple[tuple[str, ...], IntArray]:
    """Return the groupings that stratify the assignment, and each unit's block code.

    `labels` has each unit's path. A grouping qualifies if it contains whole units and, unless it
    is the first of `effect_names`, keeps over half of the units whose path can change.
    """

    def count_movable_units(blocks: IntArray) -> int:
        pair_codes = np.unique(blocks * (labels.max() + 1) + labels)
        return int((np.bincount(pair_codes // (labels.max() + 1)) > 1)[blocks].sum())

    blocks = np.zeros(len(labels), np.intp)
    names: list[str] = []
    groupings = list(cells.codes_by_grouping.items())
    groupings.sort(key=lambda item: (item[0] not in effect_names, -item[1].max()))
    for name, codes in groupings:
        unit_codes = np.zeros(len(labels), np.intp)
        unit_codes[cells.units] = codes
        new_blocks = np.unique_inverse(blocks * (codes.max() + 1) + unit_codes).inverse_indices
        is_required = name in effect_names and not names
        if (
            (unit_codes[cells.units] == codes).all()
            and new_blocks.max() > blocks.max()
            and (is_required or 2 * count_movable_units(new_blocks) > count_movable_units(blocks))
        ):
            blocks, names = new_blocks, [*names, name]
    return tuple(names), blocks


def _sort_units(cells: _Cells, labels: IntArray, blocks: IntArray) -> tuple[IntArray, IntArray]:
    """Return an order of the units that ignores row order, names and scales, and their blocks.

    The blocks are renumbered in ascending order of size, and the units are sorted by block.
    """
    magnitudes = np.abs(cells.sums[:, :2]).max(axis=0)
    residuals = cells.sums[:, :2] / np.where(magnitudes > 0, magnitudes, 1)
    keys = [np.bincount(cells.units, values) for values in (*residuals.T**2, *residuals.T)][::-1]
    block_keys = [np.bincount(blocks, key).round(7) for key in (labels, *keys)]
    blocks = np.lexsort([*block_keys, np.bincount(blocks)]).argsort()[blocks]
    unit_order = np.lexsort([labels, *np.round(keys, 7), blocks])
    return unit_order, blocks[unit_order]


def _build_statistic_function(
    cells: _Cells, paths: FloatArray, labels: IntArray, effect_names: list[str]
) -> Callable[[IntArray], FloatArray]:
    """Return a function that maps assignments, shape (assignments, units), to their statistics.

    The statistics, shape (2, assignments), are the inner products of the normalized residual of the
    reassigned x with the model's residual and with x's. An assignment that the controls and effects
    determine has none, and is omitted. `labels` is the observed assignment.
    """
    effects = [codes for name, codes in cells.codes_by_grouping.items() if name in effect_names]
    effects.sort(key=lambda codes: -codes.max())
    # A control for the treated group has to move with the assignment, and unit effects span it.
    group_product = paths.mean(axis=1)[labels[cells.units]] @ cells.sums[:, 1]
    if paths.shape[1] > 1 and abs(group_product) <= 1e-6 * np.abs(cells.sums[:, 1]).sum():
        effects.insert(0, cells.units)
    # The arrays below cover the grid of periods and units, where a missing cell has no weight.
    grid_indices, grid_size = cells.periods * len(labels) + cells.units, len(labels) * len(paths.T)

    def expand_to_grid(values: NDArray[Any]) -> NDArray[Any]:
        grid = np.zeros((grid_size, *values.shape[1:]), values.dtype)
        grid[grid_indices] = values
        return grid

    weights, sums = expand_to_grid(cells.weights), expand_to_grid(cells.sums)
    mean_operators = []
    for codes in effects or [0 * cells.units]:
        group_weights = np.bincount(codes, cells.weights)
        entries = cells.weights / group_weights[codes], (codes, grid_indices)
        operator = csr_array(entries, shape=(len(group_weights), grid_size))
        mean_operators.append((expand_to_grid(codes), operator))
    # The last demeaning is applied once to `sums`, and not to each assignment.
    last_codes, last_operator = mean_operators.pop()
    group_sums = [np.bincount(last_codes, column) for column in sums.T]
    sums = (sums - last_operator.T @ np.transpose(group_sums)).T

    def compute_statistics(assignments: IntArray) -> FloatArray:
        x = paths.T.take(assignments.T, axis=1).reshape(grid_size, -1)
        total_squares = weights @ x
        for codes, mean_operator in mean_operators:
            x -= (mean_operator @ x).take(codes, axis=0)
        products = sums @ x
        squares = -group_weights @ np.square(last_operator @ x) - np.square(products[2:]).sum(
            axis=0
        )
        squares += weights @ np.square(x, out=x) if mean_operators else total_squares
        is_defined = squares > 1e-12 * total_squares
        return np.asarray(products[:2, is_defined] / np.sqrt(squares[is_defined]))

    return compute_statistics


def _invert_test(
    fit: FittedModel, slope: float, observed: FloatArray, statistics: FloatArray
) -> InvertedTestSlope:
    """Return the p value and the interval from the `observed` and the reassigned `statistics`.

    For the effect b, an assignment's statistic is `statistics[0]` + (`slope` − b)·`statistics[1]`.
    It is as extreme as the observed one on an interval of b, so the confidence limits are order
    statistics of those intervals' ends.
    """
    offset, scale, level = observed[0] / observed[1], observed[1], fit.settings.level
    estimate, slopes = slope + offset, statistics[1]
    intercepts = statistics[0] - offset * slopes
    tolerance = _TOLERANCE * (abs(estimate) * scale + fit.regression.residual_ss**0.5)
    p_value = np.mean(np.abs(intercepts + estimate * slopes) >= abs(estimate) * scale - tolerance)
    with np.errstate(all="ignore"):
        ends = np.sort([-intercepts / (scale - slopes), intercepts / (scale + slopes)], axis=0)
    ends[:, np.abs(slopes) >= scale * (1 - _TOLERANCE)] = [[-inf], [inf]]
    ends.sort(axis=1)
    rank = ceil((1 - level) * len(slopes))
    interval = float(estimate + ends[0, rank - 1]), float(estimate + ends[1, -rank])
    return InvertedTestSlope(fit.slope, nan, nan, level, float(p_value), (interval,))
