"""The commands that select many columns by pattern."""

import json
import sys

import polars as pl
import pytest

import partialout as po
from partialout.cli import main

BILL_COLUMNS = ["bill_length_mm", "bill_depth_mm"]


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["partialout", *arguments])
        with pytest.raises(SystemExit, match="0"):
            main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.set_threshold", lambda count: None)
    return run_main


def test_correlations_equal_the_function(run_command, tmp_path):
    output = run_command(
        "correlations", "example:penguins", "--pattern", "bill_*", "--control", "species",
        "--correction", "none", "--format", "json", "--plot", "r.svg",
    )  # fmt: skip
    expected = po.compute_partial_correlations("example:penguins", BILL_COLUMNS, "species")
    assert json.loads(output)["table"] == expected.to_dict()["table"]
    assert "Adjusted" in (tmp_path / "r.svg").read_text()


def test_pattern_skips_the_controls(run_command):
    run_command(
        "residualize", "example:penguins", "--pattern", "*_mm", "--control", "flipper_length_mm",
        "--preserve", "species", "--missing", "columnwise", "-o", "out.parquet",
    )  # fmt: skip
    penguins, output = po.example("penguins"), pl.read_parquet("out.parquet")
    expected = po.residualize(
        penguins, BILL_COLUMNS, controls="flipper_length_mm", preserve="species"
    )
    assert output["bill_depth_mm"].to_list() == pytest.approx(expected["bill_depth_mm"].to_list())
    assert output["flipper_length_mm"].to_list() == penguins["flipper_length_mm"].to_list()


def test_slopes_equal_the_function(run_command, tmp_path):
    arguments = (
        "slopes",
        "example:penguins",
        "--pattern",
        "*_mm",
        "-x",
        "sex",
        "--control",
        "species",
    )
    output = run_command(
        *arguments, "--correction", "permutation", "--permutations", "49", "--format", "json",
        "--plot", "slopes.svg", "--kind", "volcano",
    )  # fmt: skip
    expected = po.fit_slopes(
        "example:penguins", [*BILL_COLUMNS, "flipper_length_mm"], "sex", "species",
        correction="permutation", permutations=49,
    )  # fmt: skip
    assert json.loads(output) == expected.to_dict()
    assert "standardized slope" in (tmp_path / "slopes.svg").read_text()
    assert "Outcome mean" in run_command(*arguments, "--journal")
