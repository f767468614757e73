"""Tests that no number on an aggregate page, nor a sum or difference of two, discloses a row."""

import html
import json
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error

import partialout as po
from partialout.report.disclosure_control import statistics
from partialout.report.disclosure_control.loadings import Loadings, summarize_statistics
from partialout.report.disclosure_control.rules import Rule, Violation
from partialout.report.disclosure_control.statistics import check_candidates, has_dominant_outliers
from partialout.sources import local_streams

SECRET_VALUE = 987_654.0


def make_people(row_count=400, seed=0):
    """Return `row_count` rows of pay data, indexed by name, with an all-zero column `flag`."""
    rng = np.random.default_rng(seed)
    z, town = rng.normal(size=row_count), rng.choice(["north", "south", "west"], row_count)
    x = np.clip(np.round(3 + z + rng.normal(size=row_count)), 0, 6)
    pay = 50_000 + 900 * x + 2_000 * z + 3_000 * rng.normal(size=row_count)
    columns = {
        "pay": pay,
        "x": x,
        "z": z,
        "town": town,
        "flag": 0.0,
        "id": np.arange(row_count) // 4,
    }
    return pd.DataFrame(
        columns | {"male": rng.random(row_count) < 0.5}, [f"Person{i}" for i in range(row_count)]
    )


def render_page(tmp_path, formula, data, **options):
    """Fit `formula` to `data` with `options`, and return the HTML of the aggregate report."""
    path = po.fit(formula, data, **options).report(tmp_path / "r.html", aggregates_only=True)
    return path.read_text("utf-8")


def extract_numbers(page_html):
    """Return the distinct numbers in a page's text, clipboard text, embedded data and charts."""
    page_html = html.unescape(re.sub(r"<style>.*?</style>", "", page_html, count=1, flags=re.S))
    page_html = re.sub(
        r'<script type="module">.*|(?:id|href)="[^"]*"|#\w+', "", page_html, flags=re.S
    )
    page_html = re.sub(r"(?<=\d)\{?,\}?(?=\d{3}\b)", "", page_html) + " " + page_html
    return np.unique([float(token) for token in re.findall(r"\d+(?:\.\d+)?(?:e-?\d+)?", page_html)])


def assert_not_disclosed(page_html, *secret_values):
    """Assert that `page_html` discloses none of `secret_values`, and no person or place name.

    A value is disclosed if a number on the page, or a sum or difference of two, is within 2% of it.
    """
    numbers = np.r_[0, extract_numbers(page_html)]
    for secret_value in map(abs, secret_values):
        for complement in (secret_value - numbers, secret_value + numbers):
            assert (
                np.searchsorted(numbers, complement - 0.02 * secret_value)
                == np.searchsorted(numbers, complement + 0.02 * secret_value)
            ).all()
    assert not re.search("Person|Hermitage", page_html)


def set_values(data, row_indices, **value_by_column):
    """Set each column of `value_by_column` at `row_indices` of `data`, in place; return `data`."""
    for column, value in value_by_column.items():
        data.loc[data.index[row_indices], column] = value
    return data


OUTLIER_CASES = {
    "a dummy of one row": ("pay ~ x + z + flag", [0], {"flag": 1.0}),
    "a dummy that is the only control": ("pay ~ x + flag", [0], {"flag": 1.0}),
    "a level of one row": ("pay ~ x + z + town", [0], {"town": "Hermitage"}),
    "an effect of one row": ("pay ~ x + z | town", [0], {"town": "Hermitage"}),
    "a slope on two rows": ("pay ~ x + z + z:flag", [0, 1], {"flag": 1.0, "z": 1.0}),
    "a row that only the raw fit has": ("pay ~ x + z", [0], {"z": np.nan}),
    "a high-leverage control": ("pay ~ x + z", [0], {"z": 300.0}),
    "a group contrast": ("pay ~ male + z + flag", [0], {"flag": 1.0}),
}


