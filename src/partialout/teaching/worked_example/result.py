"""The result of `Fit.steps`, which orders the sections and creates the worksheet and answer key."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from partialout.estimation.fitted_model import FittedModel
from partialout.interpretation.notes import format_notes
from partialout.interpretation.subset import (
    add_subset_to_chart,
    add_subset_to_document,
    format_subset,
)
from partialout.plotting import kinds
from partialout.plotting.options import PlotOptions
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Document, Heading, ItemList, NoteBlock
from partialout.rendering.plottable import Plottable
from partialout.teaching.worked_example import (
    context_sections,
    residualization_sections,
    slope_sections,
)
from partialout.teaching.worked_example.compute import (
    WorkedCalculation,
    compute_worked_calculation,
    is_students_example,
)
from partialout.teaching.worked_example.exercises import build_exercises
from partialout.teaching.worked_example.notation import (
    Notation,
    SectionElement,
    build_blocks,
    parse_inline_math,
)
from partialout.teaching.worked_example.worksheet import Worksheet
from partialout.validation import validate_integer

MAX_DISPLAYED_ROWS = 1_000


@dataclass(frozen=True, repr=False, eq=False)
class WorkedExampleResult(Plottable):
    """The result of `Fit.steps`: the step-by-step calculation of the adjusted slope."""

    _json_keys = ("questions", "story", "meaning")

    _calculation: WorkedCalculation
    questions: bool
    """Whether the document ends with exercises and their answers."""
    story: str
    """The opening paragraph about the data, or an empty string."""
    _row_noun: str
    """The word for a row in the exercises, such as "student"."""
    meaning: bool = True
    """Whether to include the slope's interpretation. The report has its own and omits this."""

    @property
    def table(self) -> Any:
        """A data frame with the values, fitted values and residuals of the displayed rows.

        `label` names the row. `y_hat` and `x_hat` are the fitted values of `y` and `x` on the
        controls, `r_y` and `r_x` are their residuals, and `e` is the residual of the full model. An
        instrumented fit also has `r_v`, the residual of the (combined) instrument on the controls.
        """
        calculation, fit = self._calculation, self._calculation.fit
        y, x = calculation.values[fit.y_index], calculation.values[fit.x_index]
        y_hat, x_hat = map(calculation.compute_fitted_values, (fit.y_index, fit.x_index))
        return fit.sample.make_frame({
            "label": list(map(str, calculation.index_labels)),
            "y": y, "y_hat": y_hat, "r_y": calculation.y_residuals,
            "x": x, "x_hat": x_hat, "r_x": calculation.x_residuals,
            "e": calculation.full_regression.residuals,
            **({"r_v": calculation.instrument.residuals} if calculation.instrument else {}),
        })  # fmt: skip

    def build_chart(self) -> Chart:
        """Return the plot of the residualization stages, or of the instrument's regressions."""
        fit = self._calculation.fit
        build_chart = kinds.build_instrument_chart if fit.instruments else kinds.build_stages_chart
        return add_subset_to_chart(format_subset(fit), build_chart(fit, PlotOptions()))

    def worksheet(self) -> Worksheet:
        """Return a student worksheet: the calculation with blanks, and unanswered questions."""
        return Worksheet(Notation(self._calculation), self.story, self._row_noun, answered=False)

    def answer_key(self) -> Worksheet:
        """Return the worksheet with every blank filled in and every question answered."""
        return replace(self.worksheet(), answered=True)

    def build_document(self) -> Document:
        """Return the introduction, numbered steps, discussion and optional exercises."""
        notation = Notation(self._calculation)
        elements = list(context_sections.iter_introduction(notation, self.story))
        elements += map(NoteBlock, format_notes(notation.fit.notes))
        for step_number, (heading, body) in enumerate(_iter_step_sections(notation), 1):
            elements += [Heading(parse_inline_math(f"Step {step_number}. {heading}")), *body]
        if notation.has_covariates and not notation.fit.instruments:
            elements += [
                Heading("The usual mistake"),
                *slope_sections.iter_y_only_adjustment_section(notation),
            ]
        if notation.has_covariates:
            elements += [
                Heading("What the calculation assumes"),
                *context_sections.iter_assumptions(notation),
            ]
        if self.meaning:
            elements += [
                Heading("What the slope means"),
                context_sections.describe_slope_interpretation(notation),
            ]
        if self.questions:
            questions_and_answers = zip(*build_exercises(notation, self._row_noun), strict=True)
            for heading, texts in zip(
                ("Questions", "Answer key"), questions_and_answers, strict=True
            ):
                elements += [
                    Heading(heading),
                    ItemList(list(map(parse_inline_math, texts)), numbered=True),
                ]
        document = Document(
            f"Slope of {notation.regression_name}, step by step", build_blocks(elements)
        )
        return add_subset_to_document(format_subset(notation.fit), document)


def build_worked_example(
    fit: FittedModel, *, rows: int, label: str | None, questions: bool, story: str | None = None
) -> WorkedExampleResult:
    """Return the worked example of `fit`, whose tables display its first `rows` rows.

    `label` is the column that names the rows, and `questions` adds the exercises. `story` is an
    opening paragraph that describes the data. If it is None, only the bundled `students` data get
    one. Raise PartialOutError unless `rows` is an integer in [0, `MAX_DISPLAYED_ROWS`].
    """
    rows = validate_integer("rows", rows, 0, MAX_DISPLAYED_ROWS, "residuals() returns every row.")
    calculation, row_noun = (
        compute_worked_calculation(fit, rows, None if label is None else str(label)),
        "row",
    )
    if story is None and is_students_example(fit):
        story, row_noun = context_sections.STUDENTS_DESCRIPTION, "student"
    return WorkedExampleResult(calculation, questions, str(story or ""), row_noun)


def _iter_step_sections(notation: Notation) -> Iterator[tuple[str, Iterator[SectionElement]]]:
    """Yield the (heading, elements) of each numbered step, in order."""
    if notation.has_fixed_effects:
        subtracted_text = "group means" if notation.calculation.row_groups else "absorbed effects"
        yield (
            f"Subtract the {subtracted_text}",
            residualization_sections.iter_fixed_effects_section(notation),
        )
    for target_index in notation.calculation.control_regressions:
        yield (
            residualization_sections.format_residualization_heading(notation, target_index),
            residualization_sections.iter_residualization_section(notation, target_index),
        )
    if instrument := notation.calculation.instrument:
        if len(instrument.coefficients) > 1:
            yield (
                "Combine the instruments",
                slope_sections.iter_combined_instrument_section(notation, instrument),
            )
        yield (
            "Divide the reduced form by the first stage",
            slope_sections.iter_iv_ratio_section(notation, instrument),
        )
    else:
        yield "Regress one residual on the other", slope_sections.iter_slope_section(notation)
        yield (
            "See why this is the full model's slope",
            slope_sections.iter_fwl_proof_section(notation),
        )
    yield "Write out the full model, and check it", slope_sections.iter_full_model_section(notation)
    yield "Find the standard error", slope_sections.iter_standard_error_section(notation)
