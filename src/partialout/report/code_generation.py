"""Generation of the Python code that reproduces a report."""

from pathlib import Path

from partialout.estimation.fitted_model import FittedModel
from partialout.report.options import ReportOptions
from partialout.text_formatting import format_python_call

_MAX_LINE_WIDTH = 80


def format_report_script(fit: FittedModel, options: ReportOptions, file_name: str) -> str:
    """Return the Python code that refits `fit` and writes the report to `file_name` with `options`.

    Files are named without their directories, which would disclose paths on the user's machine. The
    result is empty for one group of a `by` fit.
    """
    if fit.settings.group_conditions:
        return ""  # For one group of `by`, the original call would fit all the rows.
    spec, input_path = fit.sample.spec, fit.sample.source.input_path
    data_expression = "data" if input_path is None else repr(Path(input_path).name)
    leading_arguments = (
        [f"data={data_expression}"]
        if spec.formula is None
        else [repr(spec.formula), data_expression]
    )
    report_keywords = {name: value for name, value in vars(options).items() if value}
    lines = [
        "import partialout as po\n",
        format_python_call("fit = po.fit", leading_arguments, spec.fit_arguments, _MAX_LINE_WIDTH),
        format_python_call(
            f"fit{_get_iv_stage_accessor(fit)}.report",
            [repr(file_name)],
            report_keywords,
            _MAX_LINE_WIDTH,
        ),
    ]
    return "\n".join(lines)


def _get_iv_stage_accessor(fit: FittedModel) -> str:
    """Return the attribute access, such as ".first_stage", from an instrumented fit to `fit`.

    The result is empty if `fit` is not an auxiliary regression of an instrumented fit.
    """
    spec = fit.sample.spec
    if fit.instruments or not spec.instruments:
        return ""
    if fit.y_term.term in spec.terms:
        return ".first_stage"
    return ".least_squares" if fit.x_term.term in spec.terms else ".reduced_form"
