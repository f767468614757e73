"""Notes: each code has one template, and a fit records the expected code and values."""

import ast
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import partialout as po
from partialout.interpretation import notes
from partialout.notes import Note


def collect_note_codes():
    """Return the literal first argument of each call of `Note` or of a `_make_*_notes` factory."""
    codes = set()
    for path in Path(po.__file__).parent.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "from partialout.notes import Note\n" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Call(func=ast.Name(id=name), args=[ast.Constant(value=code), *_]):
                    if re.fullmatch(r"Note|_make_\w+_notes", name):
                        codes.add(code)
    return codes


def test_each_code_has_a_template_and_each_template_is_used():
    assert collect_note_codes() == set(notes.TEMPLATES)


def test_no_code_has_two_templates():
    modules = (notes.files, notes.sample, notes.estimation, notes.covariance, notes.interop)
    assert sum(len(module.TEMPLATES) for module in modules) == len(notes.TEMPLATES)


def make_frame():
    """Return a frame with the columns that trigger each note in `NOTE_CASES`."""
    rng, row_count = np.random.default_rng(3), 600
    row_indices = np.arange(row_count)
    frame = pd.DataFrame({name: rng.normal(size=row_count) for name in ("x", "z", "v", "e")})
    frame["x"] += frame.v
    frame["y"] = frame.x + frame.e
    frame["firm"] = row_indices // 5
    frame["year"] = 2000 + 5 * (row_indices % 5)
    frame["Store"] = row_indices % 7 + 1
    frame["arm"] = rng.choice(list("abc"), row_count)
    frame["member"] = np.where(frame.z > 0, "yes", "no")
    frame["hired"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(row_count), "D")
    frame["incomplete"], frame["constant"] = frame.z.mask(row_indices < 3), "a"
    frame["z_copy"] = frame.z
    frame["v_copy"] = frame.v
    frame["is_b"] = frame.arm == "b"
    frame["digits"] = (row_indices % 3).astype(str)
    frame["label"] = np.where(row_indices < 2, "F1", "f" + frame.firm.astype(str))
    frame["treated"] = (row_indices % 5 > frame.firm % 4).astype(int)
    frame["noisy_y"] = frame.x + frame.e * frame.x**2
    frame["firm_x"], frame["firm_y"] = rng.normal(size=(2, 120))[:, frame.firm] + [
        frame.v / 9,
        frame.e / 9,
    ]
    frame["firm_x"] *= np.exp(rng.normal(size=120))[frame.firm]
    return frame


NOTE_CASES = [
    (
        "y ~ x + incomplete",
        {},
        "rows_dropped",
        {"row_count": 3, "column_counts": {"incomplete": 3}},
    ),
    ("y ~ x", {"where": "z > 0"}, "rows_filtered", {"condition": "z > 0"}),
    ("y ~ x | label", {}, "similar_labels", {"conflicts": (("F1", "f1"),)}),
    ("y ~ x + digits", {}, "values_as_text", {"value_type": "numbers", "level_count": 3}),
    ("y ~ lag(x)", {"time": "year", "panel": "firm"}, "lag_period", {"period": "5"}),
    ("y ~ x", {"weights": "Store"}, "integer_weights", {"column": "Store"}),
    ("y ~ x + C(firm)", {}, "control_absorbed", {"level_count": 120}),
    ("member ~ x", {}, "binary_outcome", {"level": "yes", "reference": "no"}),
    ("y ~ x + constant", {}, "constant_control", {"term": "constant"}),
    ("y ~ x + hired", {}, "date_as_trend", {"term": "hired"}),
    ("y ~ is_b", {}, "binary_x", {"level": True, "reference": False}),
    ("y ~ x:z", {}, "x_is_product", {"factors": ("x", "z")}),
    ("y ~ x * z", {}, "x_interacted", {"is_average": False}),
    ("y ~ x * center(z)", {}, "x_interacted", {"is_average": True}),
    ("y ~ x * arm", {}, "x_interacted", {"origins": (("arm", ("level", "a")),)}),
    ("y ~ x * is_b", {}, "x_interacted", {"origins": (("is_b", ("false", "")),)}),
    ("y ~ x + I(x**2)", {}, "x_in_other_term", {"term": "I(x**2)"}),
    ("y ~ x + Store", {}, "possible_codes", {"columns": ("Store",), "has_formula": True}),
    ("y ~ x + z + z_copy", {}, "redundant_control", {"collinear_terms": (("z", "term"),)}),
    (
        "y ~ x + is_b | arm",
        {},
        "redundant_control",
        {"collinear_terms": (("arm", "fixed_effect"),)},
    ),
    ("y ~ x + is_b + arm", {}, "redundant_columns", {"columns": ("arm[b]",)}),
    ("y ~ z | x ~ v + v_copy", {}, "redundant_instruments", {"dropped_count": 1, "kept_count": 1}),
    ("y ~ treated | firm + year", {}, "negative_weights", {"x": "treated", "level": "1"}),
    ("y ~ x", {"cluster": "constant"}, "undefined_se", {"reason": "one_cluster", "is_raw": False}),
    ("z ~ z_copy", {}, "zero_se", {"needs_x": True}),
    ("z ~ x + z_copy", {}, "zero_se", {"needs_x": False}),
    ("y ~ x", {"cluster": "arm", "vcov": "CR1"}, "few_clusters", {"is_corrected": False}),
    ("noisy_y ~ x", {}, "default_replaced", {"cause": "heteroskedasticity"}),
    (
        "firm_y ~ firm_x + C(year)",
        {"panel": "firm", "time": "year"},
        "default_replaced",
        {"cluster": "firm"},
    ),
]


@pytest.mark.parametrize(("formula", "options", "code", "expected_values"), NOTE_CASES)
def test_fit_records_note(formula, options, code, expected_values):
    fit = po.fit(formula, make_frame(), **options)._fitted_model
    [note] = {note for note in (*fit.notes, fit.selection_note) if note and note.code == code}
    assert {name: note.values[name] for name in expected_values} == expected_values
    assert pickle.loads(pickle.dumps(note)) == note
    assert notes.format_note(note).endswith(".")


def test_text_without_syntax_names_no_keyword_or_formula():
    fit = po.fit("noisy_y ~ x + Store", make_frame())._fitted_model
    assert [note.code for note in fit.notes] == ["possible_codes", "default_replaced"]
    full_texts = notes.format_notes(fit.notes)
    page_texts = notes.format_notes_without_syntax(fit.notes)
    assert "C(Store)" in full_texts[0] and "C(Store)" not in page_texts[0]
    assert "vcov=" in full_texts[1] and "vcov=" not in page_texts[1]
    assert full_texts[1].startswith(page_texts[1])


def test_no_selection_note_if_the_default_se_is_undefined():
    fit = po.fit("y ~ x", make_frame(), cluster=["arm", "Store"])
    assert fit.se > 0
    assert [note.code for note in fit._fitted_model.notes] == ["few_clusters"]
    assert all(fit.notes)


def test_secondary_notes_exclude_warnings():
    fit = po.fit("y ~ x + hired", make_frame(), cluster="arm")._fitted_model
    assert [note.code for note in fit.warning_notes] == ["few_clusters"]
    expected = notes.format_note(Note("date_as_trend", term="hired"))
    assert notes.format_secondary_notes(fit) == [expected]
