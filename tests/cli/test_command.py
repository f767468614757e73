"""Tests of the `partialout` command: subcommands, output formats, errors and exit statuses."""

import errno
import importlib.util
import inspect
import io
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import polars as pl
import pytest
from error_assertions import raises_error

import partialout as po
from partialout.cli import main
from partialout.cli.entry_point import _ROOT_COMMAND
from partialout.cli.model_options import MODEL_OPTION_GROUP

PENGUIN_ARGUMENTS = ("example:penguins", "bill_depth_mm ~ bill_length_mm + species")
CRIME_ARGUMENTS = ("example:statecrime", "murder ~ poverty + urban + single")
IV_ARGUMENTS = ("example:statecrime", "murder ~ urban | poverty ~ hs_grad")


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    """Return a function that runs the command and asserts its exit status.

    The function returns standard output on success, and standard error on failure.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.set_threshold", lambda count: None)

    def run_cli(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["partialout", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == status, stderr
        if status:
            assert stdout == ""
        return stderr if status else stdout

    return run_cli


@pytest.fixture
def assert_error(run_cli):
    """Return a function that asserts that a command line fails with the error `code`.

    The message must contain each of `fragments` and be printed as one line, with exit status 2.
    """

    def assert_error(arguments, code, *fragments):
        with raises_error(code, *fragments) as error_info:
            _ROOT_COMMAND(list(map(str, arguments)))
        assert run_cli(*arguments, status=2) == f"Error: {error_info.value}\n"
        assert "\n" not in str(error_info.value)

    return assert_error


def test_fit_prints_summary_and_saves_plot(run_cli, tmp_path):
    stdout = run_cli("fit", *PENGUIN_ARGUMENTS, "--summary", "--plot", "p.png")
    assert all(text in stdout for text in ("-0.08502", "0.1999", "reversed", "Gentoo"))
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["residual", "compare", "marginal", "stages", "grid", "3d"])
def test_fit_saves_each_plot_kind(run_cli, tmp_path, kind):
    file_name = "p.html" if kind == "3d" else "p.svg"
    run_cli("fit", "example:students", "y ~ x + z", "--plot", file_name, "--kind", kind)
    assert (tmp_path / file_name).stat().st_size > 5000


def test_options_match_fit_keywords(run_cli):
    flags = "-y lifeExp -x gdpPercap --control pop --absorb country --absorb year --weights pop"
    stdout = run_cli(
        "fit",
        "example:gapminder",
        *flags.split(),
        "--cluster",
        "country",
        "--level",
        0.9,
        "--json",
        "--summary",
    )
    actual_json = json.loads(stdout)
    expected_fit = po.fit(
        "lifeExp ~ gdpPercap + pop | country + year", po.example("gapminder"),
        weights="pop", cluster="country", level=0.9,
    )  # fmt: skip
    assert actual_json["ci"] == pytest.approx(expected_fit.ci)
    assert actual_json["summary"][0]["estimate"] == pytest.approx(expected_fit.slope)


def test_every_keyword_of_fit_is_an_option():
    assert inspect.signature(po.fit).parameters.keys() <= {
        option.name for option in MODEL_OPTION_GROUP.options
    }


@pytest.mark.parametrize(
    ("flags", "formula", "keywords"),
    [
        (
            "-y lifeExp -x gdpPercap --control year --log gdppercap --categorical year",
            "lifeExp ~ log(gdpPercap) + C(year)",
            {},
        ),
        (
            "lifeExp~continent+pop --contrast Asia Europe --base pop --log pop --where pop>1e6",
            "lifeExp ~ continent + log(pop)",
            {"contrast": ("Asia", "Europe"), "base": ["pop"], "where": "pop>1e6"},
        ),
        (
            "lifeExp~lag(gdpPercap) --time year --panel country --vcov DK --lags 2 --log lifeExp",
            "log(lifeExp) ~ lag(gdpPercap)",
            {"time": "year", "panel": "country", "vcov": "DK", "lags": 2},
        ),
        (
            "-y lifeExp -x gdpPercap --instruments year --counts year",
            "lifeExp ~ 1 | gdpPercap ~ year",
            {"counts": "year"},
        ),
    ],
)
def test_options_match_equivalent_formula(run_cli, flags, formula, keywords):
    actual_json = json.loads(run_cli("fit", "example:gapminder", *flags.split(), "--json"))
    expected_fit = po.fit(formula, "example:gapminder", **keywords)
    assert [actual_json["slope"], actual_json["se"], actual_json["raw"]["slope"]] == pytest.approx(
        [expected_fit.slope, expected_fit.se, expected_fit.raw.slope]
    )
    assert actual_json["sentence"] == expected_fit.sentence


@pytest.mark.parametrize(
    ("subcommand", "model", "flags", "compute_expected"),
    [
        ("slope", CRIME_ARGUMENTS, "", lambda fit: fit),
        ("summary", CRIME_ARGUMENTS, "", lambda fit: fit.summary()),
        ("levels", ("example:penguins", "body_mass_g ~ species + sex"), "", po.Fit.levels),
        (
            "decompose", CRIME_ARGUMENTS, "--group a=urban --group a=single",
            lambda fit: fit.decompose({"a": ["urban", "single"]}),
        ),
        (
            "specifications", CRIME_ARGUMENTS,
            "--set raw= --set u=urban --stars --rename urban=Town",
            lambda fit: fit.specifications(
                {"raw": [], "u": ["urban"]}, stars=True, labels={"urban": "Town"}
            ),
        ),
        ("specifications", CRIME_ARGUMENTS, "--all", lambda fit: fit.specifications("all")),
        ("by", PENGUIN_ARGUMENTS, "--by sex", lambda fit: fit.by("sex")),
        ("balance", CRIME_ARGUMENTS, "", lambda fit: fit.balance()),
        ("flexible", CRIME_ARGUMENTS, "", lambda fit: fit.flexible()),
        ("shape", CRIME_ARGUMENTS, "--cut 12 --cut 15", lambda fit: fit.shape([12, 15])),
        ("influence", CRIME_ARGUMENTS, "--label state", lambda fit: fit.influence(label="state")),
        (
            "sensitivity", CRIME_ARGUMENTS, "--benchmark urban --multiple 2",
            lambda fit: fit.sensitivity("urban", [2]),
        ),
        ("uncertainty", CRIME_ARGUMENTS, "--draws 99", lambda fit: fit.uncertainty(99)),
        ("first_stage", IV_ARGUMENTS, "", lambda fit: fit.first_stage),
        ("shape", IV_ARGUMENTS, "--of reduced-form", lambda fit: fit.reduced_form.shape()),
    ],
)  # fmt: skip
def test_ask_matches_fit_method(run_cli, subcommand, model, flags, compute_expected):
    expected = compute_expected(po.fit(model[1], model[0]))
    arguments = ("ask", subcommand, *model, *flags.split())
    assert run_cli(*arguments).strip() == str(expected).strip()
    assert json.loads(run_cli(*arguments, "--format", "json")) == expected.to_dict()


def test_ask_flexible_accepts_learner(run_cli):
    from sklearn.linear_model import Ridge

    flags = ("--learner", "sklearn.linear_model.Ridge", "--folds", 3, "--format", "json")
    expected = po.fit(CRIME_ARGUMENTS[1], CRIME_ARGUMENTS[0]).flexible(Ridge(), 3)
    assert (
        json.loads(run_cli("ask", "flexible", *CRIME_ARGUMENTS, *flags))["slope"] == expected.slope
    )


@pytest.mark.parametrize("subcommand", ["slope", "decompose"])
def test_ask_writes_every_format(run_cli, tmp_path, subcommand):
    from openpyxl import load_workbook

    arguments = ("ask", subcommand, *CRIME_ARGUMENTS)
    for file_name, expected_text in {
        "a.md": "| ",
        "a.tex": r"\begin{document}",
        "a.html": "<table",
    }.items():
        assert run_cli(*arguments, "-o", file_name) == ""
        assert expected_text in (tmp_path / file_name).read_text(encoding="utf-8")
    assert run_cli(*arguments, "--table-only").splitlines()[1].startswith(r"\begin{tabular}")
    run_cli(*arguments, "-o", "a.xlsx", "--plot", "a.svg", "--title", "Crime")
    assert load_workbook(tmp_path / "a.xlsx").active.max_row > 2
    assert "Crime" in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_fit_reads_standard_input(run_cli, monkeypatch):
    text = po.example("students").write_csv(separator=";").encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    assert json.loads(run_cli("fit", "-", "y ~ x + z", "--json"))["slope"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("output_format", "expected_text"),
    [("text", "18 + 4z"), ("markdown", "| "), ("latex", r"\begin{document}"), ("html", "<table")],
)
def test_steps_writes_each_format(run_cli, output_format, expected_text):
    assert expected_text in run_cli(
        "steps", "example:students", "y ~ x + z", "--format", output_format
    )


def test_steps_writes_worksheet_and_answer_key(run_cli):
    worked_example = po.fit("y ~ x + z", "example:students").steps()
    for flag, build_document in {
        "--worksheet": worked_example.worksheet,
        "--answer-key": worked_example.answer_key,
    }.items():
        assert (
            run_cli("steps", "example:students", "y ~ x + z", flag).strip()
            == str(build_document()).strip()
        )


def test_scenario_prints_and_saves_data_and_plot(run_cli, tmp_path):
    scenario = po.scenario("collider", n=50, strength=2)
    stdout = run_cli(
        "scenario", "collider", "-n", 50, "--strength", 2, "-o", "c.parquet", "--plot", "c.svg"
    )
    assert stdout.strip() == str(scenario).strip()
    assert pl.read_parquet(tmp_path / "c.parquet").equals(scenario.data)
    assert (tmp_path / "c.svg").exists()


def test_report_omits_directory_from_command(run_cli, tmp_path):
    po.example("students").write_csv(tmp_path / "class.csv")
    run_cli("report", tmp_path / "class.csv", "y ~ x + z", "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "partialout report class.csv" in page
    assert tmp_path.name not in page


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "dta"])
def test_residualize_preserves_rows_and_other_columns(run_cli, tmp_path, suffix):
    (tmp_path / "in.csv").write_text(
        "id,z,x,y\n007,1,5,25\n=B,2,2.5,22\nC,3,5,28\nD,4,7.5,38\nE,5,5,37\nF,,1,1\n"
    )
    run_cli("residualize", "in.csv", "x", "Y", "--control", "z", "-o", f"out.{suffix}")
    from partialout.io.readers import open_table

    column_types = {"id": "label", "x": "number", "y": "number", "z": "number"}
    output_frame = (
        open_table(tmp_path / f"out.{suffix}", column_types).read_columns(column_types).frame
    )
    assert output_frame["y"].to_list() == pytest.approx([3, -4, -2, 4, -1, None])
    assert output_frame["z"].to_list() == [1, 2, 3, 4, 5, None]
    assert output_frame["id"][0] == "007"


def test_residualize_replaces_stata_column_with_missing_codes(run_cli, tmp_path):
    import pandas as pd
    import pyreadstat

    frame = pd.DataFrame({"z": [1.0, 2, 3, 4, 5, 6], "y": [25.0, 22.0, 28.0, 38.0, 37.0, "a"]})
    pyreadstat.write_dta(frame, tmp_path / "in.dta", missing_user_values={"y": ["a"]})
    run_cli("residualize", "in.dta", "y", "--control", "z", "-o", "out.dta")
    assert list(pd.read_stata(tmp_path / "out.dta").y[:5]) == pytest.approx([3, -4, -2, 4, -1])


def test_streamed_residualize_requires_parquet_output(run_cli, assert_error, tmp_path):
    (tmp_path / "parts").mkdir()
    students = po.example("students")
    students[:2].write_parquet(tmp_path / "parts/a.parquet")
    students[2:].write_parquet(tmp_path / "parts/b.parquet")
    run_cli("residualize", "parts", "y", "--control", "z", "--suffix", "_r", "-o", "out.parquet")
    output_frame = pl.read_parquet(tmp_path / "out.parquet")
    assert output_frame.drop("y_r").equals(students)
    assert output_frame["y_r"].to_list() == pytest.approx([3, -4, -2, 4, -1])
    for input_path in ("parts", "parts/*.parquet"):
        for output_path in ("parts/a.parquet", "parts/new.parquet"):
            assert_error(
                ("residualize", input_path, "y", "-o", output_path), "output_overwrites_input"
            )
    assert_error(
        ("residualize", "parts", "y", "-o", "out.csv"), "wrong_output_extension", "Parquet"
    )


def test_simulate_and_explore_write_output(run_cli, tmp_path, monkeypatch):
    simulation_options = ("--slope-x", 2, "--slope-z", -2, "--correlation", 0.8)
    assert pl.read_csv(io.StringIO(run_cli("simulate", *simulation_options))).equals(
        po.simulate(2, -2, 0.8)
    )
    run_cli("simulate", *simulation_options, "-o", "s.parquet", "--plot", "s.pdf")
    assert pl.read_parquet(tmp_path / "s.parquet").equals(po.simulate(2, -2, 0.8))
    opened_urls = []
    monkeypatch.setattr("webbrowser.open", opened_urls.append)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    run_cli("explore", "-o", "e.html")
    assert "<input" in (tmp_path / "e.html").read_text()
    assert not opened_urls
    run_cli("explore")
    assert opened_urls[0].endswith("explorer.html")


@pytest.mark.parametrize(
    ("arguments", "code", "fragment"),
    [
        (("fit", "none.csv", "y ~ x"), "file_not_found", "none.csv"),
        (("fit", "example:penguins"), "model_not_specified", "bill_depth_mm"),
        (("fit", "example:penguins", "-y", "year"), "model_not_specified", "-x"),
        (("fit", "example:penguins", "-x", "year"), "model_not_specified", "-y"),
        (("fit", "example:penguins", "bill_depth ~ year"), "unknown_column", "bill_depth_mm"),
        (("fit", *PENGUIN_ARGUMENTS, "--kind", "grid"), "missing_required_parameter", "--plot"),
        (("fit", *PENGUIN_ARGUMENTS, "--plot", "p.doc"), "wrong_output_extension", ".png"),
        (("fit", *PENGUIN_ARGUMENTS, "--plot", "no/p.png"), "output_directory_missing", "no/p.png"),
        (("fit", *PENGUIN_ARGUMENTS, "--level", "95"), "invalid_parameter", "0.95"),
        (("fit", *PENGUIN_ARGUMENTS, "--vcov", "?"), "invalid_parameter", "HC0"),
        (("fit", *PENGUIN_ARGUMENTS, "--log", "year"), "unknown_term", "year"),
        (
            ("fit", *CRIME_ARGUMENTS, "--log", "urban", "--categorical", "urban"),
            "conflicting_parameters",
            "urban",
        ),
        (("ask", "shape", *CRIME_ARGUMENTS, "--format", "excel"), "wrong_output_extension", "-o"),
        (("ask", "shape", *CRIME_ARGUMENTS, "-o", "a.doc"), "wrong_output_extension", "--format"),
        (
            ("ask", "shape", *CRIME_ARGUMENTS, "--table-only", "--format", "html"),
            "conflicting_parameters",
            "latex",
        ),
        (
            ("ask", "decompose", *CRIME_ARGUMENTS, "--group", "urban"),
            "invalid_parameter",
            "background=age",
        ),
        (
            ("ask", "flexible", *CRIME_ARGUMENTS, "--learner", "forest"),
            "learner_import_failed",
            "forest",
        ),
        (("ask", "first-stage", *CRIME_ARGUMENTS), "instruments_required", "instruments="),
        (("report", *PENGUIN_ARGUMENTS, "-o", "r.txt"), "wrong_output_extension", ".html"),
        (
            ("simulate", "--slope-x", 1, "--slope-z", 1, "--correlation", 1),
            "invalid_parameter",
            "correlation",
        ),
        (("scenario", "colider"), "invalid_parameter", "confounder"),
        (
            ("steps", "example:students", "y ~ x", "--worksheet", "--answer-key"),
            "conflicting_parameters",
            "--answer-key",
        ),
    ],
)
def test_invalid_arguments_print_one_line_error(assert_error, tmp_path, arguments, code, fragment):
    assert_error(arguments, code, fragment)
    assert not list(tmp_path.iterdir())


def test_input_file_is_never_overwritten(assert_error, tmp_path):
    po.example("students").write_csv(tmp_path / "in.csv")
    original_bytes = (tmp_path / "in.csv").read_bytes()
    assert_error(("residualize", "in.csv", "y", "-o", "./in.csv"), "output_overwrites_input")
    assert_error(
        ("ask", "slope", "in.csv", "y~x", "--format=text", "-oin.csv"), "output_overwrites_input"
    )
    assert (tmp_path / "in.csv").read_bytes() == original_bytes


def test_scheduler_requires_dask(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    # A lazy import resolves only once, so load a new instance of the module.
    module_spec = importlib.util.find_spec("partialout.cli.model_options")
    module_spec.loader.exec_module(module := importlib.util.module_from_spec(module_spec))
    model_options = module.ModelOptions("d.parquet", scheduler="127.0.0.1:0", formula="y ~ x")
    with raises_error("dask_not_installed", "[dask]"), model_options.open_fit():
        pass


def test_fit_runs_on_dask_scheduler(run_cli, tmp_path):
    from distributed import LocalCluster

    po.example("students").write_parquet(tmp_path / "d.parquet")
    with LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as cluster:
        stdout = run_cli(
            "fit",
            tmp_path / "d.parquet",
            "y ~ x + z",
            "--json",
            "--scheduler",
            cluster.scheduler_address,
        )
    assert json.loads(stdout)["slope"] == pytest.approx(2)


def run_steps_subprocess(stdout_target, **environment):
    return subprocess.run(
        [sys.executable, "-m", "partialout", "steps", "example:students", "y ~ x + z"],
        stdout=stdout_target, stderr=subprocess.PIPE, env=os.environ | environment, check=False,
    )  # fmt: skip


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_prints_one_line_error():
    with Path("/dev/full").open("wb") as full_device:
        process = run_steps_subprocess(full_device)
    (line,) = process.stderr.decode().splitlines()
    assert line.startswith("Error: ") and os.strerror(errno.ENOSPC) in line
    assert process.returncode == 1


def test_broken_pipe_exits_without_message():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = run_steps_subprocess(write_fd)
    os.close(write_fd)
    assert (process.returncode, process.stderr) == (1, b"")


def test_output_is_utf8_regardless_of_system_encoding():
    process = run_steps_subprocess(subprocess.PIPE, PYTHONIOENCODING="cp1252")
    assert "Σ" in process.stdout.decode("utf-8")


def test_help_loads_no_heavy_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "partialout", "fit", "--help"],
        capture_output=True, text=True, check=True,
    )  # fmt: skip
    loaded_packages = {
        line.rpartition("|")[2].strip().partition(".")[0] for line in process.stderr.splitlines()
    }
    assert "--control" in process.stdout
    assert not loaded_packages & {
        "numpy",
        "polars",
        "scipy",
        "matplotlib",
        "numba",
        "plotly",
        "rich",
    }


def test_version_option_prints_the_installed_version(run_cli):
    assert run_cli("--version").split()[-1] == version("partialout")
