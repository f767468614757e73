"""Tests that a notebook shows each `plot()` once, and that file output never imports pyplot."""

import base64
import io
import os
import subprocess
import sys

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from PIL import Image

SETUP_SOURCE = """
import partialout as po
fit = po.fit("y ~ x + z", po.simulate(2, -2, 0.8, n=40))
"""
# Cell source, and the expected image count. The cells run in this order, in one kernel.
IMAGE_COUNT_BY_CELL = {
    "fit.plot()": 1,
    "import matplotlib.pyplot as plt": 0,
    "fit.plot();": 1,
    "figure = fit.plot()": 1,
    "figure": 1,
    "fit.plot()\nplt.show()": 1,
    "fit.plot().show()": 1,
    "display(fit.plot())": 1,
    "for kind in ('residual', 'overlay'):\n    fit.plot(kind)": 2,
    "fit.plot('compare')\nfit.plot('residual')": 2,
    "_, ax = plt.subplots()\nfit.plot(ax=ax)": 1,
    "_, axes = plt.subplots(2)\nfit.plot(ax=axes[0])\nfit.plot('residual', ax=axes[1])": 1,
    "figure = fit.plot()\nplt.close(figure)": 0,
    "figure = fit.plot()\nplt.close(figure)\nfigure": 1,
    "with plt.ioff():\n    figure = fit.plot()\nfigure": 1,
    "plt.close(figure)": 0,
    "fit.influence().plot()": 1,
    "po.visualize(2, -2, 0.8)": 1,
    "po.scenario('confounder').plot()": 1,
    "fit.save_plot('plot.png')\nfit.report('report.html');": 0,
    "assert not plt.get_fignums()": 0,
}


@pytest.fixture(scope="module")
def cell_images(tmp_path_factory):
    """The images that each cell displayed in a Jupyter kernel, keyed by the cell's source."""
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, [SETUP_SOURCE, *IMAGE_COUNT_BY_CELL]))
    )
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    directory = str(tmp_path_factory.mktemp("notebook"))
    NotebookClient(notebook, timeout=300).execute(cwd=directory, env=environment)
    images_by_source = {}
    for cell in notebook.cells:
        assert not any(output.output_type == "error" for output in cell.outputs), cell
        encoded_images = filter(
            None, (output.get("data", {}).get("image/png") for output in cell.outputs)
        )
        images_by_source[cell.source] = [
            Image.open(io.BytesIO(base64.b64decode(png))) for png in encoded_images
        ]
    return images_by_source


def test_notebook_shows_each_figure_once_and_in_order(cell_images):
    assert {
        source: len(cell_images[source]) for source in IMAGE_COUNT_BY_CELL
    } == IMAGE_COUNT_BY_CELL
    two_panel_image, one_panel_image = cell_images["fit.plot('compare')\nfit.plot('residual')"]
    assert two_panel_image.width > one_panel_image.width


def run_script(source, directory):
    subprocess.run([sys.executable, "-c", SETUP_SOURCE + source], cwd=directory, check=True)


def test_script_shows_and_saves_through_pyplot(tmp_path):
    (tmp_path / "recording_backend.py").write_text("""
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

shown_figures = []

class FigureManager(FigureManagerBase):
    def show(self):
        shown_figures.append(self.canvas.figure)

class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager
""")
    source = """
import matplotlib.pyplot as plt
from recording_backend import shown_figures
plt.switch_backend("module://recording_backend")
figures = [po.visualize(2, -2, 0.8), po.scenario("confounder").plot()]
figures += [fit.shape().plot(), fit.plot()]
plt.savefig("pyplot.png")
figures[-1].savefig("figure.png")
assert plt.gca() is figures[-1].axes[0]
plt.show(block=False)
assert shown_figures == figures
figures[0].show()
assert shown_figures == [*figures, figures[0]]
"""
    run_script(source, tmp_path)
    pyplot_pixels, figure_pixels = (
        np.array(Image.open(tmp_path / f"{stem}.png")) for stem in ("pyplot", "figure")
    )
    assert np.array_equal(pyplot_pixels, figure_pixels) and pyplot_pixels.min() < 100


def test_file_output_and_callers_axes_never_import_pyplot(tmp_path):
    source = """
import sys
from matplotlib.figure import Figure
from partialout.cli import main
from partialout.toolkit.pages import render_chart_svg
from partialout.toolkit.slides import render_result_slide
import partialout.app.server

for suffix in ("png", "svg", "pdf", "html"):
    fit.save_plot(f"fit.{suffix}")
fit.shape().save_plot("shape.png")
fit.report("report.html")
fit.plot(ax=Figure().subplots())
# The app's two chart formats.
assert render_result_slide(fit) and render_chart_svg(fit.build_chart(), 400)
sys.argv = ["partialout", "fit", "example:students", "y ~ x + z", "--plot", "command.png"]
try:
    main()
except SystemExit as status:
    assert status.code == 0
assert "matplotlib.pyplot" not in sys.modules
"""
    run_script(source, tmp_path)
    assert (tmp_path / "command.png").exists()
