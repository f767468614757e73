"""The results of `Fit.flexible`: their values, sentences and tables."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isnan
from typing import Any, ClassVar

from partialout.diagnostics.base import CheckResult
from partialout.diagnostics.functional_form.basis_expansion import (
    AddedTerm,
    format_expanded_formula,
)
from partialout.diagnostics.functional_form.compute import (
    BasisExpansionFit,
    SlopeComparison,
    fit_basis_expansion,
)
from partialout.diagnostics.functional_form.cross_fitting import CrossFit, compute_cross_fit
from partialout.diagnostics.functional_form.formatting import ORIGINAL_FIT_LABEL, format_slope_value
from partialout.diagnostics.functional_form.plot import (
    build_added_terms_chart,
    build_learner_residual_chart,
)
from partialout.diagnostics.specifications.journal_table import (
    TableStyle,
    build_slope_frame,
)
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.exceptions import PartialOutError
from partialout.interpretation.labels import format_covariance_label, without_labels
from partialout.plotting.compute.scatter_data import compute_xy_scatter
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Code, Element, NoteBlock, Paragraph, Table
from partialout.rendering.numbers import format_p_value, format_percent
from partialout.text_formatting import format_count, format_list
from partialout.validation import validate_integer

_CONCLUSION_CHANGE_PHRASES = frozendict(
    lost_significance="it can no longer be told from zero",
    reversed_sign="it has the opposite sign",
    gained_significance="it can now be told from zero",
    halved="it is less than half as large",
    doubled="it is more than twice as large",
)


def run_functional_form(
    fit: FittedModel, learner: Any = None, folds: int | str = 5, seed: int = 0
) -> FunctionalFormResult:
    """Refit `fit` with a basis expansion of the controls, or with `learner`. See `Fit.flexible`.

    Raise PartialOutError if `folds` differs from its default and `learner` is None.
    """
    if learner is not None:
        cross_fit = compute_cross_fit(fit, learner, folds, validate_integer("seed", seed))
        comparison = SlopeComparison(
            fit.adjusted_slope,
            cross_fit.slope,
            cross_fit.slope_difference,
            cross_fit.is_reliable,
        )
        return CrossFittedResult(fit, comparison, cross_fit)
    if not isinstance(folds, int) or folds != 5:
        raise PartialOutError(
            "folds requires learner. Pass learner too, or omit folds.",
            code="missing_required_parameter",
        )
    expansion = fit_basis_expansion(fit)
    comparison = SlopeComparison(
        fit.adjusted_slope, expansion.full_model.slope, expansion.slope_difference
    )
    return BasisExpansionResult(fit, comparison, expansion)


@dataclass(frozen=True, repr=False, eq=False)
class FunctionalFormResult(CheckResult):
    """The result of `Fit.flexible`: the slope with flexible controls, compared with the fit's."""

    _json_keys: ClassVar[tuple[str, ...]] = (
        "sentence",
        "slope",
        "se",
        "ci",
        "p",
        "moved",
        "overturns",
        "formula",
        "advice",
    )

    _title = "Did the controls enter in the right form?"

    _comparison: SlopeComparison

    @property
    @abstractmethod
    def _named_slopes(self) -> list[tuple[str, Slope]]:
        """The (name, slope) rows of the table, from the fit's slope to the flexible slope."""

    @property
    def slope(self) -> float:
        """The slope with flexible controls."""
        return self._comparison.flexible.slope

    @property
    def se(self) -> float:
        """The standard error of `slope`, or NaN if it is undefined."""
        return self._comparison.flexible.se

    @property
    def ci(self) -> tuple[float, float]:
        """The confidence interval of `slope`, at the fit's level."""
        return self._comparison.flexible.ci

    @property
    def p(self) -> float:
        """The p value of the difference between the flexible slope and the fit's slope."""
        return self._comparison.difference.p

    @property
    def moved(self) -> bool:
        """Whether the change in slope is significant at the fit's level.

        The value is False for a learner that predicts no better than the fit.
        """
        return self._comparison.is_significant

    def _compute_verdict(self) -> Verdict:
        """Warn if `overturns` is true, or the slope has `moved` to outside the fit's interval."""
        comparison = self._comparison
        if self.overturns:
            cause = "form_overturns"
        elif self.moved and comparison.is_outside_interval:
            cause = "form_moves_slope"
        elif self._untestable_cause:
            cause = self._untestable_cause
        elif comparison.difference.slope == 0:
            cause = "form_changes_nothing"
        elif isnan(self.p):
            cause = "form_not_testable"
        elif comparison.original.is_significant != comparison.flexible.is_significant:
            cause = "borderline_under_form"
        elif not self.moved:
            cause = "form_irrelevant"
        else:
            cause = "form_not_testable" if isnan(comparison.original.se) else "form_moves_little"
        return build_verdict(cause, slope=self._fit.slope, flexible_slope=self.slope, p=self.p)

    @property
    @abstractmethod
    def _untestable_cause(self) -> str | None:
        """The verdict's cause if the comparison cannot show that the fit's form is adequate."""

    @property
    def overturns(self) -> bool:
        """Whether the slope has `moved` by more than the fit's SE, and the conclusion has changed.

        The conclusion changes if the slope gains or loses significance, or if a significant slope
        has the opposite sign, less than half or more than twice the original magnitude.
        """
        return self._comparison.is_overturned

    @property
    def formula(self) -> str | None:
        """The formula that reproduces `slope`, or None for a learner."""
        return None

    @property
    def advice(self) -> str | None:
        """The fit's formula plus the terms that change the slope.

        The value is None for a learner, or if the slope has not `moved`.
        """
        return None

    @property
    def table(self) -> Any:
        """A frame of `name`, `slope`, `se`, `low`, `high`, `n` and `p`, with a row per model."""
        unlabeled_result = replace(self, _fit=without_labels(self._fit))
        names, slopes = zip(*unlabeled_result._named_slopes, strict=True)
        return build_slope_frame(
            self._fit, names, slopes, [self._fit.sample.observation_count] * len(names)
        )

    def _format_value(self, value: float) -> str:
        return format_slope_value(self._comparison, value)

    def _describe_slope_change(self, method_phrase: str) -> str:
        """Return a clause such as "With {method_phrase}, the slope goes from 1 to 2 (SE 0.3)"."""
        original_text = self._format_value(self._fit.slope)
        flexible_text = self._format_value(self.slope)
        change_text = (
            f"stays at {flexible_text}"
            if original_text == flexible_text
            else f"goes from {original_text} to {flexible_text}"
        )
        se_text = "" if isnan(self.se) else f" (SE {self._format_value(self.se)})"
        return f"With {method_phrase}, the slope {change_text}{se_text}"

    def _describe_significance(self) -> str:
        """Return the text that follows `_describe_slope_change`: whether the change is significant.

        The text starts with punctuation, and is only "." if the slope did not change.
        """
        if self._comparison.difference.slope == 0:
            return "."
        if isnan(self.p):
            return ". That move has no standard error, so it cannot be told from chance."
        p_text = format_p_value(self.p, with_prefix=True)
        if not self.moved:
            return f", a move that chance could explain ({p_text})."
        if not self.worry:
            interval_clause = (
                "" if isnan(self._fit.adjusted_slope.se) else ", but within the fit's own interval"
            )
            return f". That is more than chance ({p_text}){interval_clause}."
        significance_clause = f", which is more than chance ({p_text})"
        if self.overturns and (conclusion_change := self._comparison.conclusion_change):
            return (
                f"{significance_clause}. This overturns the answer: "
                f"{_CONCLUSION_CHANGE_PHRASES[conclusion_change]}."
            )
        return f"{significance_clause} and outside the fit's own interval."

    def _iter_details(self) -> Iterator[Element]:
        """Yield a paragraph with the flexible slope and its interval, in display units.

        Yield nothing if `worry` is false or the flexible slope has no standard error.
        """
        if self.worry and not isnan(self.se):
            interval_text = (
                f"{self._interval_name}: "
                f"{self._unit_formatter.format_confidence_set(self._comparison.flexible)}"
            )
            yield Paragraph(
                f"Adjusted flexibly, {self._unit_formatter.format_finding(self.slope)} "
                f"({interval_text})."
            )

    def _build_slope_table(self, note: str) -> Table:
        return TableStyle().build_slope_table(
            "Controls", self._named_slopes, self._interval_name, note=note
        )


