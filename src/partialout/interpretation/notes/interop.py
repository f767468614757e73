"""Templates of the notes on how a refit differs from another library's model."""

from collections.abc import Callable, Sequence
from math import isinf

from partialout.notes import Note
from partialout.rendering.numbers import format_interval, format_number, format_percent
from partialout.text_formatting import format_count, format_list


def _format_slope_difference(library: str, estimate: float, difference: float) -> str:
    """Return the note that `library`'s `estimate` differs from the refit's by `difference`."""
    return (
        f"{library}'s coefficient, {format_number(estimate, 8)}, differs by "
        f"{format_number(difference, 2)}: its solver for the effects stops short of the exact "
        "answer."
    )


def _format_se_difference(
    library: str, external_se: float, se: float, conventions: Sequence[Note], is_verified: bool
) -> str:
    """Return the note that `external_se` differs from `se` because of `conventions`.

    `is_verified` says whether those conventions were checked to explain the exact difference.
    """
    conventions_text = format_list(note.format_with(_CONVENTION_TEMPLATES) for note in conventions)
    difference_text = (
        f"{library}'s standard error, {format_number(external_se, 6)}, is "
        f"{format_percent(abs(external_se / se - 1))} {'larger' if external_se > se else 'smaller'}"
    )
    if is_verified:
        return f"{difference_text}: {conventions_text}."
    return (
        f"{difference_text}. It is defined differently: {conventions_text}. Whether that accounts "
        "for the whole difference was not checked."
    )


def _format_df_difference(
    library: str, external_ci: tuple[float, float], external_df: float, df: float
) -> str:
    """Return the note that `library` uses `external_df` degrees of freedom instead of `df`."""
    distribution = f"t with {external_df:,.0f} degrees of freedom"
    if isinf(external_df):
        distribution = "the normal distribution"
    return (
        f"{library} takes p and the interval, {format_interval(*external_ci)}, from "
        f"{distribution}. Here they come from t with {df:,} degrees of freedom."
    )


def _format_dropped_rows_counted(row_count: int, reasons: Sequence[str]) -> str:
    adjectives = format_list(reason.replace("_", "-") for reason in reasons)
    return f"it counts {format_count(row_count, f'{adjectives} row')}"


def _format_custom_ssc(arguments: Sequence[str]) -> str:
    return f"it was given ssc({', '.join(arguments)})"


_CONVENTION_TEMPLATES: frozendict[str, str | Callable[..., str]] = frozendict(
    dropped_rows_counted=_format_dropped_rows_counted,
    parameter_count_differs="it counts {external_count:,} parameters where we count {count:,}",
    custom_ssc=_format_custom_ssc,
    hc_scaled="it multiplies {vcov}'s variance by N / (N − K)",
    jackknife_scaled=(
        "it multiplies the jackknife's sum by CR1's correction, in place of (G − 1) / G"
    ),
    jackknife_centered_on_mean=(
        "it centers the jackknife on the replicates' mean, not on the estimate"
    ),
    correction_disabled="it was given use_correction=False",
    two_way_correction="it corrects each part of a two-way variance by its own cluster count",
    hac_correction="its small-sample correction is not fixest's, which is used here",
    lags_count_rows="it counts a unit's lags in rows, ignoring its missing periods",
    lags_count_empty_periods="its lags count the periods that have no rows",
)
"""The clauses of an "external_se_differs" note."""

TEMPLATES: frozendict[str, str | Callable[..., str]] = frozendict(
    external_slope_differs=_format_slope_difference,
    external_se_differs=_format_se_difference,
    external_df_differs=_format_df_difference,
    **_CONVENTION_TEMPLATES,
)
