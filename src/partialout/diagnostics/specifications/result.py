"""The result of `Fit.specifications` and `compare`: its values, sentence and tables."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import isinf
from typing import Any

import numpy as np

from partialout.diagnostics.base import CheckResult
from partialout.diagnostics.specifications.compute import (
    Specification,
    SpecificationSet,
    estimate_specifications,
    find_row_mismatch,
    list_term_labels,
)
from partialout.diagnostics.specifications.formatting import (
    format_covariance_note,
    format_estimand,
    format_interval_name,
    label_varying_covariates,
)
from partialout.diagnostics.specifications.journal_table import (
    TableStyle,
    build_journal_table,
    build_slope_frame,
)
from partialout.diagnostics.specifications.plot import (
    build_coefficient_chart,
    build_specification_curve,
)
from partialout.diagnostics.specifications.subsets import (
    SelectionMethod,
    find_optional_covariates,
    resolve_named_subsets,
    select_subsets,
)
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope, is_x_categorical
from partialout.interpretation.estimator_labels import list_vcov_names
from partialout.interpretation.labels import format_display_name
from partialout.interpretation.notes import format_warnings
from partialout.interpretation.subset import add_subset_to_sentence, format_subset
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Element, NoteBlock, Table
from partialout.rendering.numbers import format_number
from partialout.text_formatting import format_count, format_list, join_sentences
from partialout.validation import make_parameter_error, validate_integer

DEFAULT_MAX_SUBSETS = 4096
"""The number of subsets above which `which="all"` draws a random sample."""

_MAX_REQUESTED_SUBSETS = 65_536
_MAX_TABLE_COLUMNS = 12  # Models in a journal's table.
_MAX_LISTED_MODELS = 40  # Models that are listed and drawn by name.

type SubsetSelection = str | Mapping[Any, str | Iterable[str]]


def run_specifications(
    fit: FittedModel,
    which: SubsetSelection = "nested",
    *,
    most: int = DEFAULT_MAX_SUBSETS,
    seed: int = 0,
    stars: bool = False,
    labels: Mapping[str, str] | None = None,
    digits: int | None = None,
) -> SpecificationsResult:
    """Estimate the slope with subsets of the covariates, on the same rows and with the same vcov.

    `which`, `most` and `seed` select the subsets, and `stars`, `labels` and `digits` format the
    table. See `Fit.specifications`.
    """
    style = TableStyle(stars, labels, digits)
    covariates = find_optional_covariates(fit)
    notes = []
    base_name = "Base" if fit.base_covariates else "No controls"
    # A name in the result's `table` must be valid input, so it is the term's formula text unless
    # `labels` replaces it.
    name_by_label = {
        covariate.label: style.labels.get(covariate.label, covariate.label)
        for covariate in covariates
    }
    method: SelectionMethod
    if isinstance(which, Mapping) and which:
        method = "named"
        model_names = list(map(str, which))
        subsets = resolve_named_subsets(fit, which)
    elif isinstance(which, str) and which == "nested":
        method = "nested"
        model_names = [
            base_name,
            *(f"+ {name_by_label[covariate.label]}" for covariate in covariates),
        ]
        subsets = [covariates[:covariate_count] for covariate_count in range(len(covariates) + 1)]
    elif isinstance(which, str) and which == "all":
        max_count = validate_integer("most", most, 2, _MAX_REQUESTED_SUBSETS)
        subsets, method = select_subsets(covariates, max_count, validate_integer("seed", seed))
        model_names = [
            " + ".join(name_by_label[covariate.label] for covariate in subset) or base_name
            for subset in subsets
        ]
        if method == "sampled":
            notes.append(
                f"The {len(covariates)} covariates have "
                f"{format_number(2.0 ** min(len(covariates), 1023))} subsets. These are a random "
                f"sample of {len(subsets):,} (seed {seed}), with the smallest and the largest."
            )
    else:
        raise make_parameter_error(
            "which",
            '"nested", "all" or a non-empty mapping from names to sets of controls',
            which,
            'For example: {"basic": ["age"], "full": ["age", "region"]}.',
        )
    specification_set = estimate_specifications(fit, model_names, subsets, method)
    if method != "named":  # The rows of plots and printed tables take display names.
        display_names = {
            covariate: style.labels.get(covariate.label) or format_display_name(fit, covariate)
            for covariate in covariates
        }
        models = [
            replace(
                model,
                name=f"+ {display_names[subset[-1]]}"
                if method == "nested"
                else " + ".join(map(display_names.__getitem__, subset)),
            )
            if subset
            else model
            for model, subset in zip(specification_set.models, subsets, strict=True)
        ]
        specification_set = replace(specification_set, models=models)
    notes += [*_iter_submodel_notes(fit, style), *format_warnings(fit)]
    return SpecificationsResult(fit, specification_set, style, model_names, notes)


def _iter_submodel_notes(fit: FittedModel, style: TableStyle) -> Iterator[str]:
    """Yield the caveats that apply to all submodels of `fit`."""
    if fit.base_covariates:
        base_terms_text = format_list(
            (style.format_label(fit, name) for name, _ in list_term_labels(fit.base_covariates)), 12
        )
        yield f"Every specification holds the base: {base_terms_text}."
    if not find_slope_scope(fit).is_overall_slope:
        yield (
            f"Where a control is made from {format_display_name(fit, fit.x_term)}, the slope "
            "is not the overall one, so it does not compare with the others."
        )
    if fit.sample.sample_counts.drop_counts.total():
        yield (
            f"All use the full model's {format_count(fit.sample.observation_count, 'row')}, so "
            "that only the controls differ. Fitted alone, a smaller model might use more."
        )


def run_fit_comparison(
    fits: Mapping[Any, FittedModel],
    *,
    stars: bool = False,
    labels: Mapping[str, str] | None = None,
    digits: int | None = None,
) -> SpecificationsResult:
    """Compare the slopes of `fits`, each with its own rows and vcov.

    `stars`, `labels` and `digits` format the table. Raise PartialOutError if `fits` is empty. See
    `partialout.compare`.
    """
    if not fits:
        raise make_parameter_error(
            "fits", "a non-empty mapping from names to fits", fits, 'For example: {"basic": fit}.'
        )
    models = [
        Specification(str(name), fit.adjusted_slope, fit.covariates, fit)
        for name, fit in fits.items()
    ]
    notes = [f"{model.name}: {text}" for model in models for text in format_warnings(model.fit)]
    style = TableStyle(stars, labels, digits)
    specification_set = SpecificationSet(models, "compared")
    row_warning = _describe_row_differences(specification_set)
    return SpecificationsResult(
        models[0].fit, specification_set, style, list(map(str, fits)), notes, row_warning
    )


def _describe_row_differences(specification_set: SpecificationSet) -> str:
    """Return a sentence on how the models' rows differ, or "" if they do not."""
    min_rows, max_rows = specification_set.row_count_range
    consequence = "so a difference in slope may come from the rows and not from the model."
    if min_rows < max_rows:
        return f"The fits use different rows (from {min_rows:,} to {max_rows:,}), {consequence}"
    if mismatch := find_row_mismatch(specification_set.models):
        return (
            f"The fits use different rows: {mismatch.first_name!r} and {mismatch.second_name!r} "
            f"have as many, but not the same values of {mismatch.column}, {consequence}"
        )
    return ""


