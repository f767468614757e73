"""Formula terms compared with patsy, the errors for invalid formulas, and a seeded fuzz test."""

import random

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from error_assertions import raises_error
from references import fit_explicit_design

import partialout as po


def make_frame(row_count=90):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.normal(size=row_count) for name in "xzs"})
    frame = frame.assign(
        p=rng.lognormal(size=row_count),
        k=rng.integers(-1, 3, row_count),
        b=rng.random(row_count) < 0.5,
        g=rng.choice(list("abc"), row_count),
        h=rng.choice(["u", "v"], row_count),
        t=rng.integers(0, 120, row_count),
    )
    frame["x"] += frame.z**2 + frame.k + (frame.g == "b")
    frame["y"] = 2 * frame.x + frame.z * frame.s + np.log(frame.p) + rng.normal(size=row_count)
    return frame.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.t, "D"))


FRAME = make_frame()

PATSY_COMPATIBLE_TERMS = [
    *("z + s", "b", "g", "C(k)", "g + h + g:h", "g:h", "z:s", "z*s*p", "z*g", "z:g", "b*g"),
    *("(z + s + p)**2", "(z + s):(g + p)", "z*s - z:s", "x:z", "z + x:z", "g + x:g", "I(x**2)"),
    *("I(z / p)", "I(-z**2 + 2*s)", "I(t % 7)", "I(z > 0)", "I((z > 0) & (s <= 0.5))", "1 + z"),
    *("I((z > 0) | (k == 2))", "I(g == 'b')", "I(g != 'b')", "center(z):s", "scale(z):s", "Q('z')"),
    *("bs(z, df=5)", "bs(z, df=4, degree=2)", "bs(z, knots=[-0.5, 0.3])", "bs(z, df=4):s"),
    *("g + x:C(g, Treatment('b'))", "np.minimum(z, s)", "np.maximum(z, 0)", "np.power(p, 1.5)"),
    *(f"np.{name}(p)" for name in ("log", "log2", "log10", "log1p", "sqrt", "floor", "ceil")),
    *(f"np.{name}(z)" for name in ("exp", "expm1", "square", "abs", "sign", "sin", "cos", "tan")),
    *("np.tanh(z)", "np.arcsinh(z)", "np.round(z)", "np.sin(2 * np.pi * t / 7)"),
]
PATSY_EQUIVALENTS = {
    "poly(z, 3)": "z + I(z**2) + I(z**3)",
    "poly(z, degree=2, raw=TRUE):s": "z:s + I(z**2):s",
    "cr(z, df=4)": "cr(z, df=4)",
    "ns(z, knots=c(-0.5, 0.3))": "cr(z, knots=[-0.5, 0.3])",
    "ns(z, df=2)": "cr(z, knots=[np.median(z)])",
    "(z + s + p)^2": "(z + s + p)**2",
    "I(z^2) + {s * p}": "I(z**2) + s:p",
    "factor(k)": "C(k)",
    "z:1": "z",
    "(z > -1)": "I(z > -1)",
    "x:C(k, ref=2)": "x:C(k, Treatment(2))",
    "x:C(b, ref=TRUE)": "x:C(b, Treatment(1))",
    "I(k == '2') + I(b == 'True')": "I(k == 2) + b",
    "day": "t",
    "I(day >= '2020-03-01')": "I(t >= 60)",
    "I(day > '2020-03-01 12:00')": "I(t > 60)",
}


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("term", [*PATSY_COMPATIBLE_TERMS, *PATSY_EQUIVALENTS])
def test_term_agrees_with_patsy(term):
    patsy_fit = smf.ols(f"y ~ x + {PATSY_EQUIVALENTS.get(term, term)}", FRAME).fit()
    fit = po.fit(f"y ~ x + {term}", FRAME)
    expected_values = [patsy_fit.params["x"], patsy_fit.bse["x"], patsy_fit.df_resid]
    assert [fit.slope, fit.se, fit.df] == pytest.approx(expected_values, rel=1e-9)


