"""`Fit.flexible` with scikit-learn meta-estimators, including the routing of sample weights."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from error_assertions import raises_error
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    AdaBoostRegressor,
    BaggingRegressor,
    StackingClassifier,
    StackingRegressor,
    VotingClassifier,
    VotingRegressor,
)
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, KFold, PredefinedSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import ExtraTreeRegressor

import partialout as po

FORMULA = "y ~ x + z + u"


def simulate_treatment(row_count=240):
    """Return a frame with a binary x whose true slope is 1."""
    rng = np.random.default_rng(0)
    z, u, noise = rng.normal(size=(3, row_count))
    x = 1.0 * (z + rng.logistic(size=row_count) > 0)
    return pd.DataFrame({"y": x + 2 * z + u + noise, "x": x, "z": z, "u": u}).assign(
        w=rng.lognormal(0, 1, row_count), fold=np.arange(row_count) % 2
    )


def make_scaled_pipeline(estimator):
    return Pipeline([("scaler", StandardScaler()), ("model", estimator)])


def make_grid_search(estimator, grid=None):
    return GridSearchCV(estimator, grid or {}, cv=2)


class ThirdPartyRegressor(RegressorMixin, BaseEstimator):
    """A regressor without automatic routing requests, like those of LightGBM and XGBoost."""

    def fit(self, X, y, sample_weight=None):
        self.model_ = LinearRegression().fit(X, y, sample_weight)
        return self

    def predict(self, X):
        return self.model_.predict(X)


class KeywordRegressor(ThirdPartyRegressor):
    """A regressor that takes the weights in `**options`, which metadata routing does not fill."""

    def fit(self, X, y, **options):
        return super().fit(X, y, **options)


class UntaggedClassifier:
    """A classifier that has neither scikit-learn's tags nor `predict_proba`."""

    def fit(self, features, target):
        self.classes_ = np.unique(target)

    def predict(self, features):
        return 1.0 * (features[:, 0] > 0)


@pytest.fixture(params=[False, True], ids=["no routing", "routing"])
def metadata_routing(request):
    """Set scikit-learn's `enable_metadata_routing` to `request.param` during the test.

    Afterward, assert that the test did not change the setting.
    """
    with sklearn.config_context(enable_metadata_routing=request.param):
        yield
        assert sklearn.get_config()["enable_metadata_routing"] is request.param


@pytest.mark.parametrize(
    "classifier",
    [
        SVC(),
        make_scaled_pipeline(RidgeClassifier()),
        make_grid_search(SVC()),
        VotingClassifier([("logit", LogisticRegression())]),
        UntaggedClassifier(),
    ],
    ids=lambda classifier: type(classifier).__name__,
)
def test_classifier_without_probabilities_raises(classifier):
    with raises_error(
        "classifier_without_probabilities", "predict_proba", "CalibratedClassifierCV"
    ):
        po.fit(FORMULA, simulate_treatment()).flexible((LinearRegression(), classifier))


def test_calibrated_classifier_recovers_true_slope():
    learners = LinearRegression(), CalibratedClassifierCV(SVC(), cv=3)
    result = po.fit(FORMULA, simulate_treatment(2000)).flexible(learners, "fold")
    assert result.ci[0] < 1 < result.ci[1] and result.se < 0.07


def test_stacking_matches_manual_cross_fitting():
    frame = simulate_treatment()
    regressor = StackingRegressor([("ridge", Ridge()), ("knn", KNeighborsRegressor())], cv=2)
    classifier = make_scaled_pipeline(StackingClassifier([("svc", SVC())], cv=2))
    features, folds = frame[["z", "u"]], PredefinedSplit(frame.fold)
    x, y = frame.x.copy(), frame.y.copy()
    for train, test in folds.split():
        classifier.fit(features.iloc[train], frame.x[train])
        regressor.fit(features.iloc[train], frame.y[train])
        y[test] -= regressor.predict(features.iloc[test])
        x[test] -= classifier.predict_proba(features.iloc[test])[:, 1]
    result = po.fit(FORMULA, frame).flexible((regressor, classifier), "fold")
    assert result.slope == pytest.approx(x @ y / (x @ x))


