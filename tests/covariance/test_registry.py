"""Tests that every registered covariance estimator can be requested and is listed in `--help`."""

import subprocess
import sys

import pytest

import partialout as po
from partialout.covariance import load_covariance_estimators


@pytest.mark.parametrize(("name", "estimator_type"), load_covariance_estimators().items())
def test_each_entry_is_keyed_by_its_class_name_and_can_be_requested(name, estimator_type):
    assert estimator_type.name == name
    options = {} if 0 in estimator_type.cluster_dimensions else {"cluster": "group"}
    options |= {"strata": "group"} if estimator_type.needs_strata else {}
    data = {
        "y": [row**2 % 7 for row in range(30)],
        "x": [row % 4 for row in range(30)],
        "group": [row % 5 for row in range(30)],
        "period": list(range(30)),
    }
    for vcov in (name, name.lower(), *estimator_type.aliases):
        assert po.fit("y ~ x", data, vcov=vcov, time="period", **options).vcov == name


def test_help_lists_every_estimator_without_importing_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "partialout", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    tokens = result.stdout.replace(",", " ").replace(".", " ").split()
    assert set(load_covariance_estimators()) <= set(tokens)
    assert "numpy" not in result.stderr