@dataclass(frozen=True, repr=False, eq=False)
class BasisExpansionResult(FunctionalFormResult):
    """The result of `flexible()`, which adds splines, categories and products of the controls."""

    _json_keys = (*FunctionalFormResult._json_keys, "added")

    _expansion: BasisExpansionFit

    @property
    def _untestable_cause(self) -> str | None:
        if self._expansion.terms_determining_x:
            return "form_determines_x"
        is_unexpanded = self._expansion.unexpanded_control_count and not self.added
        return "form_not_testable" if is_unexpanded else None

    @property
    def added(self) -> int:
        """The number of added columns, which is 0 if no control could be expanded."""
        return sum(term.column_count for term in self._expansion.full_model.added_terms)

    @property
    def formula(self) -> str | None:
        return format_expanded_formula(self._fit, self._expansion.full_model.added_terms)

    @property
    def advice(self) -> str | None:
        return (
            format_expanded_formula(self._fit, self._expansion.recommended_model.added_terms)
            if self.moved
            else None
        )

    @property
    def _named_slopes(self) -> list[tuple[str, Slope]]:
        expansion, named_slopes = self._expansion, [(ORIGINAL_FIT_LABEL, self._fit.adjusted_slope)]
        term_count = len(expansion.full_model.added_terms)
        if term_count > 1:
            named_slopes += [
                (f"With {self._format_term_name(model.added_terms[0])}", model.slope)
                for model in expansion.single_term_models
            ]
        if not term_count:
            return named_slopes
        if (
            expansion.slope_difference.is_significant
            and 1 < len(expansion.recommended_model.added_terms) < term_count
        ):
            named_slopes.append(("As advised", expansion.recommended_model.slope))
        full_model_name = (
            f"all {term_count:,} added terms"
            if term_count > 1
            else self._format_term_name(expansion.full_model.added_terms[0])
        )
        return [*named_slopes, (f"With {full_model_name}", expansion.full_model.slope)]

    def _format_term_name(self, term: AddedTerm) -> str:
        """Return the display name of `term`, such as "a curve in age" or "age × educ"."""
        control_names = [self._format_name(control.node) for control in term.controls]
        template_by_kind = {
            "curve": "a curve in {}",
            "categories": "{} as categories",
            "product": "{} × {}",
        }
        return template_by_kind[term.kind].format(*control_names)

    @property
    def sentence(self) -> str:
        if not (excluded_terms := self._expansion.terms_determining_x):
            return self._describe_expansion()
        caveat = (
            f"Adding {format_list(excluded_terms)} would explain {self._fit.x_term.label} "
            "entirely, so the slope exists only if the model is right to leave that out. The data "
            "cannot check it."
        )
        return f"{self._describe_expansion()} {caveat}" if self.added else caveat

    def _describe_expansion(self) -> str:
        """Return the sentences on the change in slope and on the added terms that cause it.

        If no term was added, return a sentence that gives the reason.
        """
        added_terms = self._expansion.full_model.added_terms
        if not added_terms:
            if self._expansion.unexpanded_control_count:
                return "There are too few rows to check the controls' form."
            return "The model has no numeric control that could enter in another form."
        if len(added_terms) == 1:
            return (
                self._describe_slope_change(self._format_term_name(added_terms[0]))
                + self._describe_significance()
            )
        term_kinds = {term.kind for term in added_terms}
        plural_names = (("curve", "curves"), ("categories", "categories"), ("product", "products"))
        method_phrase = format_list(
            plural_name for kind, plural_name in plural_names if kind in term_kinds
        )
        text = (
            self._describe_slope_change(f"{method_phrase} of the controls")
            + self._describe_significance()
        )
        if not self.moved:
            return text
        if len(recommended_terms := self._expansion.recommended_model.added_terms) == len(
            added_terms
        ):
            return f"{text} No one term explains the move."
        return (
            f"{text} Most of the move comes from adding "
            f"{format_list(map(self._format_term_name, recommended_terms))}."
        )

    def _iter_details(self) -> Iterator[Element]:
        yield from super()._iter_details()
        expansion = self._expansion
        if self.advice:
            slope_text = self._format_value(expansion.recommended_model.slope.slope)
            introduction = (
                f"This model gives {slope_text}, with the fit's other options unchanged: "
            )
            yield Paragraph(introduction, Code(self.advice))
        if not self.added:
            return
        table_note = "Each term is added to the fit alone. " * (
            len(expansion.full_model.added_terms) > 1
        )
        if len(expansion.full_model.added_terms) > len(expansion.single_term_models):
            table_note = (
                f"The {len(expansion.single_term_models)} terms that move it most are each added "
                "alone. "
            )
        yield self._build_slope_table(
            f"{table_note}Standard errors are "
            f"{format_covariance_label(self._fit, expansion.covariance_estimator)}."
        )
        if expansion.unexpanded_control_count:
            yield NoteBlock(
                f"{format_count(expansion.unexpanded_control_count, 'control')} stayed straight, "
                "for lack of room."
            )

    def build_chart(self) -> Chart:
        """Return a coefficient plot of the fit, the single-term models and the full model."""
        return build_added_terms_chart(self._fit, self._named_slopes)


