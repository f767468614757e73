"""Tests of the recognition of event studies, of their summary, and of `i(period, treated)`."""

import causaldata
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from error_assertions import raises_error

import partialout as po
from partialout.diagnostics.headline import format_finding_sentence
from partialout.toolkit.pages import serialize_headline

DUMMY_TERM = "C(k, Treatment(-1))"


def simulate_panel(is_staggered=False, pre_trend=0.0, seed=0):
    unit, period = np.divmod(np.arange(480), 8)
    treated = unit < 40
    k = np.where(treated, period - 4 + is_staggered * (unit % 3 - 1), -1)
    noise = np.random.default_rng(seed).normal(size=480)
    y = unit + period + 2 * (k >= 0) + pre_trend * k + noise
    return pd.DataFrame({"y": y, "k": k, "a": unit, "b": period + 2002, "treated": treated * 1})


@pytest.mark.parametrize("is_staggered", [False, True])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ C(k) | a + b", {}),
        ("y ~ C(k) | b + a", {}),
        ("y ~ C(k) + C(a) + C(b)", {}),
        ("y ~ C(k) + treated | b", {"cluster": "a"}),
        ("y ~ i(k, treated, ref=-1) | a + b", {}),
    ],
)
def test_event_study_is_recognized_from_its_structure(formula, options, is_staggered):
    data = simulate_panel(is_staggered).sample(frac=1, random_state=0)
    for frame in (data, data.assign(k=data.k.clip(-3, 2))):
        sentence = po.fit(formula, frame, **options).sentence
        assert "at time 0 than at time -1" in sentence
        assert ("staggered, so these gaps can mislead" in sentence) == is_staggered


def test_periods_need_no_order_if_adoption_is_simultaneous():
    data = simulate_panel()
    data["b"] = [f"Q{period % 4 + 1} {period // 4}" for period in data.b]
    assert "at time 0 than at time -1" in po.fit("y ~ C(k) | a + b", data).sentence


def test_rating_with_a_time_like_name_is_not_an_event_study():
    data = simulate_panel().assign(time_pressure=np.random.default_rng(0).integers(-2, 3, 480))
    fit = po.fit("y ~ C(time_pressure) | a + b", data)
    assert fit.levels().pre_event_p is None and "event" not in str(fit)


@pytest.mark.parametrize("pre_trend", [0, 0.5])
def test_pre_event_test_and_average_match_explicit_dummies(pre_trend):
    data = simulate_panel(True, pre_trend, seed=1).assign(w=lambda frame: 1.5 + frame.a % 4)
    model = smf.wls(f"y ~ {DUMMY_TERM} + C(a) + C(b)", data, weights=data.w).fit(
        cov_type="HC1", use_t=True
    )
    unit_vectors = pd.DataFrame(np.eye(len(model.params)), model.params.index)
    pre_test = model.f_test(
        unit_vectors.loc[[f"{DUMMY_TERM}[T.{k}]" for k in range(-5, -1)]].values
    )
    weight_sums = data[data.k >= 0].groupby("k").w.sum()
    post_vectors = unit_vectors.loc[[f"{DUMMY_TERM}[T.{k}]" for k in weight_sums.index]].values
    average = model.t_test(weight_sums.values @ post_vectors / weight_sums.sum())
    fit = po.fit("y ~ C(k) | a + b", data, weights="w", vcov="HC1")
    result = fit.levels()
    assert result.pre_event_p == pytest.approx(pre_test.pvalue)
    assert result.average_post_gap.slope == pytest.approx(average.effect.item())
    assert result.to_dict()["average_post_gap"]["se"] == pytest.approx(average.sd.item())
    assert f"over times 0 to 4, it is {average.effect.item():.4g} higher" in fit.sentence
    assert result.status == ("warning" if pre_test.pvalue < 0.05 else "inconclusive")
    assert ("already a clear gap" in fit.sentence) == result.worry == bool(pre_trend)


def test_pre_event_test_and_average_hold_their_level():
    results = [
        po.fit("y ~ C(k) | a + b", simulate_panel(seed=seed), cluster="a").levels()
        for seed in range(40)
    ]
    assert sum(result.worry for result in results) <= 5
    gaps = [result.average_post_gap for result in results]
    assert sum(gap.ci[0] < 2 < gap.ci[1] for gap in gaps) >= 35


