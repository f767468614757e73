"""The text that says which covariance estimator each of several estimates used."""

from collections.abc import Iterable, Sequence

from partialout.covariance import CovarianceEstimator
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.interpretation.labels import format_covariance_label
from partialout.text_formatting import format_list, join_sentences


def list_vcov_names(slopes: Iterable[Slope]) -> list[str]:
    """Return the `vcov` name of each of `slopes`, or "" for one without an estimator."""
    return [slope.estimator.name if slope.estimator else "" for slope in slopes]


def format_estimator_alternatives(fit: FittedModel, slopes: Iterable[Slope]) -> str:
    """Return the distinct labels of the estimators of `slopes`, joined by ", or "."""
    estimators = dict.fromkeys(slope.estimator for slope in slopes if slope.estimator)
    labels = (format_covariance_label(fit, estimator) for estimator in estimators or [None])
    return ", or ".join(dict.fromkeys(labels))


def format_estimator_exceptions(
    fit: FittedModel,
    named_estimators: Iterable[tuple[str, CovarianceEstimator | None]],
    default_estimator: CovarianceEstimator | None = None,
) -> str:
    """Return a sentence for each estimator but `default_estimator`, with the names that used it.

    `named_estimators` has a (name, estimator) pair for each row of a table. `default_estimator` is
    that of the slope by default.
    """
    names_by_estimator: dict[CovarianceEstimator, list[str]] = {}
    for name, estimator in named_estimators:
        if estimator and estimator.label != (default_estimator or fit.covariance_estimator).label:
            names_by_estimator.setdefault(estimator, []).append(name)
    return join_sentences(
        *(
            f"For {format_list(names)}, errors are {format_covariance_label(fit, estimator)}."
            for estimator, names in names_by_estimator.items()
        )
    )


def format_estimator_note(fit: FittedModel, names: Sequence[str], slopes: Sequence[Slope]) -> str:
    """Return the sentences that give the estimator of each of `slopes`, which have `names`."""
    estimators = [slope.estimator or fit.covariance_estimator for slope in slopes]
    default_estimator = max(dict.fromkeys(estimators), key=estimators.count)
    return join_sentences(
        f"Standard errors are {format_covariance_label(fit, default_estimator)}.",
        format_estimator_exceptions(fit, zip(names, estimators, strict=True), default_estimator),
    )
