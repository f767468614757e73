"""Model syntax: instruments, labels, lags, date parts, and hints for R and Stata syntax."""

import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from error_assertions import raises_error
from references import build_dummies, fit_explicit_design

import partialout as po
from partialout.sample.subsets import split_by_group
from partialout.sources import local_streams


@pytest.fixture
def data():
    rng, n = np.random.default_rng(8), 240
    frame = pd.DataFrame({name: rng.normal(size=n) for name in ("x", "z", "v", "u", "e")})
    frame["firm"], frame["year"] = np.arange(n) // 8, 2000 + np.arange(n) % 8
    frame["g"] = rng.choice(["Sales", "Légal", "IT"], n)
    frame["day"] = pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D")
    frame["x"] += frame.v + frame.u
    frame["y"] = frame.x + frame.z + frame.e
    return frame


@pytest.fixture(params=["pandas", "polars", "csv", "streamed"])
def to_input(request, monkeypatch, tmp_path):
    """Return a function that converts a pandas frame to the parametrized input type.

    The types are a pandas frame, a Polars frame, a CSV path and a Polars LazyFrame. The fixture
    also sets `local_streams.MAX_CACHED_VALUES` to 0, so that streamed input is not cached in
    memory.
    """

    def write_csv(frame):
        frame.to_csv(tmp_path / "d.csv", index=False)
        return tmp_path / "d.csv"

    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 0)
    converters = {"pandas": lambda frame: frame, "polars": pl.from_pandas, "csv": write_csv}
    return converters.get(request.param, lambda frame: pl.from_pandas(frame).lazy())


def fit_approx_slope(formula, data, **keywords):
    """Fit `formula` to `data`, and return its slope as a `pytest.approx` value."""
    return pytest.approx(po.fit(formula, data, **keywords).slope, rel=1e-9)


@pytest.mark.parametrize(
    ("formula", "keywords", "get_controls"),
    [
        ("y ~ 1 | x ~ v + u", {}, lambda frame: []),
        ("y ~ z | x ~ v + u", {}, lambda frame: [frame.z]),
        ("y ~ z | firm | x ~ v + u", {}, lambda frame: [frame.z, build_dummies(frame.firm)]),
        ("y ~ x + z", {"instruments": ["v", "u"]}, lambda frame: [frame.z]),
    ],
)
def test_instrument_syntax_matches_two_stage_least_squares(data, formula, keywords, get_controls):
    first_stage_design = np.column_stack([np.ones(len(data)), data.v, data.u, *get_controls(data)])
    fitted_x = first_stage_design @ np.linalg.lstsq(first_stage_design, data.x, rcond=None)[0]
    assert fit_explicit_design(data.y, fitted_x, get_controls(data))[0] == fit_approx_slope(
        formula, data, **keywords
    )


