"""Tests that each diagnostic of each model type prints the same result for equivalent inputs."""

import copy
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error

import partialout as po
from partialout.report import checks
from partialout.sources import local_streams

PANEL_OPTIONS = {"time": "year", "panel": "firm"}
MODELS = {
    "singletons": (
        "y ~ x + z + incomplete | sparse_firm + year",
        {"weights": "w", "x_unit": "cm"},
        "CR2",
    ),
    "levels": ("y ~ arm + z + g | firm", {"contrast": ("low", "high")}, "iid"),
    "binary outcome": ("passed ~ treated + z + incomplete", {"base": ["z"]}, "iid"),
    "combined cluster": (
        "y ~ x + z | firm + year",
        {"base": ["firm"], "cluster": "zone^late"},
        "CR1",
    ),
    "instruments": ("y ~ z + incomplete | firm | x ~ v", {"cluster": "firm"}, "CR1"),
    "heteroskedastic": ("y_heteroskedastic ~ x + z", {}, "CR2"),
    "clustered control": ("y_firm_slopes ~ x + z + firm", {}, "CR2"),
    "undefined se": ("y ~ single_treated + z | firm + year", {}, "CR2"),
    "group slopes": ("y ~ x + z | firm[year]", {"vcov": "CR3", "cluster": "firm"}, "CR3"),
    "splines": ("y ~ x * treated + ns(z, df=3)", {"vcov": "HC3"}, "HC3"),
    "survey": ("y ~ x + z + incomplete", {"strata": "zone", "cluster": "year"}, "survey"),
    "stratified rows": ("y ~ arm + z | firm", {"strata": "zone", "weights": "w"}, "survey"),
    "average": (
        "y ~ treated * (z + g) + x",
        {"at": "treated", "weights": "w", "vcov": "HC2"},
        "HC2",
    ),
    "driscoll kraay": ("y ~ x + z | firm", {"vcov": "DK", **PANEL_OPTIONS}, "DK"),
}


def format_binned_chart(fit):
    """Return the row counts and slope labels of the binned residual chart of `fit`."""
    chart = fit.build_chart("residual", bins=4)
    return " ".join(re.findall(r"\d+ rows|Slope [^']*", repr(chart)))


DIAGNOSTICS = {
    "print": repr,
    "summary": po.Fit.summary,
    "decompose": po.Fit.decompose,
    "influence": lambda fit: fit.influence(by="firm"),
    "sensitivity": po.Fit.sensitivity,
    "shape": po.Fit.shape,
    "levels": po.Fit.levels,
    "specifications": lambda fit: fit.specifications("all"),
    "flexible": po.Fit.flexible,
    "by": lambda fit: fit.by("late"),
    "balance": po.Fit.balance,
    # Enough draws to enumerate all sign patterns.
    "uncertainty": lambda fit: fit.uncertainty(draws=2**12),
    "bins": format_binned_chart,
}
NUMERIC_X_MODELS = [
    "singletons",
    "combined cluster",
    "heteroskedastic",
    "clustered control",
    "group slopes",
    "splines",
    "driscoll kraay",
    "survey",
]
OLS_DIAGNOSTICS = ["decompose", "sensitivity", "shape", "levels", "flexible", "balance"]
EXPECTED_ERRORS = {
    **{(name, "levels"): "categorical_x_required" for name in NUMERIC_X_MODELS},
    **{("instruments", name): "unsupported_with_instruments" for name in OLS_DIAGNOSTICS},
    ("undefined se", "by"): "group_not_fitted",
    ("undefined se", "aggregates page"): "too_few_contributors",
}
"""The error code for each (model, diagnostic) that must raise. No other call may raise."""


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    firm_count, year_count = 12, 10
    n = firm_count * year_count
    frame = pd.DataFrame({name: rng.normal(size=n) for name in ("z", "v", "e")})
    frame["firm"] = np.repeat([f"f{firm_index}" for firm_index in range(firm_count)], year_count)
    frame["year"] = np.tile(2000 + np.arange(year_count), firm_count)
    firm_intercepts, firm_slopes = np.repeat(rng.normal(size=(2, firm_count)), year_count, axis=1)
    frame["x"] = frame.z / 2 + frame.v + firm_intercepts + rng.normal(size=n)
    frame["g"] = rng.choice(["a", "b", None], n)
    frame["arm"] = rng.choice(["none", "high", "low"], n)
    frame["treated"] = (frame.z + rng.normal(size=n) > 0) * 1
    frame["late"] = (frame.year > 2004) * 1
    frame["y"] = frame.x + frame.z + firm_intercepts + frame.treated + frame.e
    frame["y_heteroskedastic"] = frame.y + frame.e * frame.x**2
    frame["y_firm_slopes"] = frame.y + 2 * firm_slopes * frame.x
    frame["passed"] = np.where(frame.y > 0.5, "yes", "no")
    frame["single_treated"] = (frame.firm == "f3") * frame.late
    frame["incomplete"] = np.where(rng.random(n) < 0.1, np.nan, rng.exponential(size=n))
    frame["sparse_firm"] = frame.firm.where(frame.index % 25 > 0, frame.index.astype(str))
    frame["zone"] = frame.index // 20
    frame["w"], frame["k"] = rng.uniform(0.5, 2, n), rng.integers(1, 4, n)
    return frame


