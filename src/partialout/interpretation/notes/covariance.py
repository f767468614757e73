"""Templates of the notes on the standard error and on the choice of its estimator."""

from collections.abc import Callable
from typing import Any

from partialout.covariance import UndefinedSEReason
from partialout.rendering.numbers import format_number

UNDEFINED_SE_TEXT: frozendict[UndefinedSEReason, str] = frozendict(
    {
        "no_df": (
            "the model has as many parameters as rows, so no residual degrees of freedom are left"
        ),
        "no_design_df": (
            "no stratum has two sampling units among the selected rows, so the design has no "
            "degrees of freedom"
        ),
        "one_cluster": "there is only one cluster, and clustering needs at least two",
        "leverage_one": (
            "one row alone determines it (that row's leverage is 1), so no other can show how much "
            "such a row varies by chance"
        ),
        "lone_cluster": (
            "one cluster alone determines it, so no other can show how much such a cluster varies "
            "by chance"
        ),
        "negative": (
            "the two-way cluster variance is negative, which can happen with few clusters; "
            "cluster by one variable instead"
        ),
        "cancelled": (
            "the model fits exactly the rows or clusters that determine it, which leaves nothing "
            "to estimate its variance from"
        ),
    }
)
"""For each cause of an undefined standard error, the clause that explains it."""

_REPLACEMENT_CAUSES = frozendict(
    few_clusters="the slope rests on few clusters",
    clustered_errors="rows of one {cluster} seem to have related errors",
    serial_correlation="the errors seem to persist",
    heteroskedasticity="the rows' noise seems unequal",
    unequal_slopes="the groups of {cluster} seem to disagree on the slope",
    larger_clustered_error="the error clustered by {cluster} is larger, perhaps by chance",
    larger_serial_error="the error that allows for persistence is larger, perhaps by chance",
    larger_robust_error="the error that allows for unequal noise is larger, perhaps by chance",
    cluster_correction=(
        "the error clustered by {cluster} is larger after its small-sample correction"
    ),
    few_rows="the slope rests on few rows",
    noisy_sandwich="it is unreliable with few clusters or with a binary or skewed outcome",
)


def _format_undefined_se(reason: UndefinedSEReason, is_raw: bool) -> str:
    """Return the note on why the adjusted or raw slope has no standard error."""
    text = (
        f"The {'raw ' if is_raw else ''}slope has no standard error: {UNDEFINED_SE_TEXT[reason]}."
    )
    if reason == "lone_cluster" and not is_raw:
        text += " For one treated unit, uncertainty() has a randomization test."
    return text


def _format_zero_se(y: str, needs_x: bool) -> str:
    """Return the note on an exact fit of `y`. `needs_x` is false if the controls suffice."""
    prefix = "" if needs_x else "even without x, "
    return f"The standard error is 0: {prefix}the model fits {y} exactly."


def _format_few_clusters(
    column: str,
    cluster_count: int,
    effective_count: float | None,
    estimator: str,
    is_corrected: bool,
) -> str:
    """Return the warning that the slope depends on few clusters of `column`.

    `effective_count` is None unless it is well below `cluster_count`. `is_corrected` says whether
    the interval accounts for few clusters.
    """
    count_text = f"only {cluster_count:,}"
    if effective_count is not None:
        count_text = f"the equivalent of only {effective_count:.2g} of the {cluster_count:,}"
    conclusion = f"With so few, {estimator}'s interval is unreliable, and often too narrow."
    if is_corrected:
        conclusion = "The interval allows for that."
    return f"The slope rests on {count_text} clusters of {column}. {conclusion}"


def _format_default_se(default: str, is_classical: bool, se: float) -> str:
    """Return the start of a sentence that quotes `se`, such as "The classical error, 0.12,".

    It names the estimator `default`, or says "classical" if `is_classical`.
    """
    return f"The {'classical' if is_classical else default} error, {format_number(se)},"


def _format_default_unverifiable_without_syntax(
    default: str, is_classical: bool, se: float, **_syntax_values: Any
) -> str:
    """Return the note that the estimator `default` is not used because it cannot be checked."""
    return f"{_format_default_se(default, is_classical, se)} cannot be checked, so it is not used."


def _format_default_unverifiable(possible_time: str | None, **values: Any) -> str:
    """Return the note on an estimator that cannot be checked, with the `vcov` that selects it.

    `possible_time` is the grouping in which one group determines the slope, unless the user has
    named it as units.
    """
    explanation = _format_default_unverifiable_without_syntax(**values).removesuffix(".")
    time_advice = (
        f' If {possible_time} counts periods and not units, set time="{possible_time}".'
        if possible_time
        else ""
    )
    return f'{explanation}; vcov="{values["default"]}" gives it.{time_advice}'


def _format_default_replaced_without_syntax(
    default: str,
    is_classical: bool,
    se: float,
    selected: str,
    cause: str,
    cluster: str | None,
    is_wider: bool,
    **_syntax_values: Any,
) -> str:
    """Return the note that the estimator `selected` replaced `default`, without argument syntax.

    `se` is the standard error under `default`. `cause` is a key of `_REPLACEMENT_CAUSES`, whose
    text may name the column `cluster`. If `is_wider`, the note says that `default` may overstate
    the precision.
    """
    return (
        f"{_format_default_se(default, is_classical, se)} "
        f"{'may overstate the precision' if is_wider else 'is in doubt'}, since "
        f"{_REPLACEMENT_CAUSES[cause].format(cluster=cluster)}, so {selected} is used."
    )


def _format_default_replaced(
    default_arguments: str, selected_arguments: str | None, **values: Any
) -> str:
    """Return the note on a replaced estimator, with the arguments of `fit` that select each one.

    `selected_arguments` is None if a user cannot request the replacement.
    """
    alternative_clause = f"; {selected_arguments} gives this one" if selected_arguments else ""
    explanation = _format_default_replaced_without_syntax(**values)
    return f"{explanation} {default_arguments} gives the first{alternative_clause}."


TEMPLATES: frozendict[str, str | Callable[..., str]] = frozendict(
    undefined_se=_format_undefined_se,
    zero_se=_format_zero_se,
    inexact_rank=(
        "The absorbed effects are too many to count their redundant levels exactly. The degrees of "
        "freedom are a conservative count, so the standard error may be slightly too large."
    ),
    few_clusters=_format_few_clusters,
    default_unverifiable=_format_default_unverifiable,
    default_replaced=_format_default_replaced,
)
TEMPLATES_WITHOUT_SYNTAX: frozendict[str, str | Callable[..., str]] = frozendict(
    default_unverifiable=_format_default_unverifiable_without_syntax,
    default_replaced=_format_default_replaced_without_syntax,
)
