"""The errors for a fit that fails disclosure control. Each names the cause and a fix."""

from dataclasses import replace

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_x_categorical
from partialout.exceptions import PartialOutError
from partialout.execution.reducers import GroupSums
from partialout.report.disclosure_control.cells import check_compared_cells
from partialout.report.disclosure_control.groupings import get_named_units
from partialout.report.disclosure_control.loadings import Loadings
from partialout.report.disclosure_control.rules import (
    MIN_CONTRIBUTORS,
    MIN_EFFECTIVE_UNITS,
    Rule,
    Violation,
)
from partialout.report.disclosure_control.statistics import check_candidates
from partialout.text_formatting import format_count, format_list

_NORMAL_KURTOSIS = 3  # The number of contributors per effective contributor, for a normal x.


def _make_error(rule: Rule | None, cause: str, fix: str) -> PartialOutError:
    """Return a PartialOutError whose message states `cause` and suggests `fix`.

    The violated `rule` selects the error code. None selects the code for dominant outliers.
    """
    message = (
        f"aggregates_only=True cannot publish this fit. {cause}. {fix}, or write the full report "
        "for readers who may see the rows."
    )
    match rule:
        case Rule.THRESHOLD:
            return PartialOutError(message, code="too_few_contributors")
        case Rule.DOMINANCE:
            return PartialOutError(message, code="dominant_contributors")
        case Rule.HOMOGENEITY:
            return PartialOutError(message, code="homogeneous_cell")
        case None:
            return PartialOutError(message, code="dominant_outliers")


def _format_contributors(violation: Violation) -> str:
    """Return the plural noun for the contributors that `violation` counts."""
    return "rows" if violation.grouping_name is None else f"units of {violation.grouping_name}"


def _format_predicate(fit: FittedModel, violation: Violation) -> str:
    """Return a verb phrase that describes `violation`, such as "rests on fewer than 10 rows"."""
    contributor_noun = _format_contributors(violation)
    match violation.rule:
        case Rule.THRESHOLD:
            return f"rests on fewer than {MIN_CONTRIBUTORS} {contributor_noun}"
        case Rule.DOMINANCE:
            return f"is dominated by one or two {contributor_noun}"
        case Rule.HOMOGENEITY:
            return f"has the same value of {fit.y_term.label} in every row"


def _count_units(fit: FittedModel) -> dict[str, int]:
    """Return the number of units of each column that `cluster` or `panel` names."""
    sample, unit_groupings = get_named_units(fit)
    if not unit_groupings:
        return {}
    row_counts = sample.reduce_blocks(
        lambda block: tuple(
            GroupSums.from_codes(
                unit_grouping.get_codes(block), unit_grouping.code_count, block.frequencies[None]
            )
            for unit_grouping in unit_groupings
        ),
        "units",
    )
    return {
        unit_grouping.name: int(np.count_nonzero(row_count_sums.table))
        for unit_grouping, row_count_sums in zip(unit_groupings, row_counts, strict=True)
    }


def require_sample_size(fit: FittedModel) -> None:
    """Raise PartialOutError if `fit` has too few named units or residual degrees of freedom."""
    for unit_name, unit_count in _count_units(fit).items():
        if unit_count < MIN_CONTRIBUTORS:
            parameter = "panel" if unit_name == fit.sample.spec.panel_column else "cluster"
            raise _make_error(
                Rule.THRESHOLD,
                f"{parameter} names {unit_name}, so every number needs {MIN_CONTRIBUTORS} units of "
                f"{unit_name}, and the sample has {unit_count}",
                f"Remove {unit_name} from {parameter} if it does not identify persons or firms, "
                "add units if it does",
            )
    if fit.residual_df < MIN_CONTRIBUTORS:
        raise _make_error(
            Rule.THRESHOLD,
            f"The residual variance needs {MIN_CONTRIBUTORS} degrees of freedom, and "
            f"{format_count(fit.sample.observation_count, 'row')} leave {fit.residual_df:g}",
            "Add rows, remove controls" if fit.covariates else "Add rows",
        )


def make_outlier_error(fit: FittedModel) -> PartialOutError:
    """Return the error for a `fit` whose slope is dominated by a few outliers in y."""
    return _make_error(
        None,
        f"In fewer than {MIN_CONTRIBUTORS} rows, {fit.y_term.label} has outliers that dominate "
        "the slope",
        "Exclude those rows, cap the values, take their log",
    )


def make_outcome_error(fit: FittedModel, violation: Violation) -> PartialOutError:
    """Return the error for an outcome that is constant in all but a few contributors."""
    contributor_noun = _format_contributors(violation)
    return _make_error(
        violation.rule,
        f"{fit.y_term.label} has one value in all but fewer than {MIN_CONTRIBUTORS} "
        f"{contributor_noun}",
        f"Add {contributor_noun} with another value, use an outcome that varies in more of them",
    )