def collect_printouts(model_name, fit, excluded_diagnostics=()):
    """Return the normalized printout of each diagnostic of `fit`, by name.

    The printout is the error message if `EXPECTED_ERRORS` lists the diagnostic for `model_name`.
    The names in `excluded_diagnostics` are skipped.
    """
    printouts = {}
    for name, run_diagnostic in DIAGNOSTICS.items():
        if name in excluded_diagnostics:
            continue
        if code := EXPECTED_ERRORS.get((model_name, name)):
            with raises_error(code) as error_info:
                run_diagnostic(fit)
            text = str(error_info.value)
        else:
            text = str(run_diagnostic(fit))
            assert re.search(r"\d", text), f"{name} printed no number: {text!r}"
        printouts[name] = " ".join(re.sub(r" \(counted in \d+\)|--+|──+", "", text).split())
    return printouts


def fit_model(model_name, source, **options):
    formula, keywords, _ = MODELS[model_name]
    return po.fit(formula, source, **keywords, **options)


@pytest.fixture(scope="module", params=MODELS)
def model_name(request):
    return request.param


@pytest.fixture(scope="module")
def expected_printouts(model_name, data):
    fit = fit_model(model_name, data)
    assert fit.vcov == MODELS[model_name][2]
    return collect_printouts(model_name, fit)


@pytest.fixture
def parquet_directory(data, tmp_path, monkeypatch):
    """Write `data` to three Parquet files, and return their directory.

    The cache of streamed values is disabled, so that each pass reads the files again.
    """
    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 0)
    (directory := tmp_path / "parts").mkdir()
    for index, row_slice in enumerate([slice(1), slice(1, 47), slice(47, None)]):
        pl.from_pandas(data)[row_slice].write_parquet(directory / f"{index}.parquet")
    return directory


def test_streamed_results_equal_in_memory_results(
    model_name, expected_printouts, parquet_directory
):
    assert (
        collect_printouts(model_name, fit_model(model_name, parquet_directory))
        == expected_printouts
    )


def test_streamed_aggregates_report_equals_in_memory_report(
    model_name, data, parquet_directory, tmp_path, monkeypatch
):
    # A report catches its diagnostics' errors, and prints them as paragraphs. Let them propagate.
    monkeypatch.setattr(checks, "run_section", lambda section, context: section.run(context))

    def render_paragraphs(source):
        fit, path = fit_model(model_name, source), tmp_path / "page.html"
        if code := EXPECTED_ERRORS.get((model_name, "aggregates page")):
            with raises_error(code) as error_info:
                fit.report(path, aggregates_only=True)
            return [str(error_info.value)]
        page = fit.report(path, aggregates_only=True).read_text(encoding="utf-8")
        return re.findall(r"<p\b.*?</p>", page)

    assert render_paragraphs(parquet_directory) == render_paragraphs(data) != []


def test_pickled_and_copied_fit_gives_equal_results(model_name, expected_printouts, data):
    fit = copy.deepcopy(pickle.loads(pickle.dumps(fit_model(model_name, data))))
    assert collect_printouts(model_name, fit) == expected_printouts


def test_results_are_invariant_to_row_order(model_name, expected_printouts, data):
    fit = fit_model(model_name, data.sample(frac=1, random_state=1))
    assert collect_printouts(model_name, fit) == expected_printouts


