"""Tests of the `where` and `counts` parameters, and of samples derived from a fitted sample."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error

import partialout as po
from partialout.estimation.fitting import fit_model, project_sample
from partialout.notes import Note
from partialout.sample.subsets import build_unrestricted_sample, exclude_rows, split_by_group
from partialout.sources import local_streams


@pytest.fixture
def data():
    rng, n = np.random.default_rng(5), 240
    frame = pd.DataFrame({name: rng.normal(size=n) for name in ("x", "z", "v", "e")})
    frame["firm"], frame["year"] = np.arange(n) // 8, 2000 + np.arange(n) % 8
    frame["arm"], frame["region"] = rng.choice(list("abc"), n), rng.choice(["N", "S", "W"], n)
    frame["n"], frame["w"] = rng.integers(0, 4, n), rng.uniform(0.5, 2, n)
    frame["x"] += frame.v
    frame["y"] = frame.x + frame.z**2 + (frame.arm == "c") + frame.e
    frame.loc[[3, 50, 51], "z"] = np.nan
    return frame.sample(frac=1, random_state=1).reset_index(drop=True)


@pytest.fixture(params=["memory", "streamed"])
def convert_frame(request, monkeypatch):
    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 0)
    return (
        (lambda frame: frame)
        if request.param == "memory"
        else lambda frame: pl.from_pandas(frame).lazy()
    )


def fit_formula(formula, data, **keywords):
    """Fit `formula` to `data`, with `vcov` defaulting to CR1 if clustered and otherwise to iid."""
    vcov = "CR1" if "cluster" in keywords else "iid"
    return po.fit(formula, data, **{"vcov": vcov} | keywords)


def get_approx_statistics(fit):
    return pytest.approx([fit.slope, fit.se, fit.raw.slope, fit.n], rel=1e-9)


def fit_sample(sample, template_fit):
    """Fit `sample` with the settings of `template_fit`."""
    return po.Fit(fit_model(project_sample(sample), template_fit._fitted_model.settings))


def has_same_statistics(actual_fit, expected_fit):
    return [
        actual_fit.slope,
        actual_fit.se,
        actual_fit.raw.slope,
        actual_fit.n,
    ] == get_approx_statistics(expected_fit)


@pytest.mark.parametrize("formula", ["y ~ scale(x) + ns(z, df=4) + arm", "y ~ x + z | firm + year"])
def test_where_matches_fit_of_selected_rows(data, convert_frame, formula):
    data.loc[7, "region"], data.loc[data.year == 2000, "w"] = None, -1
    actual_fit = fit_formula(
        formula, convert_frame(data), where='year > 2003 & region != "N"', weights="w"
    )
    selected_rows = data[(data.year > 2003) & (data.region != "N") & data.region.notna()]
    expected_fit = fit_formula(formula, selected_rows, weights="w")
    assert has_same_statistics(actual_fit, expected_fit)
    assert actual_fit.dropped == expected_fit.dropped


def test_or_condition_keeps_rows_with_one_missing_operand(data):
    assert fit_formula("y ~ x", data, where="z > 0 | x > -99").n == len(data)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ scale(x) + ns(z, df=4) + poly(v, 2) + arm",
        "y ~ x + bs(z, df=5) | firm^arm + year",
        "y ~ x + cr(z, df=4) | firm[v]",
    ],
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_counts_match_fit_of_repeated_rows(data, convert_frame, formula, weights):
    actual_fit = fit_formula(formula, convert_frame(data), counts="n", weights=weights)
    expected_fit = fit_formula(formula, data.loc[data.index.repeat(data.n)], weights=weights)
    assert has_same_statistics(actual_fit, expected_fit)
    assert actual_fit.dropped == expected_fit.dropped
    assert actual_fit._fitted_model.sample.row_count < actual_fit.n


@pytest.mark.parametrize("count", [1.5, -1])
def test_invalid_count_error_names_row(data, convert_frame, count):
    data["n"] = data.n.where(data.index != 17, count)
    with raises_error("invalid_row_value", "'n'", str(count), "row 17"):
        fit_formula("y ~ x", convert_frame(data), counts="n")


def test_integer_weights_add_note(data):
    expected_note = Note("integer_weights", column="n")
    assert expected_note in fit_formula("y ~ x", data, weights="n")._fitted_model.notes
    assert not fit_formula("y ~ x", data, weights="w")._fitted_model.notes


def test_cluster_accepts_column_combination(data, convert_frame):
    data["both"] = data.arm + data.region
    expected_fit = fit_formula("y ~ x | firm", data, cluster=["both", "year"])
    assert has_same_statistics(
        fit_formula("y ~ x | firm", convert_frame(data), cluster=["arm^region", "year"]),
        expected_fit,
    )
    data["arm^region"] = data.firm
    assert has_same_statistics(
        fit_formula("y ~ x", convert_frame(data), cluster="arm^region"),
        fit_formula("y ~ x", data, cluster="firm"),
    )


@pytest.mark.parametrize("names", [["firm"], ["C(arm)"], ["pair"], ["pair", "arm^year"], []])
def test_with_clusters_matches_direct_fit(data, convert_frame, names):
    data["pair"], formula = data.firm // 2, "y ~ x + z + C(arm) | firm + year"
    actual_sample = fit_formula(
        formula, convert_frame(data), cluster="region"
    )._fitted_model.sample.with_clusters(names)
    cluster_columns = [name.replace("C(arm)", "arm") for name in names]
    expected_sample = po.fit(formula, data, cluster=cluster_columns)._fitted_model.sample
    assert actual_sample.structure.cluster_variables == expected_sample.structure.cluster_variables
    assert actual_sample.absorbed_effects == expected_sample.absorbed_effects
    assert actual_sample.reduce_blocks(lambda block: [len(block.cluster_codes)], "")[0] == len(
        actual_sample.structure.cluster_code_counts
    )


def test_with_clusters_rejects_missing_values(data, convert_frame):
    with raises_error("missing_group_values", "z", "3 rows"):
        fit_formula("y ~ x", convert_frame(data))._fitted_model.sample.with_clusters(["z"])


def test_period_codes_are_dense_ranks_of_sample_times(data, convert_frame):
    data["day"] = pd.to_datetime(data.year.astype(str) + "-03-31")
    fit = fit_formula("y ~ x + day", convert_frame(data), panel="firm", where="year != 2002")
    sample = fit._fitted_model.sample.with_periods()
    row_indices, period_codes, unit_codes = sample.collect_arrays(
        lambda block: (block.row_indices, block.period_codes, block.unit_codes), ""
    )
    assert (period_codes == data.year[row_indices].rank(method="dense") - 1).all()
    assert (unit_codes == data.firm[row_indices]).all()
    assert sample.time_column == "day"
    assert sample.structure.period_count == data.year.nunique() - 1


def test_refit_reuses_fitted_transforms_and_recounts_singletons(data, convert_frame):
    full_fit = fit_formula("y ~ scale(x) + arm | firm", convert_frame(data))
    excluded_rows = np.flatnonzero((data.firm == 4) & (data.year > 2000))
    refit = fit_sample(exclude_rows(full_fit._fitted_model.sample, excluded_rows), full_fit)
    expected_fit = fit_formula("y ~ x + arm | firm", data.drop(excluded_rows))
    assert refit.slope == pytest.approx(expected_fit.slope * data.x.std())
    assert refit.dropped == {"excluded": 7, "singleton": 1}
    sample = exclude_rows(
        full_fit._fitted_model.sample.with_absorbed_effects([]), np.array([0, 1]), "year"
    )
    assert (sample.observation_count, sample.absorbed_effects, sample.column_names) == (
        180,
        (),
        full_fit._fitted_model.sample.column_names,
    )


def test_unrestricted_sample_reuses_fitted_scale(data, convert_frame):
    data["y"] = 2 * data.x
    restricted_fit = fit_formula("y ~ scale(x) + z + arm", convert_frame(data))
    unrestricted_fit = fit_sample(
        build_unrestricted_sample(restricted_fit._fitted_model.baseline.sample), restricted_fit
    )
    assert (unrestricted_fit.n, unrestricted_fit.slope) == (
        240,
        pytest.approx(restricted_fit.raw.slope),
    )
    assert (
        build_unrestricted_sample(fit_formula("y ~ x", convert_frame(data))._fitted_model.sample)
        is None
    )


def test_unrestricted_sample_omits_unseen_level(data, convert_frame):
    data.loc[data.arm == "b", "z"] = np.nan
    restricted_fit = fit_formula("y ~ arm + z", convert_frame(data))
    mean_by_arm = data.groupby("arm").y.mean()
    assert fit_sample(
        build_unrestricted_sample(restricted_fit._fitted_model.baseline.sample), restricted_fit
    ).slope == pytest.approx(mean_by_arm.c - mean_by_arm.a)


def test_split_by_group_matches_separate_fits(data, convert_frame):
    data.loc[data.region == "W", "z"], data.loc[5, "region"] = np.nan, None
    formula, where = "y ~ scale(x) + ns(z, df=3) | firm", 'arm != "a" | year > 2001'
    full_fit = fit_formula(formula, convert_frame(data), where=where, cluster="year")
    prepare_north_sample, prepare_south_sample, prepare_west_sample = split_by_group(
        full_fit._fitted_model.sample, "region"
    ).values()
    for region, prepare_group_sample in (("N", prepare_north_sample), ("S", prepare_south_sample)):
        expected_fit = fit_formula(
            formula, data[data.region == region], where=where, cluster="year"
        )
        assert has_same_statistics(fit_sample(prepare_group_sample(), full_fit), expected_fit)
    with raises_error("no_rows_left"):
        prepare_west_sample()


def test_split_by_group_keeps_contrast_levels(data):
    data = data[(data.region != "N") | (data.arm != "a")]
    prepare_north_sample, prepare_south_sample, _ = split_by_group(
        fit_formula("y ~ arm", data)._fitted_model.sample, "region"
    ).values()
    with raises_error("unknown_level", "'a'"):
        prepare_north_sample()
    assert list(prepare_south_sample().get_row_labels(np.arange(3))) == list(
        data.index[data.region == "S"][:3]
    )


def test_row_names_use_labels_panel_keys_or_row_numbers(data, tmp_path):
    data["name"], row_indices = "F" + data.firm.astype(str), np.array([9])
    firm, year, arm = data.loc[9, ["firm", "year", "arm"]]

    def format_row_name(formula, data, label=None, **keywords):
        return fit_formula(formula, data, **keywords)._fitted_model.sample.format_row_names(
            row_indices, label
        )[0]

    assert format_row_name("y ~ x | name + year", data) == f"F{firm} {year}"
    assert format_row_name("y ~ x", data, panel="firm", time="year") == f"firm {firm}, year {year}"
    assert format_row_name("y ~ x | firm + arm", data) == "row 9"
    assert format_row_name("y ~ x", data.set_index("name")) == f"F{firm}"
    assert format_row_name("y ~ x", data, ["arm", "year"]) == f"{arm} {year}"
    (path := tmp_path / "d.csv").write_text("A title\n\n" + data.to_csv(index=False))
    assert format_row_name("y ~ x", path) == "row 13"


def test_order_statistics_and_refits_respect_frequency_weights(data, convert_frame):
    full_fit = fit_formula("y ~ x", convert_frame(data), counts="n")
    sample, ranks = full_fit._fitted_model.sample, np.array([0, 7, 100, full_fit.n - 1])
    order_statistics = sample.make_value_stream(
        lambda block: block.values[0] + sample.shift[0]
    ).compute_order_statistics(full_fit.n, ranks)
    assert order_statistics == pytest.approx(np.sort(data.x.repeat(data.n))[ranks])
    first_row, second_row = np.flatnonzero(data.n == 2)[:2]
    refit = fit_sample(
        exclude_rows(sample, np.array([second_row, first_row, second_row])), full_fit
    )
    data.loc[[first_row, second_row], "n"] = 1, 0
    assert has_same_statistics(refit, fit_formula("y ~ x", data, counts="n"))


def test_unrestricted_sample_of_base_model_matches_direct_fit(data, convert_frame):
    full_fit = fit_formula(
        "y ~ x + z + arm | firm + year", convert_frame(data), base=["arm", "firm"]
    )
    unrestricted_sample = build_unrestricted_sample(full_fit._fitted_model.baseline.sample)
    assert has_same_statistics(
        fit_sample(unrestricted_sample, fit_formula("y ~ x", data)),
        fit_formula("y ~ x + arm | firm", data),
    )


def test_date_used_only_in_where_is_not_time_column(data):
    data["day"] = pd.to_datetime(data.year.astype(str))
    assert (
        fit_formula("y ~ x", data, where='day > "2001-06-01"')._fitted_model.sample.time_column
        is None
    )


def test_group_fit_can_be_pickled(data):
    full_fit = fit_formula("y ~ x + arm", data)
    group_fit = fit_sample(
        next(iter(split_by_group(full_fit._fitted_model.sample, "region").values()))(), full_fit
    )
    assert pickle.loads(pickle.dumps(group_fit)).residuals().equals(group_fit.residuals())