LEAST_SQUARES_LEARNERS = {
    "plain": LinearRegression(),
    "pipeline": make_scaled_pipeline(LinearRegression()),
    "nested pipeline": make_pipeline(
        make_pipeline(StandardScaler()), make_scaled_pipeline(LinearRegression())
    ),
    "selector": make_pipeline(SelectFromModel(Ridge(), threshold=0), LinearRegression()),
    "search": make_grid_search(LinearRegression()),
    "search over a pipeline": make_grid_search(make_scaled_pipeline(LinearRegression())),
    "search in a pipeline": make_scaled_pipeline(make_grid_search(LinearRegression())),
    "third party": make_grid_search(make_scaled_pipeline(ThirdPartyRegressor())),
    "frozen step": make_pipeline(
        FrozenEstimator(StandardScaler().fit(np.eye(2))), LinearRegression()
    ),
    "keywords": make_scaled_pipeline(KeywordRegressor()),
    "candidate": make_grid_search(
        make_scaled_pipeline(Ridge()), {"model": [ThirdPartyRegressor()]}
    ),
    "voting": VotingRegressor(
        [("a", make_scaled_pipeline(LinearRegression())), ("b", LinearRegression())]
    ),
    "transformed target": TransformedTargetRegressor(make_scaled_pipeline(LinearRegression())),
    "elimination": RFE(LinearRegression(), n_features_to_select=2),
}


@pytest.mark.parametrize("learner_name", LEAST_SQUARES_LEARNERS)
def test_weights_are_routed_to_nested_estimator(learner_name, metadata_routing):
    frame = simulate_treatment()
    design, targets = frame[["z", "u"]].assign(constant=1).to_numpy(), frame[["x", "y"]].to_numpy()
    weights, residuals = frame.w.to_numpy(), targets.copy()
    for train, test in PredefinedSplit(frame.fold).split():
        weighted_design = design[train].T * weights[train]
        coefficients = np.linalg.solve(
            weighted_design @ design[train], weighted_design @ targets[train]
        )
        residuals[test] -= design[test] @ coefficients
    x, y = residuals.T
    result = po.fit(FORMULA, frame, weights="w").flexible(
        LEAST_SQUARES_LEARNERS[learner_name], "fold"
    )
    assert result.slope == pytest.approx((weights * x) @ y / ((weights * x) @ x), rel=1e-9)


