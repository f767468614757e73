"""Validation, cloning and fitting of the learners that are passed to `Fit.flexible`.

A learner is a scikit-learn estimator, or any other object with `fit` and `predict` methods.
scikit-learn is not a dependency, so it is imported lazily.
"""

import inspect
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
lazy import sklearn
lazy from sklearn.ensemble import BaseEnsemble
lazy from sklearn.frozen import FrozenEstimator
lazy from sklearn.utils.metadata_routing import get_routing_for_object

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray


def validate_learners(learner: Any) -> tuple[Any, Any]:
    """Return the learners for y and for x from `learner`, which is one estimator or a pair.

    Raise PartialOutError unless each is an instance with `fit` and `predict` methods.
    """
    learners = tuple(learner) if isinstance(learner, tuple | list) else (learner, learner)
    for candidate_learner in learners:
        if isinstance(candidate_learner, type) and hasattr(candidate_learner, "fit"):
            raise PartialOutError(
                f"learner must be an instance, not a class. Pass {candidate_learner.__name__}().",
                code="invalid_learner",
            )
    if len(learners) != 2 or not all(map(_is_predictor, learners)):
        raise PartialOutError(
            "learner must be an object with fit(X, y) and predict(X), such as scikit-learn's "
            "HistGradientBoostingRegressor(), or a pair of such objects: for y, then for x.",
            code="invalid_learner",
        )
    return learners


def get_learner_name(learner: Any) -> str:
    """Return the class name of `learner`, or of its last step if it is a pipeline."""
    return type(_get_final_step(learner)).__name__


def clone_learner(learner: Any, seed: int) -> Any:
    """Return a copy of `learner`, with `seed` for each `random_state` that is None.

    A scikit-learn estimator is cloned unfitted. Any other learner is deep-copied.
    """
    model = learner.__sklearn_clone__() if _uses_sklearn(learner) else deepcopy(learner)
    for component in _walk_components(model):
        parameters = component.get_params(deep=False) if hasattr(component, "get_params") else {}
        if parameters.get("random_state", seed) is None:
            component.set_params(random_state=seed % 2**31)
        splitter: Any = parameters.get("cv")
        if getattr(splitter, "random_state", seed) is None:
            splitter.random_state = seed % 2**31
    return model


def fit_and_predict(
    model: Any,
    target_name: str,
    train_features: FloatArray,
    target: FloatArray,
    weights: FloatArray | None,
    test_features: FloatArray,
) -> FloatArray:
    """Fit `model` in place to the training rows, and return its predictions for `test_features`.

    A classifier's prediction is the expected value of `target` under its class probabilities. A
    constant `target` is predicted without fitting. Raise `PartialOutError` if `model` cannot take
    `weights`, does not return one finite prediction per row, or is a classifier that lacks
    `predict_proba` or gets more than two target values.
    """
    learner_name, distinct_targets = get_learner_name(model), np.unique(target)
    if (is_classifier := _is_classifier(model)) and len(distinct_targets) > 2:
        raise PartialOutError(
            f"{learner_name} is a classifier, and {target_name} has more than two values. Pass a "
            "regressor, or a pair of learners: one for y, then one for x.",
            code="classifier_for_continuous_target",
        )
    if len(distinct_targets) == 1:
        return np.full(len(test_features), distinct_targets[0])
    train_target = (target == distinct_targets[-1]).astype(int) if is_classifier else target
    if weights is None:
        model.fit(train_features, train_target)
    else:
        _fit_weighted(model, train_features, train_target, weights)

    # A meta-estimator's methods are known only after the fit, which chooses its final estimator.
    if hasattr(model, "predict_proba"):
        predictions = model.predict_proba(test_features) @ distinct_targets
    elif is_classifier or hasattr(model, "classes_"):
        raise PartialOutError(
            f"{learner_name} is a classifier without predict_proba, and residuals from its "
            f"predicted labels of {target_name} would bias the slope. Wrap it in scikit-learn's "
            "CalibratedClassifierCV, or pass a regressor.",
            code="classifier_without_probabilities",
        )
    elif hasattr(model, "predict"):
        predictions = model.predict(test_features)
    else:
        raise PartialOutError(
            f"{learner_name} has no predict(X). End the pipeline with a regressor.",
            code="invalid_learner",
        )
    predictions = np.asarray(predictions, np.float64).ravel()
    if len(predictions) != len(test_features) or not np.isfinite(predictions).all():
        raise PartialOutError(
            f"{learner_name} did not return one finite prediction of {target_name} for each row. "
            "Choose another learner.",
            code="invalid_predictions",
        )
    return predictions


def _get_final_step(learner: Any) -> Any:
    """Return the last estimator of a possibly nested pipeline, or else `learner` itself."""
    return _get_final_step(learner.steps[-1][1]) if hasattr(learner, "steps") else learner


def _uses_sklearn(learner: Any) -> bool:
    return hasattr(learner, "__sklearn_clone__")


def _is_predictor(learner: Any) -> bool:
    """Return whether `learner` has callable `fit` and `predict` methods.

    The class is inspected too, because an unfitted StackingRegressor, for example, hides `predict`.
    """
    return all(
        callable(getattr(learner, method, None) or getattr(type(learner), method, None))
        for method in ("fit", "predict")
    )


def _is_classifier(learner: Any) -> bool:
    has_classifier_tag = _uses_sklearn(learner) and sklearn.base.is_classifier(learner)
    return has_classifier_tag or hasattr(learner, "predict_proba")