def test_transformed_outcome_and_focal_term_selection_match_patsy():
    expected_coefficients = smf.ols("np.log(p) ~ z + s + z:s", FRAME).fit().params
    assert po.fit("log(p) ~ z*s", FRAME).slope == pytest.approx(expected_coefficients["z"])
    assert po.fit("log(p) ~ z*s", FRAME, x="z : s").slope == pytest.approx(
        expected_coefficients["z:s"]
    )
    assert po.fit("log(p) ~ z:s", FRAME, controls=["z", "s"]).slope == pytest.approx(
        expected_coefficients["z:s"]
    )


@pytest.mark.parametrize(
    ("x", "sign", "expected_note"),
    [("h", 1, "1 for 'v' and 0 for 'u'"), ("C(h, ref='v')", -1, "1 for 'u' and 0 for 'v'")],
)
def test_binary_x_note_states_level_coding(x, sign, expected_note):
    fit = po.fit(f"y ~ {x} + z", FRAME)
    assert fit.slope == pytest.approx(
        sign * fit_explicit_design(FRAME.y, FRAME.h == "v", [FRAME.z])[0]
    )
    assert expected_note in fit.notes[0]


@pytest.mark.parametrize(
    ("name", "term", "levels"),
    [
        ("g", "g", ["a", "b", "c"]),
        ("g", "C(g)", [1, 2, 3]),
        ("g", "C(g)", [0.5, 1.5, 2.5]),
        ("a`b", "Q('a`b')", ['1"', '2"', '3"']),
        ("True", "`True`", ["a", "b's", "c"]),
    ],
)
def test_contrast_controls_for_other_levels(name, term, levels):
    codes = np.arange(len(FRAME)) % 3
    frame = FRAME.assign(**{name: np.array(levels)[codes]})
    default_slope = fit_explicit_design(frame.y, codes == 1, [codes == 2, frame.z])[0]
    assert po.fit(f"y ~ {term} + z", frame).slope == pytest.approx(default_slope)
    contrast_slope = fit_explicit_design(frame.y, codes == 0, [codes == 1, frame.z])[0]
    fit = po.fit(f"y ~ {term} + z", frame, contrast=(levels[0], levels[2]))
    assert fit.slope == pytest.approx(contrast_slope)


@pytest.mark.parametrize(
    ("right_hand_side", "expected_note"),
    [
        ("x*z", "where z is 0"),
        ("x*g", "where g is 'a'"),
        ("x + x:g", "where g is at its reference level"),
        ("x*b", "where b is False"),
        ("x*day", "where day is 1970-01-01"),
        ("x*center(z)", "where z is at its mean"),
        ("x + I(x**2)", "x also appears in I(x**2)"),
        ("x | g[I(x**2)]", "x also appears in g[I(x**2)]"),
        ("log(p) + p", "p is also a control"),
        ("z:h + z + h", "the product z:h[v]"),
        ("x:z + x + z", "how x's slope changes with z"),
    ],
)
def test_x_inside_other_terms_adds_note(right_hand_side, expected_note):
    assert expected_note in " ".join(po.fit(f"y ~ {right_hand_side}", FRAME).notes)


def test_undefined_term_values_drop_rows_with_note():
    fit = po.fit("y ~ x + log(k)", FRAME)
    assert fit.dropped == {"missing": sum(FRAME.k < 0), "infinite": sum(FRAME.k == 0)}
    assert all("log(k)" in note for note in fit.notes)
    used_rows = FRAME[FRAME.k > 0]
    assert fit.slope == pytest.approx(
        fit_explicit_design(used_rows.y, used_rows.x, [used_rows.k])[0]
    )