@dataclass(frozen=True, repr=False, eq=False)
class CrossFittedResult(FunctionalFormResult):
    """The result of `flexible(learner)`, which removes the controls by out-of-fold prediction."""

    _json_keys = (*FunctionalFormResult._json_keys, "x_r2", "y_r2")

    _cross_fit: CrossFit

    @property
    def _untestable_cause(self) -> str | None:
        is_unreliable = self._comparison.difference.is_significant and not self.moved
        return "learner_unreliable" if is_unreliable else None

    @property
    def x_r2(self) -> float:
        """The share of x's variance that the learner predicts out of fold."""
        return self._cross_fit.x_r2.learner_r2

    @property
    def y_r2(self) -> float:
        """The share of y's variance that the learner predicts out of fold."""
        return self._cross_fit.y_r2.learner_r2

    @property
    def _named_slopes(self) -> list[tuple[str, Slope]]:
        return [
            (ORIGINAL_FIT_LABEL, self._fit.adjusted_slope),
            (self._cross_fit.learner_name, self._cross_fit.slope),
        ]

    @property
    def _poorly_predicted_names(self) -> list[str]:
        """The display names of those of x and y that the learner predicts no better than the fit.

        x is predicted from the controls, and y from both x and the controls.
        """
        named_r2s = zip(
            (self._x_name, self._y_name),
            (self._cross_fit.x_r2, self._cross_fit.full_model_r2),
            strict=True,
        )
        return [name for name, r2 in named_r2s if r2.is_learner_no_better]

    @property
    def sentence(self) -> str:
        cross_fit = self._cross_fit
        x_name, y_name = self._x_name, self._y_name
        text = self._describe_slope_change(f"the controls removed by {cross_fit.learner_name}")
        if self._comparison.difference.is_significant and self._poorly_predicted_names:
            text += (
                f". But the learner's model predicts {format_list(self._poorly_predicted_names)} "
                "no better than the fit does, so the move may be the learner's error."
            )
        else:
            text += self._describe_significance()
        return (
            f"{text} Out of fold it predicts {_format_r2(cross_fit.x_r2.learner_r2)} of the "
            f"variance of {x_name} and {_format_r2(cross_fit.y_r2.learner_r2)} of that of "
            f"{y_name}."
        )

    def _iter_details(self) -> Iterator[Element]:
        yield from super()._iter_details()
        cross_fit = self._cross_fit
        x_name, y_name = self._x_name, self._y_name
        folds_text = format_count(cross_fit.fold_count, "fold")
        yield self._build_slope_table(
            f"The learner's error is "
            f"{format_covariance_label(self._fit, cross_fit.covariance_estimator)}, "
            f"from {folds_text}."
        )
        named_r2s = zip(
            (x_name, y_name, f"{y_name}, from {x_name} too"),
            (cross_fit.x_r2, cross_fit.y_r2, cross_fit.full_model_r2),
            strict=True,
        )
        r2_rows = [
            [name, f"{r2.learner_r2:z.3f}", f"{r2.linear_r2:z.3f}"] for name, r2 in named_r2s
        ]
        yield Table(["R² on new rows", "Learner", ORIGINAL_FIT_LABEL], r2_rows)

    def build_chart(self) -> Chart:
        """Return a plot of y's out-of-fold residuals against x's."""
        scatter = compute_xy_scatter(self._fit.sample, self._cross_fit.compute_residuals)
        return build_learner_residual_chart(
            self._fit, self._comparison, self._cross_fit.learner_name, scatter
        )


def _format_r2(r2: float) -> str:
    """Format `r2` as a percentage, or as "none" if it is not positive."""
    return format_percent(r2) if r2 > 0 else "none"
