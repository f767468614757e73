"""Format-independent charts and documents, and their renderers. No statistics are computed here.

The subpackages are `charts`, `documents` and `pages` (self-contained HTML pages). `numbers` formats
numbers, `symbols` escapes text and tokenizes mathematics, and `plottable` has the base class of
results that have a chart.
"""
