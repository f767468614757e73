"""Validation of the arguments that control inference."""

import pytest
from error_assertions import raises_error

import partialout as po


@pytest.mark.parametrize(
    ("options", "code", "fragments"),
    [
        ({"vcov": "NW"}, "time_required", ["NW", "time"]),
        ({"vcov": "CR3"}, "cluster_required", ["CR3", "cluster"]),
        ({"lags": 2}, "lags_not_applicable", ["DK", "NW"]),
        ({"vcov": "CR2", "cluster": ["x", "z"]}, "too_many_cluster_dimensions", ["CR2", "CR1"]),
        ({"vcov": "HC1", "cluster": "z"}, "vcov_ignores_clusters", ["HC1"]),
        ({"vcov": {"CRV1": "z"}}, "foreign_parameter_syntax", ["vcov='CR1', cluster='z'"]),
    ],
    ids=str,
)
def test_incompatible_options_raise(options, code, fragments):
    with raises_error(code, *fragments):
        po.fit("y ~ x + z", "example:students", **options)


@pytest.mark.parametrize(
    ("options", "parameter", "fragments"),
    [
        ({"vcov": "DK", "time": "z", "lags": -1}, "lags", ["-1"]),
        ({"vcov": "HC9"}, "vcov", ["HC9", "auto", "iid", "HC0"]),
        ({"level": 95}, "level", ["95", "0.95"]),
        ({"level": 1}, "level", []),
    ],
    ids=str,
)
def test_invalid_values_raise(options, parameter, fragments):
    with raises_error("invalid_parameter", *fragments, parameter=parameter):
        po.fit("y ~ x + z", "example:students", **options)