def test_counts_are_equivalent_to_repeated_rows(model_name, data):
    counts_fit = fit_model(model_name, data, counts="k")
    repeated_fit = fit_model(model_name, data.loc[data.index.repeat(data.k)])
    assert collect_printouts(model_name, counts_fit) == collect_printouts(model_name, repeated_fit)


def test_where_is_equivalent_to_filtering_the_frame(model_name, data):
    condition, note = 'z > -1 & g != "b"', 'Note: Only the rows where z > -1 & g != "b" are used.'
    filtered_fit = fit_model(model_name, data, where=condition)
    if filtered_fit.vcov == "survey":
        pytest.skip("A subpopulation keeps the whole design; see covariance/test_survey.py.")
    subset_fit = fit_model(model_name, data[(data.z > -1) & (data.g == "a")])
    excluded_diagnostics = ["specifications"]  # Its table lists the `where` condition.
    printouts = collect_printouts(model_name, filtered_fit, excluded_diagnostics)
    subset = "the rows where z is above -1 and g is not b"
    subset_pattern = rf" {re.escape(note)}| (Note: )?Based only on {subset}\.|Among {subset}, (\w)"
    printouts = {
        name: re.sub(subset_pattern, lambda match: (match[2] or "").upper(), text)
        for name, text in printouts.items()
    }
    assert printouts == collect_printouts(model_name, subset_fit, excluded_diagnostics)


def test_diagnostics_of_an_exact_fit_ignore_rounding_error(data):
    fit = po.fit("exact ~ arm + x + z", data.assign(exact=0.1 * data.x + data.z / 3))
    assert (fit.levels().table.slope == 0).all()
    assert (fit.decompose().table.se > 1e-3).all()
    fit = po.fit("exact ~ x + z + arm", data.assign(exact=0.1 * data.x + data.z / 3))
    assert fit.decompose().table.se.tolist()[1] == 0
    for result in (fit.influence(), fit.influence(by="firm")):
        assert result.sentence.endswith("leaving out any one changes nothing.")
        assert (result.table.slope_without == fit.slope).all()


def test_refit_with_undefined_se_prints_no_p_value(data):
    text = str(po.fit("y ~ single_treated + z | firm + year", data).influence())
    assert "a refit gives" in text and "p = n/a" not in text


def test_specifications_note_slopes_that_are_not_overall(data):
    for formula, expects_note in (("y ~ x * treated + z", True), ("y ~ x + treated * z", False)):
        notes = " ".join(po.fit(formula, data).specifications().notes)
        assert ("not the overall one" in notes) == expects_note


def test_from_model_keeps_labels_that_differ_in_case_distinct(data):
    pyfixest = pytest.importorskip("pyfixest")
    frame = data.assign(gene=data.arm.map({"none": "AA", "high": "Aa", "low": "aa"}))
    model = pyfixest.feols("y ~ x + z | gene", frame, vcov={"CRV1": "gene"})
    fit = po.from_model(model)
    assert (fit.slope, fit.se) == pytest.approx((model.coef()["x"], model.se()["x"]))


@pytest.mark.parametrize("by", [None, "firm"])
def test_outlier_triggers_a_warning_although_it_inflates_the_se(data, by):
    outlier_frame = data.assign(e=data.e.mask(data.index == 0, 900.0))
    fit = po.fit("e ~ late + z", outlier_frame)
    assert abs(fit.influence(by=by).table.slope_without[0] - fit.slope) < 1.2 * fit.se
    assert fit.influence(by=by).worry
    assert not po.fit("y ~ x + z | firm", data).influence(by=by).worry


def test_group_without_a_contrast_level_is_reported_and_skipped():
    penguins = po.example("penguins")
    result = po.fit("body_mass_g ~ species + sex", penguins).by("island")
    assert "lacks one of the two levels that are compared, Chinstrap and Adelie" in " ".join(
        str(result).split()
    )
    assert result["Dream"].slope == pytest.approx(
        po.fit("body_mass_g ~ species + sex", penguins, where='island == "Dream"').slope
    )


def test_worked_example_plot_has_multiple_panels():
    figure = po.fit("y ~ x + z", "example:students").steps().plot(title="Five students")
    assert len(figure.axes) >= 5
