"""The units among which a randomization test reassigns a two-level x.

A unit is a cluster or a row. Its *path* is its value of x in each period, so a unit without periods
has a path of length 1. A cell is one unit in one period.
"""

from dataclasses import dataclass

import numpy as np

from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.estimation.cluster_candidates import find_groupings, is_time_column
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.panel_weights import build_treatment_predicate, find_grouping_columns
from partialout.execution.blocks import Block, BoolArray, CodeArray, FloatArray, IntArray
from partialout.execution.reducers import GroupSums

_MAX_CELLS = 1_000_000
_MAX_UNIT_CANDIDATES = 3


@dataclass(frozen=True)
class AssignmentDesign:
    """The columns that identify the units and the periods. Without a unit, each row is one."""

    unit_column: str | None = None
    period_column: str | None = None

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.unit_column, self.period_column) if name is not None]

    def compute_cell_codes(self, block: Block, shape: tuple[int, int]) -> CodeArray:
        """Return each row's index in the flattened grid of `shape`, (units, periods)."""
        unit_codes, *period_codes = (block.extra_columns[name] for name in self.columns)
        return np.asarray(unit_codes.astype(np.uint32) * shape[1] + sum(period_codes), np.uint32)

    def get_shape(self, fit: FittedModel) -> tuple[int, int]:
        """Return the numbers of unit codes and of period codes, with the missing-value codes."""
        unit_count, *period_counts = (
            fit.sample.with_group_column(name)[1].level_count + 1 for name in self.columns
        )
        return unit_count, max(period_counts, default=1)

    def sort_periods(self, fit: FittedModel, is_present: BoolArray) -> IntArray:
        """Return the codes of the periods in the mask `is_present`, in chronological order."""
        codes = np.flatnonzero(is_present)
        if self.period_column is None:
            return codes
        return fit.sample.with_group_column(self.period_column)[1].sort_codes(codes)


def find_assignment_design(fit: FittedModel) -> AssignmentDesign | None:
    """Return the design under which x can be reassigned, or None if there is none.

    x must be constant in each cell. `cluster` or `panel` names the unit; otherwise any two of the
    model's groupings may form a panel. Rows are the units only if nothing marks them as dependent.
    Raise `ComputeLimitError` if the named units have more than `_MAX_CELLS` cells.
    """
    sample = fit.projection_cache.sample
    named_units = [*sample.spec.cluster_columns, *filter(None, [sample.spec.panel_column])]
    groupings = sorted(find_groupings(sample), key=lambda grouping: -grouping.group_count)
    units = named_units or [grouping.name for grouping in groupings[:_MAX_UNIT_CANDIDATES]]
    time_column = sample.time_column
    periods = [*filter(None, [time_column]), *find_grouping_columns(fit), *named_units]
    if len(fit.x_term.term.factors) > 1:
        periods += sorted(fit.x_term.source_columns)
    designs = [AssignmentDesign(unit) for unit in named_units] + [
        AssignmentDesign(unit, period)
        for unit in units
        for period in dict.fromkeys(periods)
        if unit not in (period, time_column)
    ]
    small_designs = [design for design in designs if np.prod(design.get_shape(fit)) <= _MAX_CELLS]
    priorities = {
        design: priority
        for design, counts in zip(small_designs, _count_cells(fit, small_designs), strict=True)
        if (priority := _compute_priority(fit, design, counts)) is not None
    }
    if priorities:
        return max(priorities, key=priorities.__getitem__)
    if named_units and len(small_designs) < len(designs):
        raise ComputeLimitError(
            f"The randomization test supports at most {_MAX_CELLS:,} pairs of a unit and a period.",
            code="randomization_limit",
        )
    is_dependent = named_units or sample.spec.time_column or fit.covariance_estimator.needs_time
    return None if is_dependent or fit.undefined_se_reason == "lone_cluster" else AssignmentDesign()


def fill_paths(treatments: FloatArray) -> FloatArray:
    """Return `treatments`, shape (units, periods), with each NaN replaced from the same unit.

    A period takes the latest earlier value, or else the unit's first value.
    """
    is_present = ~np.isnan(treatments)
    sources = np.where(is_present, np.arange(is_present.shape[1]), is_present.argmax(1)[:, None])
    return np.take_along_axis(treatments, np.maximum.accumulate(sources, axis=1), 1)


def _count_cells(fit: FittedModel, designs: list[AssignmentDesign]) -> list[FloatArray]:
    """Return each design's counts of all rows and of treated rows, shape (units, periods, 2)."""
    if not designs:
        return []
    sample, get_treated_mask = fit.sample, build_treatment_predicate(fit)
    for name in dict.fromkeys(name for design in designs for name in design.columns):
        sample = sample.with_group_column(name)[0]
    shapes = [design.get_shape(fit) for design in designs]

    def count_block(block: Block) -> tuple[GroupSums, ...]:
        counts = np.array([block.frequencies, block.frequencies * get_treated_mask(block)])
        return tuple(
            GroupSums.from_codes(
                design.compute_cell_codes(block, shape), shape[0] * shape[1], counts
            )
            for design, shape in zip(designs, shapes, strict=True)
        )

    cell_counts = sample.reduce_blocks(count_block, "finding the assignment")
    return [sums.table.reshape(*shape, 2) for sums, shape in zip(cell_counts, shapes, strict=True)]


def _compute_priority(
    fit: FittedModel, design: AssignmentDesign, counts: FloatArray
) -> tuple[float, ...] | None:
    """Return a sort key that is highest for the most plausible design, or None if it is invalid.

    The evidence, in order: whole clusters, a period that is marked as time, treatment that never
    ends, numeric periods with non-numeric units, the fit's own clusters, and more units.
    """
    row_counts, treated_counts = counts[..., 0], counts[..., 1]
    if ((treated_counts > 0) & (treated_counts < row_counts)).any():
        return None
    unit, period, sample = design.unit_column, design.period_column, fit.sample
    assert unit is not None
    unit_mask = row_counts.any(axis=1)
    is_cluster = unit in sample.spec.cluster_columns
    if period is None:
        return 2, is_cluster, -int(unit_mask.sum())
    if row_counts[:, -1].any():  # Some rows have no period.
        return None
    cells = np.flatnonzero(unit_mask)[:, None], design.sort_periods(fit, row_counts.any(axis=0))
    is_time = "^" not in period and is_time_column(sample, period)
    # Groupings that barely cross have one row in most cells by chance.
    if not is_time and (row_counts[cells] > 0).mean() <= 0.5:
        return None
    with np.errstate(invalid="ignore"):
        paths = fill_paths(treated_counts[cells] / row_counts[cells])
    is_unit_numeric, is_period_numeric = (
        "^" not in name and sample.source.get_column_kind(name) == "number"
        for name in (unit, period)
    )
    is_absorbing = bool((np.diff(paths) >= 0).all())
    return 1, is_time, is_absorbing, is_period_numeric - is_unit_numeric, is_cluster, *paths.shape