@pytest.mark.parametrize("case", OUTLIER_CASES)
def test_secret_value_is_not_disclosed(tmp_path, case):
    formula, row_indices, value_by_column = OUTLIER_CASES[case]
    page_html = render_page(
        tmp_path,
        formula,
        set_values(make_people(), row_indices, pay=SECRET_VALUE, **value_by_column),
    )
    assert_not_disclosed(page_html, SECRET_VALUE, SECRET_VALUE - 53_000)
    assert "aggregates only" in page_html


def test_disclosure_assertion_fails_on_full_report(tmp_path):
    fit = po.fit(
        "pay ~ x + z + flag",
        set_values(make_people(), [0], pay=SECRET_VALUE, flag=1.0).reset_index(),
    )
    with pytest.raises(AssertionError):
        assert_not_disclosed(fit.report(tmp_path / "r.html").read_text("utf-8"), SECRET_VALUE)


def test_single_row_dummy_has_no_separate_toggle(tmp_path):
    page_html = render_page(
        tmp_path, "pay ~ x + z + town + flag", set_values(make_people(), [0], flag=1.0)
    )
    assert re.findall('role="switch"[^>]*>([^<]*)', page_html) == ["z and flag", "town"]
    assert "Not shown: flag" in page_html and '"po-l">flag<' not in page_html


def test_single_row_bin_is_merged_not_suppressed(tmp_path):
    data = set_values(make_people(), [0], x=7.0, pay=64_000.0)
    assert po.fit("pay ~ x + z", data).shape().table.n.min() == 1
    chart = re.search(
        r'<details id="shape".*?</svg>', render_page(tmp_path, "pay ~ x + z", data), re.S
    )[0]
    markers = re.findall('<circle [^>]*fill="#1f2933"', chart)
    # The legend has one marker.
    assert len(markers) == po.fit("pay ~ x + z", data).shape(5).bins + 1


def test_group_report_omits_generated_code(tmp_path):
    north_fit = po.fit("pay ~ x", make_people()).by("town")["north"]
    assert "po.fit" not in north_fit.report(tmp_path / "r.html", aggregates_only=True).read_text(
        "utf-8"
    )


def test_nothing_is_suppressed_for_safe_data(tmp_path):
    page_html = render_page(tmp_path, "pay ~ x + z + town + I(2 * z)", make_people())
    page_data = json.loads(re.search(r'id="page-data">(.*?)</script>', page_html)[1])
    assert len(page_data["stages"]) == 4 and page_data["rows"] is None
    assert (
        "Raw slope" in page_html
        and "a few rows or" not in page_html
        and "withheld" not in page_html
    )


