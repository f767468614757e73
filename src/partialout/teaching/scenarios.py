"""Simulated samples with a known causal effect, which show when adjustment removes or adds bias."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from partialout.api import fit
from partialout.rendering.charts import (
    CategoricalColorScale,
    Chart,
    GradientColorScale,
    Line,
    Mark,
    Panel,
    Points,
    TextMark,
    build_segments,
    palette,
    text,
)
from partialout.rendering.documents import Document, Element, ItemList, Paragraph, Table
from partialout.rendering.numbers import format_interval, format_number, typeset_minus_signs
from partialout.rendering.plottable import Plottable
from partialout.results import Fit
from partialout.teaching.causal_models import CAUSAL_MODELS, CausalModel
from partialout.teaching.simulation import validate_size_and_seed
from partialout.validation import validate_choice, validate_number

MIN_SCENARIO_ROWS = 10  # Enough to fit a line within each group of "simpson".
MAX_STRENGTH = 10
MAX_PLOTTED_POINTS = 2000


def scenario(name: str, *, n: int = 200, seed: int = 1, strength: float = 1.0) -> Scenario:
    """Draw `n` rows of `y`, `x` and `z` from a causal model in which x's true effect is known.

    Args:
        name: `"confounder"`, `"mediator"`, `"collider"`, `"noisy_control"`, `"curved"` or
            `"simpson"`.
        n: The number of rows, at least 10.
        seed: The same seed gives the same data.
        strength: How strong the side paths between x and y are, from 0 (absent) to 10.
    """
    model = CAUSAL_MODELS[validate_choice("name", name, CAUSAL_MODELS)]
    strength = validate_number("strength", strength, 0, MAX_STRENGTH, fix="Try 1.")
    n, seed = validate_size_and_seed(n, seed, MIN_SCENARIO_ROWS)
    values_by_variable = model.draw_sample(strength, n, seed)
    data = pl.DataFrame({column: values_by_variable[column] for column in "yxz"})
    return Scenario(name, strength, data, model.compute_total_effect(strength))


@dataclass(frozen=True, repr=False, eq=False)
class Scenario(Plottable):
    """The result of `scenario`: a sample from a causal model whose true effect is known."""

    _json_keys = ("name", "strength", "effect", "verdict")

    name: str
    """The name of the causal model, such as "confounder"."""
    strength: float
    """The strength of the side paths between x and y."""
    data: pl.DataFrame
    """The sample, with the columns `y`, `x` and `z`."""
    effect: float
    """The true total effect on y of raising x by 1."""

    @cached_property
    def fit(self) -> Fit:
        """The fit of `y ~ x + z`, with classical errors."""
        return fit("y ~ x + z", self.data, vcov="iid")

    @property
    def verdict(self) -> str:
        """Sentences on which 95% intervals contain `effect`, and on which slopes are biased."""
        intervals = {"raw": self.fit.raw.ci, "adjusted": self.fit.ci}
        covering_slopes = [
            kind for kind, (low, high) in intervals.items() if low <= self.effect <= high
        ]
        return self._causal_model.format_verdict(self.strength, covering_slopes)

    @property
    def _causal_model(self) -> CausalModel:
        return CAUSAL_MODELS[self.name]

    def build_document(self) -> Document:
        """Return the structural equations, the true effect, both slopes and the verdict."""
        adjusted_fit, raw_slope = self.fit, self.fit.raw
        table_rows = [
            ["True effect", format_number(self.effect, 3), ""],
            ["Raw slope", format_number(raw_slope.slope, 3), format_interval(*raw_slope.ci, 3)],
            [
                "Adjusted slope",
                format_number(adjusted_fit.slope, 3),
                format_interval(*adjusted_fit.ci, 3),
            ],
        ]
        elements: list[Element] = [
            Paragraph(
                self._causal_model.description,
                f" With strength s = {format_number(self.strength)}:",
            ),
            ItemList([str(variable) for variable in self._causal_model.variables]),
            Table([f"{self.data.height:,} rows", "Value", "95% interval"], table_rows),
            Paragraph(self.verdict),
        ]
        return Document(self._causal_model.title, elements)

    def build_chart(self) -> Chart:
        """Return a chart of three panels: the causal diagram, the raw data and the adjusted data.

        Each scatter plot shows its fitted line and a dashed line with the true effect as its slope.
        The lines have the SVG group ids `raw`, `adjusted` and `effect`. If z is a group indicator,
        the raw panel also has each group's line, with the id `within`.
        """
        model = self._causal_model
        raw_data = self.data
        z = raw_data["z"].to_numpy()[:MAX_PLOTTED_POINTS]
        color_scale: CategoricalColorScale | GradientColorScale = GradientColorScale(
            "z", z, (z.min(), z.max())
        )
        if model.is_grouped:
            color_scale = CategoricalColorScale("z", z, ["0", "1"])

        def build_scatter_panel(
            kind: str, rows: pl.DataFrame, slope: float, color: str, axis_label_suffix: str
        ) -> Panel:
            x, y = (rows[column].to_numpy()[:MAX_PLOTTED_POINTS] for column in "xy")
            name = f"{kind.title()} slope"
            marks: list[Mark] = [
                Points(x, y, color_scale=color_scale),
                _build_line_through_means(
                    rows, slope, color=color, width=2.2, label=name, gid=kind
                ),
                _build_line_through_means(
                    rows, self.effect, dash="dashed", width=1.3, label="True effect", gid="effect"
                ),
                *(self._build_within_group_lines() if rows is raw_data else ()),
            ]
            return Panel(
                marks,
                f"x{axis_label_suffix}",
                f"y{axis_label_suffix}",
                title=_format_labeled_value(name, slope),
            )

        effect_title = _format_labeled_value("True effect", self.effect)
        residuals = self.fit.residuals()
        panels = [
            Panel(
                self._build_diagram_marks(),
                title=effect_title,
                y_range=(-0.6, 1.4),
                hides_axes=True,
            ),
            build_scatter_panel("raw", raw_data, self.fit.raw.slope, palette.RAW_COLOR, ""),
            build_scatter_panel(
                "adjusted", residuals, self.fit.slope, palette.ADJUSTED_COLOR, " with z removed"
            ),
        ]
        truncation_note = (
            f" The first {MAX_PLOTTED_POINTS:,} rows are drawn."
            if raw_data.height > MAX_PLOTTED_POINTS
            else ""
        )
        title = f"{model.title}. {model.description}"
        return Chart(panels, title=title, caption=self.verdict + truncation_note)

    def _build_diagram_marks(self) -> list[Mark]:
        """Return the diagram's arrows and nodes. At strength 0, adjustable arrows are omitted."""
        arrows = [
            (*start, *end)
            for start, end, is_adjustable in self._causal_model.list_arrows()
            if self.strength or not is_adjustable
        ]
        x0, y0, x1, y1 = np.transpose(arrows)
        marks: list[Mark] = [
            build_segments(
                x0, y0, x1, y1, color=palette.TEXT_COLOR, width=1.4, arrows=True, gid="arrows"
            )
        ]
        for variable in self._causal_model.variables:
            name = variable.name if variable.is_observed else f"{variable.name} (unseen)"
            marks.append(
                TextMark(
                    name,
                    *variable.position,
                    font_size=text.LABEL_FONT_SIZE,
                    padding=5,
                    has_border=True,
                )
            )
        return marks

    def _build_within_group_lines(self) -> list[Line]:
        """Return the fitted line of y on x for each group of z, or [] without groups."""
        groups = self.data.partition_by("z") if self._causal_model.is_grouped else []
        return [
            _build_line_through_means(
                rows,
                fit("y ~ x", rows, vcov="iid").slope,
                color=palette.darken_color(palette.get_category_color(rows["z"][0])),
                label=f"Within z = {rows['z'][0]}",
                gid="within",
            )
            for rows in groups
        ]


def _format_labeled_value(label: str, value: float) -> str:
    return f"{label}: {typeset_minus_signs(f'{value:z.2f}')}"


def _build_line_through_means(rows: pl.DataFrame, slope: float, **style: Any) -> Line:
    """Return the line with `slope` through the means of `rows`, spanning their range of x."""
    x, y = rows["x"].to_numpy(), rows["y"].to_numpy()
    x_endpoints = np.array([x.min(), x.max()])
    return Line(x_endpoints, y.mean() + slope * (x_endpoints - x.mean()), **style)
