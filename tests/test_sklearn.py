"""`Residualizer`: scikit-learn's checks, and that it learns from the training rows only."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from error_assertions import raises_error
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import partialout as po
from partialout.sklearn import Residualizer


@pytest.fixture
def frame():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(90, 3)) + 5, columns=["a", "age", "b"])
    frame["site"] = rng.choice(["north", "south", "west"], 90)
    frame.loc[[2, 70], "a"] = frame.loc[[3, 71], "site"] = frame.loc[4, "age"] = np.nan
    return frame


@parametrize_with_checks([Residualizer(controls=[-1])])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_test_rows_get_the_training_regression(frame, convert):
    train, test = frame[:60], frame[60:].query("site != 'north'")
    weights = np.linspace(0.5, 2, 60)
    residualizer = Residualizer(["age", "site"]).fit(convert(train), sample_weight=weights)
    actual = residualizer.transform(convert(test))
    for index, name in enumerate("ab"):
        model = smf.wls(f"{name} ~ age + site", train, weights=weights).fit()
        np.testing.assert_allclose(actual[:, index], test[name] - model.predict(test), atol=1e-10)


def test_pipeline_output_equals_residualize(frame):
    options = {"controls": ["age", "site"], "add_mean": True}
    pipeline = make_pipeline(Residualizer(**options)).set_output(transform="pandas")
    expected = po.residualize(frame, ["a", "b"], missing="columnwise", **options)
    pd.testing.assert_frame_equal(pipeline.fit_transform(frame), expected)


def test_cross_validation_runs(frame):
    frame = frame.dropna()
    model = make_pipeline(Residualizer(["age", "site"]), Ridge())
    assert cross_val_score(model, frame, frame.a, cv=3).mean() > 0.7


def test_unseen_level_is_rejected(frame):
    residualizer = Residualizer("site").fit(frame.query("site != 'west'"))
    with raises_error("unknown_level", "west"):
        residualizer.transform(frame)