INVALID_MODELS = [
    ("y ~ x + z | v + z", {}, "term_in_two_roles", ["y ~ z | x ~ w"]),
    ("y ~ x + log(year) | v + log(year)", {}, "term_in_two_roles", ["log(year)"]),
    ("y ~ z | x ~ x", {}, "term_in_two_roles", ["instrument x"]),
    ("y ~ z | x ~ y", {}, "term_in_two_roles", ["instrument y", "outcome"]),
    ("y ~ z | x ~ z", {}, "term_in_two_roles", ["instrument z", "control"]),
    ("y ~ z | firm | x ~ firm", {}, "term_in_two_roles", ["firm", "effect"]),
    ("y ~ x + z | x ~ v", {}, "term_in_two_roles", ["control"]),
    ("y ~ z | x ~ v", {"x": "z"}, "conflicting_parameters", []),
    ("y ~ z + (x ~ v)", {}, "formula_syntax", ["|"]),
    ("y ~ g", {"contrast": ("IT", "HR")}, "unknown_level", ["'HR'"]),
    ("y ~ g", {"contrast": "IT"}, "invalid_parameter", ["contrast"]),
    ("y ~ year", {"contrast": (2001, 2000)}, "contrast_not_applicable", ["C(year)"]),
    ("y ~ x + i.g", {}, "unknown_column", ["C(g)"]),
    ("y ~ x + ib2003.year", {}, "unknown_column", ["C(year, ref=2003)"]),
    ("y ~ x + L2.x", {}, "unknown_column", ["lag(x, 2)"]),
    ("y ~ x + D.z", {}, "unknown_column", ["I(z - lag(z))"]),
    ("y ~ x + l(x, 1)", {}, "unknown_function", ["lag(x, 2)"]),
    ("y ~ x##z", {}, "formula_syntax", ["a * b"]),
    ("y ~ x + z#v", {}, "formula_syntax", ["a:b"]),
    ("y ~ x if z > 0", {}, "formula_syntax", ["where="]),
    ("y ~ x", {"cluster": {"CRV1": "firm"}}, "foreign_parameter_syntax", ["cluster='firm'"]),
    ("y ~ x", {"where": "z > 0 and v > 0"}, "formula_syntax", ["&"]),
    ("y ~ x", {"where": "year = 2003"}, "formula_syntax", ["=="]),
    ("y ~ x", {"where": "year"}, "invalid_row_value", ["2000", "year > 0"]),
    ("y ~ x", {"where": "year > 3000"}, "no_matching_rows", ["year > 3000"]),
    ("y ~ x + lag(x)", {}, "time_required", ["time="]),
    ("y ~ x + lag(x)", {"time": "year"}, "invalid_row_value", ["row 8", "panel="]),
    ("y ~ x + lag(x)", {"time": "z"}, "irregular_time", ["'z'"]),
    ("y ~ x + lag(x)", {"time": "g"}, "unordered_time", ["'g'"]),
    ("y ~ x + month(year)", {}, "non_date_column", ["month"]),
]


@pytest.mark.parametrize(("formula", "keywords", "code", "message_fragments"), INVALID_MODELS)
def test_invalid_model_raises_error_with_fix(data, formula, keywords, code, message_fragments):
    with raises_error(code, *message_fragments):
        po.fit(formula, data, **keywords)


def test_function_aliases_match_explicit_controls(data):
    data["hours"] = data.z.where(data.v > 0)
    formula = "y ~ x + ln(firm + 1) + as.factor(year) + i(g) + ifelse(v > 0, hours, 0)"
    controls = [
        np.log(data.firm + 1),
        build_dummies(data.year),
        build_dummies(data.g),
        data.hours.fillna(0),
    ]
    assert fit_explicit_design(data.y, data.x, controls)[0] == fit_approx_slope(formula, data)


@pytest.mark.parametrize(
    "levels", [("no", "yes"), ("Nein", "Ja"), ("Not hired", "Hired"), ("female", "male")]
)
def test_binary_text_outcome_is_encoded_as_indicator(data, to_input, levels):
    indicator = (data.y > 0).astype(float)
    data["hired"] = np.array(levels)[indicator.astype(int)]
    fit = po.fit("hired ~ x + z", to_input(data))
    assert fit.slope == pytest.approx(fit_explicit_design(indicator, data.x, [data.z])[0])
    assert fit._fitted_model.y_term.levels == levels
    residuals = po.residualize(data, ["hired"])
    assert residuals["hired"].to_numpy() == pytest.approx(indicator - indicator.mean())


def test_date_parts_are_categorical(data, to_input):
    date_parts = data.day.dt
    controls = [
        build_dummies(date_part)
        for date_part in (date_parts.year, date_parts.day_of_week, date_parts.quarter)
    ]
    expected_slope = fit_explicit_design(data.y, data.x, controls)[0]
    assert expected_slope == fit_approx_slope(
        "y ~ x + year(day) + weekday(day) + quarter(day)", to_input(data)
    )
    assert expected_slope == fit_approx_slope(
        "y ~ x + year(day) | weekday(day) + quarter(day)", to_input(data)
    )
    march_fit = po.fit("y ~ x", to_input(data), where='month(day) == "March" & year(day) > 2019')
    assert march_fit.n == ((date_parts.month == 3) & (date_parts.year > 2019)).sum()
    assert po.fit("y ~ month(day)", to_input(data))._fitted_model.contrast == (
        "February",
        "January",
    )


