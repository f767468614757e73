"""Recognition of an event study from the structure of the rows, and its default contrast."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from math import inf, isfinite

import numpy as np

from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, IntArray
from partialout.execution.reducers import DistinctValues
from partialout.formula.computed_columns import get_period_interaction
from partialout.formula.model_spec import EventTiming, ModelSpec, get_factor_variable
from partialout.sample import Sample
from partialout.sample.variables import get_category_column

_MIN_PERIODS = 3
_MAX_GROUPINGS = 5  # Each pair of groupings costs one pass.


def parse_level_number(level: str) -> float:
    """Return the level name `level` as a float, or infinity if it is not a finite number."""
    with suppress(ValueError):
        return float(level) if isfinite(float(level)) else inf
    return inf


def get_event_timing(fit: ModelSolution) -> EventTiming | None:
    """Return the timing of `fit` if its x is the time of an event study, and otherwise None."""
    timing = fit.sample.spec.event_timing
    return timing if timing and timing.term == fit.x_term.term else None


def add_event_timing(spec: ModelSpec, sample: Sample) -> ModelSpec:
    """Return `spec` with the `event_timing` and default `contrast` of the event study in `sample`.

    Return `spec` itself if x is no event time. The rows are read only if x is
    `i(period, treated)` or has numeric levels on both sides of 0.
    """
    x_term = sample.roles.focal
    if x_term is None or len(x_term.levels) < _MIN_PERIODS:
        return spec
    [factor] = x_term.term.factors
    has_reference = bool(spec.contrast or factor.children[1:] or factor.keyword_arguments)
    level_by_time = {parse_level_number(level): level for level in x_term.levels}
    times = sorted(level_by_time.keys() - {inf})
    reference_time = parse_level_number(x_term.levels[0])
    if len(times) < _MIN_PERIODS:
        return spec
    period_column = None
    if times[0] < 0 <= times[-1]:
        # A reference of 0 means that the treatment begins at the next time.
        last_pre_time = max(time for time in times if time < 0)
        last_pre_time = 0 if has_reference and reference_time == 0 else last_pre_time
    elif interaction := get_period_interaction(get_factor_variable(factor)):
        last_pre_time = float(interaction.reference.label)
        period_column = interaction.period.value if interaction.period.kind == "name" else None
    else:
        return spec
    pre_count = sum(time <= last_pre_time for time in times)
    time_indices = np.searchsorted(times, list(map(parse_level_number, x_term.levels)))
    is_panel = False
    for name, cells in _iter_panels(sample, period_column, time_indices, len(times)):
        is_panel = True
        if pattern := _match_event_pattern(*cells, pre_count):
            treated_time_indices, is_staggered = pattern
            period_column = period_column or name
            break
    else:
        # The conventional reference declares an event study whose periods have no known order.
        is_conventional = len(times) > 3 and times[0] < reference_time == -1 < times[-1]
        if not (sample.absorbed_effects and is_conventional):
            return spec
        treated_time_indices, is_staggered = range(len(times)), is_panel
    pre_levels, post_levels = (
        tuple(level_by_time[times[i]] for i in treated_time_indices if (i < pre_count) == is_pre)
        for is_pre in (True, False)
    )
    reference_level = x_term.levels[0] if has_reference else pre_levels[-1]
    focal_level = pre_levels[-1] if reference_level == post_levels[0] else post_levels[0]
    return replace(
        spec,
        contrast=spec.contrast or (focal_level, reference_level),
        event_timing=EventTiming(x_term.term, pre_levels, post_levels, is_staggered, period_column),
    )


def _iter_panels(
    sample: Sample, period_column: str | None, time_indices: IntArray, time_count: int
) -> Iterator[tuple[str, tuple[IntArray, IntArray, IntArray]]]:
    """Yield each pair of groupings whose cells have one level of x, as a possible panel.

    An item is the name of the period grouping, and the arrays (units, periods, times).
    The arrays have shape (cells,), and are sorted by unit and period. Each holds ranks.
    `time_indices` has the rank of each level of x; `time_count` marks a non-numeric level, whose
    rows are omitted. The periods are `period_column`, the time or a grouping in the model. The
    units may also be its clusters.
    """
    spec = sample.spec
    model_columns = [
        period_column,
        spec.time_column,
        *(name for effect in spec.fixed_effects for name in effect.group_columns),
        *(
            get_category_column(sample.source, factor)
            for term in sample.roles.controls
            for factor in term.term.factors
        ),
    ]
    names = dict.fromkeys(filter(None, [spec.panel_column, *spec.cluster_columns, *model_columns]))
    for pair in combinations(list(names)[:_MAX_GROUPINGS], 2):
        first, second, times = _collect_cells(sample, pair, time_indices, time_count)
        if ((np.diff(first) == 0) & (np.diff(second) == 0)).any():
            continue
        if pair[1] in model_columns:
            yield pair[1], (first, second, times)
        if pair[0] in model_columns:
            order = np.argsort(second, kind="stable")
            yield pair[0], (second[order], first[order], times[order])


def _collect_cells(
    sample: Sample, names: tuple[str, str], time_indices: IntArray, time_count: int
) -> tuple[IntArray, ...]:
    """Return the sorted distinct triples of ranks in the groupings `names` and in x, by column."""
    assert sample.roles.focal is not None
    decode_levels, ranks = sample.make_level_decoder(sample.roles.focal.columns), []
    for name in names:
        sample, levels = sample.with_group_column(name)
        sorted_codes = levels.sort_codes(np.arange(levels.level_count))
        ranks.append(np.argsort(np.append(sorted_codes, levels.level_count)))  # Missing is last.
    shape = (*map(len, ranks), time_count + 1)

    def collect_keys(block: Block) -> DistinctValues:
        first, second = (ranks[i][block.extra_columns[name]] for i, name in enumerate(names))
        times = time_indices[decode_levels(block)]
        return DistinctValues(np.ravel_multi_index((first, second, times), shape))

    keys = sample.reduce_blocks(collect_keys, "following the units").values
    return np.unravel_index(keys[keys % shape[2] < time_count], shape)


def _match_event_pattern(
    units: IntArray, periods: IntArray, times: IntArray, pre_count: int
) -> tuple[Sequence[int], bool] | None:
    """Return the treated units' distinct `times` and whether adoption is staggered, or None.

    The arrays are those of `_iter_panels`, and times below `pre_count` precede the event. A
    unit is treated if its time changes. Either no unit's time decreases over the periods, or all
    treated units have the same time in each period, which holds in any order of the periods.
    """
    is_same_unit, time_steps = np.diff(units) == 0, np.diff(times)
    is_treated = np.isin(units, units[1:][is_same_unit & (time_steps != 0)])
    treated_periods, treated_times = periods[is_treated], times[is_treated]
    is_pre = treated_times < pre_count
    period_count = len(np.unique(treated_periods))
    # Periods that are nested in the units, as classes are in schools, do not form a panel.
    if period_count < _MIN_PERIODS or len(units) < 2 * period_count:
        return None
    if is_pre.all() or not is_pre.any():
        return None
    time_by_period = np.zeros(periods.max() + 1, times.dtype)
    time_by_period[treated_periods] = treated_times
    is_simultaneous = bool((time_by_period[treated_periods] == treated_times).all())
    is_monotonic = not (is_same_unit & (time_steps < 0)).any()
    if not (is_monotonic or (is_simultaneous and len(treated_times) >= 2 * period_count)):
        return None
    return np.unique(treated_times).tolist(), not is_simultaneous