@pytest.mark.parametrize("term", ["bs(z, df=5)", "ns(z, df=4)", "poly(z, 4)", "scale(z):s"])
@pytest.mark.parametrize("scale_factor", [1e-120, 1e-8, 1e15, 1e60])
def test_basis_terms_are_scale_invariant(term, scale_factor):
    scaled_fit = po.fit(f"y ~ x + {term}", FRAME.assign(z=(FRAME.z + 100) * scale_factor))
    assert scaled_fit.slope == pytest.approx(po.fit(f"y ~ x + {term}", FRAME).slope, rel=1e-9)


SPECIAL_COLUMN_NAMES = [
    "C",
    "I",
    "lambda",
    "log",
    "np",
    "True",
    ".",
    "2020",
    "net pay ($)",
    "a`b",
    "it's",
    '"q"',
]
SPECIAL_COLUMN_NAMES += ["^a.*$", "*", "é", "年", "a~b|c", "{0}", "__import__('os')", "x:z"]


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_special_column_names_are_accepted(frame_class):
    expected_slope = po.fit("y ~ x + z + I(z**2)", FRAME).slope
    expected_focal_slope = po.fit("y ~ z + x", FRAME).slope
    for name in SPECIAL_COLUMN_NAMES:
        columns = {"y": FRAME.y, "x": FRAME.x, "abc": FRAME.s, name: FRAME.z}
        frame = frame_class({key: values.to_numpy() for key, values in columns.items()})
        quoted_name = (
            name
            if name in SPECIAL_COLUMN_NAMES[:5]
            else f"Q('{name}')"
            if "`" in name
            else f"`{name}`"
        )
        assert po.fit(f"y ~ x + {quoted_name} + I({quoted_name}**2)", frame).slope == pytest.approx(
            expected_slope
        )
        assert po.fit(data=frame, y="y", x=name, controls="x").slope == pytest.approx(
            expected_focal_slope
        )


