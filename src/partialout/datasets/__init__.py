"""The bundled example data sets. CREDITS.md in this directory lists their sources and licenses."""

from partialout.datasets.catalog import EXAMPLE_NAMES, EXAMPLE_PREFIX, get_example_path

__all__ = ["EXAMPLE_NAMES", "EXAMPLE_PREFIX", "get_example_path"]
