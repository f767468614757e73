"""Heat maps of the raw and the adjusted correlations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from partialout.execution.blocks import FloatArray
from partialout.rendering.charts import Chart, Panel, TextMark, build_heat_map_panel
from partialout.rendering.numbers import typeset_minus_signs

_MAX_ANNOTATED_COLUMNS = 7


def build_correlation_chart(
    names: Sequence[str], raw: FloatArray, adjusted: FloatArray, key_title: str, caption: str
) -> Chart:
    """Return heat maps of the matrices `raw` and `adjusted`, side by side on one color scale."""
    matrices = np.where(np.eye(len(names)), np.nan, [raw, adjusted])
    limit = float(np.nanmax(np.abs(matrices), initial=0))

    def build_panel(matrix: FloatArray, title: str) -> Panel:
        panel = build_heat_map_panel(matrix, names, names, "", "", key_title, limit)
        marks = list(panel.marks)
        if len(names) <= _MAX_ANNOTATED_COLUMNS:
            marks += [
                TextMark(typeset_minus_signs(f"{r:z.2f}"), column, row)
                for (row, column), r in np.ndenumerate(matrix)
                if not np.isnan(r)
            ]
        ticks = [(float(index), label) for index, label in enumerate(panel.row_labels) if label]
        return replace(panel, marks=marks, title=title, x_ticks=ticks, height=260.0)

    panels = [build_panel(matrices[0], "Raw"), build_panel(matrices[1], "Adjusted")]
    return Chart(panels, caption=caption)
