"""The worked example: the Frisch-Waugh-Lovell calculation of a fit's slope, step by step.

`compute` calculates the numbers, and `notation` formats the symbols and tables. The `*_sections`
modules and `exercises` generate the text, which `result` and `worksheet` arrange.
"""

from partialout.teaching.worked_example.result import WorkedExampleResult, build_worked_example
from partialout.teaching.worked_example.worksheet import Worksheet

__all__ = ["WorkedExampleResult", "Worksheet", "build_worked_example"]
