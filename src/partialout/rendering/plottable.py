"""The base class of results that have a chart."""

import os
from abc import abstractmethod
from typing import Any

lazy from matplotlib.figure import Figure

from partialout.rendering import charts
from partialout.rendering.documents import Printable


class Plottable(Printable):
    """A result that has a chart as well as printable text."""

    @abstractmethod
    def build_chart(self) -> charts.Chart:
        """Return the format-independent description of the result's plot."""

    def plot(
        self,
        ax: Any = None,
        *,
        title: str | None = None,
        x_label: str | None = None,
        y_label: str | None = None,
        caption: bool | str = True,
    ) -> Figure:
        """Draw the chart on a new pyplot figure, or on `ax`, and return the Figure.

        `title`, `x_label` and `y_label` override the default text. `caption` is True for the
        default caption, False for none, or the text to print.
        """
        return charts.plot_chart(
            self.build_chart().with_text_overrides(title, x_label, y_label, caption), ax
        )

    def save_plot(self, path: str | os.PathLike[str], **text_overrides: Any) -> None:
        """Write the chart to `path` as .png, .svg, .pdf, or .html with tooltips.

        `text_overrides` are `title`, `x_label`, `y_label` and `caption`, as for `plot`.
        """
        charts.validate_chart_path(path)
        charts.save_chart(self.build_chart().with_text_overrides(**text_overrides), path)
