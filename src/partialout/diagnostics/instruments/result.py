"""The strength of the instruments, with the auxiliary regressions of an instrumented fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import isnan

from partialout.diagnostics.base import CheckResult
from partialout.diagnostics.plot_helpers import build_confidence_set_marks
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation import iv_stages
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.instrument_strength import InstrumentStrength
from partialout.estimation.slope import InvertedTestSlope
from partialout.interpretation.instruments import (
    format_disagreement_warning,
    format_overidentification_test,
    format_weak_instrument_warning,
)
from partialout.interpretation.labels import format_display_name, format_slope_title
from partialout.interpretation.units import format_confidence_set
from partialout.rendering.charts import Chart, EstimateSeries, build_forest_panel
from partialout.rendering.documents import Element, Table
from partialout.rendering.numbers import format_number
from partialout.text_formatting import join_sentences


@dataclass(frozen=True, repr=False, eq=False)
class InstrumentsResult(CheckResult):
    """The first stage's strength, and the slopes of the auxiliary regressions."""

    _json_keys = ("sentence",)

    _title = "Is the instrument strong enough?"

    @property
    def _strength(self) -> InstrumentStrength:
        assert self._fit.instrument_strength is not None
        return self._fit.instrument_strength

    @property
    def _statistic_name(self) -> str:
        return "effective F" if self._strength.instrument_count > 1 else "F"

    def _compute_verdict(self) -> Verdict:
        strength, slope = self._strength, self._fit.adjusted_slope
        # Weak instruments make the overidentification test reject too often.
        if not slope.intervals or (format_disagreement_warning(self._fit) and not strength.is_weak):
            cause = "instruments_disagree"
        elif strength.is_weak:
            cause = "weak_instruments"
        elif strength.is_strong:
            cause = "strong_instruments"
        elif isnan(strength.first_stage_f):
            cause = "strength_not_testable"
        elif isinstance(slope, InvertedTestSlope):
            cause = "moderate_instruments"
        else:
            cause = "interval_assumes_strength"
        return build_verdict(cause, statistic=self._statistic_name, f=strength.first_stage_f)

    @property
    def sentence(self) -> str:
        """The first stage's F statistic, what it implies, and whether the instruments agree."""
        test_text = format_overidentification_test(self._fit)
        agreement_text = test_text and f"The instruments do not clearly disagree ({test_text})."
        return join_sentences(
            f"The first stage has {self._statistic_name} = "
            f"{format_number(self._strength.first_stage_f, 3)}. "
            f"{format_weak_instrument_warning(self._fit) or 'That is strong.'}",
            format_disagreement_warning(self._fit) or agreement_text,
        )

    @cached_property
    def _fit_by_stage_name(self) -> dict[str, FittedModel]:
        return {
            "First stage": iv_stages.fit_first_stage(self._fit),
            "Reduced form": iv_stages.fit_reduced_form(self._fit),
            "Least squares": iv_stages.fit_without_instruments(self._fit),
            "Instrumented": self._fit,
        }

    def _iter_details(self) -> Iterator[Element]:
        table_rows = [
            [
                stage_name,
                " on ".join(format_display_name(fit, term) for term in (fit.y_term, fit.x_term)),
                format_number(fit.slope),
                format_confidence_set(fit.adjusted_slope),
            ]
            for stage_name, fit in self._fit_by_stage_name.items()
        ]
        yield Table(["fit", "of", "slope", self._interval_name], table_rows, "llrr")

    def build_chart(self) -> Chart:
        """Return a forest plot of the least squares slope and the instrumented slope."""
        names = ["Least squares", "Instrumented"]
        slopes = [self._fit_by_stage_name[name].adjusted_slope for name in names]
        series = EstimateSeries([slope.slope for slope in slopes])
        panel = build_forest_panel(names, [series], format_slope_title(self._fit))
        marks = [build_confidence_set_marks(list(enumerate(slopes)), horizontal=True), *panel.marks]
        caption = f"Each slope with its {self._interval_name}, which weak instruments widen."
        return Chart([replace(panel, marks=marks)], title=self._title, caption=caption)