def test_period_interaction_equals_the_event_time_model(tmp_path):
    data = simulate_panel()
    data.to_csv(tmp_path / "panel.csv", index=False)
    expected = po.fit("y ~ C(k) | a + b", data, cluster="a").levels()
    for source, formula in (
        (data, "y ~ i(b, treated, ref=2005) | a + b"),
        (data, "y ~ i(b, a < 40, 2005) + C(b) | a"),
        (tmp_path / "panel.csv", "y ~ i(b, treated, ref = 2005) | a + b"),
    ):
        fit = po.fit(formula, source, cluster="a")
        assert "at time 2006 than at time 2005" in fit.sentence
        assert list(fit.levels().table["slope"]) == pytest.approx(list(expected.table["slope"]))
        assert fit.levels().pre_event_p == pytest.approx(expected.pre_event_p)


@pytest.mark.parametrize(
    ("term", "code"),
    [
        ("i(b, treated)", "invalid_function_option"),
        ("i(b, treated, ref='Q1')", "invalid_function_option"),
        ("i(b, treated, ref=1990)", "invalid_function_argument"),
        ("i(b, a, ref=2005)", "invalid_function_argument"),
    ],
)
def test_invalid_period_interaction_raises(term, code):
    with raises_error(code):
        po.fit(f"y ~ {term} | a + b", simulate_panel())


def test_report_states_the_staggered_adoption(tmp_path):
    fit = po.fit("y ~ C(k) | a + b", simulate_panel(True))
    assert "can mislead" in fit.build_chart().caption
    assert "can mislead" in format_finding_sentence(fit._fitted_model)
    for aggregates_only in (False, True):
        fit.report(tmp_path / "report.html", aggregates_only=aggregates_only)
        page = (tmp_path / "report.html").read_text()
        assert "these gaps can mislead" in page
    assert [card["kind"] for card in serialize_headline(fit)["cards"]] == ["adjusted"]


def test_event_study_is_not_judged_as_poor_overlap():
    statuses = [
        po.fit("y ~ C(k) | a + b", simulate_panel(is_staggered)).balance().status
        for is_staggered in (False, True)
    ]
    assert statuses == ["pass", "inconclusive"]


def test_post_event_reference_keeps_the_warning_and_has_no_pre_event_test():
    fit = po.fit("y ~ C(k) | a + b", simulate_panel(True), contrast=(2, 1))
    assert "can mislead" in fit.sentence and "average" not in fit.sentence
    assert np.isnan(fit.levels().pre_event_p) and not fit.levels().worry


def test_castle_doctrine_leads_with_the_year_of_adoption():
    data = causaldata.castle.load_pandas().data
    adoption_years = data[data.lag0 == 1].set_index("sid").year
    data["k"] = (data.year - data.sid.map(adoption_years)).fillna(-1).astype(int)
    fit = po.fit("l_homicide ~ C(k) | sid + year", data, cluster="sid")
    model = smf.ols(f"l_homicide ~ {DUMMY_TERM} + C(sid) + C(year)", data).fit()
    assert fit.slope == pytest.approx(model.params[f"{DUMMY_TERM}[T.0]"])
    assert fit.build_chart().caption.startswith("Gaps are from time −1")


@pytest.mark.parametrize(("x", "year"), [(None, 2006), ("b::2008:treated", 2008)])
def test_pyfixest_period_interaction_is_an_event_study(x, year):
    pyfixest = pytest.importorskip("pyfixest")
    model = pyfixest.feols("y ~ i(b, treated, ref=2005) | a + b", simulate_panel())
    fit = po.from_model(model, x=x)
    assert fit.slope == pytest.approx(model.coef()[f"b::{year}:treated"])
    assert f"at time {year} than at time 2005" in fit.sentence


def test_periods_that_end_at_the_reference_are_not_an_event_study():
    data = simulate_panel().assign(b=lambda frame: frame.b - 2010)
    result = po.fit("y ~ i(b, treated, ref=-1) | a + b", data, cluster="a").levels()
    assert result.pre_event_p is None
    assert len(result.table) == 8


@pytest.mark.parametrize("x", ["C(k)", "i(b, treated, ref=2005)"])
def test_the_periods_are_not_taken_for_units(x):
    data = simulate_panel()
    fit = po.fit(f"y ~ {x} | a + b", data)
    assert fit.se == pytest.approx(po.fit(f"y ~ {x} | a + b", data, time="b").se)
    assert fit.levels().pre_event_p > 0
    one_treated_unit = data[(data.a == 0) | (data.treated == 0)]
    assert np.isnan(po.fit(f"y ~ {x} | a + b", one_treated_unit).se)
