"""Error codes, and the common message format of the parameter validators."""

import ast
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from error_assertions import has_code, raises_error

import partialout as po
from partialout.validation import validate_choice, validate_integer, validate_number


def test_every_error_in_the_source_is_given_a_code():
    trees = {
        path: ast.parse(path.read_text(encoding="utf-8"))
        for path in Path(po.__file__).parent.rglob("*.py")
    }
    error_classes = {"PartialOutError"} | {
        node.name
        for tree in trees.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and "PartialOutError" in map(ast.unparse, node.bases)
    }
    has_code_by_location = {
        f"{path.name}:{node.lineno}": any(keyword.arg == "code" for keyword in node.keywords)
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in error_classes
    }
    assert len(has_code_by_location) > 100
    assert [location for location, is_set in has_code_by_location.items() if not is_set] == []


def test_has_code_rejects_an_unknown_code():
    with pytest.raises(AssertionError, match="no error code"):
        has_code(po.PartialOutError("message"), "misspelled_code")


@pytest.mark.parametrize(
    ("validate", "value", "expected"),
    [
        (lambda v: validate_integer("k", v, 1, 1000), -1, "an integer in [1, 1000]; got -1."),
        (lambda v: validate_integer("k", v, 0, 0), 1, "an integer in [0, 0]; got 1."),
        (lambda v: validate_integer("k", v), True, "an integer >= 0; got True."),
        (lambda v: validate_integer("k", v, fix="Try 2."), 2.0, "an integer >= 0; got 2.0. Try 2."),
        (lambda v: validate_number("k", v, 0, 1, inclusive=False), 1, "a number in (0, 1); got 1."),
        (lambda v: validate_number("k", v, 0), -0.5, "a number >= 0; got -0.5."),
        (lambda v: validate_number("k", v), float("inf"), "a finite number; got inf."),
        (lambda v: validate_choice("k", v, ["2d", "3d"]), "4d", "'2d' or '3d'; got '4d'."),
        (
            lambda v: validate_choice("k", v, ["a"]),
            pd.DataFrame({"salary": [7342]}),
            "'a'; got a value of type DataFrame.",
        ),
    ],
)
def test_the_message_names_the_parameter_the_constraint_and_the_value(validate, value, expected):
    with raises_error("invalid_parameter", parameter="k") as caught:
        validate(value)
    assert str(caught.value) == f"k must be {expected}"


def test_valid_arguments_are_returned_as_builtin_types():
    assert type(validate_integer("k", np.int8(3), 3, 3)) is int
    assert type(validate_number("k", np.float32(1), 0, 1)) is float
    assert validate_choice("k", "3d", ["2d", "3d"]) == "3d"


def test_a_pickled_error_keeps_its_attributes():
    with raises_error("invalid_parameter") as caught:
        validate_integer("bins", -1)
    restored = pickle.loads(pickle.dumps(caught.value))
    assert (str(restored), vars(restored)) == (str(caught.value), vars(caught.value))
