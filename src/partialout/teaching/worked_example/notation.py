"""The symbols, tables and equations of the worked calculation.

A symbol or an expression is a string in the syntax of `documents.Math`. Sections also yield
paragraphs as strings, with inline math between dollar signs. User text must therefore pass through
`escape_dollar_signs`, or be placed in a separate `Paragraph`.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from partialout.estimation.equations import FittedEquation
from partialout.estimation.focal_term import find_column_term, is_binary_column
from partialout.execution.blocks import FloatArray
from partialout.interpretation.labels import (
    ModelComponent,
    format_axis_label,
    format_display_name,
    format_level_names,
    get_contrast_names,
    list_retained_covariates,
)
from partialout.interpretation.units import build_unit_formatter
from partialout.rendering.documents import Element, Inline, Math, Paragraph, Table, Text
from partialout.teaching.worked_example.compute import WorkedCalculation
from partialout.teaching.worked_example.rounding import (
    FLOAT_DIGITS,
    RoundedCalculation,
    count_decimals,
    format_rounded,
    format_rounded_column,
    format_value,
    round_column,
    round_significant,
    round_values,
)

MAX_EQUATION_CONTROLS = 12
"""The maximum number of controls in an equation. Further controls are abbreviated as "…"."""
MAX_TABULATED_CONTROLS = 3
"""The maximum number of controls for which row tables include the control columns."""

COMBINING_BAR, COMBINING_HAT = "\N{COMBINING MACRON}", "\N{COMBINING CIRCUMFLEX ACCENT}"


type SectionElement = str | Element


def escape_dollar_signs(text: object) -> str:
    """Return `text` with dollar signs doubled, so that `parse_inline_math` treats them as text."""
    return str(text).replace("$", "$$")


def parse_inline_math(text: str) -> tuple[Inline, ...]:
    """Split `text` into strings and `Math` elements. $x$ is math, and $$ is a dollar sign."""
    segments = enumerate(re.split(r"\$([^$]*)\$", text))
    return tuple(
        (Math(segment) if segment else "$") if index % 2 else segment for index, segment in segments
    )


def build_blocks(elements: Iterable[SectionElement]) -> list[Element]:
    """Return `elements`, with each string converted to a paragraph with inline math."""
    return [
        Paragraph(*parse_inline_math(element)) if isinstance(element, str) else element
        for element in elements
    ]


@dataclass(frozen=True)
class TableColumn:
    """A formatted column of a row table. `total` is its sum over all rows, or empty for no sum."""

    symbol: str
    cells: Sequence[Text]
    total: Text = ""


def format_operand(value: float, digits: int = 4) -> str:
    """Format `value` to follow an operator: in parentheses if it is negative."""
    text = format_value(value, digits)
    return f"({text})" if value < 0 else text


def format_signed_term(value: float, digits: int = 4) -> str:
    """Format `value` as a subsequent term of a sum, such as " + 4" or " - 4"."""
    return f" {'-' if value < 0 else '+'} {format_value(abs(value), digits)}"


def build_number_column(
    symbol: str, values: FloatArray, total: float | None = None, decimals: int | None = None
) -> TableColumn:
    """Return a table column headed `symbol`, with `values` rounded to `decimals`.

    By default, the largest magnitude has 4 significant digits. If `total` is given, it becomes the
    column's sum, with 5 significant digits.
    """
    values = round_column(values) if decimals is None else round_values(values, decimals)
    total_text = "" if total is None else format_value(total, 5)
    return TableColumn(symbol, format_rounded_column(values), total_text)


class Notation:
    """Formats the symbols, equations and tables of one `WorkedCalculation`.

    It assigns each design column a short symbol: y, x, z for a control and v for an instrument.
    Several controls or instruments get subscripts, as in z_1 and z_2.
    """

    def __init__(self, calculation: WorkedCalculation) -> None:
        fit, spec = calculation.fit, calculation.fit.sample.spec
        self.calculation, self.fit, self.control_indices = (
            calculation,
            fit,
            calculation.control_indices,
        )
        self.rounded = RoundedCalculation(calculation)
        self.is_weighted = spec.weight_column is not None or spec.count_column is not None
        self.weight_prefix = "w " if self.is_weighted else ""
        self.sum_prefix = f"Σ {self.weight_prefix}"
        self.has_fixed_effects = bool(fit.sample.absorbed_effects)
        self.has_covariates = self.has_fixed_effects or bool(self.control_indices)
        # The other levels of a categorical x are partialled out like controls.
        x_name = self.format_name(fit.x_term)
        self.other_level_phrases = (
            [f"the other levels of {x_name}"] if len(fit.x_term.columns) > 1 else []
        )
        self.covariate_names = [
            *map(self.format_name, list_retained_covariates(fit)),
            *self.other_level_phrases,
        ]
        # The summands of the slope's numerator and denominator.
        self.numerator_term, self.denominator_term = (
            ("r_v r_y", "r_v r_x") if calculation.instrument else ("r_x r_y", "r_x²")
        )
        self.regression_name = f"{self.format_name(fit.y_term)} on {x_name}"
        # By column index: the letter, and a subscript if several columns share the letter.
        self._symbol_parts = {fit.y_index: ["y"], fit.x_index: ["x"]}
        instrument_indices = (
            list(calculation.instrument.coefficients) if calculation.instrument else []
        )
        for letter, column_indices in (("z", self.control_indices), ("v", instrument_indices)):
            for subscript, column_index in enumerate(column_indices, 1):
                self._symbol_parts[column_index] = (
                    [letter, str(subscript)] if column_indices[1:] else [letter]
                )

    def format_name(self, component: ModelComponent) -> str:
        """Return the display name of `component`, such as a term or a column index."""
        return format_display_name(self.fit, component)

    def format_column_reference(self, column_index: int) -> str:
        """Return the text by which a sentence refers to the column `column_index`.

        A dummy column of a categorical term is given as its symbol in inline math. Any other column
        is given as its display name, with dollar signs escaped.
        """
        levels = find_column_term(self.fit, column_index).levels
        return (
            f"${self.format_symbol(column_index)}$"
            if levels
            else escape_dollar_signs(self.format_name(column_index))
        )

    def format_residual_magnitude(self, column_index: int, residual: float) -> str:
        """Format the absolute value of `residual`, a residual of the column `column_index`.

        For the outcome, the text includes its unit, unless the outcome is logged or binary. For any
        other column, it is a plain number.
        """
        fit = self.fit
        if (
            column_index != fit.y_index
            or (formatter := build_unit_formatter(fit)).is_relative
            or is_binary_column(fit, fit.y_index)
        ):
            return format_value(abs(residual))
        return escape_dollar_signs(formatter.format_quantity(abs(residual)))

    def format_sum_ratio(
        self, numerator_term: str, denominator_term: str, sums: tuple[float, float], digits: int = 4
    ) -> str:
        """Return a math expression that shows a ratio of two sums in symbols and then in numbers.

        `numerator_term` and `denominator_term` are the summands, such as "r_x r_y". `sums` holds
        the two totals, which are formatted with `digits` + 1 significant digits.
        """
        numerator, denominator = (format_value(total, digits + 1) for total in sums)
        return (
            f"[{self.sum_prefix}{numerator_term}] / [{self.sum_prefix}{denominator_term}] = "
            f"[{numerator}] / [{denominator}]"
        )

    def format_symbol(
        self, column_index: int, accent: str = "", has_group_index: bool = False
    ) -> str:
        """Return the math symbol of the column `column_index`, such as "y" or "z_2".

        `accent` is a combining character, such as a bar or a hat, to put on the letter.
        `has_group_index` adds the subscript g, which denotes the row's group.
        """
        letter, *subscripts = *self._symbol_parts[column_index], *(["g"] if has_group_index else [])
        return f"{letter}{accent}_{','.join(subscripts)}" if subscripts else letter + accent

    def format_residual_symbol(self, column_index: int) -> str:
        """Return the residual symbol of y, x or the instrument: r_y, r_x or r_v."""
        return f"r_{self._symbol_parts[column_index][0]}"

    def format_mean_symbol(self, column_index: int) -> str:
        """Return the symbol of a column's mean, group mean or fitted fixed effects."""
        if self.has_fixed_effects and self.calculation.row_groups is None:
            return f"a({self.format_symbol(column_index)})"
        return self.format_symbol(
            column_index, COMBINING_BAR, has_group_index=self.has_fixed_effects
        )

    def format_deviation_symbol(self, column_index: int) -> str:
        """Return the parenthesized expression for a column less its mean or fixed effects."""
        return f"({self.format_symbol(column_index)} - {self.format_mean_symbol(column_index)})"

    def build_deviation_column(self, column_index: int) -> TableColumn:
        """Return the table column of a column's deviations from its mean or fixed effects."""
        return build_number_column(
            self.format_deviation_symbol(column_index)[1:-1],
            self.calculation.deviations[column_index],
            decimals=self.rounded.decimals[column_index],
        )

    def build_value_column(self, column_index: int) -> TableColumn:
        """Return the table column of the displayed values of the design column `column_index`."""
        cells = format_rounded_column(self.rounded.values[column_index])
        return TableColumn(self.format_symbol(column_index), cells)

    def build_fitted_column(self, column_index: int) -> TableColumn:
        """Return the table column of the fitted values of y, x or the instrument."""
        cells = format_rounded_column(self.rounded.fitted_values[column_index])
        return TableColumn(self.format_symbol(column_index, COMBINING_HAT), cells)

    def build_residual_column(self, column_index: int) -> TableColumn:
        """Return the table column of the residuals of y, x or the instrument."""
        cells = format_rounded_column(self.rounded.residuals[column_index])
        return TableColumn(self.format_residual_symbol(column_index), cells)

    def format_fitted_line(
        self, target_index: int, equation: FittedEquation, columns: Sequence[int]
    ) -> str:
        """Format the right side of `equation`, which regresses `target_index` on `columns`.

        Both are column indices, and `equation` is already rounded. With fixed effects, the symbol
        of the target's fitted effects replaces the intercept, and each regressor is written as a
        deviation. Controls beyond the first `MAX_EQUATION_CONTROLS` are abbreviated as "…".
        """
        text = (
            self.format_mean_symbol(target_index)
            if self.has_fixed_effects
            else format_rounded(equation.intercept)
        )
        max_terms = MAX_EQUATION_CONTROLS + (self.fit.x_index in columns)
        for column_index in columns[:max_terms]:
            coefficient = format_signed_term(equation.coefficients[column_index], FLOAT_DIGITS)
            variable = (
                self.format_deviation_symbol(column_index)
                if self.has_fixed_effects
                else self.format_symbol(column_index)
            )
            operator = " × " if "e" in coefficient else " " if len(self.control_indices) > 1 else ""
            text += coefficient + operator + variable
        return text + " + …" * (len(columns) > max_terms)

    @cached_property
    def control_columns(self) -> list[TableColumn]:
        """A table column for each control, or [] if there are more than `MAX_TABULATED_CONTROLS`.

        With fixed effects, the columns show the deviations from the fitted effects, not the values.
        """
        deviations = self.calculation.deviations
        return [
            build_number_column(
                self.format_deviation_symbol(column_index),
                deviations[column_index],
                decimals=self.rounded.decimals[column_index],
            )
            if self.has_fixed_effects
            else self.build_value_column(column_index)
            for column_index in (
                self.control_indices if len(self.control_indices) <= MAX_TABULATED_CONTROLS else []
            )
        ]

    def build_row_table(self, *columns: TableColumn, show_weights: bool = False) -> list[Table]:
        """Return a list with one table of `columns`, or [] if no rows are displayed.

        If any column has a total, a footer shows the totals, which cover all rows of the sample. If
        `show_weights` is true and the fit is weighted, a column of weights comes first.
        """
        calculation, row_count = self.calculation, self.fit.sample.row_count
        if not calculation.row_labels:
            return []
        if show_weights and self.is_weighted:
            columns = (TableColumn("w", format_rounded_column(self.rounded.weights)), *columns)
        rows: list[list[Text]] = [
            [str(label), *(column.cells[i] for column in columns)]
            for i, label in enumerate(calculation.row_labels)
        ]
        if len(rows) < row_count:
            rows.append(["…", *[""] * len(columns)])
        totals: list[Text] = [
            "Sum" if self.has_all_rows else "Sum (all)",
            *(column.total for column in columns),
        ]
        header: list[Text] = ["row", *(Math(column.symbol) for column in columns)]
        return [Table(header, rows, footer=[totals] if any(totals[1:]) else [])]

    def build_product_column(self, symbol: str, values: FloatArray, total: float) -> TableColumn:
        """Return the table column of `values` times the row weights, with the sum `total`."""
        return build_number_column(
            self.weight_prefix + symbol, self.calculation.weights * values, total
        )

    @cached_property
    def instrument_residuals(self) -> FloatArray:
        """The displayed r_v, shape (displayed rows,). In a least squares fit, it is r_x."""
        instrument, residuals = self.calculation.instrument, self.rounded.residuals
        if instrument is None:
            return residuals[self.fit.x_index]
        if len(instrument.coefficients) == 1:
            return residuals[min(instrument.coefficients)]
        return round_column(instrument.residuals)

    @cached_property
    def ratio_terms(self) -> list[FloatArray]:
        """The summands of the slope's numerator and denominator, from the displayed residuals."""
        weighted_residuals = self.rounded.weights * self.instrument_residuals
        return [
            round_column(weighted_residuals * self.rounded.residuals[index], 5)
            for index in (self.fit.y_index, self.fit.x_index)
        ]

    @property
    def has_all_rows(self) -> bool:
        """Whether every row of the sample is displayed, so that a reader can compute the sums."""
        return len(self.calculation.row_labels) == self.fit.sample.row_count

    @cached_property
    def ratio_totals(self) -> list[float]:
        """The slope's numerator and denominator as a reader obtains them.

        They are the sums of `ratio_terms` if all rows are displayed, and otherwise the exact sums,
        rounded.
        """
        if self.has_all_rows:
            return [
                round(float(terms.sum()), count_decimals(np.abs(terms).max(), 5))
                for terms in self.ratio_terms
            ]
        totals = self.calculation.slope_numerator, self.calculation.slope_denominator
        return [round_significant(total, 5) for total in totals]

    def build_ratio_columns(self, totals: Sequence[str]) -> list[TableColumn]:
        """Return the table columns of `ratio_terms`, with the two formatted sums `totals`."""
        symbols = self.numerator_term, self.denominator_term
        return [
            TableColumn(self.weight_prefix + symbol, format_rounded_column(terms), total)
            for symbol, terms, total in zip(symbols, self.ratio_terms, totals, strict=True)
        ]

    def build_legend_table(self) -> Table:
        """Return the table of each symbol's role and column name."""
        fit, control_indices = self.fit, self.control_indices
        y_name, x_name = (
            format_axis_label(fit, column_index) for column_index in (fit.y_index, fit.x_index)
        )
        if fit.y_term.levels:
            y_name = "{}: 0 for {}, 1 for {}".format(
                self.format_name(fit.y_term),
                *format_level_names(fit, fit.y_term, fit.y_term.levels),
            )
        if fit.contrast:
            level, reference_level = get_contrast_names(fit)
            reference_level = "the rest" if self.other_level_phrases else reference_level
            x_name = f"{self.format_name(fit.x_term)}: 0 for {reference_level}, 1 for {level}"
        rows: list[list[Text]] = [[Math("y"), "outcome", y_name]]
        rows.append([Math("x"), "variable of interest", x_name])
        for column_index in control_indices[:MAX_EQUATION_CONTROLS]:
            term = find_column_term(fit, column_index)
            role = "control, 1 or 0" if term.kind in ("category", "boolean") else "control"
            role = "another level, 1 or 0" if term is fit.x_term else role
            rows.append(
                [Math(self.format_symbol(column_index)), role, format_axis_label(fit, column_index)]
            )
        if len(control_indices) > MAX_EQUATION_CONTROLS:
            rows.append(["…", "controls", f"{len(control_indices) - MAX_EQUATION_CONTROLS:,} more"])
        for column_index in (
            self.calculation.instrument.coefficients if self.calculation.instrument else ()
        ):
            rows.append(
                [
                    Math(self.format_symbol(column_index)),
                    "instrument",
                    format_axis_label(fit, column_index),
                ]
            )
        for absorbed_effect in fit.sample.absorbed_effects:
            rows.append(
                [
                    Math("g") if self.calculation.row_groups else "",
                    "groups",
                    self.format_name(absorbed_effect),
                ]
            )
        if self.is_weighted:
            weight_columns = filter(
                None, (fit.sample.spec.weight_column, fit.sample.spec.count_column)
            )
            rows.append([Math("w"), "weight", " × ".join(weight_columns)])
        return Table(["symbol", "role", "column"], rows, "lll")
