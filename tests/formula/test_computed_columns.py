"""Tests of `cut`, `qcut`, `rank`, `is_missing`, `in`, and groupings defined by an expression."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error

import partialout as po
from partialout.sources import local_streams


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    row_count = 400
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=row_count),
            "age": rng.integers(5, 120, row_count).astype(float),
            "z": np.where(rng.random(row_count) < 0.1, np.nan, rng.gamma(2, size=row_count)),
            "g": rng.choice(["a", "b", "c", None], row_count),
            "n": rng.integers(1, 4, row_count),
            "day": pd.Timestamp("2019-01-01")
            + pd.to_timedelta(rng.integers(0, 1000, row_count), "D"),
        }
    )
    return frame.assign(y=frame.x + np.sin(frame.age / 9) + rng.normal(size=row_count))


@pytest.fixture(params=["memory", "stream", "dask"])
def source(request, data, monkeypatch):
    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 0)
    if request.param == "dask":
        return dd.from_pandas(data, npartitions=2)
    return data if request.param == "memory" else pl.from_pandas(data).lazy()


def assert_same_fit(fit, expected):
    assert (fit.slope, fit.se, fit.n) == pytest.approx((expected.slope, expected.se, expected.n))


REFERENCE_BY_TERM = {
    "cut(age, [30, 50])": lambda d: pd.cut(d.age, [0, 30, 50, 200]),
    "cut(age, breaks=c(-Inf, 30, 50, Inf), right=FALSE)": lambda d: pd.cut(
        d.age, [0, 30, 50, 200], right=False
    ),
    "cut(log(z), 3)": lambda d: pd.cut(np.log(d.z), 3),
    "qcut(z, 5)": lambda d: pd.qcut(d.z, 5),
    "relevel(factor(floor(age / 25)), ref=2)": lambda d: (d.age // 25).astype("category"),
    "rank(age)": lambda d: d.age.rank(),
    "is_missing(z)": lambda d: d.z.isna(),
    "is.na(g)": lambda d: d.g.isna(),
    "ifelse(is_missing(z), 0, z)": lambda d: d.z.fillna(0),
    "I(n in [1, 3])": lambda d: d.n != 2,
}


@pytest.mark.parametrize("term", REFERENCE_BY_TERM)
def test_term_equals_the_column_that_pandas_computes(term, source, data):
    expected = po.fit("y ~ x + v", data.assign(v=REFERENCE_BY_TERM[term](data)), vcov="iid")
    assert_same_fit(po.fit(f"y ~ x + {term}", source, vcov="iid"), expected)


MASK_BY_CONDITION = {
    'g in ["a", "c"] & n %in% c(1, 2, 7)': lambda d: d.g.isin(["a", "c"]) & (d.n < 3),
    'g not in ("a", "c")': lambda d: d.g == "b",
    "!is_missing(g) & not age > 90": lambda d: d.g.notna() & (d.age <= 90),
    'cut(age, [30, 50]) == "over 30 to 50"': lambda d: d.age.between(31, 50),
    "qcut(z, 2) == 2": lambda d: d.z > d.z.median(),
    'year(day) in [2019, 2021] & quarter(day) != "Q2"': lambda d: (
        (d.day.dt.year != 2020) & (d.day.dt.quarter != 2)
    ),
    'month(day) > 6 | weekday(day) in ["Saturday", "Sunday"]': lambda d: (
        (d.day.dt.month > 6) | (d.day.dt.day_of_week > 4)
    ),
}


@pytest.mark.parametrize("condition", MASK_BY_CONDITION)
def test_condition_selects_the_rows_that_pandas_selects(condition, source, data):
    expected = po.fit("y ~ x", data[MASK_BY_CONDITION[condition](data)], vcov="iid")
    assert_same_fit(po.fit("y ~ x", source, where=condition, vcov="iid"), expected)


@pytest.mark.parametrize(
    ("grouping", "expected_names", "select_last_group"),
    [
        ("cut(age, [9, 100])", ["9 or less", "over 9 to 100", "over 100"], lambda d: d.age > 100),
        ("age^2 > 900", ["False", "True"], lambda d: d.age > 30),
        ("year(day)", [2019, 2020, 2021], lambda d: d.day.dt.year == 2021),
        ("quarter(day)", ["Q1", "Q2", "Q3", "Q4"], lambda d: d.day.dt.quarter == 4),
        (
            ["is_missing(z)", "n > 1"],
            ["False, False", "False, True", "True, False", "True, True"],
            lambda d: d.z.isna() & (d.n > 1),
        ),
    ],
)
def test_by_takes_an_expression(grouping, expected_names, select_last_group, source, data):
    result = po.fit("y ~ x", source, vcov="iid").by(grouping)
    assert list(result.table["group"]) == expected_names
    expected = po.fit("y ~ x", data[select_last_group(data)], vcov="iid")
    assert_same_fit(result[expected_names[-1]], expected)


def test_bands_serve_as_keyword_columns_and_survive_pickling(data):
    bands = "cut(age, [20, 40, 60, 80])"
    banded = data.assign(v=pd.cut(data.age, [0, 20, 40, 60, 80, 200]))
    fit = po.fit(data=data, y="y", x="x", controls=[bands], cluster=bands, vcov="CR1")
    assert_same_fit(fit, po.fit("y ~ x + v", banded, cluster="v", vcov="CR1"))
    expected = po.fit("y ~ x | v^n", banded, vcov="iid")
    fit = pickle.loads(pickle.dumps(po.fit(f"y ~ x | {bands}^n", data, vcov="iid")))
    assert_same_fit(fit.by("g")["a"].by("z > 1")["True"], expected.by("g")["a"].by("z > 1")["True"])


def test_breaks_and_ranks_follow_where_and_counts(data):
    formula = "rank(y) ~ rank(x) + qcut(age, 4)"
    expanded = data.loc[data.index.repeat(data.n)].query("age > 40")
    fit = po.fit(formula, data, counts="n", where="age > 40", vcov="iid")
    assert_same_fit(fit, po.fit(formula, expanded, vcov="iid"))


def test_band_labels_are_true_of_their_rows(data):
    result = po.fit("y ~ x", data).by("qcut(z, 2)")
    first_name = result.table["group"][0]
    assert result[first_name].n == (data.z <= float(first_name.split()[0])).sum()


def test_stored_column_takes_precedence_over_an_expression(data):
    for name in ("cut(mm)", "cut(age, 3)"):
        fit = po.fit(data=data.assign(**{name: data.n}), y="y", x="x", controls=[name])
        assert_same_fit(fit, po.fit("y ~ x + n", data))


@pytest.mark.parametrize(
    ("formula", "code"),
    [
        ("y ~ x + cut(age)", "invalid_function_option"),
        ("y ~ x + cut(age, 2.5)", "invalid_function_option"),
        ("y ~ x + qcut(age, [1, 2])", "invalid_function_option"),
        ("y ~ x + cut(day, 3)", "invalid_function_argument"),
        ("y ~ x + cut(g, 3)", "non_numeric_column"),
        ("y ~ x + C(1 + 2)", "constant_grouping"),
        ("y ~ x + I(g in 'a')", "formula_syntax"),
        ("y ~ cut(x, 3) + [x ~ z]", "endogenous_control"),
    ],
)
def test_invalid_expression_is_rejected(formula, code, data):
    with raises_error(code):
        po.fit(formula, data)


@pytest.mark.parametrize(
    ("term", "phrase"),
    [
        ("cut(age, [30])", "where age band is over 30 than where it is 30 or less"),
        ("is_missing(z)", "where z is missing than elsewhere"),
        ("I(!is_missing(z))", "where z is not missing than elsewhere"),
    ],
)
def test_sentence_has_no_formula_syntax(term, phrase, data):
    assert phrase in po.fit(f"y ~ {term}", data).sentence


def test_aggregates_only_report_rejects_breaks_from_the_data(data, tmp_path):
    with raises_error("disclosive_breaks"):
        po.fit("y ~ x + cut(z, 3)", data).report(tmp_path / "a.html", aggregates_only=True)


def test_date_parts_are_named_in_words():
    rng = np.random.default_rng(0)
    days = np.datetime64("2020-01-01") + rng.integers(0, 700, 300)
    data = {"sale": days, "y": rng.normal(size=300), "x": rng.normal(size=300)}
    fit = po.fit("y ~ x + weekday(sale)", data, cluster="month(sale)^year(sale)", vcov="CR1")
    text = " ".join(str(fit).split())
    assert "weekday of sale" in fit.sentence
    assert "month of sale × year of sale" in text
    assert "(sale)" not in text
