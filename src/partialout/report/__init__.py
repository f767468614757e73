"""The offline HTML report of a fit. It arranges results and computes no statistics.

`writer` renders the template from a `contents.ReportContents`, given the `options`. `full_page`
builds the contents from the diagnostics that `checks` runs, and `aggregate_page` from the
statistics that pass `disclosure_control`. `stages`, `row_sampling` and `scene` compute the animated
plot, which the scripts only draw. `code_generation` writes the code that reproduces the report.
"""

from partialout.report.writer import validate_report_path, write_report

__all__ = ["validate_report_path", "write_report"]
