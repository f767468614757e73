"""Tests that each messy reference file gives the slope of its clean table, or a known error."""

import json
from pathlib import Path

import pytest
from error_assertions import raises_error

import partialout as po

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
INPUT_CASES = json.loads((REFERENCE_DIRECTORY / "inputs.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", INPUT_CASES, ids=lambda case: case["file"])
def test_reference_input_gives_the_expected_slope_or_error(case, capfd):
    path = REFERENCE_DIRECTORY / "inputs" / case["file"]
    if "error" in case:
        with raises_error(*case["error"]):
            po.fit(case["formula"], path)
    else:
        fit = po.fit(case["formula"], path, **case.get("options", {}))
        assert (fit.slope, fit.n) == (pytest.approx(case["slope"], rel=1e-8), case["n"])
        assert case.get("note", "") in " ".join(fit.notes)
    assert capfd.readouterr().err == ""