MANY_COLUMN_NAMES = [f"a{i}" for i in range(1500)]
INVALID_FORMULAS = {
    "y ~ x^2": ("ambiguous_power", "I(x^2)"),
    "y ~ x + z**2": ("ambiguous_power", "I(z**2)"),
    "y ~ x + x:x": ("ambiguous_power", "I(x**2)"),
    "y ~ x + z > 0": ("invalid_term", "x + z > 0", "I(z > 0)"),
    "y ~ x*z > 0": ("invalid_term", "x*z > 0", "I(z > 0)"),
    "y ~ x + I(0 < z < 1)": ("formula_syntax", "I((0 < z) & (z < 1))"),
    "y ~ x + I(day > 2020-03-01)": ("invalid_comparison", "day"),
    "y ~ x + I(day > '2020-13-01')": ("invalid_date", "2020-13-01"),
    "y ~ C(z > 0, ref=1)": ("invalid_function_option", "C(z > 0, ref=1)"),
    "2020 ~ x": ("constant_outcome", "2020", "backticks"),
    "y ~ x + zz": ("unknown_column", "'zz'", "'z'"),
    "y ~ x - 1": ("intercept_required",),
    "y ~ 0 + x": ("intercept_required",),
    "y ~ x - z": ("unknown_term", "- z"),
    "y ~ x + z/s": ("invalid_term", "I(z/s)"),
    "y ~ .": ("formula_syntax", "'.'"),
    "y + z ~ x": ("multiple_outcomes", "I(y + z)"),
    "y ~ x + y": ("term_in_two_roles", "outcome"),
    "y ~ 1": ("formula_without_x",),
    "y = x": ("formula_without_tilde", "y = x"),
    "y ~ x | g | z + w ~ s": ("multiple_endogenous_terms", "pyfixest"),
    "y ~ x + (z": ("formula_syntax", ")"),
    "y ~ x + `z": ("formula_syntax", "y ~ x + `z\n          ^"),
    "y ~ x + net pay": ("formula_syntax", "'pay'", "backticks"),
    "y ~ x + lg(p)": ("unknown_function", "lg(", "log"),
    "y ~ x + __import__('os')": ("unknown_function", "__import__"),
    "y ~ x + log(g)": ("non_numeric_column", "'g'"),
    "y ~ x + C(g, ref='d')": ("unknown_level", "'a', 'b' or 'c'"),
    "y ~ poly(x, 2)": ("x_has_multiple_columns", "2 columns"),
    "y ~ x + poly(k, 4)": ("too_few_distinct_values", "poly(k, 4)"),
    "y ~ x + poly(z, center(2))": ("invalid_function_option", "center(2)"),
    "y ~ x + poly(z, 2, degree=3)": ("invalid_function_option", "poly(z, 2, degree=3)"),
    "y ~ x + ns(z)": ("invalid_function_option", "df=4"),
    "y ~ x + bs(z, knots=[99])": ("invalid_function_option", f"{FRAME.z.max():g}"),
    "y ~ x + g[z]": ("invalid_term", "g[z]", "|"),
    "y ~ x | log(p)": ("invalid_fixed_effect", "log(p)"),
    # Size, depth and magnitude limits.
    "y ~ x + " + "z" * 50_000: ("formula_too_long", "50,000"),
    "y ~ x + " + "1" * 49_000 + "z": ("unknown_column",),
    "y ~ x + " + "(" * 60 + "z" + ")" * 60: ("formula_syntax", "50"),
    "y ~ x + I(" + "-" * 5000 + "z)": ("formula_syntax", "50"),
    "y ~ " + "*".join(MANY_COLUMN_NAMES[:40]): ("too_many_terms", "2,000"),
    "y ~ (" + "+".join(MANY_COLUMN_NAMES) + ")^9": ("too_many_terms", "2,000"),
    "y ~ x + bs(z, df=50):bs(s, df=50)": ("design_too_wide", "2,000"),
    "y ~ x | " + "+".join(MANY_COLUMN_NAMES): ("too_many_fixed_effects", " 500"),
    "y ~ x + poly(z, 21)": ("invalid_function_option", "degree", "20"),
    "y ~ x + bs(z, df=201)": ("invalid_function_option", "3", "200"),
    "y ~ x + C(z)": ("identifier_as_category",),
    "y ~ x + I(z * 1e160)": ("values_out_of_range", "large"),
    "y ~ x + scale(z * 1e160)": ("values_out_of_range", "large"),
    "y ~ x + poly(z * 1e160, 2)": ("values_out_of_range", "large"),
    "y ~ x + poly(z * 1e30, 20, raw=True)": ("values_out_of_range", "large"),
    "y ~ x + I(z * 1e-150)": ("values_out_of_range", "small"),
    "I(y * 1e-200) ~ x": ("values_out_of_range", "small"),
    "I(y * 1e-100) ~ I(x * 1e100)": ("values_out_of_range", "differ"),
    "y ~ x | g[z * 1e-170]": ("values_out_of_range", "small"),
    "y ~ x | g[z * 1e170]": ("values_out_of_range", "large"),
    "I(y + 1e308) ~ x": ("values_out_of_range", "large"),
}


@pytest.mark.parametrize("formula", INVALID_FORMULAS, ids=lambda formula: formula[:40])
def test_invalid_formula_raises(formula):
    with raises_error(*INVALID_FORMULAS[formula]):
        po.fit(formula, FRAME)


