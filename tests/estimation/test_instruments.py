"""Tests of two-stage least squares and of the Anderson-Rubin confidence set.

Estimates are compared with a dense matrix implementation, and the set with the test that it
inverts.
"""

import numpy as np
import polars as pl
import pytest
from error_assertions import raises_error
from references import build_dummies, drop_singletons, make_panel

import partialout as po


def make_iv_data(seed, strength=1.0):
    """Return a panel with an endogenous x, and instruments p and q scaled by `strength`."""
    data, rng = drop_singletons(make_panel(seed), "abc").copy(), np.random.default_rng(seed + 99)
    data["p"], data["q"], confounder = rng.normal(size=(3, len(data)))
    data["x"] += strength * (data.p + 0.5 * data.q) + confounder
    data["y"] += 2 * strength * (data.p + 0.5 * data.q) + 4 * confounder
    return data


def compute_dense_2sls(data, instruments, effects, vcov, weights):
    """Return x's 2SLS coefficient, its standard error and z's coefficient, using dense matrices.

    `instruments` and `effects` name columns of `data`, and each effect is expanded into dummies.
    `vcov` is "iid", "HC1" or "CR1", which clusters by the column k. `weights` is the name of the
    weight column, or None.
    """
    sqrt_weights = (
        np.sqrt(data[weights].to_numpy())[:, None] if weights else np.ones((len(data), 1))
    )
    control_columns = [data.z, np.ones(len(data)), *(build_dummies(data[name]) for name in effects)]
    design = np.column_stack([data.x, *control_columns]) * sqrt_weights
    first_stage_design = np.column_stack([data[list(instruments)], *control_columns]) * sqrt_weights
    estimator_matrix = np.linalg.pinv(
        first_stage_design @ np.linalg.pinv(first_stage_design, rcond=1e-11) @ design, rcond=1e-11
    )
    y = data.y.to_numpy() * sqrt_weights[:, 0]
    residual = y - design @ estimator_matrix @ y
    n, k = len(y), np.linalg.matrix_rank(design)
    variance_by_vcov = {
        "iid": estimator_matrix[0] @ estimator_matrix[0] * (residual @ residual) / (n - k),
        "HC1": estimator_matrix[0] ** 2 @ residual**2 * n / (n - k),
        "CR1": (np.bincount(data.k, estimator_matrix[0] * residual) ** 2).sum()
        * 12
        / 11
        * (n - 1)
        / (n - k),
    }
    return estimator_matrix[0] @ y, variance_by_vcov[vcov] ** 0.5, estimator_matrix[1] @ y


@pytest.mark.parametrize("vcov", ["iid", "HC1", "CR1"])
@pytest.mark.parametrize(("effects", "weights"), [("", None), ("a", "w"), ("ab", None)])
@pytest.mark.parametrize("instruments", ["p", "pq"])
def test_iv_fit_matches_dense_2sls(instruments, effects, weights, vcov):
    data = make_iv_data(len(effects))
    options = {"weights": weights, "vcov": vcov, "cluster": "k" if vcov == "CR1" else None}
    effects_part = " + ".join(effects) + " | " * bool(effects)
    fit = po.fit(f"y ~ z | {effects_part}x ~ {' + '.join(instruments)}", data, **options)
    slope, se, z_coefficient = compute_dense_2sls(data, instruments, effects, vcov, weights)
    assert (fit.slope, fit.se) == pytest.approx((slope, se), rel=1e-9)
    assert fit.summary().table.set_index("term").estimate["z"] == pytest.approx(z_coefficient)
    keywords = {"y": "y", "x": "x", "instruments": list(instruments), **options}
    streamed_fit = po.fit(
        data=pl.from_pandas(data).lazy(), controls="z", absorb=list(effects), **keywords
    )
    assert (streamed_fit.slope, streamed_fit.se) == pytest.approx((slope, se), rel=1e-9)
    unadjusted_fit = po.fit(data=data, **keywords)
    assert (fit.raw.slope, fit.raw.se) == pytest.approx((unadjusted_fit.slope, unadjusted_fit.se))


