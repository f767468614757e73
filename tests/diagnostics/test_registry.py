"""The diagnostic registry: each entry appears in `Fit`, in the report and in `partialout ask`."""

import inspect
import re
from pathlib import Path

import pytest
from error_assertions import raises_error

import partialout as po
from partialout import diagnostics
from partialout.cli import diagnostic_commands
from partialout.diagnostics import registry
from partialout.diagnostics.declarations import CommandOption, Diagnostic, ReportSection
from partialout.diagnostics.registry import DIAGNOSTICS

OLS_FORMULA = "murder ~ poverty + urban + single"
IV_FORMULA = "murder ~ urban | poverty ~ hs_grad"


def get_commands():
    """Return the subcommands of `partialout ask`, by name."""
    return {command.name: command for command in diagnostic_commands.build_ask_commands()}


def read_section_ids(fit, directory):
    """Write the report of `fit` in `directory`, and return its section ids in page order."""
    page = fit.report(directory / "report.html").read_text(encoding="utf-8")
    return re.findall(r'<details id="(\w+)"', page)


@pytest.mark.parametrize("entry", DIAGNOSTICS, ids=lambda entry: entry.name)
def test_each_entry_has_its_method_command_and_exported_result_type(entry):
    method, command = (
        getattr(po.Fit, entry.name),
        get_commands()[entry.name.removeprefix("compute_").replace("_", "-")],
    )
    assert command.help == entry.command_help
    options = command.params[: len(entry.command_options)]
    receiver = method if entry.parse_options is dict else entry.parse_options
    inspect.signature(receiver).bind_partial(**{option.name: None for option in options})
    for option, declaration in zip(options, entry.command_options, strict=True):
        assert option.opts == declaration.usage.split()[:1]
    return_type = inspect.signature(method).return_annotation
    assert return_type.__name__ in po.__all__


def test_each_diagnostic_package_has_one_entry():
    packages = list(Path(diagnostics.__file__).parent.glob("*/result.py"))
    non_methods = {"correlations", "event_study", "instruments", "slopes"}
    packages = [path for path in packages if path.parent.name not in non_methods]
    assert len({entry.name for entry in DIAGNOSTICS}) == len(DIAGNOSTICS) == len(packages)


def test_report_orders_sections_by_position(tmp_path):
    fit = po.fit(OLS_FORMULA, "example:statecrime", vcov="iid")
    expected_ids = [
        "uncertainty", "influence", "shape", "flexible", "specifications", "sensitivity",
        "decompose",
    ]  # fmt: skip
    section_ids = read_section_ids(fit, tmp_path)
    assert [name for name in section_ids if name in expected_ids] == expected_ids


def test_new_entry_appears_in_report_and_command(monkeypatch, tmp_path, capsys):
    shape_result = po.fit(OLS_FORMULA, "example:statecrime").shape(4)
    entry = Diagnostic(
        name="quantile_bins",
        supports_instruments=False,
        command_help="Bin x at its quantiles.",
        command_options=[CommandOption("--count N", "The number of bins.")],
        report_section=ReportSection(title="Quantile bins", run=lambda context: shape_result),
    )
    for module in (registry, diagnostic_commands):
        monkeypatch.setattr(module, "DIAGNOSTICS", (*DIAGNOSTICS, entry))
    monkeypatch.setattr(po.Fit, entry.name, lambda fit, count: fit.shape(count), raising=False)

    arguments = ["example:statecrime", OLS_FORMULA, "--count", "4"]
    get_commands()["quantile-bins"](arguments, standalone_mode=False)
    assert capsys.readouterr().out.strip() == str(shape_result).strip()
    assert entry.name in read_section_ids(po.fit(OLS_FORMULA, "example:statecrime"), tmp_path)
    iv_fit = po.fit(IV_FORMULA, "example:statecrime")
    assert entry.name not in read_section_ids(iv_fit, tmp_path)
    with raises_error("unsupported_with_instruments", entry.name):
        registry.validate_support(entry.name, iv_fit._fitted_model)
