"""The text on whether the instruments of a fit are strong, and whether they agree."""

from collections.abc import Iterable
from math import isnan

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.instrument_strength import STRONG_F_THRESHOLD
from partialout.estimation.slope import InvertedTestSlope, Slope
from partialout.interpretation.units import format_confidence_set
from partialout.rendering.numbers import format_p_value


def format_robust_test_names(slopes: Iterable[Slope | None]) -> str:
    """Return the weak-instrument tests that `slopes` use, joined by "or"; "" if there are none."""
    test_names = {slope.test_name for slope in slopes if isinstance(slope, InvertedTestSlope)}
    return " or ".join(sorted(test_names - {""}))


def format_overidentification_test(fit: FittedModel) -> str:
    """Return the test's name and p value, such as "Sargan’s p = 0.015"; "" if it is undefined."""
    strength = fit.instrument_strength
    if strength is None or isnan(strength.overidentification_p):
        return ""
    p_text = format_p_value(strength.overidentification_p, with_prefix=True)
    return f"{'Sargan' if strength.is_classical else 'Hansen'}’s {p_text}"


def format_disagreement_warning(fit: FittedModel) -> str:
    """Return the warning that the overidentification test of `fit` rejects, or else ""."""
    strength = fit.instrument_strength
    if strength is None or not strength.overidentification_p < 1 - fit.settings.level:
        return ""
    warning = (
        f"The instruments disagree on the slope ({format_overidentification_test(fit)}). Either "
        "one of them is invalid, or the effect differs between the rows that each moves."
    )
    return warning + " Weak instruments can also make this test reject." * strength.is_weak


def format_weak_instrument_warning(fit: FittedModel) -> str:
    """Return the warning on weak instruments, or "" if `fit` has strong instruments or none."""
    strength = fit.instrument_strength
    if strength is None or strength.is_strong:
        return ""
    opening_clause = "The instruments are" if strength.instrument_count > 1 else "The instrument is"
    opening_clause += (
        " weak" if strength.is_weak else f" not very strong (F is under {STRONG_F_THRESHOLD})"
    )
    if isinstance(slope := fit.adjusted_slope, InvertedTestSlope):
        return (
            f"{opening_clause}, so the interval and p come from the {slope.test_name} test, which "
            "holds even so."
        )
    warning = f"{opening_clause}, so this interval may mislead."
    if isinstance(slope := strength.apply_robust_test(slope), InvertedTestSlope):
        warning += (
            f" The {slope.test_name} test holds even so, and gives {format_confidence_set(slope)}."
        )
    return warning