@pytest.mark.parametrize(
    "learner",
    [
        make_scaled_pipeline(Ridge(50)),
        make_grid_search(make_scaled_pipeline(Ridge()), {"model__alpha": [0.1, 1e6]}),
        make_grid_search(
            make_scaled_pipeline(Ridge()), {"model": [Ridge(1e6), ThirdPartyRegressor()]}
        ),
        make_grid_search(VotingRegressor([("ridge", Ridge())]), {"ridge__alpha": [0.1, 1e6]}),
        make_grid_search(TransformedTargetRegressor(Ridge()), {"regressor__alpha": [0.1, 1e6]}),
        make_grid_search(BaggingRegressor(Ridge(), 2), {"estimator__alpha": [0.1, 1e6]}),
        make_grid_search(RFE(Ridge()), {"estimator__alpha": [0.1, 1e6]}),
        make_grid_search(
            StackingRegressor([("ridge", Ridge())], Ridge(), cv=2),
            {"final_estimator__alpha": [0.1, 1e6]},
        ),
        GridSearchCV(
            make_scaled_pipeline(Ridge()), {"model__alpha": [0.1, 1e6]}, scoring="r2", cv=2
        ),
        make_scaled_pipeline(BaggingRegressor(KNeighborsRegressor(), 3)),
        StackingRegressor([("ridge", make_scaled_pipeline(Ridge()))], cv=2),
        StackingRegressor([("ridge", Ridge())], LinearRegression(), cv=2),
        BaggingRegressor(KNeighborsRegressor(), 3),
        make_scaled_pipeline(AdaBoostRegressor(LinearRegression(), n_estimators=1)),
        make_grid_search(AdaBoostRegressor(LinearRegression(), n_estimators=1)),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_rows_of_negligible_weight_do_not_affect_the_slope(learner, metadata_routing):
    frame = simulate_treatment()
    is_negligible = frame.index % 3 == 0
    frame["w"] = np.where(is_negligible, 1e-14, 1.0)
    corrupted_frame = frame.assign(y=frame.y.mask(is_negligible, -10 * frame.y))
    expected, actual = (
        po.fit(FORMULA, data, weights="w").flexible(learner, "fold").slope
        for data in (frame, corrupted_frame)
    )
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("learner", "class_name"),
    [
        (make_scaled_pipeline(KNeighborsRegressor()), "KNeighborsRegressor"),
        (make_grid_search(make_scaled_pipeline(KNeighborsRegressor())), "KNeighborsRegressor"),
        (
            make_grid_search(make_scaled_pipeline(Ridge()), {"model": [KNeighborsRegressor()]}),
            "KNeighborsRegressor",
        ),
        (StackingRegressor([("a", Ridge()), ("b", KNeighborsRegressor())]), "KNeighborsRegressor"),
        (BaggingRegressor(make_scaled_pipeline(KNeighborsRegressor())), "KNeighborsRegressor"),
        (make_grid_search(make_scaled_pipeline(AdaBoostRegressor())), "AdaBoostRegressor"),
    ],
)
def test_learner_without_weight_support_raises(learner, class_name, metadata_routing):
    with raises_error("learner_without_weights", class_name):
        po.fit(FORMULA, simulate_treatment(), weights="w").flexible(learner)


def test_default_adaboost_takes_weights_under_either_routing_setting(metadata_routing):
    frame = simulate_treatment()
    frame["w"] = np.where(frame.index % 3 == 0, 5.0, 1.0)
    fit, learner = po.fit(FORMULA, frame, weights="w"), AdaBoostRegressor(n_estimators=2)
    with sklearn.config_context(enable_metadata_routing=False):
        expected_slope = fit.flexible(learner).slope
    assert fit.flexible(learner).slope == expected_slope


def test_pipeline_without_predictor_raises(metadata_routing):
    learner = make_pipeline(StandardScaler())
    with raises_error("invalid_learner", "StandardScaler", "predict"):
        po.fit(FORMULA, simulate_treatment(), weights="w").flexible(learner)


def test_seed_is_applied_to_splitters_and_search_candidates():
    splitter, tree = KFold(2, shuffle=True), ExtraTreeRegressor()
    grid_search = make_grid_search(make_scaled_pipeline(Ridge()), {"model": [tree]})
    learner = StackingRegressor([("search", grid_search)], cv=splitter)
    fit = po.fit(FORMULA, simulate_treatment())
    first_slope, same_seed_slope, other_seed_slope = (
        fit.flexible(learner, "fold", seed).slope for seed in (1, 1, 2)
    )
    assert first_slope == same_seed_slope != other_seed_slope
    assert splitter.random_state is None and tree.random_state is None


def test_custom_learner_does_not_import_scikit_learn():
    script = """
import sys, numpy as np, partialout as po
class Mean:
    def fit(self, X, y, sample_weight): self.mean = np.average(y, weights=sample_weight)
    def predict(self, X): return np.full(len(X), self.mean)
data = dict(zip("yxzw", np.random.default_rng(0).uniform(size=(4, 50))))
po.fit("y ~ x + z", data, weights="w").flexible(Mean())
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