@pytest.mark.parametrize(
    ("arguments", "code", "message_fragments"),
    [
        ({"cluster": FRAME.g}, "invalid_parameter", ["cluster", "Series"]),
        ({"controls": FRAME.z}, "invalid_parameter", ["controls", "Series"]),
        ({"weights": FRAME.p.to_numpy()}, "invalid_parameter", ["weights"]),
        ({"absorb": "g + h"}, "unknown_column", ["'g + h'", "list"]),
        ({"cluster": ["g", "h", "k"]}, "invalid_parameter", ["cluster", "['g', 'h', 'k']"]),
        ({"cluster": "g", "vcov": "HC1"}, "vcov_ignores_clusters", ["HC1"]),
        ({"vcov": "sturdy"}, "invalid_parameter", ["sturdy", "HC1"]),
        ({"level": 95}, "invalid_parameter", ["level", "0.95"]),
        ({"weights": "z"}, "invalid_row_value", ["negative"]),
        ({"x": "z"}, "unknown_term", ["'z'"]),
        ({"controls": [f"a{i}" for i in range(2000)]}, "too_many_terms", ["2,000"]),
    ],
)
def test_invalid_arguments_raise(arguments, code, message_fragments):
    with raises_error(code, *message_fragments):
        po.fit("y ~ x", FRAME, **arguments)


COLUMN_NAMES = [*"xzspkbght", "day"]
LITERALS = ["0", "1", "2", "0.5", "1e308", "1e999", "'b'", "'2020-02-01'", "True", "[0]", "``"]
FUNCTION_NAMES = ["I", "C", "log", "exp", "center", "scale", "poly", "bs", "ns", "cr", "power", "Q"]
OPERATORS = [*"+++::**-/^%|&<", "==", "**"]


def generate_random_term(rng, depth=2):
    uniform_draw = rng.random()
    if depth == 0 or uniform_draw < 0.4:
        return rng.choice(COLUMN_NAMES if rng.random() < 0.9 else LITERALS)
    if uniform_draw < 0.7:
        return (
            f"({generate_random_term(rng, depth - 1)} {rng.choice(OPERATORS)} "
            f"{generate_random_term(rng, depth - 1)})"
        )
    function_name, arguments = rng.choice(FUNCTION_NAMES), generate_random_term(rng, depth - 1)
    if function_name in ("poly", "bs", "ns", "cr", "power") or rng.random() < 0.1:
        keyword = rng.choice(["", "", "", "df=", "knots=", "ref=", "degree="])
        arguments += f", {keyword}{rng.choice(['3', '4', generate_random_term(rng, 1)])}"
    return f"{function_name}({arguments})"


def generate_random_formula(rng):
    formula = f"{'y' if rng.random() < 0.8 else generate_random_term(rng)} ~ "
    formula += " + ".join(generate_random_term(rng) for _ in range(rng.randint(1, 3)))
    if rng.random() < 0.3:
        formula += " | " + rng.choice(["g", "k + h", "g^b", f"h[{generate_random_term(rng)}]"])
    if rng.random() < 0.15:
        corrupted_index = rng.randrange(len(formula))
        formula = (
            formula[:corrupted_index]
            + rng.choice([*"()[]{}`'\",=~.\\\n\0²", ""])
            + formula[corrupted_index + 1 :]
        )
    return formula


def test_random_formula_fits_or_raises_partialout_error():
    rng, successful_fit_count = random.Random(1), 0
    for _ in range(1000):
        try:
            fit = po.fit(generate_random_formula(rng), FRAME)
        except po.PartialOutError:
            continue
        assert np.isfinite(fit.slope)
        assert "slope" in str(fit).lower()
        successful_fit_count += 1
    assert 100 < successful_fit_count < 900


def test_slope_only_effect_requires_group_intercepts():
    rng = np.random.default_rng(0)
    y, x, z = rng.normal(size=(3, 80))
    data = {"y": y, "x": x, "z": z, "g": np.arange(80) % 4}
    assert po.fit("y ~ x | g + g[[z]]", data).slope == po.fit("y ~ x | g[z]", data).slope
    with raises_error("slopes_without_intercepts", "g[z]", "C(g):z"):
        po.fit("y ~ x | g[[z]]", data)
    design = np.column_stack([x, np.ones(80), np.eye(4)[data["g"]] * z[:, None]])
    expected_slope = np.linalg.lstsq(design, y)[0][0]
    assert po.fit("y ~ x + C(g):z", data).slope == pytest.approx(expected_slope)
