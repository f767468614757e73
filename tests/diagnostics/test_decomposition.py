"""Gelbach contributions and their errors, compared with explicit dummies and a bootstrap."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from error_assertions import raises_error
from references import build_dummies, drop_singletons, make_panel

import partialout as po
from partialout.rendering.charts import Band, TextMark


def compute_reference_contributions(frame, covariate_groups, weights=None, base=()):
    """Return Gelbach's contribution of each of `covariate_groups`, from the full design matrix."""
    sqrt_weights = np.sqrt(frame[weights].to_numpy()) if weights else np.ones(len(frame))
    baseline_design = np.column_stack([np.ones(len(frame)), frame.x, *base]) * sqrt_weights[:, None]
    group_designs = [
        np.asarray(group, float).reshape(len(frame), -1) * sqrt_weights[:, None]
        for group in covariate_groups
    ]
    coefficients = np.linalg.lstsq(
        np.hstack([baseline_design, *group_designs]), frame.y * sqrt_weights
    )[0]
    group_coefficients = np.split(
        coefficients[baseline_design.shape[1] :],
        np.cumsum([design.shape[1] for design in group_designs])[:-1],
    )
    return [
        np.linalg.lstsq(baseline_design, group_design @ design_coefficients)[0][1]
        for group_design, design_coefficients in zip(group_designs, group_coefficients, strict=True)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_contributions_match_explicit_dummies(seed):
    frame = make_panel(seed)
    fit = po.fit("y ~ x + z + C(c) + poly(s, 2) | a + b", frame, weights="w", cluster="k")
    used_rows = drop_singletons(frame, ["a", "b"])
    quadratic_basis = np.column_stack([used_rows.s - 2000, (used_rows.s - 2000) ** 2])
    covariate_groups = [
        used_rows.z,
        build_dummies(used_rows.c),
        quadratic_basis,
        build_dummies(used_rows.a),
        build_dummies(used_rows.b),
    ]
    table = fit.decompose().table
    assert list(table.term) == ["z", "C(c)", "poly(s, 2)", "a", "b"]
    assert list(table.contribution) == pytest.approx(
        compute_reference_contributions(used_rows, covariate_groups, "w"), abs=1e-10
    )
    assert table.contribution.sum() == pytest.approx(fit.raw.slope - fit.slope, abs=1e-12)


@pytest.mark.parametrize("vcov", ["iid", "HC0", "HC1", "HC3", "CR1", "CR2", "CR3"])
@pytest.mark.parametrize("base", [None, ["b", "s"]])
def test_absorbed_and_expanded_effects_have_equal_standard_errors(vcov, base):
    frame = drop_singletons(make_panel(1), ["a", "b"])
    options = {"weights": "w", "vcov": vcov, "cluster": "k" if "CR" in vcov else None, "base": base}
    absorbed_table, expanded_table = (
        po.fit(formula, frame, **options).decompose().table
        for formula in ("y ~ x + z + s | a + b", "y ~ x + z + s + C(a) + C(b)")
    )
    assert list(absorbed_table.se) == pytest.approx(list(expanded_table.se), rel=1e-7)


@pytest.mark.parametrize("vcov", ["iid", "HC1", "CR1"])
def test_standard_errors_match_bootstrap(vcov):
    rng, row_count = np.random.default_rng(3), 1500
    cluster_ids, group_ids = np.arange(row_count) // 10, rng.integers(0, 6, row_count)
    cluster_shocks = rng.normal(size=(3, 150))[:, cluster_ids] * (vcov == "CR1")
    x = rng.normal(size=row_count) + 0.1 * group_ids + cluster_shocks[0]
    z = 0.7 * x + rng.normal(size=row_count) + cluster_shocks[1]
    error_sd = 1 if vcov == "iid" else 1 + abs(x)
    y = x + z + 0.5 * group_ids + 2 * error_sd * rng.normal(size=row_count) + cluster_shocks[2]
    frame = pd.DataFrame({"y": y, "x": x, "z": z, "g": group_ids, "k": cluster_ids})
    fit = po.fit("y ~ x + z | g", frame, vcov=vcov, cluster="k" if vcov == "CR1" else None)
    bootstrap_contributions = []
    for _ in range(500):
        row_indices = rng.integers(0, row_count, row_count)
        if vcov == "CR1":
            row_indices = (10 * rng.integers(0, 150, (150, 1)) + np.arange(10)).ravel()
        resample = frame.iloc[row_indices]
        bootstrap_contributions.append(
            compute_reference_contributions(resample, [resample.z, build_dummies(resample.g)])
        )
    # 500 draws give a standard deviation to about 3%.
    assert list(fit.decompose().table.se) == pytest.approx(
        np.std(bootstrap_contributions, axis=0), rel=0.1
    )


def test_grouped_contributions_sum_and_ignore_term_order():
    frame = make_panel(0)
    ungrouped_table = (
        po.fit("y ~ x + z + s | a + c", frame, vcov="HC1").decompose().table.set_index("term")
    )
    grouped_result = po.fit("y ~ x + s + z | c + a", frame, vcov="HC1").decompose(
        {"both": ["z", "a"]}
    )
    grouped_table = grouped_result.table.set_index("term")
    assert list(grouped_table.index) == ["both", "s", "c"]
    assert grouped_table.contribution["both"] == pytest.approx(
        ungrouped_table.contribution[["z", "a"]].sum()
    )
    assert list(grouped_table.loc["c"])[:2] == pytest.approx(
        list(ungrouped_table.loc["c"])[:2], rel=1e-7
    )
    with raises_error("term_in_two_groups", "z"):
        po.fit("y ~ x + z + s", frame).decompose([["z"], ["z", "s"]])


def test_disconnected_effects_are_reported_together():
    frame = make_panel(0, n=600, component_count=3)
    result = po.fit("y ~ x + z | a + b + m", frame).decompose()
    used_rows = drop_singletons(frame, ["a", "b", "m"])
    expected = compute_reference_contributions(
        used_rows,
        [used_rows.z, build_dummies(used_rows.a, used_rows.b), build_dummies(used_rows.m)],
    )
    assert list(result.table.term) == ["z", "a + b", "m"]
    assert list(result.table.contribution) == pytest.approx(expected, abs=1e-10)
    assert "reported together" in str(result)


def test_sample_change_is_reported_separately():
    frame = make_panel(0)
    frame.loc[frame.x > 2, "z"] = np.nan
    fit = po.fit("y ~ x + z", frame)
    result, unrestricted_slope = fit.decompose(), np.polyfit(frame.x, frame.y, 1)[0]
    assert result.sample_change == pytest.approx(fit.raw.slope - unrestricted_slope)
    assert list(result.table.term) == ["z"]
    assert "the sample changed" in " ".join(str(result).split())
    bar_ends = [bar.x[1] for bar in result.build_chart().panels[0].get_marks(Band)]
    assert (bar_ends[0], bar_ends[1], bar_ends[-2], bar_ends[-1]) == pytest.approx(
        (unrestricted_slope, fit.raw.slope, fit.slope, fit.slope)
    )


def test_fit_without_controls_has_empty_table():
    result = po.fit("y ~ x", make_panel(0)).decompose()
    assert len(result.table) == 0
    assert "no controls" in str(result)


@pytest.mark.parametrize("base", [["s"], ["b"], ["c", "b", "s"], ["a", "b"]])
def test_contributions_with_base_match_explicit_dummies(base):
    frame = drop_singletons(make_panel(4), ["a", "b"])
    fit = po.fit("y ~ x + z + s + C(c) | a + b", frame, weights="w", base=base, vcov="HC1")
    covariate_groups = {
        "z": frame.z,
        "s": frame.s - 2000,
        **{name: build_dummies(frame[name]) for name in "cab"},
    }
    base_columns = [covariate_groups.pop(name) for name in base]
    table = fit.decompose().table
    assert [term.strip("C()") for term in table.term] == list(covariate_groups)
    expected = compute_reference_contributions(frame, covariate_groups.values(), "w", base_columns)
    assert list(table.contribution) == pytest.approx(expected, abs=1e-10)
    assert table.contribution.sum() == pytest.approx(fit.raw.slope - fit.slope, abs=1e-11)


def test_wage2_decomposition_with_base_matches_reference_slopes(wooldridge):
    formula = "lwage ~ educ + exper + tenure + IQ + KWW"
    result = po.fit(formula, wooldridge("wage2"), base=["exper", "tenure"]).decompose()
    assert list(result.table.term) == ["IQ", "KWW"]
    assert result.table.contribution.sum() == pytest.approx(0.0748638 - 0.0475372, abs=1e-7)
    assert "With exper and tenure already held fixed" in result.sentence
    assert "from 0.07486 to 0.04754" in result.sentence


def test_base_term_in_group_raises():
    frame = make_panel(0).rename(columns={"s": "tenure"})
    with raises_error("term_in_base", "tenure"):
        po.fit("y ~ x + z + tenure", frame, base="tenure").decompose([["z", "tenure"]])


@pytest.mark.parametrize("groups", ["z", 3, [["z"], []], {"background": []}])
def test_invalid_groups_are_rejected(groups):
    with raises_error("invalid_parameter", parameter="groups"):
        po.fit("y ~ x + z + s", make_panel(0)).decompose(groups)


def test_sample_change_uses_base_model():
    frame = make_panel(0)
    frame.loc[frame.y > 2, "z"] = np.nan
    fit = po.fit("y ~ x + z + s | c", frame, base=["s", "c"])
    result = fit.decompose()
    assert result.sample_change == pytest.approx(
        fit.raw.slope - po.fit("y ~ x + s | c", frame).slope
    )
    assert result.worry
    assert "losing" in result.sentence


def test_each_regression_uses_separate_degrees_of_freedom():
    frame = make_panel(0, n=30)
    fit = po.fit("y ~ z + x + s + k", frame, vcov="iid")
    full_fit, auxiliary_fit = (
        smf.ols(formula, frame).fit() for formula in ("y ~ z + x + s + k", "x ~ z")
    )
    assert (full_fit.df_resid, auxiliary_fit.df_resid) == (25, 28)
    expected = np.hypot(
        full_fit.params["x"] * auxiliary_fit.bse["z"], full_fit.bse["x"] * auxiliary_fit.params["z"]
    )
    assert fit.decompose().table.se[0] == pytest.approx(expected)


def test_manual_documents_difference_from_b1x2():
    page_path = Path(__file__).parents[2] / "docs" / "diagnostics" / "decompose.md"
    assert "`b1x2` uses the full model's N − K for both" in " ".join(
        page_path.read_text("utf-8").split()
    )


def test_terms_derived_from_one_column_share_one_row(wooldridge):
    data = wooldridge("401ksubs")
    tables = [
        po.fit(f"nettfa ~ e401k + {income_terms} + age", data, vcov="HC1").decompose().table
        for income_terms in ("inc + I(inc**2)", "poly(inc, 2)", "center(inc) + I(center(inc)**2)")
    ]
    assert list(tables[0].term) == ["inc", "age"]
    for table in tables[1:]:
        assert table.iloc[:, 1:].to_numpy() == pytest.approx(tables[0].iloc[:, 1:].to_numpy())


def test_printed_signs_match_sentence_and_chart():
    fit = po.fit("y ~ x + z + s", make_panel(0))
    result = fit.decompose()
    contribution, slope_change = result.table.contribution[0], fit.slope - fit.raw.slope
    printed_table = result.build_document().blocks[1]
    assert contribution < 0 < slope_change
    assert float(printed_table.rows[0][1]) == pytest.approx(-contribution, rel=1e-3)
    assert float(printed_table.footer[0][1]) == pytest.approx(slope_change, rel=1e-3)
    assert "z, which raises the slope" in result.sentence
    assert result.build_chart().panels[0].get_marks(TextMark)[1].text.startswith("+")


def test_multilevel_contrast_with_binary_outcome_matches_explicit_dummies():
    frame = make_panel(0).assign(
        arm=lambda data: np.array(list("pqr"))[np.digitize(data.x, [-1, 1])]
    )
    frame["answer"] = np.where(frame.y > 0, "yes", "no")
    fit = po.fit("answer ~ arm + z | c", frame, contrast=("r", "q"))
    encoded_frame = frame.assign(y=frame.y > 0, x=frame.arm == "r")
    expected = compute_reference_contributions(
        encoded_frame, [frame.z, build_dummies(frame.c)], base=[frame.arm == "p"]
    )
    result = fit.decompose()
    assert list(result.table.contribution) == pytest.approx(expected)
    assert "percentage points" in result.sentence


def test_cluster_dummies_and_absorbed_clusters_have_equal_standard_errors():
    absorbed_table, expanded_table = (
        po.fit(formula, make_panel(1, group_counts=(20, 10, 4)), cluster="k", vcov="CR2")
        .decompose()
        .table
        for formula in ("y ~ x + z | k + c", "y ~ x + z + C(k) + C(c)")
    )
    assert list(expanded_table.se) == pytest.approx(list(absorbed_table.se), rel=1e-7)


def test_sample_change_reuses_fitted_scale_transform():
    frame = make_panel(0).assign(y=lambda data: 2 * data.x)
    frame.loc[frame.x.abs() > 2, "z"] = np.nan
    result = po.fit("y ~ scale(x) + z", frame).decompose()
    assert result.sample_change == pytest.approx(0, abs=1e-12)
    assert "the sample changed" in " ".join(str(result).split())


def simulate_group_gap(seed, row_count=300):
    """Return rows whose raw gap by `g` is 2, of which `a` explains 1 and `b` 0.4."""
    rng = np.random.default_rng(seed)
    g = np.arange(row_count) % 2
    a, b, noise = rng.normal(size=(3, row_count)) + np.outer([1, 0.4, 0.6], g)
    return pd.DataFrame({"y": a + b + noise, "g": g, "a": a, "b": b})


@pytest.mark.parametrize("vcov", ["iid", "HC1"])
def test_share_bounds_are_where_the_contribution_minus_that_share_is_borderline(vcov):
    data = simulate_group_gap(0, 4000)
    result = po.fit("y ~ g + a + b", data, vcov=vcov).decompose()
    design = np.c_[np.ones(len(data)), data[["g", "a", "b"]]]

    def compute_influences(columns):
        regressors = design[:, columns]
        weights = np.linalg.pinv(regressors)
        return weights[1] @ data.y, weights[1] * (data.y - regressors @ (weights @ data.y))

    raw, raw_influences = compute_influences([0, 1])
    adjusted, adjusted_influences = compute_influences([0, 1, 2, 3])
    for share, expected_t in zip(result.explained_share_ci, (1.96, -1.96), strict=True):
        se = np.linalg.norm((1 - share) * raw_influences - adjusted_influences)
        assert ((1 - share) * raw - adjusted) / se == pytest.approx(expected_t, rel=0.02)
    assert "{:.1%} to {:.1%}".format(*result.explained_share_ci) in str(result)


def test_share_intervals_hold_their_level():
    results = [po.fit("y ~ g + a + b", simulate_group_gap(seed)).decompose() for seed in range(100)]
    bounds = np.array(
        [
            [*item.table[["share_low", "share_high"]].values, item.explained_share_ci]
            for item in results
        ]
    )
    shares = np.array([0.5, 0.2, 0.7])
    assert 0.92 <= np.mean((bounds[..., 0] < shares) & (shares < bounds[..., 1])) <= 0.99