def test_date_parts_use_column_time_zone(data):
    localized_data = data.assign(day=data.day.dt.tz_localize("Asia/Tokyo"))
    formula, keywords = "y ~ x", {"where": 'weekday(day) == "Monday"'}
    assert po.fit(formula, data, **keywords).slope == fit_approx_slope(
        formula, localized_data, **keywords
    )


TIME_ENCODINGS = {
    "years": lambda period_indices: period_indices + 2000,
    "every five years": lambda period_indices: 5 * period_indices + 1950,
    "month ends": lambda period_indices: pd.date_range("2019-10-31", periods=8, freq="ME")[
        period_indices
    ],
    "quarters": lambda period_indices: pd.period_range("2019Q3", periods=8, freq="Q")[
        period_indices
    ],
    "quarters as text": lambda period_indices: pd.period_range("2019Q3", periods=8, freq="Q")[
        period_indices
    ].astype(str),
    "yyyymm": lambda period_indices: np.r_[202009:202013, 202101:202105][period_indices],
    "working days": lambda period_indices: pd.bdate_range("2021-03-03", periods=8)[period_indices],
    "daylight saving time": lambda period_indices: pd.date_range(
        "2021-03-25", periods=8, tz="Europe/Paris"
    )[period_indices],
    "fractions": lambda period_indices: 1990 + period_indices / 12,
}


@pytest.mark.parametrize("time_encoding", TIME_ENCODINGS)
def test_lag_respects_gaps_units_and_row_order(data, time_encoding):
    data = data[data.year != 2004].sample(frac=0.9, random_state=2)
    data["t"] = TIME_ENCODINGS[time_encoding](data.year.to_numpy() - 2000)
    joined_rows = data
    for name, lag in (("x1", 1), ("x2", 2)):
        lagged_rows = data.assign(year=data.year + lag, **{name: data.x})[["firm", "year", name]]
        joined_rows = joined_rows.merge(lagged_rows, on=["firm", "year"])
    fit = po.fit("y ~ lag(x) + lag(x, 2) + x", data, time="t", panel="firm")
    assert fit.n == len(joined_rows)
    assert fit.slope == pytest.approx(
        fit_explicit_design(joined_rows.y, joined_rows.x1, [joined_rows.x2, joined_rows.x])[0]
    )


def test_lag_reads_rows_outside_sample(data):
    data.loc[data.year == 2007, "x"] = np.nan
    fit = po.fit("y ~ lag(x)", data, time="year", panel="firm", where="year == 2007")
    assert fit.slope == pytest.approx(np.polyfit(data.x[6::8], data.y[7::8], 1)[0])
    observation_counts = [
        prepare_sample().observation_count
        for prepare_sample in split_by_group(fit._fitted_model.sample, "g").values()
    ]
    assert observation_counts == data[data.year == 2007].groupby("g").size().tolist()


def test_unicode_equivalent_labels_are_one_level(data, to_input):
    expected_slope = fit_approx_slope("y ~ x + g", data)
    data.loc[::2, "g"] = data.g[::2].map(lambda label: unicodedata.normalize("NFD", label))
    assert po.fit("y ~ x + g", to_input(data)).slope == expected_slope
    assert po.fit("y ~ x | g", to_input(data)).slope == expected_slope


@pytest.mark.parametrize("variant_label", ["sales", "Sales."])
@pytest.mark.parametrize(
    "arguments",
    [
        {"formula": "y ~ x + g"},
        {"formula": "y ~ x | `g`"},
        {"formula": "y ~ x", "where": 'g != "Sales"'},
        {"y": "y", "x": "x", "controls": ["z", "g"]},
    ],
)
def test_inconsistent_labels_raise_with_fix_for_each_interpretation(
    data, to_input, variant_label, arguments
):
    is_variant = (data.g == "Sales") & (data.z > 0)
    with raises_error("inconsistent_labels", "lower(g)", "exact(g)") as error_info:
        po.fit(data=to_input(data.assign(g=data.g.mask(is_variant, variant_label))), **arguments)
    for fix, intended_label in zip(error_info.value.mends, ("Sales", "Other"), strict=True):
        actual_fit = po.fit(
            data=to_input(data.assign(g=data.g.mask(is_variant, variant_label))),
            **arguments | fix.changes,
        )
        expected_fit = po.fit(
            data=data.assign(g=data.g.mask(is_variant, intended_label)), **arguments
        )
        assert actual_fit.slope == pytest.approx(expected_fit.slope)


