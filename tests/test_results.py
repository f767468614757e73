"""The exported result types, and the JSON form of a fit."""

import json
import math

import numpy as np
from error_assertions import raises_error

import partialout as po


def test_results_are_instances_of_exported_types():
    fit = po.fit("y ~ x + z", "example:students")
    exported_types = {getattr(po, name) for name in po.__all__}
    for result in (fit, fit.raw, fit.steps(), fit.steps().worksheet(), po.scenario("collider")):
        assert type(result) in exported_types


def test_an_unbounded_interval_is_serialized_as_infinity():
    columns = dict(zip("yxv", np.random.default_rng(0).normal(size=(3, 50)), strict=True))
    fit = po.fit("y ~ 1 | x ~ v", columns)
    assert fit.ci == (-math.inf, math.inf)
    values = json.loads(json.dumps(fit.to_dict(), allow_nan=False))
    assert values["ci"] == values["raw"]["ci"] == ["-Infinity", "Infinity"]
    assert values["anderson_rubin"][0][0] == "-Infinity"
    assert values["slope"] == fit.slope


def test_an_undefined_standard_error_is_serialized_as_none():
    values = po.fit("y ~ x", {"y": [1.0, 3.0], "x": [0.0, 1.0]}).to_dict()
    assert (values["se"], values["ci"]) == (None, [None, None])


def test_arguments_of_the_wrong_type_name_their_parameter():
    fit = po.fit("y ~ x + z", "example:students")
    with raises_error("invalid_parameter", parameter="formula"):
        po.fit(po.example("students"), "y ~ x")
    with raises_error("invalid_parameter", "compare({", parameter="fits"):
        po.compare([fit, fit])
    with raises_error("invalid_parameter", "report.html", parameter="path"):
        fit.report(None)
