"""Tests that slopes and standard errors match reference values computed in R.

The values are from R 4.5.3, with fixest 0.14.2, sandwich 3.1.3 and estimatr 1.0.6. In the R calls
in the comments, `g` and `p` are the bundled gapminder and penguins data, and `f` is the formula of
the test case. Each `feols` call also had `fixef.tol = 1e-10`.
"""

import polars as pl
import pytest

import partialout as po

ONE_WAY_CLUSTER, TWO_WAY_CLUSTER = {"cluster": "country"}, {"cluster": ["country", "year"]}
WEIGHTED_HC3 = {"weights": "pop", "vcov": "HC3"}

GAPMINDER_CASES = [
    # feols(f, g, cluster = ~country), or with the clusters given
    ("| country + year", ONE_WAY_CLUSTER, 1.449858711655, 0.6794806848707),
    ("| country + year", TWO_WAY_CLUSTER, 1.449858711655, 0.6441246710861),
    ("| continent", TWO_WAY_CLUSTER, 6.421968429428, 0.6199044660647),
    ("| continent^year", ONE_WAY_CLUSTER, 5.052873023789, 0.5443787907274),
    ("| continent^year", {"cluster": "continent"}, 5.052873023789, 0.2864136390279),
    ("| country[year]", ONE_WAY_CLUSTER, 3.219981101902, 0.6692993881057),  # K = 144
    ("| country[year]", {"cluster": "year"}, 3.219981101902, 0.5507599104285),  # K = 285
    ("| country[year] + year", ONE_WAY_CLUSTER, 1.839991155603, 0.6327208848545),  # K = 155
    # feols(f, g, ssc = ssc(K.exact = TRUE))
    ("| country + continent^year", {}, 1.240223921704, 0.2646518022536),
    # vcovHC(lm(lifeExp ~ log(gdpPercap) + country + factor(year), g, weights = pop), "HC3")
    ("| country + year", WEIGHTED_HC3, 3.125814592532, 1.015024107669),
    # lm(f, g)
    ("+ poly(year, 3)", {}, 7.761496432499, 0.1378864610999),
    ("+ bs(log(pop), df=6)", {}, 8.412281177203, 0.1438424601464),
    ("+ ns(log(pop), df=4)", {}, 8.355457532009, 0.1437890490101),
]
PENGUINS_CASES = [
    # lm(f, p)
    ("species*sex", 0.06736706299393, 0.01960349157103),
    ("species*island", 0.1995873018666, 0.01756158862509),
    ("species:sex + species:body_mass_g", 0.04489499962016, 0.01979744264367),
    # lm(f, na.omit(p)), since R places knots before it drops incomplete rows
    ("ns(body_mass_g, df=4) + sex", -0.01422559743824, 0.01434935538213),
]


@pytest.mark.parametrize(
    ("formula_suffix", "options", "expected_slope", "expected_se"), GAPMINDER_CASES
)
def test_gapminder_estimates_match_r(formula_suffix, options, expected_slope, expected_se):
    options = {"vcov": "CR1" if "cluster" in options else "iid", **options}
    fit = po.fit(f"lifeExp ~ log(gdpPercap) {formula_suffix}", po.example("gapminder"), **options)
    assert (fit.slope, fit.se) == pytest.approx((expected_slope, expected_se), rel=1e-9)


@pytest.mark.parametrize(("controls", "expected_slope", "expected_se"), PENGUINS_CASES)
def test_penguins_estimates_match_r(controls, expected_slope, expected_se):
    fit = po.fit(f"bill_depth_mm ~ bill_length_mm + {controls}", po.example("penguins"))
    assert (fit.slope, fit.se) == pytest.approx((expected_slope, expected_se), rel=1e-9)


@pytest.mark.parametrize(
    ("weights", "expected_se", "expected_df"),
    [
        (None, 0.3601789264579, 82.15888555141),
        ("pop", 0.7213346771864, 11.51181828132),
        ("mean_pop", 0.7760501758191, 11.07016227308),
    ],
)
def test_weighted_cr2_equals_estimatr_on_rescaled_rows(weights, expected_se, expected_df):
    # With r = sqrt(weights):
    # lm_robust(I(r * lifeExp) ~ 0 + r + I(r * log(gdpPercap)), g, clusters = country)
    data = po.example("gapminder").with_columns(mean_pop=pl.col("pop").mean().over("country"))
    fit = po.fit("lifeExp ~ log(gdpPercap)", data, weights=weights, cluster="country", vcov="CR2")
    assert (fit.se, fit.df) == pytest.approx((expected_se, expected_df), rel=1e-9)


@pytest.mark.parametrize(
    ("options", "expected_se"),
    [
        # feols(f, g, vcov = NW ~ country + year), and vcov = DK ~ year
        ({"vcov": "NW", "panel": "country"}, 0.2067556834611),
        ({"vcov": "DK"}, 0.378971835599),
        # On Japan's rows: vcov = NW ~ year, for which fixest selects 1 lag; and NW(2) ~ year
        ({"vcov": "NW", "where": 'country == "Japan"', "lags": 1}, 0.3356636307457),
        ({"vcov": "NW", "where": 'country == "Japan"'}, 0.3445000050024),
    ],
)
def test_hac_errors_equal_fixest_at_the_same_lags(options, expected_se):
    fit = po.fit("lifeExp ~ log(gdpPercap)", po.example("gapminder"), time="year", **options)
    assert fit.se == pytest.approx(expected_se, rel=1e-9)