@dataclass(frozen=True, repr=False, eq=False)
class SpecificationsResult(CheckResult):
    """The result of `Fit.specifications` or `compare`: one slope under several models."""

    _json_keys = ("sentence", "notes", "same_rows")

    _specifications: SpecificationSet
    _style: TableStyle
    _table_names: list[str]
    """The models' names in `table`, which keep the data's names."""
    notes: list[str]
    """The messages on how to read the comparison."""
    _row_warning: str = ""

    @property
    def table(self) -> Any:
        """A frame with a row for each model.

        The columns are `name`, `slope`, `se`, the interval `low` to `high`, `n`, `p` and `vcov`.
        """
        models = self._specifications.models
        row_counts = [model.fit.sample.observation_count for model in models]
        slopes = self._specifications.estimates
        return build_slope_frame(
            self._fit, self._table_names, slopes, row_counts, vcov=list_vcov_names(slopes)
        )

    @property
    def same_rows(self) -> bool:
        """Whether every specification uses the same rows."""
        return not self._row_warning

    def _compute_verdict(self) -> Verdict:
        """Compare each model's conclusion with that of the full model, or of the first fit.

        Omitting a confounder is expected to make a null slope significant, and omitting a predictor
        of y to lose precision. Neither is a warning, unless the user chose the models.
        """
        specifications, reference = self._specifications, self._fit.adjusted_slope
        slopes, signs = specifications.slopes, specifications.significant_signs
        if not specifications.is_comparable or len(slopes) - specifications.undefined_p_count < 2:
            return build_verdict("specifications_not_comparable")
        is_differing = specifications.disagreement_mask
        low, high = reference.ci
        is_contradicting = is_differing & (
            specifications.is_user_named
            | reference.is_significant & ((slopes < low) | (slopes > high))
        )
        has_significant_reversal = reference.is_significant and signs.min() < 0 < signs.max()
        if has_significant_reversal or (isinf(high - low) and slopes.min() < 0 < slopes.max()):
            cause = "specifications_reverse"
        elif is_contradicting.mean() > 0.5:
            cause = "specifications_contradict"
        elif is_differing.any():
            cause = "specifications_differ"
        else:
            cause = "specifications_unbounded" if isinf(high - low) else "specifications_agree"
        return build_verdict(
            cause,
            low=float(slopes.min()),
            high=float(slopes.max()),
            count=len(slopes),
            differing_count=int(is_differing.sum()),
            significant_count=int(np.count_nonzero(signs)),
        )

    @property
    def sentence(self) -> str:
        """A summary of the slopes' range, signs and significance, and the dominant covariates."""
        return join_sentences(
            add_subset_to_sentence(self._subset, self._describe_slope_range()),
            self._describe_significance(),
            self._describe_dominant_covariates(),
            self._row_warning,
        )

    @property
    def _title(self) -> str:
        is_comparison = self._specifications.selection_method == "compared"
        return "Do the fits agree?" if is_comparison else "Which controls matter?"

    @property
    def _subset(self) -> str:
        """The filter that all the fits share, or "". Differing filters are named by model."""
        fits = self._specifications.fits
        filter_label, *other_labels = set(map(self._style.format_filter, fits))
        if other_labels or not filter_label:
            return ""
        return (
            filter_label if filter_label in self._style.labels.values() else format_subset(fits[0])
        )

    @property
    def _interval_name(self) -> str:
        return format_interval_name(self._specifications)

    @property
    def _is_curve(self) -> bool:
        """Whether there are too many models to name, so that they are drawn as a curve."""
        is_enumeration = self._specifications.selection_method in ("all", "sampled")
        return self._specifications.is_comparable and len(self._specifications.models) > (
            _MAX_TABLE_COLUMNS if is_enumeration else _MAX_LISTED_MODELS
        )

    @cached_property
    def _inclusions(self) -> dict[str, list[bool]]:
        return label_varying_covariates(self._specifications, self._style)

    @cached_property
    def _slope_changes(self) -> list[tuple[str, float]]:
        return self._specifications.rank_slope_changes(self._inclusions)

    def _describe_slope_range(self) -> str:
        """Return the sentences on the range of the slopes, or on why they are not comparable."""
        specifications = self._specifications
        slopes, model_count = specifications.slopes, len(specifications.models)
        if not specifications.is_comparable:
            return (
                f"These {model_count} slopes are of different variables, so their sizes do not "
                "compare."
            )
        estimand = format_estimand(specifications, self._style)
        format_value = self._style.make_number_formatter(specifications.estimates)
        min_text, max_text = format_value(slopes.min()), format_value(slopes.max())
        if model_count == 1:
            return f"There is one specification, in which the {estimand} is {min_text}."
        count_phrase = (
            f"{'a sample of ' * (specifications.selection_method == 'sampled')}{model_count:,} "
            "specifications"
        )
        if min_text == max_text:
            return f"Across {count_phrase}, the {estimand} stays at {min_text}."
        if specifications.is_user_named:
            min_text += f" ({specifications.models[int(slopes.argmin())].name})"
            max_text += f" ({specifications.models[int(slopes.argmax())].name})"
        else:
            max_text += f", and is {format_value(slopes[-1])} in the full model"
        return (
            f"Across {count_phrase}, the {estimand} runs from {min_text} to "
            f"{max_text}.{self._describe_range_in_units()}"
        )

    def _describe_range_in_units(self) -> str:
        """Return the sentence on the slopes' range in display units, with a leading space.

        Return "" if the user gave `labels`, or if x is numeric and the slope has neither a unit nor
        a rescaled display form.
        """
        unit_formatter, slopes = self._unit_formatter, self._specifications.slopes
        is_unitless = not (
            unit_formatter.is_rescaled or unit_formatter.unit or is_x_categorical(self._fit)
        )
        if is_unitless or self._style.labels:  # Custom labels do not specify their units.
            return ""
        range_text = unit_formatter.format_interval(float(slopes.min()), float(slopes.max()))
        return f" That is, {unit_formatter.subject} is {range_text} {unit_formatter.comparison}."

    def _describe_signs(self) -> str:
        """Return the sentence on how many slopes have each sign, and how many are significant.

        Return "" if every slope is 0.
        """
        specifications = self._specifications
        level_phrase = (
            f"the {self._alpha_text} level"
            if specifications.has_common_level
            else "their own levels"
        )
        model_count, counted_clauses = len(specifications.models), []
        for sign_name, sign in (("positive", 1), ("negative", -1)):
            sign_count, significant_count = specifications.count_slopes_with_sign(sign)
            if sign_count == model_count == 1:
                return (
                    f"It is {sign_name}, and {'' if significant_count else 'not '}significant at "
                    f"{level_phrase}."
                )
            if significant_count == model_count:
                return f"All the slopes are {sign_name} and significant at {level_phrase}."
            if sign_count:
                subject = "All the slopes" if sign_count == model_count else f"{sign_count:,}"
                clause = f"{subject} {'is' if sign_count == 1 else 'are'} {sign_name}"
                counted_clauses.append(
                    (
                        sign_count,
                        f"{clause}, {_format_significant_count(significant_count, sign_count)} "
                        "significantly so",
                    )
                )
        if not counted_clauses:
            return ""
        first_clause, *other_clauses = (text for _, text in sorted(counted_clauses, reverse=True))
        text = "; ".join([f"{first_clause} at {level_phrase}", *other_clauses]) + "."
        return f"Of the slopes, {text}" if text[0].isdigit() else text

    def _describe_significance(self) -> str:
        """Return the sentences on the slopes' signs and significance.

        Slopes without a standard error are reported separately, so that they are not mistaken for
        insignificant ones.
        """
        undefined_count = self._specifications.undefined_p_count
        if undefined_count == len(self._specifications.models):
            return "With no standard error, significance cannot be judged."
        undefined_phrase = f"{format_count(undefined_count, 'slope')} with no standard error"
        return join_sentences(
            self._describe_signs(),
            f"Significance cannot be judged for {undefined_phrase}." * bool(undefined_count),
        )

    def _describe_dominant_covariates(self) -> str:
        """Return the sentence on the covariates that change the slope most.

        Return "" if fewer than two covariates are ranked, or if none changes the slope.
        """
        dominant_changes = self._specifications.select_dominant_changes(self._slope_changes)
        if not dominant_changes or len(self._slope_changes) < 2:
            return ""
        first_phrase, *other_phrases = (
            f"{name} ({'up' if change > 0 else 'down'} {format_number(abs(change), 3)})"
            for name, change in dominant_changes
        )
        prefix = (
            "In this order" if self._specifications.selection_method == "nested" else "On average"
        )
        suffix = f", then {format_list(other_phrases)}" if other_phrases else ""
        return f"{prefix}, the slope moves most on adding {first_phrase}{suffix}."

    def _iter_details(self) -> Iterator[Element]:
        models = self._specifications.models
        if len(models) <= _MAX_TABLE_COLUMNS:
            headers = [
                model.name if self._specifications.is_user_named else f"({position})"
                for position, model in enumerate(models, 1)
            ]
            yield build_journal_table(models, headers, self._style)
        elif self._is_curve and self._slope_changes:
            yield self._build_change_table()
        else:
            filter_labels = [
                "" if self._subset else self._style.format_filter(model.fit) for model in models
            ]
            named_slopes = [
                (model.name + (label and f" ({label})"), model.slope)
                for model, label in zip(models, filter_labels, strict=True)
            ]
            row_count_column = "N", [f"{model.fit.sample.observation_count:,}" for model in models]
            note = format_covariance_note(self._specifications)
            yield self._style.build_slope_table(
                "Specification",
                named_slopes,
                self._interval_name,
                row_count_column,
                note=note,
                formatters=self._style.make_model_formatters(models),
            )
        yield from map(NoteBlock, self.notes)

    def _build_change_table(self) -> Table:
        """Return a table of each covariate's mean slope change and conditional slope ranges."""
        specifications = self._specifications
        format_value = self._style.make_number_formatter(specifications.estimates)

        def format_row(name: str, change: float) -> list[str]:
            is_included = np.array(self._inclusions[name])
            slope_ranges = map(specifications.compute_slope_range, (~is_included, is_included))
            range_cells = (
                f"{format_value(low)} to {format_value(high)}" for low, high in slope_ranges
            )
            return [name, format_value(change), *range_cells]

        return Table(
            ["Adding", "Average move", "Slopes without it", "Slopes with it"],
            [format_row(name, change) for name, change in self._slope_changes],
            note=(
                f"N = {self._fit.sample.observation_count:,}. "
                f"{format_covariance_note(specifications)}"
            ),
        )

    def build_chart(self) -> Chart:
        """Return a coefficient plot or, for many models, a specification curve."""
        if not self._is_curve:
            return build_coefficient_chart(self._specifications, self._style, self._inclusions)
        ranked_covariates = [name for name, _ in self._slope_changes]
        return build_specification_curve(
            self._specifications, self._style, self._inclusions, ranked_covariates
        )


def _format_significant_count(significant_count: int, slope_count: int) -> str:
    """Return the quantifier for `significant_count` of `slope_count` slopes, such as "both".

    The quantifier precedes "significantly so". For a single slope it is "and" or "but not".
    """
    if slope_count <= 2:
        return (("but not", "and"), ("neither", "one", "both"))[slope_count - 1][significant_count]
    return (
        "all"
        if significant_count == slope_count
        else f"{significant_count:,}"
        if significant_count
        else "none"
    )