@pytest.mark.parametrize(
    ("spline_term", "expected_slope"),
    [("ns(z, df=4)", -0.02562722509298), ("bs(z, df=6)", -0.02533946978107)],
)
def test_tied_boundary_knots_are_shifted_as_in_r(spline_term, expected_slope):
    i = np.arange(1, 61)
    z = np.where(i % 5 < 3, 0, i / 7)
    data = {"z": z, "x": np.sin(i) + np.sqrt(z), "y": np.cos(2 * i) + np.log1p(z)}
    fit = po.fit(f"y ~ x + {spline_term}", data)
    assert len(fit._fitted_model.sample.terms[0].columns) == int(spline_term[-2])
    assert fit.slope == pytest.approx(expected_slope, rel=1e-9)


def test_variable_labels_are_read_from_each_source(data, tmp_path):
    data, labels = data[["y", "x"]], {"y": "Hourly pay"}
    data.to_stata(tmp_path / "d.dta", variable_labels=labels)
    table = pa.table(data)
    table = table.cast(table.schema.set(0, table.field(0).with_metadata({"label": "Hourly pay"})))
    data.attrs["variable_labels"] = labels
    for source in (data, table, tmp_path / "d.dta"):
        assert (
            po.fit("Y ~ x", source)._fitted_model.sample.source.get_variable_label("Y")
            == "Hourly pay"
        )


def test_column_type_is_independent_of_earlier_requests(data, tmp_path):
    data["code"] = np.array(["1.1", "1.10", "1.2", "1.20"])[data.firm % 4]
    data.to_csv(tmp_path / "d.csv")
    fit = po.fit("y ~ x", tmp_path / "d.csv")
    fit._fitted_model.sample.with_numeric_column("code")
    assert len(fit.influence(by="code").table) == 4


def test_lowercased_labels_keep_category_order(data, monkeypatch):
    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 0)
    frame = pl.from_pandas(data).cast({"g": pl.Enum(["Sales", "Légal", "IT"])})
    for source in (frame, frame.lazy()):
        assert po.fit("y ~ lower(g)", source)._fitted_model.contrast == ("légal", "sales")


def test_label_columns_are_compared_by_label(data, to_input):
    data["to"] = np.random.default_rng(0).choice(["IT", "Audit", "Sales", None], len(data))
    unequal_rows = data[(data.g != data.to) & data.to.notna()]
    assert po.fit("y ~ x", to_input(data), where="g != to").slope == fit_approx_slope(
        "y ~ x", unequal_rows
    )
    data["home"] = (data.g == data.to).astype(float).where(data.to.notna())
    fit = po.fit("y ~ I(g == to) + x", to_input(data))
    assert fit.slope == fit_approx_slope("y ~ home + x", data)
    assert fit.notes[0] == f"Dropped {data.to.isna().sum()} rows for a missing value in to."
    data["to"] = data.to.str.lower()
    with raises_error("inconsistent_labels", "'IT' / 'it'", "lower()"):
        po.fit("y ~ x", to_input(data), where="g != to")
    corrected_fit = po.fit("y ~ x", to_input(data), where="lower(g) != lower(to)")
    assert corrected_fit.slope == fit_approx_slope("y ~ x", unequal_rows)


def test_numeric_columns_are_compared_by_value(data, to_input):
    data["a"], data["b"] = data.firm % 3, (data.year % 3).astype(float)
    assert po.fit("y ~ x", to_input(data), where="a == b").n == (data.a == data.b).sum()