def _find_estimators(parameter_value: Any) -> Iterator[Any]:
    """Yield the estimator instances in `parameter_value`, searching lists, tuples and dict values.

    An estimator is any object with a `fit` attribute, other than a class.
    """
    if isinstance(parameter_value, dict):
        yield from _find_estimators(list(parameter_value.values()))
    elif isinstance(parameter_value, list | tuple):
        for nested_value in parameter_value:
            yield from _find_estimators(nested_value)
    elif hasattr(parameter_value, "fit") and not isinstance(parameter_value, type):
        yield parameter_value


def _get_children(learner: Any) -> list[Any]:
    """Return the estimators among the parameters of `learner`, except any FrozenEstimator.

    A FrozenEstimator is never refitted. Return [] if `learner` is not a scikit-learn estimator.
    """
    if not _uses_sklearn(learner):
        return []
    children = _find_estimators(learner.get_params(deep=False))
    return [child for child in children if not isinstance(child, FrozenEstimator)]


def _walk_components(learner: Any) -> Iterator[Any]:
    """Yield `learner` and the estimators nested in it."""
    yield learner
    for child in _get_children(learner):
        yield from _walk_components(child)


def _accepts_weights(learner: Any) -> bool:
    """Return whether `learner.fit` has a `sample_weight` parameter or takes arbitrary keywords."""
    return any(
        parameter.name == "sample_weight" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(learner.fit).parameters.values()
    )


def _validate_weight_support(learner: Any) -> None:
    """Raise `PartialOutError` unless `learner` and its nested predictors accept `sample_weight`.

    Metadata routing would silently fit such a predictor unweighted, if another step accepts the
    weights. A non-composite base estimator of a bagging or boosting ensemble is exempt, because the
    ensemble applies the weights by resampling.
    """
    if not _accepts_weights(learner):
        raise PartialOutError(
            f"The fit has weights, and {type(learner).__name__}.fit takes no sample_weight. "
            "Choose a learner that does.",
            code="learner_without_weights",
        )
    for child in filter(_is_predictor, _get_children(learner)):
        # Bagging and boosting apply the weights to a plain estimator by resampling its rows.
        if _get_children(child) or not isinstance(learner, BaseEnsemble):
            _validate_weight_support(child)


def _fit_weighted(
    model: Any, features: FloatArray, target: FloatArray, weights: FloatArray
) -> None:
    """Fit `model` in place with `weights`, by metadata routing if it has nested estimators.

    If a nested predictor does not support routing, the weights are passed by keyword instead. Raise
    PartialOutError if the weights cannot reach every predictor.
    """
    _validate_weight_support(model)
    if not _uses_sklearn(model):
        model.fit(features, target, sample_weight=weights)
        return
    if not _get_children(model):
        # Under the user's routing setting, a default AdaBoost would reject the weights.
        with sklearn.config_context(enable_metadata_routing=False):
            model.fit(features, target, sample_weight=weights)
        return
    with sklearn.config_context(enable_metadata_routing=True, enable_metadata_auto_requests=True):
        components = list(_walk_components(model))
        for component in components:
            _request_weights(component)
            _set_default_scoring(component)
        unroutable_names = [
            type(component).__name__ for component in components if _is_unroutable(component)
        ]
        if not unroutable_names:
            model.fit(features, target, sample_weight=weights)
            return
    with sklearn.config_context(enable_metadata_routing=False):
        model.fit(features, target, **{_get_weight_keyword(model, unroutable_names[-1]): weights})


def _request_weights(component: Any) -> None:
    """Set the metadata requests of `component`, so that `fit` and `score` get `sample_weight`.

    Only scikit-learn's own classes request the weights automatically.
    """
    for method_name in ("fit", "score"):
        set_request = getattr(component, f"set_{method_name}_request", None)
        if set_request and "sample_weight" in inspect.signature(set_request).parameters:
            set_request(sample_weight=True)


def _set_default_scoring(component: Any) -> None:
    """Replace `scoring=None` on a hyperparameter search `component` with the equivalent metric.

    The metric is "r2" or "accuracy" if the searched estimator has scikit-learn's default regressor
    or classifier `score` method; otherwise `scoring` stays None. A named scorer receives the
    weights, whereas metadata routing does not pass them to the `score` method of, for example, a
    VotingRegressor.
    """
    if getattr(component, "scoring", "") is not None or not hasattr(component, "estimator"):
        return
    metric_by_score_method = {
        sklearn.base.RegressorMixin.score: "r2",
        sklearn.base.ClassifierMixin.score: "accuracy",
    }
    score_method = getattr(type(_get_final_step(component.estimator)), "score", None)
    component.set_params(scoring=metric_by_score_method.get(score_method))


def _is_unroutable(component: Any) -> bool:
    """Return whether `component` accepts `sample_weight` directly, but not by metadata routing.

    Return False for a pipeline, and for a component without `fit` and `predict` methods.
    """
    if hasattr(component, "steps") or not (
        _is_predictor(component) and _accepts_weights(component)
    ):
        return False
    try:
        return not get_routing_for_object(component).consumes("fit", ["sample_weight"])
    except NotImplementedError:  # AdaBoost does not implement metadata routing.
        return True


def _get_weight_keyword(model: Any, unroutable_name: str) -> str:
    """Return the keyword of `model.fit` that takes the weights without metadata routing.

    Raise PartialOutError, naming the estimator `unroutable_name`, if a pipeline is nested in an
    estimator that is not a pipeline.
    """
    if hasattr(model, "steps"):
        step_name, step = model.steps[-1]
        return f"{step_name}__{_get_weight_keyword(step, unroutable_name)}"
    if any(hasattr(component, "steps") for component in _walk_components(model)):
        raise PartialOutError(
            f"The fit has weights, which reach a pipeline inside {type(model).__name__} only by "
            f"metadata routing, and {unroutable_name} does not support that. Make the pipeline "
            f"the outermost estimator, or replace {unroutable_name}.",
            code="learner_without_weights",
        )
    return "sample_weight"
