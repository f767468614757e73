"""The worked example's introduction, assumptions and interpretation of the slope."""

from collections.abc import Iterator

from partialout.interpretation.labels import format_covariate_list
from partialout.rendering.documents import ItemList, Paragraph, Strong
from partialout.teaching.worked_example.notation import (
    Notation,
    SectionElement,
    escape_dollar_signs,
    parse_inline_math,
)
from partialout.text_formatting import format_list

STUDENTS_DESCRIPTION = (
    "Five made-up students sat an exam. y is a student's points in it, x is the hours that they "
    "studied for it, and z is their prior score. Those who studied longer scored more, but they "
    "also tended to have done better before. How do points differ with hours of study among "
    "students with the same prior score?"
)
EXCLUSION_RESTRICTION_TEXT = (
    "given the controls, the instrument is related to $y$ through $x$ and in no other way. "
    "The arithmetic cannot confirm that."
)


def iter_introduction(notation: Notation, story: str) -> Iterator[SectionElement]:
    """Yield `story`, an outline of the method, the symbol table and the row counts."""
    calculation, fit, displayed_count = (
        notation.calculation,
        notation.fit,
        len(notation.calculation.row_labels),
    )
    if story:
        yield Paragraph(story)
    covariate_list = ", and for ".join(
        filter(None, [format_covariate_list(fit), *notation.other_level_phrases])
    )
    if calculation.instrument is not None:
        removed_text = (
            f"what is predicted by {escape_dollar_signs(format_list(notation.covariate_names, 4))}"
            if covariate_list
            else "the means"
        )
        yield (
            f"Remove {removed_text} from $y$, from $x$ and from the instrument $v$. The slope is "
            "how far $y$ moves with $v$, divided by how far $x$ does."
        )
    elif notation.has_covariates:
        yield (
            f"To adjust for {escape_dollar_signs(covariate_list)}, remove what the controls "
            "predict from $y$, do the same for $x$, and find the slope between what is left of "
            "the two."
        )
    else:
        yield "There are no controls, so only the means are removed from $y$ and $x$."
    yield notation.build_legend_table()
    row_text = f"All {fit.sample.row_count:,} rows are used."
    if 0 < displayed_count < fit.sample.row_count:
        row_text = (
            f"Tables show the first {displayed_count:,} of the {fit.sample.row_count:,} rows "
            "used; sums cover all."
        )
    elif fit.sample.dropped_by_reason:
        row_text = f"{fit.sample.row_count:,} rows are used."
    if fit.sample.observation_count != fit.sample.row_count:
        row_text += f" With their counts, they stand for {fit.sample.observation_count:,}."
    yield f"{row_text} Rounding can change the last digits of a result."


def iter_assumptions(notation: Notation) -> Iterator[SectionElement]:
    """Yield the conditions of the Frisch-Waugh-Lovell theorem, which the calculation satisfies."""
    yield "The slope from the residuals equals the full model's, given four things:"
    intercept_text = "an intercept for each group" if notation.has_fixed_effects else "an intercept"
    assumptions = {
        "The same rows.": "Every regression uses the same rows"
        f"{', with the same weights' * notation.is_weighted}. A row that lacks a value is in none.",
        "An intercept.": f"Every regression on the controls has {intercept_text}, as the full "
        "model does.",
        "The same controls on both sides.": "What is removed from $y$ is also removed from "
        f"$x${' and $v$' if notation.calculation.instrument else ''}.",
        "An additive form.": "The model adds a multiple of $x$ to a multiple of each control "
        "column. A curve or an interaction that has no column is not removed.",
    }
    yield ItemList(
        [
            (Strong(name), " ", *parse_inline_math(description))
            for name, description in assumptions.items()
        ]
    )


def describe_slope_interpretation(notation: Notation) -> str:
    """Return the paragraph on why the slope is an association and need not be a causal effect."""
    if notation.calculation.instrument is not None:
        return (
            "The slope is a ratio of two associations. It is the effect of $x$ on $y$ "
            f"only if, {EXCLUSION_RESTRICTION_TEXT}"
        )
    subject = "An adjusted slope" if notation.has_covariates else "A slope"
    adjustment_clause = ", once the controls are allowed for" * notation.has_covariates
    return (
        f"{subject} is an association: it says how $y$ differs between rows that differ in "
        f"$x${adjustment_clause}. By itself it does not show that changing $x$ would cause $y$ to "
        "change. Something that was not measured may drive both, and adjusting for a consequence "
        "of $x$ or $y$ can take the slope further from the effect."
    )