def make_x_cell_error(
    fit: FittedModel, cell_index: int, violation: Violation, safe_cell_count: int
) -> PartialOutError:
    """Return the error for a `violation` in one cell of x.

    If `fit` has a contrast, the message names the level `fit.contrast[cell_index]`. It then also
    suggests choosing another contrast if `safe_cell_count`, the number of cells of x without a
    violation, is at least 2.
    """
    x_label = fit.x_term.label
    cell_text = f"Level {fit.contrast[cell_index]!r}" if fit.contrast else "A range or value"
    fix = f"Redefine {x_label} so that this group is larger"
    if fit.contrast and safe_cell_count >= 2:
        fix += ", name two larger levels in contrast"
    cause = f"{cell_text} of {x_label} {_format_predicate(fit, violation)}"
    return _make_error(violation.rule, cause, fix)


def _make_weights_error(fit: FittedModel, subject: str, violation: Violation) -> PartialOutError:
    """Return the error for a `violation` that `subject` has only because of the weights."""
    return _make_error(
        violation.rule,
        f"{subject} {_format_predicate(fit, violation)}, because the weights are concentrated in "
        "a few of them",
        "Fit without weights, cap them",
    )


def make_compared_cell_error(fit: FittedModel, violation: Violation) -> PartialOutError:
    """Return the error for a `violation` in one of the two cells that a contrast compares.

    If both cells are safe without the regression weights, the error names the weights as the cause.
    """
    subject = "One of the two groups that the gap compares"
    if not any(check_compared_cells(fit, replace(Loadings.from_slope(fit), is_weighted=False))):
        return _make_weights_error(fit, subject, violation)
    fixes = [f"Redefine {fit.x_term.label} so that this group is larger"]
    if fit.covariates:
        fixes.append("remove the controls or interactions that restrict the comparison to it")
    return _make_error(
        violation.rule, f"{subject} {_format_predicate(fit, violation)}", ", ".join(fixes)
    )


def make_slope_error(fit: FittedModel, violation: Violation) -> PartialOutError:
    """Return the error for a slope that fails disclosure control with `violation`.

    The message names the likely cause and a fix. To identify the cause, this function checks the
    slope again without the weights and, if necessary, without the controls. Each check reads the
    rows.
    """
    rule, grouping_name = violation.rule, violation.grouping_name
    contributor_noun, x_label = _format_contributors(violation), fit.x_term.label
    subject = "The slope effectively" if rule is Rule.THRESHOLD else "The slope"
    cause = f"{subject} {_format_predicate(fit, violation)}"
    regressor_label = (
        format_list(term.label for term in fit.instruments) if fit.instruments else x_label
    )

    def is_safe(loadings: Loadings) -> bool:
        return check_candidates(fit, [[loadings]]) == [None]

    if is_safe(replace(Loadings.from_slope(fit), is_weighted=False)):
        return _make_weights_error(fit, subject, violation)
    unit_counts = _count_units(fit)
    # A dominant row or named unit may be due to its outcome. Other violations depend on x alone.
    if rule is Rule.DOMINANCE and (grouping_name is None or grouping_name in unit_counts):
        variable_labels = fit.y_term.label + (
            "" if is_x_categorical(fit) else f" or {regressor_label}"
        )
        return _make_error(
            rule,
            f"{cause}, which have extreme values of {variable_labels}",
            f"Cap those values, exclude those {contributor_noun}, add more {contributor_noun}",
        )
    required_count = MIN_CONTRIBUTORS if grouping_name is None else MIN_EFFECTIVE_UNITS
    total_count = (
        fit.sample.observation_count if grouping_name is None else unit_counts.get(grouping_name)
    )
    if fit.covariates and is_safe(Loadings.from_slope(fit.solve_submodel([]))):
        cause += f", because {regressor_label} varies in only a few of them, net of the other terms"
        fix = (
            f"Remove the controls, effects or interactions that absorb {regressor_label}, add "
            f"{contributor_noun} in which it varies"
        )
    elif total_count is not None and total_count < _NORMAL_KURTOSIS * required_count:
        cause += f", because the sample has only {total_count}, and they contribute unequally"
        fix = f"Add {contributor_noun}"
    elif is_x_categorical(fit) and not fit.instruments:
        cause += f", because one of the two groups of {x_label} is small"
        fix = f"Redefine {x_label} so that this group is larger"
    else:
        cause += f", because a few have extreme values of {regressor_label} (high leverage)"
        fix = f"Exclude those {contributor_noun}, cap {regressor_label}, take its log"
    return _make_error(rule, cause, fix)


def require_listed_breaks(fit: FittedModel) -> None:
    """Raise if the model has bands whose labels quote quantiles or reveal extremes."""
    for name, column in fit.sample.source.computed_columns.items():
        if column.has_fitted_breaks and name in fit.sample.spec.column_uses:
            raise PartialOutError(
                f"An aggregates-only report cannot show {name}, whose breaks come from single "
                "rows. List the breaks instead, as in cut(age, [30, 50]).",
                code="disclosive_breaks",
            )