@pytest.mark.parametrize("control", ["x:z", "I(x**2)", "poly(x, 2)", "g:abs(x)"])
def test_control_derived_from_instrumented_x_raises(data, control):
    with raises_error("endogenous_control", control):
        po.fit(f"y ~ z + {control} | x ~ v", data)


@pytest.mark.parametrize("formula", ["y ~ lag(x) | x ~ v", "y ~ z | x:z ~ v:z"])
def test_control_sharing_only_a_column_with_instrumented_x_is_accepted(data, formula):
    assert po.fit(formula, data, time="year", panel="firm").se > 0


def test_note_explains_log_and_sqrt_domain_violations(data, to_input):
    data["pay"] = np.r_[-2, -1, 0, np.nan, np.arange(1, len(data) - 3)]
    assert po.fit("y ~ x + log(pay) + I(log(pay)**2)", to_input(data)).notes[:2] == [
        "Dropped 3 rows for a missing value in log(pay) where pay is negative (2) or pay (1).",
        "Dropped 1 row for an infinite value in log(pay) where pay is 0.",
    ]
    fit = po.fit("y ~ x + sqrt(pay + 1)", to_input(data), where="pay < 99")
    assert fit.notes[0].endswith("in sqrt(pay + 1) where pay + 1 is negative.")


def make_business_day_times(time_zone, hour):
    """Return 80 consecutive business days at `hour` o'clock in `time_zone`."""
    days = pd.bdate_range("2019-02-01", periods=80) + pd.Timedelta(hours=hour)
    return days.tz_localize(time_zone)


@pytest.mark.parametrize(
    "times",
    [
        [10 * year + quarter for year in range(2000, 2010) for quarter in (1, 2, 3, 4)],
        [year + quarter / 10 for year in range(2000, 2010) for quarter in (1, 2, 3, 4)],
        make_business_day_times("America/New_York", 16),
        make_business_day_times("Europe/Berlin", 0).tz_convert("UTC"),
        pd.bdate_range("2019-02-01", periods=60, freq="C", weekmask="Mon Tue Wed Thu Fri Sat"),
        pd.date_range("2019-01-01", periods=30, freq="MS", tz="Europe/Berlin").tz_convert("UTC"),
    ],
)
def test_lag_crosses_year_and_week_boundaries_but_not_gaps(data, times):
    series = data.head(len(times)).assign(t=times, earlier=data.x.shift())
    series.loc[8, "earlier"] = np.nan
    series = series.drop(7).sample(frac=1, random_state=0)
    assert po.fit("y ~ lag(x)", series, time="t").slope == fit_approx_slope("y ~ earlier", series)


def test_empty_lag_error_names_period(data):
    series = data.head(40).assign(t=pd.date_range("2019-01-01", periods=40, freq="SMS"))
    with raises_error("empty_lag", "lag(x)", "1 day"):
        po.fit("y ~ lag(x)", series, time="t")


@pytest.mark.parametrize("to_input", ["pandas", "polars", "streamed"], indirect=True)
def test_literal_is_compared_at_column_precision(data, to_input):
    data["share"], data["id"] = np.float32(data.firm % 3 / 10), 2**60 + data.firm
    for where in ("share == 0.1", "share > 0.1", "1 / 10 < share", "-0.1 < share & share < 0.1"):
        assert po.fit("y ~ x", to_input(data), where=where).n == 80
    quoted_condition = f'id == "{2**60 + 1}"'
    with raises_error("imprecise_ids", quoted_condition):
        po.fit("y ~ x", to_input(data), where=f"id == {2**60 + 1}")
    assert po.fit("y ~ x", to_input(data), where=quoted_condition).n == 8


def test_fullwidth_label_raises_and_lower_merges_it():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=30), "x": rng.normal(size=30), "g": ["A1", "B2", "C3"] * 10}
    mistyped_data = data | {"g": ["Ａ１", *data["g"][1:]]}
    with raises_error("inconsistent_labels", "lower(g)"):
        po.fit("y ~ x + g", mistyped_data)
    expected_slope = po.fit("y ~ x + g", data).slope
    assert po.fit("y ~ x + lower(g)", mistyped_data).slope == pytest.approx(expected_slope)
