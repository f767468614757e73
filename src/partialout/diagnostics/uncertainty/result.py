"""The result of `Fit.uncertainty`: the slope's interval under each covariance estimator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import isinf, isnan, nan
from typing import Any

import numpy as np

from partialout.diagnostics.base import CheckResult
from partialout.diagnostics.plot_helpers import extract_slope_columns
from partialout.diagnostics.uncertainty.compute import (
    RANDOMIZATION,
    WILD_BOOTSTRAP,
    InferenceVariant,
    compute_inference_variants,
    compute_width_ratio,
    select_computed_variants,
    select_testable_variants,
)
from partialout.diagnostics.uncertainty.formatting import (
    format_cluster_names,
    format_method_name,
    format_randomization_note,
    format_variant_name,
)
from partialout.diagnostics.uncertainty.plot import build_uncertainty_chart
from partialout.diagnostics.uncertainty.randomization import (
    RandomizationTest,
    supports_randomization,
)
from partialout.diagnostics.uncertainty.wild_bootstrap import MAX_BOOTSTRAP_DRAWS
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import InvertedTestSlope
from partialout.interpretation.instruments import format_robust_test_names
from partialout.interpretation.labels import format_grouping_name
from partialout.interpretation.notes.covariance import UNDEFINED_SE_TEXT
from partialout.interpretation.units import format_confidence_set
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Element, NoteBlock, Table, TableSection
from partialout.rendering.numbers import format_number, format_p_value
from partialout.text_formatting import format_list
from partialout.validation import validate_integer

_WARNING_P_RATIO = 5


def run_uncertainty(fit: FittedModel, draws: int = 9999, seed: int = 0) -> UncertaintyResult:
    """Compute the slope's interval under each inference method that applies to `fit`.

    `draws` and `seed` configure the resampling. Raise `PartialOutError` if either is invalid.
    """
    draws = validate_integer("draws", draws, 99, MAX_BOOTSTRAP_DRAWS)
    seed = validate_integer("seed", seed)
    return UncertaintyResult(fit, compute_inference_variants(fit, draws, seed))


@dataclass(frozen=True, repr=False, eq=False)
class UncertaintyResult(CheckResult):
    """The result of `Fit.uncertainty`: the slope's interval under each inference method.

    The point estimate is the same for all methods; only the assumptions about the errors differ.
    """

    _json_keys = ("sentence", "notes", "randomization_p")

    _title = "How sure is it?"

    _variants: Sequence[InferenceVariant]

    @property
    def table(self) -> Any:
        """A data frame with one row for each inference method and clustering that was computed.

        The columns are `method`, `cluster`, `se`, `df`, `p`, and the interval `low` to `high`. The
        methods "wild" and "randomization" have no `se`.
        """
        variants, slopes = zip(*select_computed_variants(self._variants), strict=True)
        columns = {
            "method": [variant.method for variant in variants],
            "cluster": [" + ".join(variant.cluster_columns) or None for variant in variants],
        }
        return self._fit.sample.make_frame(
            columns | extract_slope_columns(slopes, "se", "df", "p", "low", "high")
        )

    @property
    def _randomization_test(self) -> RandomizationTest | None:
        return self._variants[-1].randomization_test

    @property
    def randomization_p(self) -> float:
        """The p value of the randomization test of a two-level x, or NaN if there is none."""
        return self._randomization_test.slope.p if self._randomization_test else nan

    def _compute_verdict(self) -> Verdict:
        """Compare the fit's significance with that under each other method.

        Near the threshold, similar p values fall on both sides of it. That is inconclusive, and a
        warning needs p values that differ by the factor `_WARNING_P_RATIO`.
        """
        reported_slope = self._fit.adjusted_slope
        if (isnan(reported_slope.p) and reported_slope.se != 0) or not reported_slope.intervals:
            if isnan(self.randomization_p):
                return build_verdict("no_interval")
            return build_verdict("only_randomization", p=self.randomization_p)
        low, high = reported_slope.ci
        if low < 0 < high and (reported_slope.is_significant or isinf(high - low)):
            confidence_set = self._unit_formatter.format_confidence_set(reported_slope)
            return build_verdict("sign_not_fixed", confidence_set=confidence_set)
        if reported_slope.se == 0:
            return build_verdict("exact_fit")
        strength = self._fit.instrument_strength
        if strength and strength.is_weak and not isinstance(reported_slope, InvertedTestSlope):
            return build_verdict("interval_assumes_strength")
        # A survey's design is a fact, so the variant that ignores it casts no doubt on the slope.
        if self._fit.covariance_estimator.needs_strata:
            return build_verdict("design_based_interval")
        testable_variants = select_testable_variants(self._variants)
        if len(testable_variants) < 2:
            return build_verdict("single_assumption")
        dissenting_variants = [
            (variant, slope)
            for variant, slope in testable_variants
            if slope.is_significant != reported_slope.is_significant
        ]
        if not dissenting_variants:
            count = len(testable_variants)
            significant_count = count * reported_slope.is_significant
            return build_verdict(
                "assumptions_agree", significant_count=significant_count, count=count
            )
        credible_variants = [
            (variant, slope)
            for variant, slope in dissenting_variants
            if reported_slope.is_significant or not self._ignores_dependence(variant)
        ]
        variant, slope = max(
            credible_variants or dissenting_variants,
            key=lambda pair: abs(pair[1].p - reported_slope.p),
        )
        if not credible_variants:
            cause = "significant_if_independent"
        elif max(slope.p, reported_slope.p) > _WARNING_P_RATIO * min(slope.p, reported_slope.p):
            cause = "assumption_decides_significance"
        else:
            cause = "borderline_under_assumption"
        method = format_variant_name(self._fit, variant)
        return build_verdict(cause, p=reported_slope.p, method=method, other_p=slope.p)

    def _ignores_dependence(self, variant: InferenceVariant) -> bool:
        """Return whether `variant` assumes independence where the fit allows for dependence."""
        reported_variant = next(other for other in self._variants if other.is_reported)
        if self._fit.covariance_estimator.needs_time:
            return not variant.needs_time
        return not set(reported_variant.cluster_columns) <= set(variant.cluster_columns)

    @property
    def sentence(self) -> str:
        """A statement of whether the slope's significance depends on the error assumption."""
        testable_variants, alpha_text = select_testable_variants(self._variants), self._alpha_text
        if not testable_variants:
            return "The slope has no interval under any assumption."
        if self._fit.covariance_estimator.needs_strata and not self._fit.undefined_se_reason:
            return self._format_design_effect()
        significant_variants, insignificant_variants = (
            [
                variant
                for variant, slope in testable_variants
                if slope.is_significant == is_significant
            ]
            for is_significant in (True, False)
        )
        if significant_variants and insignificant_variants:
            minority_variants, verb = (
                (insignificant_variants, "is not")
                if len(insignificant_variants) <= len(significant_variants)
                else (significant_variants, "is")
            )
            minority_names = [
                format_variant_name(self._fit, variant) for variant in minority_variants
            ]
            text = (
                "The conclusion depends on the assumption: the slope differs from zero at "
                f"{alpha_text} under {len(significant_variants)} of {len(testable_variants)}. It "
                f"{verb} significant under {format_list(minority_names, 4)}."
            )
        else:
            text = (
                "The conclusion does not depend on the assumption: the slope differs from zero at "
                f"{alpha_text} under {'each' if significant_variants else 'none'} of the "
                f"{len(testable_variants)} shown."
            )
            if isnan(self._fit.adjusted_slope.p):
                text = (
                    f"The slope differs from zero at {alpha_text} under "
                    f"{len(significant_variants)} of {len(testable_variants)}."
                )
        if self._fit.undefined_se_reason:
            if self._randomization_test and self._variants[-1].cluster_columns:
                # The other methods ignore the one cluster's own errors, so their count misleads.
                p_text = format_p_value(self.randomization_p, with_prefix=True)
                test_name = format_variant_name(self._fit, self._variants[-1])
                text = f"The {test_name}, which needs no standard error, gives {p_text}."
            return (
                "The fit itself gives no interval: "
                f"{UNDEFINED_SE_TEXT[self._fit.undefined_se_reason]}. {text}"
            )
        if (
            width_ratio := compute_width_ratio([slope for _, slope in testable_variants])
        ) is not None:
            width_text = (
                f"{format_number(width_ratio, 2)} times as wide as"
                if width_ratio > 1.05
                else "about as wide as"
            )
            text += f" The widest interval is {width_text} the narrowest."
        return text

    def _format_design_effect(self) -> str:
        """Return a survey's conclusion, and its variance as a multiple of HC1's."""
        (_, independent_slope), (_, slope) = select_computed_variants(self._variants)
        verb = "differs" if slope.is_significant else "does not differ"
        text = f"Under the survey design, the slope {verb} from zero at {self._alpha_text}."
        if not independent_slope.se > 0:
            return text
        variance_ratio = format_number((slope.se / independent_slope.se) ** 2, 2)
        return (
            f"{text} Its variance is {variance_ratio} times that for independent rows with the "
            "same weights."
        )

    def _format_section_heading(self, variant: InferenceVariant) -> str:
        """Return the table heading for `variant`: its clustering, or its error assumption."""
        if variant.method == RANDOMIZATION:
            return f"Assigned at random by {format_cluster_names(self._fit, variant) or 'row'}"
        if variant.cluster_columns:
            return f"Clustered by {format_cluster_names(self._fit, variant)}"
        return variant.error_assumption

    def _iter_details(self) -> Iterator[Element]:
        """Yield the table of intervals, with a section for each error assumption, and the notes."""
        table_rows: list[Any] = []
        for heading, section_variants in groupby(
            select_computed_variants(self._variants),
            lambda pair: self._format_section_heading(pair[0]),
        ):
            table_rows.append(TableSection(heading))
            table_rows += [
                [
                    format_method_name(variant) + " (reported)" * variant.is_reported,
                    format_number(slope.se),
                    format_number(slope.df, 3) if slope.df % 1 else f"{slope.df:,.0f}",
                    format_confidence_set(slope),
                    format_p_value(slope.p),
                ]
                for variant, slope in section_variants
            ]
        yield Table(["", "std. error", "df", self._interval_name, "p"], table_rows)
        yield from map(NoteBlock, self.notes)

    @property
    def notes(self) -> list[str]:
        """Explanations of the intervals that are missing, unbounded or not Wald intervals."""
        named_variants = [
            (format_variant_name(self._fit, variant), variant) for variant in self._variants
        ]
        notes = [
            f"There is no interval under {format_list(affected_names)}: {reason_text}."
            for reason_code, reason_text in UNDEFINED_SE_TEXT.items()
            if (
                affected_names := [
                    name
                    for name, variant in named_variants
                    if variant.undefined_se_reason == reason_code
                ]
            )
        ]
        if skipped_names := [name for name, variant in named_variants if variant.slope is None]:
            notes.append(f"Left out for the size of the data: {format_list(skipped_names)}.")
        bootstrap_slopes = [
            slope
            for variant, slope in select_computed_variants(self._variants)
            if variant.method == WILD_BOOTSTRAP
        ]
        if any(slope.ci[0] == -np.inf for slope in bootstrap_slopes):
            notes.append("With so few clusters the wild bootstrap can rule out no slope at all.")
        if self._randomization_test:
            notes.append(format_randomization_note(self._fit, self._randomization_test))
        elif (
            self._variants[-1].method != RANDOMIZATION
            and (cluster_columns := self._fit.projection_cache.sample.spec.cluster_columns)
            and supports_randomization(self._fit)
        ):
            notes.append(
                f"There is no randomization test: {self._x_name} cannot be reassigned among whole "
                f"values of {format_grouping_name(self._fit, cluster_columns[0])}."
                + " If it changes over time, set time."
                * (self._fit.sample.time_column is None)
            )
        if test_names := format_robust_test_names(variant.slope for variant in self._variants):
            notes.append(
                f"Unless the instruments are strong, p and the set come from the {test_names} test."
            )
        return notes

    def build_chart(self) -> Chart:
        """Return a forest plot of the intervals, with the fit's own interval highlighted."""
        return build_uncertainty_chart(
            self._fit, select_computed_variants(self._variants), self._title
        )
