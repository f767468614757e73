"""Encoding of matplotlib figures as PNG, SVG and PDF bytes."""

import io
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_FILE_DPI = 200
_MAX_VECTOR_FILE_BYTES = 950_000
_EXPORT_RC_PARAMS = frozendict(
    {
        "pdf.fonttype": 42,  # Journals reject the default, Type 3.
        "svg.hashsalt": "partialout",  # Makes the output deterministic.
        "svg.image_inline": True,
        "savefig.bbox": None,
    }
)
_METADATA_WITHOUT_DATE: frozendict[str, Any] = frozendict(
    {"png": None, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
)
_RC_PARAMS_LOCK = threading.RLock()


class ChartFigure(Figure):
    """A Figure that draws unhinted text and limits the size of vector files."""

    def draw(self, renderer: Any) -> None:
        # Unhinted glyphs have the widths that the layout assumed, and are 5 ms faster to draw.
        with _override_rc_params({"text.hinting": "no_hinting"}):
            super().draw(renderer)

    def savefig(self, fname: Any, **options: Any) -> None:
        """Save the figure to `fname`, with run-length compression by default for PNG.

        Unless `options` sets the dpi, it is lowered to keep an SVG or PDF file under about 1 MB.
        """
        file_format = (options.get("format") or str(fname).rpartition(".")[2]).lower()
        if file_format in ("svg", "pdf") and "dpi" not in options:
            options["dpi"] = _select_vector_dpi(self, file_format)
        if file_format == "png":  # Up to twice as fast as the default, for a slightly larger file.
            options.setdefault("pil_kwargs", {"compress_type": zlib.Z_RLE})
        super().savefig(fname, **options)


def encode_figure(figure: Figure, file_format: str, **options: Any) -> bytes:
    """Return `figure` encoded in `file_format`, which is "png", "svg" or "pdf"."""
    buffer = io.BytesIO()
    if file_format == "png":
        options.setdefault("dpi", _FILE_DPI)
    with _override_rc_params(_EXPORT_RC_PARAMS):
        figure.savefig(
            buffer, format=file_format, metadata=_METADATA_WITHOUT_DATE[file_format], **options
        )
    return buffer.getvalue()


@contextmanager
def _override_rc_params(overrides: Mapping[Any, Any]) -> Iterator[None]:
    """Apply `overrides` to matplotlib's global rcParams, and restore those keys on exit.

    `matplotlib.rc_context` restores every key, so concurrent threads would leak their settings.
    """
    with _RC_PARAMS_LOCK:
        previous_values = {name: matplotlib.rcParams[name] for name in overrides}
        matplotlib.rcParams.update(overrides)
        try:
            yield
        finally:
            matplotlib.rcParams.update(previous_values)


def _select_vector_dpi(figure: Figure, file_format: str) -> float:
    """Return a dpi at which `figure` in `file_format` is under `_MAX_VECTOR_FILE_BYTES`.

    The result is at least 50, even if the file is then larger. The dpi affects only rasterized
    scatter layers, so a figure without them gets `_FILE_DPI`.
    """
    dpi: float = _FILE_DPI
    if not any(collection.get_rasterized() for ax in figure.axes for collection in ax.collections):
        return dpi
    while dpi > 50:
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, dpi=dpi)
        if buffer.tell() < _MAX_VECTOR_FILE_BYTES:
            break
        dpi = max(dpi * 0.95 * (_MAX_VECTOR_FILE_BYTES / buffer.tell()) ** 0.75, 50)
    return dpi
