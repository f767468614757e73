"""The groupings and the time by which a model's errors might be related, from structure alone.

No name and no id value is interpreted, and a grouping is the same whether it is absorbed or coded
as dummies.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import gcd, inf

import numpy as np

from partialout.covariance.selection import MAX_SE_RATIO, CandidateRule
from partialout.estimation.solution import ModelSolution
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import CodeArray
from partialout.formula.model_spec import get_factor_variable
from partialout.records import record
from partialout.sample import Sample
from partialout.sample.variables import get_category_column
lazy from partialout.sample.periods import compute_period_offsets, decode_times

MIN_PERIODS = 10
"""The number of periods from which serial correlation is estimated."""
FEW_NAMED_CLUSTERS = 10
"""The effective count below which the variance by `cluster` or `panel` is too noisy to compare."""

_FEW_CLUSTERS = 6  # The same for any other grouping, if the estimate uses under half of its groups.
_MIN_GROUPS = 4.001  # An unnamed grouping must amount to more than four equal groups.
_MAX_CATEGORY_GROUPS = 14  # With more groups, chance seldom exceeds the threshold for units.


@record()
class Grouping:
    """A candidate cluster variable."""

    name: str
    group_count: int
    rule: CandidateRule
    is_named: bool
    """Whether the user named it as `cluster` or `panel`."""
    is_interacted: bool = False
    """Whether the model has a coefficient of some control for each group."""
    is_category: bool = False
    """Whether it has few groups, and nothing in its structure marks them as units or periods."""


def find_groupings(sample: Sample) -> list[Grouping]:
    """Return the groupings by which the errors of the model of `sample` might be clustered.

    These are `cluster` and `panel`, and each absorbed effect, categorical term or time column that
    amounts to more than four equal groups. A grouping within which the slope of x varies is
    omitted, and so is an effect that is nested in `cluster`.
    """
    spec, roles = sample.spec, sample.roles
    named_columns = [*spec.cluster_columns, *filter(None, [spec.panel_column])]
    effects = sample.absorbed_effects
    names = ["^".join(effect.effect.group_columns) for effect in effects if not effect.is_nested]
    interacted_names, moderator_names = set[str](), set[str]()
    x_factors = set(roles.focal.term.factors) if roles.focal else set()
    for term in (*roles.controls, *filter(None, [roles.focal])):
        for factor in (factors := term.term.factors):
            if name := get_category_column(sample.source, factor):
                names.append(name)
                if len(factors) > 1:
                    is_moderator = x_factors.intersection(factors) - {factor}
                    (moderator_names if is_moderator else interacted_names).add(name)
    names = [name for name in names if name not in moderator_names]
    if (time_column := sample.time_column) and _can_count_groups(sample, time_column):
        names.append(time_column)
    sizes_by_name = {}
    for name in dict.fromkeys([*named_columns, *names]):
        sizes = sample.count_groups(sample.source.parse_group_key(name))
        sizes_by_name[name] = sizes[sizes > 0]
    groupings = []
    for name, sizes in sizes_by_name.items():
        if name in named_columns:
            rule = CandidateRule(FEW_NAMED_CLUSTERS, MAX_SE_RATIO)
            groupings.append(Grouping(name, len(sizes), rule, True))
            continue
        equal_group_count = float(sizes.sum() ** 2 / (sizes @ sizes))
        if equal_group_count < _MIN_GROUPS or len(sizes) == sample.observation_count:
            continue
        # A panel has at most one row for each pair of a unit and a period.
        is_panel_dimension = any(
            sizes.max() <= len(other_sizes) and other_sizes.max() <= len(sizes)
            for other_sizes in sizes_by_name.values()
            if other_sizes is not sizes
        )
        # The units that are observed throughout have equal sizes, which sampled categories lack.
        is_category = (
            len(sizes) <= _MAX_CATEGORY_GROUPS
            and not (is_panel_dimension or time_column)
            and 2 * np.count_nonzero(sizes == sizes.max()) < len(sizes)
        )
        rule = CandidateRule(
            min(_FEW_CLUSTERS, equal_group_count / 2), MAX_SE_RATIO if is_panel_dimension else inf
        )
        groupings.append(
            Grouping(name, len(sizes), rule, False, name in interacted_names, bool(is_category))
        )
    return groupings


def iter_subset_groupings(sample: Sample) -> Iterator[tuple[CandidateRule, CodeArray]]:
    """Yield the codes of each categorical term that can be a grouping in a subset of the rows.

    Its rule finds at least the suspects that the rule of `find_groupings` would in any subset.
    """
    terms = [term for term in sample.terms if term.levels]
    for term in terms:
        if len(term.levels) > _MIN_GROUPS:
            codes = _collect_level_codes(sample, term.columns)
            max_threshold = MAX_SE_RATIO if len(terms) > 1 else inf
            yield CandidateRule(min(_FEW_CLUSTERS, len(term.levels) / 2), max_threshold), codes


def _collect_level_codes(sample: Sample, columns: Sequence[int]) -> CodeArray:
    decode_levels = sample.make_level_decoder(columns)
    return sample.collect_arrays(lambda block: [decode_levels(block)], "checking the errors")[0]


def compute_max_series_length(sample: Sample) -> int:
    """Return the most rows of `sample` in which a numeric control may be the time, or 0.

    That is the number of distinct values of a control in which most of those are equally spaced.
    """
    columns = [term.columns[0] for term in sample.roles.controls if term.kind == "number"]
    lengths = [0]
    for values in sample.collect_arrays(
        lambda block: list(block.values[columns]), "checking the errors"
    ):
        steps = np.diff(np.unique(values))
        if len(steps) and np.isclose(steps, np.median(steps), rtol=0.01, atol=0).mean() > 0.5:
            lengths.append(len(steps) + 1)
    return max(lengths)


def _can_count_groups(sample: Sample, time_column: str) -> bool:
    """Return whether `time_column` is a grouping, as opposed to a different value in each row."""
    levels = sample.source.get_levels((time_column,))
    return levels.level_count < sample.source.row_count or sample.spec.count_column is not None


def is_time_column(sample: Sample, name: str) -> bool:
    """Return whether the column `name` is the model's `time`, or holds dates."""
    return name == sample.spec.time_column or sample.source.get_column_kind(name) == "date"


