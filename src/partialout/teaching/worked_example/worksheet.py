"""The worksheet and its answer key: one document, rendered without or with the answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil

from partialout.interpretation.subset import add_subset_to_document, format_subset
from partialout.rendering.documents import (
    AnswerLines,
    Blank,
    Document,
    Equation,
    Group,
    Heading,
    Inline,
    Math,
    Paragraph,
    Printable,
    Strong,
)
from partialout.teaching.worked_example import context_sections
from partialout.teaching.worked_example.exercises import build_exercises
from partialout.teaching.worked_example.notation import (
    COMBINING_HAT,
    Notation,
    SectionElement,
    TableColumn,
    build_blocks,
    build_number_column,
    parse_inline_math,
)
from partialout.teaching.worked_example.residualization_sections import (
    format_residualization_heading,
)
from partialout.teaching.worked_example.rounding import format_rounded, format_value

MIN_BLANK_CHARACTERS = 6  # The length of a negative number with 4 digits, such as -1.234.
HANDWRITTEN_LINE_CHARACTERS = 65
MAX_UNBROKEN_ROWS = 20  # A part with more rows may not fit on one page.


@dataclass(frozen=True, repr=False, eq=False)
class Worksheet(Printable):
    """The result of `WorkedExampleResult.worksheet` or `answer_key`: an exercise for a class.

    The worksheet has blanks for the values that a student can compute from the displayed rows. It
    prints the other values, such as sums over rows that are not displayed.
    """

    _json_keys = ("story", "answered")

    _notation: Notation
    story: str
    """The opening paragraph about the data, or an empty string."""
    _row_noun: str
    answered: bool
    """Whether this is the answer key."""

    def build_document(self) -> Document:
        """Return the introduction, the calculation tasks and the questions."""
        notation = self._notation
        elements = list(context_sections.iter_introduction(notation, self.story))
        tasks = [
            (
                format_residualization_heading(notation, target_index),
                self._iter_residualization_task(target_index),
            )
            for target_index in notation.calculation.control_regressions
        ]
        for number, (title, body) in enumerate(
            [*tasks, ("Find the slope $b$", self._iter_slope_task())], 1
        ):
            blocks = build_blocks([Heading(parse_inline_math(f"Part {number}. {title}")), *body])
            is_short = len(notation.calculation.row_labels) <= MAX_UNBROKEN_ROWS
            elements += [Group(blocks)] if is_short else blocks
        for number, (question, answer) in enumerate(build_exercises(notation, self._row_noun), 1):
            heading = [Heading("Questions")] if number == 1 else []
            prompt = Paragraph(Strong(f"{number}."), " ", *parse_inline_math(question))
            lines = AnswerLines(max(ceil(len(answer) / HANDWRITTEN_LINE_CHARACTERS), 2))
            blocks = build_blocks([*heading, prompt, answer if self.answered else lines])
            elements.append(Group(blocks))
        title_prefix = "Answer key" if self.answered else "Worksheet"
        title = f"{title_prefix}: the slope of {notation.regression_name}"
        document = Document(title, build_blocks(elements))
        return add_subset_to_document(format_subset(notation.fit), document)

    def _build_answer(self, text: str) -> Inline:
        """Return the number `text` as math in the answer key, or else a blank that fits it."""
        return Math(text) if self.answered else Blank(max(len(text), MIN_BLANK_CHARACTERS))

    def _hide_answers(self, column: TableColumn) -> TableColumn:
        """Return `column` with blank cells for the worksheet, or unchanged for the answer key.

        All blanks fit the longest answer, so that their widths reveal nothing. The total is blank
        only if all rows are displayed, so that a student can compute it.
        """
        if self.answered:
            return column
        blank = self._build_answer(max(map(str, [*column.cells, column.total]), key=len))
        total = blank if column.total and self._notation.has_all_rows else column.total
        return replace(column, cells=[blank] * len(column.cells), total=total)

    def _iter_residualization_task(self, target_index: int) -> Iterator[SectionElement]:
        """Yield the task of computing the fitted values and residuals of column `target_index`."""
        notation = self._notation
        equation, symbol, fitted_symbol = (
            notation.rounded.equations[target_index],
            notation.format_symbol(target_index),
            notation.format_symbol(target_index, COMBINING_HAT),
        )
        control_columns = notation.control_columns
        fitted_column = notation.build_fitted_column(target_index)
        if (
            notation.has_all_rows
            and len(notation.control_indices) == 1
            and not notation.has_fixed_effects
        ):
            (z_index,) = notation.control_indices
            weight_clause = ", with weights" * notation.is_weighted
            yield Paragraph(
                *parse_inline_math(f"Regress ${symbol}$ on ${notation.format_symbol(z_index)}$"),
                f"{weight_clause}. The line's intercept is ",
                self._build_answer(format_rounded(equation.intercept)),
                " and its slope is ",
                self._build_answer(format_rounded(equation.coefficients[z_index])),
                ".",
            )
            fitted_column = self._hide_answers(fitted_column)
        elif (
            len(control_columns) == len(notation.control_indices) and not notation.has_fixed_effects
        ):
            yield "The fitted equation is:"
            right_side = notation.format_fitted_line(
                target_index, equation, notation.control_indices
            )
            yield Equation(f"{fitted_symbol} = {right_side}")
            fitted_column = self._hide_answers(fitted_column)
        else:
            control_columns = []
            yield f"What the controls predict of ${symbol}$ is called ${fitted_symbol}$."
        residual_symbol = notation.format_residual_symbol(target_index)
        tables = notation.build_row_table(
            *control_columns,
            notation.build_value_column(target_index),
            fitted_column,
            self._hide_answers(notation.build_residual_column(target_index)),
            show_weights=True,
        )
        instruction = " Complete the table." if tables and not self.answered else ""
        yield f"The residual is ${residual_symbol} = {symbol} - {fitted_symbol}$.{instruction}"
        yield from tables

    def _iter_slope_task(self) -> Iterator[SectionElement]:
        """Yield the task of computing the slope from the residuals."""
        notation, calculation = self._notation, self._notation.calculation
        totals = list(map(format_rounded, notation.ratio_totals))
        columns = list(map(self._hide_answers, notation.build_ratio_columns(totals)))
        if calculation.instrument and len(calculation.instrument.coefficients) > 1:
            yield "$r_v$ is what the instruments predict of x beyond the controls."
            columns.insert(0, build_number_column("r_v", calculation.instrument.residuals))
        yield from notation.build_row_table(*columns, show_weights=True)
        yield Equation(
            f"b = [{notation.sum_prefix}{notation.numerator_term}] / "
            f"[{notation.sum_prefix}{notation.denominator_term}]"
        )
        numerator, denominator = map(self._build_answer if notation.has_all_rows else Math, totals)
        slope_text = format_value(notation.ratio_totals[0] / notation.ratio_totals[1])
        yield Paragraph(
            "That is ", numerator, " / ", denominator, " = ", self._build_answer(slope_text), "."
        )
        if self.answered and slope_text != format_value(calculation.slope):
            yield f"Without rounding, $b = {format_value(calculation.slope)}$."
