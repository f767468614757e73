"""Tests that a report's sentence, cards and reasons agree, in the units of the sentence."""

import html
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import partialout as po
from partialout.toolkit.checks import list_checks, run_check
from partialout.toolkit.pages import serialize_headline


def make_staff(row_count=400, seed=0):
    """Return rows whose gap in log pay by `female` is 0 if unmarried, and -0.4 if married."""
    rng = np.random.default_rng(seed)
    female, married = rng.integers(0, 2, (2, row_count))
    age = rng.uniform(20, 60, row_count)
    log_pay = 3 - 0.4 * female * married + 0.01 * age + rng.normal(0, 0.3, row_count)
    columns = {"pay": np.exp(log_pay), "female": female, "married": married, "age": age}
    return pd.DataFrame(columns | {"arm": np.resize(["alpha", "beta", "gamma"], row_count)})


def make_event_panel(pre_trend=0.0, unit_count=80):
    """Return a panel over 7 years, of which half the units are treated from year 4."""
    unit, year = np.divmod(np.arange(7 * unit_count), 7)
    treated = 1 * (unit < unit_count // 2)
    y = np.random.default_rng(0).normal(size=len(unit)) + treated * (pre_trend * year + (year > 3))
    return pd.DataFrame({"y": y, "unit": unit, "year": year, "treated": treated})


def read_page_text(fit, tmp_path, **options):
    page = fit.report(tmp_path / "report.html", **options).read_text()
    page = re.sub(r"<(style|script).*?</\1>", "", page, flags=re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page)).replace("−", "-").split())


def test_reasons_are_in_the_units_of_the_sentence():
    fit = po.fit("log(pay) ~ female + age + married", make_staff())
    percent_text = f"{100 * np.expm1(fit.slope):.3g}%"
    assert f"{percent_text[1:]} lower" in fit.sentence
    for result in (fit.influence(), fit.flexible()):
        assert f"from {percent_text} to" in result.reason and "slope" not in result.reason
        assert result.to_dict()["evidence"]["slope"] == fit.slope
    specifications = fit.specifications("all")
    low, high = 100 * np.expm1(specifications.table["slope"].agg(["min", "max"]))
    assert f"from {low:.3g}% to {high:.3g}%" in specifications.reason
    share_fit = po.fit("high ~ female + age", make_staff().eval("high = 1 * (pay > 28)"))
    reason = share_fit.influence().reason
    assert re.search(rf"from {100 * share_fit.slope:.3g} to \S+ percentage points", reason)


def test_gap_at_one_moderator_value_is_followed_by_the_average(tmp_path):
    fit = po.fit("log(pay) ~ female * married + age", make_staff())
    average_text = f"{-100 * np.expm1(fit.average_slope.slope):.3g}%"
    assert f"on average over married, it is {average_text} lower" in fit.sentence
    assert "sign is uncertain" not in fit.sentence
    cards = serialize_headline(fit)["cards"]
    assert [card["name"] for card in cards[1:]] == [
        "Adjusted gap, when married is 0",
        "Adjusted gap, on average",
    ]
    assert cards[2]["slope"] == f"−{average_text}"
    text = read_page_text(fit, tmp_path)
    assert fit.levels().sentence in text and "predictions, when married is 0" in text


def test_every_arm_has_a_card_and_the_tally_names_the_checked_pair(tmp_path):
    data = make_staff()
    fit, model = po.fit("pay ~ arm + age", data), smf.ols("pay ~ arm + age", data).fit()
    cards = serialize_headline(fit)["cards"][1:]
    for card, arm in zip(cards, ("beta", "gamma"), strict=True):
        assert card["lines"][0] == f"{arm} against alpha"
        value = float(card["slope"].replace("−", "-"))
        assert value == pytest.approx(model.params[f"arm[T.{arm}]"], rel=1e-3)
    assert re.search(r"checks[^()]*\(beta against alpha\)", read_page_text(fit, tmp_path))


def test_precision_is_not_claimed_if_the_controls_predict_x():
    fit = po.fit("murder ~ poverty + single + urban + hs_grad", "example:statecrime")
    assert fit.se < fit.raw.se and fit.variation_left < 0.5
    assert "precision" not in fit.sentence


def test_one_treated_unit_is_stated_to_have_no_interval():
    data = make_event_panel(unit_count=25).eval("policy = 1 * (unit == 0) * (year > 3)")
    fit = po.fit("y ~ policy | unit + year", data)
    assert "It has no interval, so it may be chance." in fit.sentence
    assert serialize_headline(fit)["cards"][-1]["lines"][-1] == "no interval"
    uncertainty = fit.uncertainty()
    assert f"gives p = {uncertainty.randomization_p:.3f}" in uncertainty.reason


def test_unbounded_confidence_set_is_stated_in_words():
    fit = po.fit("pay ~ female | age ~ married", make_staff())
    assert fit.ci == (-np.inf, np.inf)
    assert "neither its size nor its sign" in fit.sentence and "Adjusting" not in fit.sentence


@pytest.mark.parametrize("x", ["i(year, treated, ref=3)", "C(since)"])
def test_event_study_has_intervals_without_naming_its_units(x):
    data = make_event_panel().eval("since = treated * (year - 3) - 1")
    formula = f"y ~ {x} | unit + year"
    expected_se = po.fit(formula, data, panel="unit").se
    assert po.fit(formula, data).se == pytest.approx(expected_se, rel=0.15)


def test_pre_event_gap_is_a_warning_in_the_app_and_on_an_aggregate_page(tmp_path):
    fit = po.fit("y ~ i(year, treated, ref=3) | unit + year", make_event_panel(0.6))
    assert list_checks(fit)["levels"] == "Is there a gap before the event?"
    assert run_check(fit, "levels").verdict.cause == "gap_before_event"
    text = read_page_text(fit, tmp_path, aggregates_only=True)
    assert "Cause for worry Is there a gap before the event?" in text


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("pay ~ female * married", {}),
        ("pay ~ female * age", {}),
        ("pay ~ female", {"moderators": ["age"], "at": "average"}),
        ("pay ~ I(age - 40) + I((age - 40)**2)", {}),
    ],
)
def test_app_notes_on_a_varying_slope_name_no_keyword(formula, options):
    notes = serialize_headline(po.fit(formula, make_staff(), **options))["notes"]
    assert notes and not re.search(r"at=|vcov", " ".join(notes))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("pay ~ arm + age", {}),
        ("pay ~ arm + age", {"labels": {"tiny": "Directors", "pay": "Salary"}}),
        ("pay ~ arm + age", {"where": "age > 21.5"}),
        ("pay ~ arm + age", {"strata": "married"}),
        ("pay ~ female * arm", {}),
    ],
)
def test_aggregate_page_does_not_depend_on_the_mean_of_a_small_level(tmp_path, formula, options):
    data = make_staff()
    data.loc[:3, ["arm", "age"]] = "tiny", 40.0
    data.loc[:3, "female"] = [0, 1, 0, 1]
    gaps = []
    for shift in (0, 9):
        shifted = data.assign(pay=data.pay + shift * (data.arm == "tiny"))
        text = read_page_text(po.fit(formula, shifted, **options), tmp_path, aggregates_only=True)
        assert not re.search(r"tiny|Directors|21\.5", text)
        gaps.append(re.search(r"Adjusted gap.*?Rows", text)[0])
    assert gaps[0] == gaps[1]