def is_period_grouping(sample: Sample, name: str) -> bool:
    """Return whether the model's arguments or column types mark the grouping `name` as periods.

    It is marked if it includes the time or a date, if each time lies in one of its groups, or if it
    holds the periods of an event study. It is also marked if `cluster` or `panel` names the units,
    and they cross its groups. The distinction matters because one treated period permits a standard
    error, and one treated unit does not.
    """
    spec, time_column = sample.spec, sample.time_column
    if name == spec.panel_column:
        return False
    if spec.event_timing is not None and name == spec.event_timing.period_column:
        return True
    if any(is_time_column(sample, column) for column in sample.source.parse_group_key(name)):
        return True
    if time_column is not None and _is_nested(sample, time_column, name):
        return True
    unit_names = [spec.panel_column] if spec.panel_column else spec.cluster_columns
    return bool(unit_names) and not any(
        unit_name == name or _is_nested(sample, unit_name, name) for unit_name in unit_names
    )


def _is_nested(sample: Sample, inner_name: str, outer_name: str) -> bool:
    """Return whether each group of `inner_name` lies within one group of `outer_name`."""
    inner_key, outer_key = map(sample.source.parse_group_key, (inner_name, outer_name))
    joint_key = tuple(dict.fromkeys(inner_key + outer_key))
    inner_count, joint_count = (
        np.count_nonzero(sample.count_groups(key)) for key in (inner_key, joint_key)
    )
    return bool(inner_count == joint_count)


def find_timed_sample(solution: ModelSolution) -> Sample | None:
    """Return the sample of `solution` with its periods, or None if it has no time.

    The time is `time`, a date, or a numeric control whose values are distinct and equally spaced.
    """
    sample = solution.sample
    if sample.time_column is not None:
        return sample.with_periods()
    if sample.observation_count != sample.row_count or sample.row_count < MIN_PERIODS:
        return None
    for name in _iter_possible_time_controls(solution):
        timed_sample = replace(sample, spec=replace(sample.spec, time_column=name))
        with suppress(PartialOutError):
            timed_sample = timed_sample.with_periods()
            if timed_sample.structure.is_single_series:
                codes = np.flatnonzero(timed_sample.count_groups((name,)))
                times = np.sort(decode_times(sample.source, name, codes)[0])
                offsets, _ = compute_period_offsets(sample.source, name, times, False)
                if offsets is not None and offsets[-1] == len(times) - 1:
                    return timed_sample
    return None


def _iter_possible_time_controls(solution: ModelSolution) -> Iterator[str]:
    """Yield the numeric controls whose first rows and moments are consistent with equal spacing.

    This reads no rows. n equally spaced values have the standard deviation step × √((n² − 1) / 12).
    """
    sample = solution.sample
    n, probe_columns = sample.row_count, sample.sample_counts.probe_chunk.numeric_columns
    for term in solution.controls:
        variable = get_factor_variable(term.term.factors[0])
        is_plain_column = len(term.columns) == 1 and term.term.factors == (variable,)
        if not is_plain_column or variable.kind != "name" or variable.value not in probe_columns:
            continue
        values = probe_columns[variable.value].tolist()
        step = float(solution.column_sds[term.columns[0]]) * (12 / (n * n - 1)) ** 0.5
        # Weights, and codes such as 202012 followed by 202101, distort the moments of integers.
        is_integer = all(float(value).is_integer() for value in values)
        divisor = gcd(*(int(value - values[0]) for value in values)) if is_integer else 0
        offsets = ((value - values[0]) / step for value in values)
        is_spaced = 0.5 * divisor < step < 10 * divisor or (
            step > 0 and all(abs(offset - round(offset)) < 0.05 for offset in offsets)
        )
        if is_spaced and len(set(values)) == len(values):
            yield variable.value