def test_stage_fits_equal_separate_ols_fits():
    data, options = make_iv_data(1), {"cluster": "k", "vcov": "CR1"}
    fit = po.fit("y ~ z | a | x ~ p", data, **options)
    formula_by_stage = {"first_stage": "x ~ p", "reduced_form": "y ~ p", "least_squares": "y ~ x"}
    for stage_name, formula in formula_by_stage.items():
        stage_fit = getattr(fit, stage_name)
        expected_fit = po.fit(f"{formula} + z | a", data, **options)
        assert (stage_fit.slope, stage_fit.se, stage_fit.raw.slope) == pytest.approx(
            (expected_fit.slope, expected_fit.se, expected_fit.raw.slope)
        )
        assert str(stage_fit) == str(expected_fit)
        for diagnostic in (
            "summary",
            "decompose",
            "sensitivity",
            "influence",
            "shape",
            "uncertainty",
        ):
            assert str(getattr(stage_fit, diagnostic)()) == str(
                getattr(expected_fit, diagnostic)()
            ), diagnostic
    assert fit.slope == pytest.approx(fit.reduced_form.slope / fit.first_stage.slope)
    assert fit.first_stage_f == pytest.approx(fit.first_stage.t**2)


@pytest.mark.parametrize(
    "options", [{"vcov": "iid"}, {"vcov": "HC1"}, {"vcov": "CR1", "cluster": "k"}]
)
@pytest.mark.parametrize("strength", [1.0, 0.25, 0.0])
def test_anderson_rubin_set_inverts_the_test(strength, options):
    data = make_iv_data(2, strength)

    def compute_p_value(slope, instruments):
        shifted_data = data.assign(y=data.y - slope * data.x)
        if len(instruments) == 1:
            return po.fit("y ~ p | b", shifted_data, **options).p
        return po.fit("y ~ p + q | b", shifted_data, **options).summary().f_p

    for instruments in ("p", "pq"):
        intervals = po.fit(
            f"y ~ 1 | b | x ~ {' + '.join(instruments)}", data, **options
        ).anderson_rubin
        for bound in filter(np.isfinite, np.ravel(intervals)):
            assert compute_p_value(bound, instruments) == pytest.approx(0.05, abs=1e-7)
        for slope in (-1e4, -3, 0, 2, 2.5, 4, 1e4):
            assert any(low < slope < high for low, high in intervals) == (
                compute_p_value(slope, instruments) > 0.05
            )


def test_weak_instrument_defaults_to_the_anderson_rubin_set():
    data = make_iv_data(2, 0.0)
    fit = po.fit("y ~ z | x ~ p", data)
    assert fit.ci == (-np.inf, np.inf)
    assert fit.p == pytest.approx(fit.reduced_form.p)
    assert np.isfinite(po.fit("y ~ z | x ~ p", data, vcov="iid").ci).all()
    strong_fit = po.fit("y ~ z | a + b | x ~ p", make_iv_data(2, 2.0))
    assert sum(strong_fit.ci) / 2 == pytest.approx(strong_fit.slope)


@pytest.mark.parametrize("diagnostic", ["decompose", "sensitivity", "shape"])
def test_ols_only_diagnostic_raises_and_suggests_the_reduced_form(diagnostic):
    fit = po.fit("y ~ z | x ~ p", make_iv_data(1))
    with raises_error("unsupported_with_instruments", f"fit.reduced_form.{diagnostic}()"):
        getattr(fit, diagnostic)()
    assert str(getattr(fit.reduced_form, diagnostic)())


@pytest.mark.parametrize(
    ("formula", "options", "code", "fragments"),
    [
        ("y ~ z | x ~ I(2 * z)", {}, "collinear_instrument", ["I(2 * z)", "by z"]),
        ("y ~ z | a | x ~ I(a + 0)", {}, "collinear_instrument", ["I(a + 0)", "effect a"]),
        ("y ~ z | x ~ z", {}, "term_in_two_roles", ["z"]),
        ("y ~ z | x ~ p", {"vcov": "HC3"}, "vcov_unsupported_with_instruments", ["HC3", "HC1"]),
        ("y ~ z | C(c) ~ p", {}, "multiple_endogenous_terms", ["C(c)"]),
    ],
)
def test_invalid_models_raise(formula, options, code, fragments):
    with raises_error(code, *fragments):
        po.fit(formula, make_iv_data(1), **options)


def test_ols_fit_has_no_iv_attributes():
    fit = po.fit("y ~ x + z", "example:students")
    assert not hasattr(fit, "first_stage")
    with raises_error("instruments_required"):
        _ = fit.anderson_rubin


def make_few_treated_clusters_data(seed, treated_site_stride):
    """Return data on 20 sites with a true slope of 0.

    The instrument `offer` is 1 in the sites whose index is a multiple of `treated_site_stride`.
    """
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(20), 10 + np.arange(20))
    z, error_term, x_noise = rng.normal(size=(3, len(site)))
    noise = error_term + rng.normal(size=20)[site] / 2
    offer = 1.0 * (site % treated_site_stride == 0)
    x = 2 * offer + z + 0.6 * noise + x_noise
    return pl.DataFrame({"y": z + noise, "x": x, "z": z, "offer": offer, "site": site})


