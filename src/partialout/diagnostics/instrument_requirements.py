"""Checks that a member of `Fit` is used only with instruments, or only without them."""

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.instrument_strength import InstrumentStrength
from partialout.exceptions import PartialOutError


class NotInstrumentedError(PartialOutError, AttributeError):
    """The error for an instrument-only member of a fit without instruments.

    The class is also an AttributeError, so that `hasattr` and a debugger can inspect any fit.
    """


def require_instruments(member_name: str, fit: FittedModel) -> InstrumentStrength:
    """Return the instrument strength of `fit`.

    Raises:
        NotInstrumentedError: If `fit` has no instruments. The message names `member_name`.
    """
    if fit.instrument_strength is None:
        raise NotInstrumentedError(
            f"{member_name} requires instruments, and this fit has no instruments. Specify them "
            "with instruments=, or in the formula: y ~ controls | x ~ instrument.",
            code="instruments_required",
        )
    return fit.instrument_strength


def reject_instruments(method_name: str, fit: FittedModel) -> None:
    """Raise `PartialOutError` if `fit` has instruments.

    The message names `method_name`, the method of `Fit` that supports only least squares fits.
    """
    if fit.instruments:
        raise PartialOutError(
            f"{method_name}() requires a least squares fit, and this slope is instrumented. "
            "Call it on fit.reduced_form or fit.first_stage, whose ratio is the slope: "
            f"fit.reduced_form.{method_name}(). The fit without instruments is "
            "fit.least_squares.",
            code="unsupported_with_instruments",
        )
