"""One package for each diagnostic, the `registry` that declares them, and their shared modules.

- `registry`, `declarations`: the entries that `Fit`, the report and the command read, and their
types.
- `report_context`, `option_parsers`: the inputs of a diagnostic in the report and in the command.
- `instrument_requirements`: the errors for a fit with, or without, instruments.
- `base`, `verdicts`: the base classes of the results, and the causes of a check's status.
- `plot_helpers`, `workbook_rows`: shared builders of tables, charts and workbook rows.
- `overview`, `headline`, `fit_serialization`: the printed form, the sentence and the JSON of a fit.

This module imports nothing, because `partialout --help` loads the registry.
"""