def test_instrument_in_few_clusters_selects_cr2():
    """Check that CR2 is selected, with the se and df of estimatr's iv_robust(se_type = "CR2")."""
    fit = po.fit("y ~ z | x ~ offer", make_few_treated_clusters_data(0, 7), cluster="site")
    assert (fit.vcov, fit.se, fit.df) == (
        "CR2",
        pytest.approx(0.1970021617),
        pytest.approx(2.331861103),
    )
    assert 'vcov="CR2"' not in str(fit)  # Requesting CR2 with instruments would raise.


def test_instrument_in_few_clusters_does_not_over_reject():
    def compute_rejection_rate(vcov):
        fits = (
            po.fit(
                "y ~ z | x ~ offer",
                make_few_treated_clusters_data(seed, 10),
                cluster="site",
                vcov=vcov,
            )
            for seed in range(200)
        )
        return np.mean([fit.p < 0.05 for fit in fits])

    assert compute_rejection_rate("auto") <= 0.08 < 0.14 < compute_rejection_rate("CR1")


@pytest.mark.parametrize(
    ("formula", "equivalent_formula"),
    [
        ("y ~ z + [x ~ p]", "y ~ z | x ~ p"),
        ("y ~ [x ~ p + q] + z + s | a + b", "y ~ z + s | a + b | x ~ p + q"),
        ("y ~ z * s + [x ~ p:q] - s | c[w]", "y ~ z + z:s | c[w] | x ~ p:q"),
        ("y ~ [x ~ p]", "y ~ 1 | x ~ p"),
        ("y ~ 1 + [x ~ bs(p, knots=[0, 1])] | a", "y ~ 1 | a | x ~ bs(p, knots=[0, 1])"),
    ],
)
def test_instrument_block_equals_the_bar_syntax(formula, equivalent_formula):
    data = make_iv_data(1)
    actual_fit, expected_fit = po.fit(formula, data), po.fit(equivalent_formula, data)
    assert (actual_fit.slope, actual_fit.se, actual_fit.ci) == (
        expected_fit.slope,
        expected_fit.se,
        expected_fit.ci,
    )


@pytest.mark.parametrize(
    ("formula", "code"),
    [
        ("y ~ [x ~ p] + [z ~ q]", "multiple_endogenous_terms"),
        ("y ~ [x ~ [p ~ q]]", "multiple_endogenous_terms"),
        ("y ~ [x ~ p] | z ~ q", "multiple_endogenous_terms"),
        ("y ~ [x + z ~ p + q]", "multiple_endogenous_terms"),
        ("y ~ z * [x ~ p]", "misplaced_instrument_block"),
        ("y ~ z - [x ~ p]", "misplaced_instrument_block"),
        ("y ~ z | [x ~ p]", "misplaced_instrument_block"),
        ("y ~ log([x ~ p])", "misplaced_instrument_block"),
        ("y ~ x + [x ~ p]", "term_in_two_roles"),
        ("y ~ z + [x ~ 1]", "incomplete_instrument_part"),
    ],
)
def test_invalid_instrument_block_raises(formula, code):
    with raises_error(code):
        po.fit(formula, make_iv_data(1))


def test_unclosed_instrument_block_names_the_missing_bracket():
    with raises_error("formula_syntax", "]"):
        po.fit("y ~ z + [x ~ p", make_iv_data(1))


def test_iv_equals_ols_if_the_instrument_equals_x():
    data = make_iv_data(1)
    ols_fit = po.fit("y ~ x + z | a", data)._fitted_model
    iv_fit = po.fit("y ~ z | a | x ~ copy", data.assign(copy=data.x))._fitted_model
    assert ols_fit.estimator.solve_stage(ols_fit, ols_fit.x_term) is None
    assert iv_fit.estimator.solve_stage(iv_fit, iv_fit.x_term).slope == pytest.approx(1)
    assert iv_fit.estimator.solve_stage(iv_fit, iv_fit.y_term).slope == pytest.approx(ols_fit.slope)
    for fit in (ols_fit, iv_fit):
        assert fit.estimator.solve_ols(fit).slope == pytest.approx(ols_fit.slope)
        denominator = fit.estimator.compute_slope_denominator(fit)
        assert denominator == pytest.approx(ols_fit.regression.x_residual_ss)