@pytest.mark.parametrize(
    ("period_count", "code", "expected_fragment"),
    [(2, "too_few_contributors", "10 rows"), (30, "dominant_contributors", "of id")],
)
def test_x_varying_within_one_unit_is_rejected(tmp_path, period_count, code, expected_fragment):
    data = make_people(40 * period_count).assign(id=np.arange(40 * period_count) // period_count)
    data["union"] = (data.id % 2).astype(float)
    with raises_error(code, expected_fragment):
        render_page(
            tmp_path, "pay ~ union | id", set_values(data, slice(period_count // 2), union=1.0)
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "values", "code"),
    [
        ("pay ~ flag + z", {"flag": 1.0}, "too_few_contributors"),
        ("pay ~ x + z", {"x": 900.0}, "too_few_contributors"),
        ("flag ~ x", {"flag": 5.0}, "dominant_outliers"),
    ],
)
def test_slope_determined_by_few_rows_is_rejected(tmp_path, formula, values, code):
    with raises_error(code, "10 rows"):
        render_page(tmp_path, formula, set_values(make_people(), [0, 1], **values))


@pytest.mark.parametrize("formula", ["pay ~ male + z", "pay ~ x + z"])
@pytest.mark.parametrize("outlier_count", [1, 3])
def test_slope_dominated_by_outliers_is_rejected(tmp_path, formula, outlier_count):
    # x=7 forms a separate bin.
    data = set_values(make_people(), slice(outlier_count), pay=SECRET_VALUE, x=7.0)
    with raises_error("dominant_outliers", "pay"):
        render_page(tmp_path, formula, data)
    assert "std. error" in render_page(
        tmp_path, formula, data.assign(pay=data.pay.clip(upper=65_000))
    )


def test_rare_binary_outcome_is_not_an_outlier():
    fit = po.fit("flag ~ x + z", set_values(make_people(2_000), slice(10), flag=1.0))
    assert not has_dominant_outliers(fit._fitted_model)


@pytest.mark.parametrize("formula_suffix", ["+ town", "| town"])
def test_submodels_do_not_disclose_an_absorbed_outlier(tmp_path, formula_suffix):
    """Check that the raw contrast is suppressed, since it would determine the outlier's pay."""
    data = set_values(make_people(), [0, 1], pay=SECRET_VALUE, town="Hermitage", male=True)
    assert_not_disclosed(
        render_page(tmp_path, f"pay ~ male + z {formula_suffix}", data),
        po.fit("pay ~ male", data).slope,
    )


def make_panel():
    """Return a panel of 40 persons by 30 months, in which `union` is constant within a person."""
    data = make_people(1_200).assign(id=np.arange(1_200) // 30, month=np.arange(1_200) % 30)
    return data.assign(union=(data.id % 2).astype(float), site=data.id % 3)


@pytest.mark.parametrize(
    ("formula", "cluster", "code", "expected_fragment"),
    [
        ("pay ~ union + C(id)", None, "dominant_contributors", "C(id)"),
        ("pay ~ union | id + site^month", None, "dominant_contributors", "of id"),
        ("pay ~ union | id + site^month", "id", "too_few_contributors", "of id"),
    ],
)
def test_x_varying_within_one_unit_is_rejected_for_dummies_and_effects(
    tmp_path, formula, cluster, code, expected_fragment
):
    with raises_error(code, expected_fragment):
        render_page(
            tmp_path, formula, set_values(make_panel(), slice(15), union=1.0), cluster=cluster
        )


@pytest.mark.parametrize("effects", ["| id + month", "+ C(month) | id"])
def test_event_study_periods_are_not_persons(tmp_path, effects):
    data = make_panel().query("month < 12")
    formula = f"pay ~ i(month, union, ref=5) {effects}"
    assert "at time 6 than at time 5" in render_page(tmp_path, formula, data, cluster="id")
    with raises_error("too_few_contributors", "fewer than 10"):
        render_page(tmp_path, formula, data.assign(union=data.id == 0))


def test_unit_dummies_have_a_toggle_but_no_listed_coefficients(tmp_path):
    page_html = render_page(tmp_path, "pay ~ x + C(id)", make_panel())
    assert (
        "Not shown: id." in page_html and "C(id)[" not in page_html and 'role="switch"' in page_html
    )


@pytest.mark.parametrize("option", [{"where": "town != 'Hermitage'"}, {"na": ["Hermitage"]}])
def test_generated_code_does_not_disclose_data_values(tmp_path, option):
    set_values(make_people(), [0], town="Hermitage").to_csv(
        csv_path := tmp_path / "pay.csv", index=False
    )
    assert_not_disclosed(render_page(tmp_path, "pay ~ x + town", csv_path, **option))


def test_effective_counts_match_explicit_dummies():
    data = make_people(120).assign(w=lambda frame: 1 + frame.id % 3 + frame.z**2)
    fit = po.fit("pay ~ x + z | id", data, weights="w", cluster="id")._fitted_model
    loadings = [Loadings.from_slope(fit), Loadings.from_slope(fit.solve_submodel([]))]

    def compute_loadings(*controls):
        design = np.column_stack([data.x, *controls]).astype(float)
        return np.linalg.solve(design.T * data.w.values @ design, design.T * data.w.values)[0]

    full_loadings, raw_loadings = (
        compute_loadings(data.z, pd.get_dummies(data.id)),
        compute_loadings(np.ones(120)),
    )

    def compute_expected_counts(group_codes):
        share_arrays = [
            np.bincount(group_codes, row_loadings**2) / (row_loadings @ row_loadings)
            for row_loadings in (
                full_loadings,
                raw_loadings,
                full_loadings + raw_loadings,
                full_loadings - raw_loadings,
            )
        ]
        full_count, raw_count, *pair_counts = (
            1 / (group_shares @ group_shares) for group_shares in share_arrays
        )
        return np.array([[full_count, min(pair_counts)], [min(pair_counts), raw_count]])

    summary = summarize_statistics(fit, loadings)
    assert summary.row_counts == pytest.approx(compute_expected_counts(np.arange(120)))
    assert summary.unit_counts["id"] == pytest.approx(compute_expected_counts(data.id))


def make_payroll(week_count=52, roles=("Manager",) + ("Clerk",) * 11 + ("Driver",) * 12):
    """Return `week_count` weekly rows of pay and hours for one person per entry of `roles`."""
    rng = np.random.default_rng(1)
    person, week = np.divmod(np.arange(len(roles) * week_count), week_count)
    hours = rng.normal(38, 3, len(person))
    pay = rng.normal(900, 60, len(roles))[person] + 10 * hours + rng.normal(0, 20, len(person))
    columns = {"pay": pay, "hours": hours, "week": week, "role": np.array(roles)[person]}
    return pd.DataFrame(columns | {"person": [f"Person{index}" for index in person]})


UNIT_OPTIONS = [{"cluster": "person"}, {"panel": "person", "time": "week"}]


@pytest.mark.parametrize("options", UNIT_OPTIONS)
@pytest.mark.parametrize("week_count", [48, 52, 200])
def test_level_with_one_unit_is_suppressed(tmp_path, week_count, options):
    data = make_payroll(week_count)
    data.loc[data.role == "Manager", "pay"] += 400
    page_html = render_page(tmp_path, "pay ~ role", data, **options)
    assert "Manager" not in page_html and "the other levels of role" in page_html
    assert "<figure" not in page_html  # The overall mean would determine the suppressed level.
    with raises_error("too_few_contributors", "'Manager'", "role", "10", "person"):
        render_page(tmp_path, "pay ~ role", data, contrast=("Manager", "Clerk"), **options)


@pytest.mark.parametrize("options", UNIT_OPTIONS)
def test_unit_threshold_is_ten(tmp_path, options):
    data = make_payroll(roles=["Clerk"] * 12 + ["Driver"] * 10)
    assert "n = 520" in render_page(tmp_path, "pay ~ role", data, **options)
    with raises_error("too_few_contributors", "10", "person"):
        render_page(tmp_path, "pay ~ role", data.iloc[:-52], **options)


@pytest.mark.parametrize("controls", ["person", "person + week:person", "role", "week:role"])
def test_levels_of_a_categorical_control_are_never_listed(tmp_path, controls):
    data = make_payroll(roles=["Clerk", "Driver"] * 12)
    page_html = render_page(tmp_path, f"pay ~ hours + {controls}", data)
    assert not re.search("Person|Clerk|Driver", page_html) and "never listed" in page_html


def make_claims(legal_claims):
    """Return a frame of 400 random claims in Admin and Depot, followed by `legal_claims` in Legal.

    The random claims are binary if `legal_claims` contains only 0 and 1, and exponential otherwise.
    """
    rng = np.random.default_rng(2)
    is_binary = set(legal_claims) <= {0, 1}
    other_claims = rng.integers(0, 2, 400) if is_binary else rng.exponential(3_000, 400).round()
    departments = ["Admin", "Depot"] * 200 + ["Legal"] * len(legal_claims)
    data = pd.DataFrame(
        {"claim": np.r_[other_claims, legal_claims].astype(float), "department": departments}
    )
    return data.assign(z=rng.normal(size=len(data)), is_legal=data.department == "Legal")


UNSAFE_CELLS = {
    "one claim": ([7_342] + [0] * 11, "dominant_contributors"),
    "two claims": ([7_342, 5_000] + [0] * 10, "dominant_contributors"),
    "one claim among small ones": ([7_342, *range(11)], "dominant_contributors"),
    "one claim above a common value": ([7_342] + [2_000] * 11, "dominant_contributors"),
    "all positive": ([1] * 12, "homogeneous_cell"),
    "all negative": ([0] * 12, "homogeneous_cell"),
    "all but one positive": ([0] + [1] * 11, "dominant_contributors"),
    "one amount": ([2_500] * 12, "homogeneous_cell"),
}


@pytest.mark.parametrize("case", UNSAFE_CELLS)
def test_dominated_or_homogeneous_group_is_never_shown(tmp_path, case):
    legal_claims, expected_code = UNSAFE_CELLS[case]
    data = make_claims(legal_claims)
    page_html = render_page(tmp_path, "claim ~ department", data)
    assert "Legal" not in page_html and "<figure" not in page_html
    with raises_error(expected_code):
        render_page(tmp_path, "claim ~ is_legal", data)
    page_html = render_page(tmp_path, "claim ~ z + is_legal", data)
    assert "Not shown: is_legal" in page_html and "Raw slope" not in page_html
    assert "Raw slope" not in render_page(tmp_path, "claim ~ z | is_legal", data)
    data["w"] = np.sin(np.arange(len(data)))
    # The slope without w, less the raw slope, would determine the coefficient of is_legal.
    assert "Left out" not in render_page(tmp_path, "claim ~ z + w + is_legal", data)


@pytest.mark.parametrize("legal_claims", [[1] * 3 + [0] * 9, list(range(500, 6_500, 500))])
def test_small_group_that_passes_the_rules_is_shown(tmp_path, legal_claims):
    assert "n = 12" in render_page(tmp_path, "claim ~ department", make_claims(legal_claims))


def test_slope_needs_ten_units_in_which_x_varies(tmp_path):
    data = make_payroll(roles=["Clerk"] * 24)
    data.loc[12 * 52 :, "hours"] = 38.0
    assert "std. error" in render_page(tmp_path, "pay ~ hours | person", data, cluster="person")
    data.loc[9 * 52 :, "hours"] = 38.0
    with raises_error("too_few_contributors", "slope", "10", "person"):
        render_page(tmp_path, "pay ~ hours | person", data, cluster="person")


def test_only_named_clusters_are_units(tmp_path):
    formula, data = "pay ~ x | region", make_people(1_200).assign(region=np.arange(1_200) % 6)
    data["pay"] += data.pay.std() * (data.region - 2.5) * data.x / data.x.std()
    assert "clustered by region" in render_page(tmp_path, formula, data)
    for cluster in ("region", ["id", "region"]):
        with raises_error("too_few_contributors", "10", "region"):
            render_page(tmp_path, formula, data, cluster=cluster)


def test_dominance_is_tested_on_units(tmp_path):
    data = make_payroll(roles=["Clerk", "Driver"] * 12)
    data.loc[(data.role == "Driver") & (data.person != "Person1"), "pay"] = 0.0
    data.loc[data.role == "Clerk", "pay"] *= 1 + data.week % 3
    assert "n = 624" in render_page(tmp_path, "pay ~ role", data)
    with raises_error("dominant_contributors", "person"):
        render_page(tmp_path, "pay ~ role", data, cluster="person")


def test_homogeneous_cell_of_an_interaction_is_rejected(tmp_path):
    data = make_people().assign(flag=lambda frame: (frame.id % 2).astype(float))
    data.loc[data.male & (data.town == "north"), "flag"] = 1.0
    with raises_error("homogeneous_cell", "gap", "flag"):
        render_page(tmp_path, "flag ~ male * town", data)


def has_bin_plot(page_html):
    return "<svg" in re.search(r'<details id="shape".*?</details>', page_html, re.S)[0]


def test_homogeneous_bin_suppresses_the_plot(tmp_path):
    data = make_people().assign(
        x=np.arange(400) % 5, flag=lambda frame: (frame.z > 0).astype(float)
    )
    assert has_bin_plot(render_page(tmp_path, "flag ~ x", data))
    data.loc[data.x == 4, "flag"] = 1.0
    assert not has_bin_plot(render_page(tmp_path, "flag ~ x", data))


def test_bin_with_few_units_suppresses_the_plot(tmp_path):
    data = make_payroll(20, roles=["Clerk"] * 40)
    data["grade"] = np.arange(len(data)) // 20 % 5  # Each grade has 8 persons.
    assert has_bin_plot(render_page(tmp_path, "pay ~ grade", data))
    assert not has_bin_plot(render_page(tmp_path, "pay ~ grade", data, cluster="person"))


def test_difference_that_isolates_one_unit_is_suppressed(tmp_path):
    """Check that two slopes are not both approved if they differ only by one person's data."""
    data = make_payroll(100, roles=["Clerk"] * 30)
    data["bonus"] = np.where(data.person == "Person0", data.week % 7 - 3.0, 0.0)
    data["hours"] += data.bonus
    fit = po.fit("pay ~ hours + bonus", data, cluster="person")._fitted_model
    candidates = [[Loadings.from_slope(model)] for model in (fit, fit.baseline)]
    assert check_candidates(fit, candidates[1:]) == [None]
    expected = [None, Violation(Rule.THRESHOLD, "person")]
    assert check_candidates(fit, candidates) == expected


@pytest.mark.parametrize(("dropped_count", "expected"), [(0, "0"), (9, "some"), (10, "10")])
def test_small_count_of_dropped_rows_is_suppressed(tmp_path, dropped_count, expected):
    data = set_values(make_people(), slice(dropped_count), z=np.nan)
    printed_counts = re.findall(
        r"(\w+) dropped\b(?! for)", render_page(tmp_path, "pay ~ x + z", data)
    )
    assert set(printed_counts) == {expected}


def extract_visible_words(page_html):
    """Return the words of `page_html`, omitting tags, scripts and the section on the call."""
    page_html = re.sub(
        r'<details id="call".*?</details>|<script.*?</script>', "", page_html, flags=re.S
    )
    return re.sub(r"<[^>]*>", " ", page_html).split()


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("options", [{}, {"cluster": "id"}, {"panel": "id"}])
@pytest.mark.parametrize("formula", ["pay ~ x + z + flag", "pay ~ town + z"])
def test_streams_and_counts_give_the_same_page(tmp_path, monkeypatch, formula, options, weights):
    data = make_people().reset_index(drop=True).assign(w=lambda frame: 0.7 + frame.id % 3)
    data = set_values(data, slice(12), flag=1.0).assign(copies=1 + np.arange(400) % 3)
    expanded_data = data.loc[data.index.repeat(data.copies)]
    options = options | {"weights": weights}
    page_html = render_page(tmp_path, formula, expanded_data, **options)
    assert ("Not shown: flag" in page_html) == ("flag" in formula and len(options) > 1)
    expected_words = extract_visible_words(page_html)
    counts_page = render_page(tmp_path, formula, data, counts="copies", **options)
    assert extract_visible_words(counts_page) == expected_words
    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 0)
    (directory := tmp_path / "parts").mkdir()
    for index, row_slice in enumerate([slice(1), slice(1, 47), slice(47, None)]):
        pl.from_pandas(expanded_data)[row_slice].write_parquet(directory / f"{index}.parquet")
    assert (
        extract_visible_words(render_page(tmp_path, formula, directory, **options))
        == expected_words
    )


def test_weight_can_dominate_a_group(tmp_path):
    data = make_claims(list(range(500, 6_500, 500))).assign(w=1.0)
    data.loc[405, "w"] = 200.0
    assert "Legal" not in render_page(tmp_path, "claim ~ department", data, weights="w", vcov="HC1")


def add_department_columns(data):
    """Return `data` with numeric encodings of `department`, and the dummies `male` and `senior`.

    No added column is the indicator of the Legal department, but combinations of them determine it.
    """
    code = data.department.map({"Admin": 1, "Legal": 2, "Depot": 3})
    admin, depot, legal = ((code == value).astype(int) for value in (1, 3, 2))
    return data.assign(
        admin=admin,
        depot=depot,
        code=code,
        not_admin=1 - admin,
        admin_effect=admin - depot,
        depot_effect=2 * depot - legal - 5 * admin,
        male=np.arange(len(data)) // 2 % 2,
        senior=np.arange(len(data)) // 4 % 2,
    )


def get_listed_terms(page_html):
    section = re.search(r'<details id="regression".*?</table>', page_html, re.S)[0]
    return re.findall(r'<tr><t[dh] [^>]*class="po-l"[^>]*>([^<]*)', section)[1:]


DEPARTMENT_ENCODINGS = [
    "admin + depot",
    "not_admin + depot",
    "admin_effect + depot_effect",
    "code + I(code**2)",
    "poly(code, 2)",
    "male + senior + admin + depot",
    "male + senior + admin + depot + admin:male + depot:senior",
    "admin + depot + is_legal",
]


@pytest.mark.parametrize("controls", DEPARTMENT_ENCODINGS)
@pytest.mark.parametrize(
    "legal_claims", [[7_342] + [0] * 11, [1] * 12, list(range(500, 4_500, 500))]
)
def test_coefficients_that_determine_an_unsafe_group_are_suppressed(
    tmp_path, controls, legal_claims
):
    data = add_department_columns(make_claims(legal_claims))
    page_html = render_page(tmp_path, f"claim ~ z + {controls}", data)
    assert set(get_listed_terms(page_html)) <= {
        "z",
        "male",
        "senior",
        "admin × male",
        "depot × senior",
    }
    assert "Left out" not in page_html or "code" in controls  # The terms of code are one covariate.


@pytest.mark.parametrize("controls", DEPARTMENT_ENCODINGS[:-1])
def test_coefficients_that_determine_safe_groups_are_listed(tmp_path, controls):
    data = add_department_columns(make_claims(list(range(100, 8_100, 100))))
    page_html = render_page(tmp_path, f"claim ~ z + {controls}", data)
    assert "a few rows or" not in page_html and len(get_listed_terms(page_html)) >= 3


def test_polynomial_in_x_does_not_determine_an_unsafe_group(tmp_path):
    data = add_department_columns(make_claims([2_500] * 12))
    page_html = render_page(tmp_path, "claim ~ code + I(code**2)", data)
    assert get_listed_terms(page_html) == ["code"] and "<figure" not in page_html


def test_recentered_fit_lists_only_its_slope(tmp_path):
    data = make_people().assign(a=np.arange(400) % 2, b=np.arange(400) // 2 % 2)
    data.loc[np.arange(400) % 4 == 3, "pay"] = 52_000.0
    assert get_listed_terms(render_page(tmp_path, "pay ~ a * b + x", data, at="average")) == ["a"]


def test_reference_group_needs_ten_units(tmp_path):
    data = make_payroll(20, roles=["Manager"] * 6 + ["Clerk", "Driver"] * 30)
    data = data.assign(clerk=data.role == "Clerk", driver=data.role == "Driver")
    formula = "pay ~ hours + clerk + driver"
    assert len(get_listed_terms(render_page(tmp_path, formula, data))) == 3
    assert get_listed_terms(render_page(tmp_path, formula, data, cluster="person")) == ["hours"]


@pytest.mark.parametrize("cell", range(4))
def test_cell_of_two_dummies_is_checked_only_if_they_saturate_it(tmp_path, cell):
    data = make_people().assign(a=np.arange(400) % 2, b=np.arange(400) // 2 % 2)
    data.loc[np.arange(400) % 4 == cell, "pay"] = 52_000.0
    assert get_listed_terms(render_page(tmp_path, "pay ~ x + a + b", data)) == ["x", "a", "b"]
    assert "a × b" not in get_listed_terms(render_page(tmp_path, "pay ~ x + a * b", data))


def test_error_names_a_cluster_column_with_few_units(tmp_path):
    data = make_payroll(8, roles=["Clerk"] * 60)
    with raises_error("too_few_contributors", "has 8", "Remove week from cluster"):
        render_page(tmp_path, "pay ~ hours", data, cluster=["person", "week"])
    assert "std. error" in render_page(tmp_path, "pay ~ hours", data, cluster="person")


def test_error_names_concentrated_weights(tmp_path):
    formula, data = "lifeExp ~ log(gdpPercap) + continent", "example:gapminder"
    with raises_error("too_few_contributors", "weights are concentrated", "without weights"):
        render_page(tmp_path, formula, data, cluster="country", weights="pop")
    assert "std. error" in render_page(tmp_path, formula, data, cluster="country")


def test_error_names_high_leverage(tmp_path):
    data = set_values(make_people(), [0], z=30.0)
    with raises_error("too_few_contributors", "extreme values of z", "Exclude those rows, cap z"):
        render_page(tmp_path, "pay ~ z + town", data)
    for fixed_data in (data.iloc[1:], data.assign(z=data.z.clip(upper=3))):
        assert "std. error" in render_page(tmp_path, "pay ~ z + town", fixed_data)


def test_error_names_terms_that_absorb_x(tmp_path):
    data = make_payroll(roles=["Clerk"] * 24)
    with raises_error("dominant_contributors", "interactions that absorb hours"):
        render_page(tmp_path, "pay ~ hours * person", data)
    assert "std. error" in render_page(tmp_path, "pay ~ hours + person", data)


@pytest.mark.parametrize(("row_count", "cause"), [(11, "degrees of freedom"), (16, "only 16")])
def test_error_names_a_small_sample(tmp_path, row_count, cause):
    with raises_error("too_few_contributors", cause, "Add rows"):
        render_page(tmp_path, "pay ~ z", make_people().iloc[:row_count])
    assert "std. error" in render_page(tmp_path, "pay ~ z", make_people())


def test_error_suggests_a_contrast_only_if_two_levels_are_safe(tmp_path):
    data, options = make_payroll(), {"cluster": "person"}
    with raises_error("too_few_contributors", "levels in contrast"):
        render_page(tmp_path, "pay ~ role", data, contrast=("Manager", "Clerk"), **options)
    assert render_page(tmp_path, "pay ~ role", data, contrast=("Driver", "Clerk"), **options)
    with pytest.raises(po.PartialOutError, match="is larger, or write"):
        render_page(tmp_path, "pay ~ person", data, **options)


def test_each_statistic_is_checked_once(tmp_path, monkeypatch):
    checked_loadings = []

    def record_loadings(fit, loadings, *arguments):
        checked_loadings.extend(loadings)
        return summarize_statistics(fit, loadings, *arguments)

    monkeypatch.setattr(statistics, "summarize_statistics", record_loadings)
    render_page(tmp_path, "pay ~ x + z + male | town", make_people())
    assert len(checked_loadings) == len(set(checked_loadings)) > 10


def test_pairs_with_approved_statistics_match_a_joint_check():
    data = make_people().assign(copies=1 + np.arange(400) % 3)
    fit = po.fit("pay ~ x + z + male", data, cluster="id", counts="copies")._fitted_model
    loadings = [Loadings.from_slope(fit.baseline), Loadings.from_variances(fit.baseline)]
    approved_loadings = [Loadings.from_coefficients(fit, range(4)), Loadings.from_variances(fit)]
    expected_summary = summarize_statistics(fit, [*loadings, approved_loadings[0]])
    summary = summarize_statistics(fit, loadings, approved_loadings)
    assert summary.row_counts == pytest.approx(expected_summary.row_counts[:3])
    assert summary.unit_counts["id"] == pytest.approx(expected_summary.unit_counts["id"][:3])
