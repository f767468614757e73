"""The declarations of the diagnostics. Importing them loads no third-party library."""

from partialout.diagnostics.declarations import CommandOption, Diagnostic
from partialout.diagnostics.option_parsers import parse_label_pairs
from partialout.diagnostics.registry import BENCHMARK_OPTION, DIAGNOSTICS, LEAVE_OUT_OPTION

__all__ = [
    "BENCHMARK_OPTION",
    "DIAGNOSTICS",
    "LEAVE_OUT_OPTION",
    "CommandOption",
    "Diagnostic",
    "parse_label_pairs",
]
