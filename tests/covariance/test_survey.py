"""Tests of `strata`. The expected values are from R's survey 4.5.

`nhanes.parquet` is that package's extract of the public NHANES 2009-2010 files.
"""

from pathlib import Path

import dask.dataframe as dask_dataframe
import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error
from scipy.stats import f as f_distribution

import partialout as po

NHANES_PATH = Path(__file__).parents[1] / "reference" / "nhanes.parquet"
DESIGN = {"strata": "SDMVSTRA", "cluster": "SDMVPSU", "weights": "WTMEC2YR"}
FORMULA = "HI_CHOL ~ female + agecat"


@pytest.fixture(scope="module")
def nhanes():
    return pd.read_parquet(NHANES_PATH).eval("female = 1 * (RIAGENDR == 2)")


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: pl.from_pandas(frame).lazy(),
        lambda frame: dask_dataframe.from_pandas(frame, npartitions=3),
    ],
    ids=["frame", "stream", "dask"],
)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"categorical": "race", "controls": "race"}, (0.02013197, 0.00791516, 7846, 16)),
        ({"where": "race == 4"}, (-0.02696592, 0.03757963, 458, 15)),
        ({"cluster": None}, (0.01952640, 0.00915959, 7846, 7831)),
        ({"cluster": None, "where": "race == 4"}, (-0.02696592, 0.03315186, 458, 443)),
    ],
)
def test_slope_se_and_df_match_r(nhanes, convert, options, expected):
    fit = po.fit(FORMULA, convert(nhanes), **DESIGN | options)
    assert (fit.slope, fit.se, fit.n, fit.df) == pytest.approx(expected, abs=1e-8)


def test_raw_slope_and_other_coefficients_match_r(nhanes):
    fit = po.fit("HI_CHOL ~ female + C(race) + agecat", nhanes, **DESIGN)
    assert fit.raw.se == pytest.approx(0.00748302429807)
    expected_se = [0.00673046665, 0.00791516073, 0.00709903253, 0.01081729816, 0.02869288079]
    assert fit.summary().table.se.tolist()[:5] == pytest.approx(expected_se)


def test_absorbed_effects_equal_dummies(nhanes):
    fit = po.fit("HI_CHOL ~ female | race + agecat", nhanes, **DESIGN)
    assert (fit.se, fit.df) == pytest.approx((0.00791516073096, 16))


def compute_adjusted_wald_p(f_statistic, estimate_count, df):
    denominator_df = df - estimate_count + 1
    return f_distribution.sf(f_statistic * denominator_df / df, estimate_count, denominator_df)


def test_joint_test_of_levels_is_the_adjusted_wald_test(nhanes):
    fit = po.fit("HI_CHOL ~ C(race) + female + agecat", nhanes, **DESIGN)
    assert fit.levels().p == pytest.approx(compute_adjusted_wald_p(4.01519133329, 3, 16))


@pytest.mark.parametrize(
    ("cluster", "f_statistic", "df", "last_se"),
    [("SDMVPSU", 8.81135009661, 16, 0.03757963), (None, 5.39317933177, 7831, 0.03315186)],
)
def test_groups_are_subpopulations(nhanes, cluster, f_statistic, df, last_se):
    result = po.fit(FORMULA, nhanes, **DESIGN | {"cluster": cluster}).by("race")
    assert result.table.se.tolist()[3] == pytest.approx(last_se)
    assert result.p == pytest.approx(compute_adjusted_wald_p(f_statistic, 3, df))


def test_single_unit_stratum_is_centered_on_the_grand_mean(nhanes):
    fit = po.fit(FORMULA, nhanes.query("SDMVSTRA != 75 or SDMVPSU != 2"), **DESIGN)
    assert (fit.slope, fit.se, fit.df) == pytest.approx((0.0204751156161, 0.00842065213655, 15))
    assert any("In 1 stratum of SDMVSTRA" in note for note in fit.notes)
    subpopulation_fit = po.fit(FORMULA, nhanes, where="SDMVSTRA != 75 | SDMVPSU != 2", **DESIGN)
    assert not any("stratum" in note for note in subpopulation_fit.notes)


def test_missing_values_and_zero_weights_keep_the_design(nhanes):
    is_selected = nhanes.race == 4
    for column, replacement in (("HI_CHOL", np.nan), ("WTMEC2YR", 0)):
        data = nhanes.assign(**{column: nhanes[column].where(is_selected, replacement)})
        assert po.fit(FORMULA, data, **DESIGN).se == pytest.approx(0.03757963)


def test_strata_without_a_complete_row_give_no_df(nhanes):
    data = nhanes.assign(HI_CHOL=nhanes.HI_CHOL.where(nhanes.SDMVSTRA < 80))
    assert po.fit(FORMULA, data, **DESIGN).df == 5


def test_rows_without_a_stratum_leave_the_design(nhanes):
    is_known = nhanes.SDMVSTRA != 80
    fit = po.fit(FORMULA, nhanes.assign(SDMVSTRA=nhanes.SDMVSTRA.where(is_known)), **DESIGN)
    expected_fit = po.fit(FORMULA, nhanes[is_known], **DESIGN)
    assert (fit.se, fit.df) == pytest.approx((expected_fit.se, expected_fit.df))


def test_labels_of_units_and_scale_of_weights_change_nothing(nhanes):
    data = nhanes.assign(
        SDMVPSU=[f"unit {code}" for code in nhanes.SDMVSTRA * 10 + nhanes.SDMVPSU],
        SDMVSTRA=-1000 * nhanes.SDMVSTRA,
        WTMEC2YR=nhanes.WTMEC2YR / 1e7,
    )
    assert po.fit(FORMULA, data, **DESIGN).ci == pytest.approx(po.fit(FORMULA, nhanes, **DESIGN).ci)


def test_design_without_df_has_no_se(nhanes):
    fit = po.fit(FORMULA, nhanes, where="SDMVPSU == 1", **DESIGN)
    assert np.isnan(fit.se) and any("no stratum has two" in note for note in fit.notes)
    assert "gives no interval" in fit.uncertainty().sentence


def test_instrumenting_x_by_its_copy_changes_nothing(nhanes):
    fit = po.fit(FORMULA, nhanes, instruments="RIAGENDR", **DESIGN)
    assert fit.ci == pytest.approx(po.fit(FORMULA, nhanes, **DESIGN).ci)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"vcov": "CR1"}, "vcov_ignores_strata"),
        ({"vcov": "survey", "strata": None}, "strata_required"),
        ({"cluster": ["SDMVPSU", "race"]}, "invalid_parameter"),
    ],
)
def test_conflicting_arguments_raise(nhanes, options, code):
    with raises_error(code):
        po.fit(FORMULA, nhanes, **DESIGN | options)
