"""Cross-fitted partialling out with any learner (Robinson 1988; Chernozhukov and others 2018)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np

from partialout.column_names import quote_column_name
from partialout.covariance import CovarianceEstimator, HatMatrix, LinearEstimates
from partialout.diagnostics.functional_form.learners import (
    clone_learner,
    fit_and_predict,
    get_learner_name,
    validate_learners,
)
from partialout.estimation.compute_budget import (
    compute_covariances_with_fallback,
    make_leverage_free_estimator,
)
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.exceptions import PartialOutError
from partialout.execution import progress
from partialout.execution.blocks import Block, BoolArray, CodeArray, FloatArray, IntArray
from partialout.sample.cells import is_nested_in_clusters
from partialout.validation import make_parameter_error

MAX_FEATURE_CELLS = 500_000_000
"""The maximum size of the feature matrix: 4 GB of floats, before the learner copies it."""

_NO_LEARNER_FIX = "or omit learner: flexible() then uses splines and products"


@dataclass(frozen=True)
class OutOfSampleR2:
    """The out-of-sample R² of one variable, under the learner and under the linear model."""

    learner_r2: float
    linear_r2: float
    """The linear model's R², corrected by Akaike's final prediction error."""

    @property
    def is_learner_no_better(self) -> bool:
        """Whether the learner's R² is at most the linear model's."""
        return self.learner_r2 <= self.linear_r2


@dataclass(frozen=True)
class CrossFit:
    """The slope from cross-fitted residuals, and the learner's predictive performance."""

    slope: Slope
    slope_difference: Slope
    """The cross-fitted `slope` minus the slope of the fit."""
    x_r2: OutOfSampleR2
    y_r2: OutOfSampleR2
    full_model_r2: OutOfSampleR2
    """The R² of y predicted from both x and the controls."""
    compute_residuals: Callable[[Block], FloatArray]
    """A function that maps a block to the out-of-fold residuals of x and y, shape (2, rows)."""
    fold_count: int
    learner_name: str
    covariance_estimator: CovarianceEstimator

    @property
    def is_reliable(self) -> bool:
        """Whether the learner's model predicts both x and y better than the linear model.

        A real change in slope needs both: if y is linear in x and the controls, the fit's slope
        is correct, however x depends on the controls.
        """
        return not (self.x_r2.is_learner_no_better or self.full_model_r2.is_learner_no_better)


@dataclass(frozen=True)
class _TrainingData:
    """The whole sample as in-memory arrays, with uncentered values."""

    row_indices: IntArray
    features: FloatArray
    """The encoded controls, with shape (rows, features)."""
    targets: FloatArray
    """y, x and the dummies of any other levels of x, with shape (targets, rows)."""
    weights: FloatArray | None
    """Each row's weight times its frequency, with shape (rows,), or None for an unweighted fit."""
    cluster_codes: dict[str, CodeArray]
    fold_codes: CodeArray | None
    """Each row's code in the user's fold column, or None if the folds are drawn at random."""


def compute_cross_fit(fit: FittedModel, learner: Any, folds: object, seed: int) -> CrossFit:
    """Regress y's out-of-fold residual on x's, without an intercept, and return the result.

    `learner` is one estimator, or a pair for y and x. `folds` is the number of folds or the name of
    a fold column. `seed` determines the random folds and the learner's unset random states. Raise
    PartialOutError if `learner` or `folds` is unusable with `fit`, or if the learner predicts x
    exactly.
    """
    y_learner, x_learner = validate_learners(learner)
    _validate_learner_support(fit)
    training_data = _collect_training_data(fit, folds if isinstance(folds, str) else None)
    fold_splits = list(_iter_fold_splits(training_data, folds, seed))
    residuals = training_data.targets.copy()
    for fold_index, (train_mask, test_mask) in enumerate(fold_splits):
        train_features = training_data.features[train_mask]
        test_features = training_data.features[test_mask]
        train_weights = None if training_data.weights is None else training_data.weights[train_mask]
        for target_index, target in enumerate(training_data.targets):
            target_name = (fit.x_term if target_index else fit.y_term).label
            progress.show_status(
                f"Fold {fold_index + 1} of {len(fold_splits)}: learning {target_name}"
            )
            model = clone_learner(x_learner if target_index else y_learner, seed)
            residuals[target_index, test_mask] -= fit_and_predict(
                model, target_name, train_features, target[train_mask], train_weights, test_features
            )

    sqrt_weights = np.sqrt(
        np.ones(len(training_data.row_indices))
        if training_data.weights is None
        else training_data.weights
    )
    # Control for the residuals of the other levels of x.
    if len(other_level_residuals := residuals[2:]):
        residuals[:2] -= (
            np.linalg.lstsq(
                (other_level_residuals * sqrt_weights).T, (residuals[:2] * sqrt_weights).T
            )[0].T
            @ other_level_residuals
        )
    y_r2 = _compute_out_of_sample_r2(
        fit, fit.y_index, residuals[0] * sqrt_weights, fit.regression.y_residual_ss
    )
    x_r2 = _compute_out_of_sample_r2(
        fit, fit.x_index, residuals[1] * sqrt_weights, fit.regression.x_residual_ss
    )
    if x_r2.learner_r2 > 1 - 1e-12:
        raise PartialOutError(
            f"The learner predicts {fit.x_term.label} exactly from the controls, so no residual "
            "variation remains to estimate a slope. Remove the controls that determine it.",
            code="x_predicted_exactly",
        )
    slope, slope_difference, estimator = _estimate_residual_slope(
        fit, training_data.row_indices, residuals[1], residuals[0], sqrt_weights**2
    )
    weighted_errors = (residuals[0] - slope.slope * residuals[1]) * sqrt_weights
    full_model_r2 = _compute_out_of_sample_r2(
        fit, fit.y_index, weighted_errors, fit.regression.residual_ss
    )
    compute_residuals = partial(_take_block_rows, training_data.row_indices, residuals[[1, 0]])
    learner_name = " and ".join(dict.fromkeys(map(get_learner_name, (y_learner, x_learner))))
    return CrossFit(
        slope,
        slope_difference,
        x_r2,
        y_r2,
        full_model_r2,
        compute_residuals,
        len(fold_splits),
        learner_name,
        estimator,
    )


def _take_block_rows(row_indices: IntArray, values: FloatArray, block: Block) -> FloatArray:
    """Return the columns of `values`, shape (variables, rows), that belong to `block`.

    `row_indices` holds the sorted input row index of each column of `values`.
    """
    return values.take(np.searchsorted(row_indices, block.row_indices), axis=1)


def _compute_out_of_sample_r2(
    fit: FittedModel, column_index: int, weighted_residuals: FloatArray, linear_residual_ss: float
) -> OutOfSampleR2:
    """Return the out-of-sample R² of one design column, for the learner and the linear model.

    `weighted_residuals`, shape (rows,), are the learner's residuals of the column at
    `column_index`, times the square roots of the weights. `linear_residual_ss` is the linear
    model's in-sample residual sum of squares. Both R² are 0 for a constant column.
    """
    observation_count, parameter_count = fit.sample.observation_count, fit.full_rank - 1
    if not (total_ss := float(fit.column_sds[column_index] ** 2 * fit.total_weight)):
        return OutOfSampleR2(0.0, 0.0)
    prediction_ss = (
        linear_residual_ss
        * (observation_count + parameter_count)
        / (observation_count - parameter_count)
    )
    return OutOfSampleR2(
        1 - float(weighted_residuals @ weighted_residuals) / total_ss, 1 - prediction_ss / total_ss
    )


def _estimate_residual_slope(
    fit: FittedModel, row_indices: IntArray, x: FloatArray, y: FloatArray, weights: FloatArray
) -> tuple[Slope, Slope, CovarianceEstimator]:
    """Regress the out-of-fold residuals `y` on `x`, with `weights` and without an intercept.

    Each array has shape (rows,), and `row_indices` holds each element's input row index.

    Returns:
        The slope with a robust standard error, its difference from the slope of `fit`, and the
        covariance estimator used, which has the same clustering and time structure as that of
        `fit`.
    """
    x_square_sum = float(x @ (weights * x))
    slope = float(y @ (weights * x)) / x_square_sum
    direction_and_residual = np.array([x / x_square_sum, y - slope * x])
    evaluate_rows = partial(_take_block_rows, row_indices, direction_and_residual)

    def build_estimates(estimator: CovarianceEstimator) -> list[LinearEstimates]:
        """Return the slope and its difference from the fit's slope, as linear estimates."""
        hat_matrix = HatMatrix(
            lambda block: evaluate_rows(block)[:1] * x_square_sum**0.5, 1, None, None
        )
        # Out-of-fold residuals use no degrees of freedom, so the rank is 0 and HC1 equals HC0.
        slope_estimate = LinearEstimates(
            evaluate_rows,
            np.array([1 / x_square_sum]),
            float(direction_and_residual[1] ** 2 @ weights),
            0,
            hat_matrix,
        )
        negated_original_estimate = fit.build_linear_estimates(
            estimator, -fit.slope_direction[None]
        )
        return [slope_estimate, replace(slope_estimate, extra_component=negated_original_estimate)]

    # Keep an estimator whose degrees of freedom correct for few clusters, such as CR2.
    has_few_cluster_correction = (
        fit.covariance_estimator.uses_hotelling_test
        and fit.covariance_estimator.structure.cluster_variables
    )
    estimator = (
        fit.covariance_estimator
        if has_few_cluster_correction
        else make_leverage_free_estimator(fit.covariance_estimator)
    )
    estimator, (slope_covariance, difference_covariance) = compute_covariances_with_fallback(
        estimator, fit.sample, build_estimates
    )
    return (
        fit.build_slopes([slope], slope_covariance)[0],
        fit.build_slopes([slope - fit.slope], difference_covariance)[0],
        estimator,
    )


def _validate_learner_support(fit: FittedModel) -> None:
    """Raise `PartialOutError` if `fit` cannot be cross-fitted with a learner.

    The causes are streamed data, user-specified fixed effects, no controls, a control derived from
    a source column of x, and a feature matrix of more than `MAX_FEATURE_CELLS` cells.
    """
    sample = fit.sample
    if not sample.source.is_in_memory:
        raise PartialOutError(
            f"learner requires in-memory data, and this data is streamed. Fit a data frame, "
            f"{_NO_LEARNER_FIX}.",
            code="streaming_not_supported",
        )
    if effect_labels := [
        absorbed_effect.label
        for absorbed_effect in sample.absorbed_effects
        if not absorbed_effect.effect.is_absorbed_control
    ]:
        raise PartialOutError(
            f"learner does not support the absorbed effect {effect_labels[0]}. If it has few "
            f"groups, make it a control with C(); {_NO_LEARNER_FIX}, and keeps the effects.",
            code="learner_with_fixed_effects",
        )
    if not fit.covariates:
        raise PartialOutError(
            "learner requires at least one control, and the model has no controls. Add a control.",
            code="no_controls",
        )
    for term in fit.controls:
        if shared_columns := term.source_columns & fit.x_term.source_columns:
            raise PartialOutError(
                f"The control {term.label} is derived from {min(shared_columns)}, as x is, so "
                f"learner would predict x from it. Remove it, {_NO_LEARNER_FIX}.",
                code="control_derived_from_x",
            )
    feature_count = sum(len(covariate.columns) for covariate in fit.covariates) + sum(
        effect.group_count for effect in sample.absorbed_effects
    )
    if sample.row_count * feature_count > MAX_FEATURE_CELLS:
        raise PartialOutError(
            f"learner would need {sample.row_count:,} rows by {feature_count:,} encoded controls, "
            f"and the limit is {MAX_FEATURE_CELLS:,} cells. Use fewer rows, {_NO_LEARNER_FIX}.",
            code="learner_data_too_large",
        )


def _collect_training_data(fit: FittedModel, fold_column: str | None) -> _TrainingData:
    """Collect the rows of `fit` into arrays, with the codes of `fold_column` if it is given.

    Raise PartialOutError if `fold_column` has missing values, or if a categorical control is nested
    in the clusters.
    """
    # Only user-specified clusters constrain the folds: those that "auto" selected may be the levels
    # of a control.
    sample = fit.sample.with_clusters(fit.projection_cache.sample.spec.cluster_columns)
    # Remove the shift, so that the learner gets the exact input values, on which a tree's
    # tie-breaking depends.
    sample = replace(
        sample, block_builder=replace(sample.block_builder, shift=np.zeros_like(sample.shift))
    )
    missing_code = None
    if fold_column is not None:
        sample, levels = sample.with_group_column(fold_column)
        missing_code = levels.level_count
    control_columns = [column for term in fit.controls for column in term.columns]
    target_columns = [
        fit.y_index,
        fit.x_index,
        *(column for column in fit.x_term.columns if column != fit.x_index),
    ]

    categorical_terms = [term for term in fit.controls if len(term.levels) > 2]
    level_decoders = [sample.make_level_decoder(term.columns) for term in categorical_terms]

    def extract_arrays(block: Block) -> list[Any]:
        """Return the row indices, folds, features, targets, weights and codes of `block`."""
        fold_codes = block.row_indices if fold_column is None else block.extra_columns[fold_column]
        numeric_arrays = (
            block.values[control_columns],
            block.values[target_columns],
            block.apply_weights(np.ones(len(block))),
        )
        group_codes = [
            block.fixed_effects[effect.term_indices[0]][0] for effect in sample.absorbed_effects
        ]
        group_codes += [decode_levels(block) for decode_levels in level_decoders]
        return [block.row_indices, fold_codes, *numeric_arrays, *group_codes, *block.cluster_codes]

    row_indices, fold_codes, features, targets, weights, *code_arrays = sample.collect_arrays(
        extract_arrays, "collecting rows"
    )
    if missing_code is not None and (fold_codes == missing_code).any():
        raise PartialOutError(
            f"The folds column {fold_column} has missing values. Assign a fold to every row.",
            code="missing_group_values",
        )
    categorical_labels = [effect.label for effect in sample.absorbed_effects] + [
        term.label for term in categorical_terms
    ]
    effect_codes = code_arrays[: len(sample.absorbed_effects)]
    cluster_codes = code_arrays[len(categorical_labels) :][:2]
    features = np.vstack(
        [
            features,
            *(
                row_group_codes == np.unique(row_group_codes)[1:, None]
                for row_group_codes in effect_codes
            ),
        ]
    )
    for (label, level_codes), row_cluster_codes in product(
        zip(categorical_labels, code_arrays, strict=False), cluster_codes
    ):
        if is_nested_in_clusters(level_codes, int(level_codes.max()) + 1, row_cluster_codes):
            raise PartialOutError(
                f"Each level of {label} is nested in one cluster, and folds do not split clusters, "
                "so the level to predict would never be in the training rows. Remove it, "
                f"{_NO_LEARNER_FIX}.",
                code="control_nested_in_clusters",
            )
    is_weighted = sample.spec.weight_column is not None or sample.spec.count_column is not None
    return _TrainingData(
        row_indices,
        np.ascontiguousarray(features.T),
        targets,
        weights if is_weighted else None,
        dict(zip(sample.spec.cluster_columns, cluster_codes, strict=True)),
        None if fold_column is None else fold_codes,
    )


def _iter_fold_splits(
    training_data: _TrainingData, folds: object, seed: int
) -> Iterator[tuple[BoolArray, BoolArray]]:
    """Yield the boolean masks of the training rows and the test rows of each fold.

    The folds come from `training_data.fold_codes` if it is set. Otherwise the clusters, or the rows
    if there are none, are assigned to `folds` folds at random with `seed`. Two cluster variables
    are partitioned separately: each pair of their folds tests on the rows in both and trains on the
    rows in neither (Chiang, Kato, Ma and Sasaki 2022).

    Raise `PartialOutError` if `folds` is invalid, exceeds the number of rows or clusters, splits a
    cluster, or leaves a fold without training rows.
    """
    if training_data.fold_codes is not None:
        fold_assignments: list[Any] = [training_data.fold_codes]
        for cluster_name, cluster_codes in training_data.cluster_codes.items():
            if not is_nested_in_clusters(
                cluster_codes, int(cluster_codes.max()) + 1, training_data.fold_codes
            ):
                raise PartialOutError(
                    f"The folds in {quote_column_name(str(folds))} split clusters of "
                    f"{cluster_name}, so the training and test rows would have correlated errors. "
                    "Assign each cluster to one fold.",
                    code="folds_split_clusters",
                )
    elif isinstance(folds, Integral) and int(folds) >= 2:
        rng, fold_assignments = np.random.default_rng(seed), []
        for unit_ids in list[Any](training_data.cluster_codes.values()) or [
            training_data.row_indices
        ]:
            unique_ids, unit_indices = np.unique(unit_ids, return_inverse=True)
            if len(unique_ids) < int(folds):
                raise PartialOutError(
                    f"folds must not exceed the {len(unique_ids):,} "
                    f"{'clusters' if training_data.cluster_codes else 'rows'}; got {folds}. "
                    "Use fewer folds.",
                    code="too_many_folds",
                )
            fold_assignments.append((rng.permutation(len(unique_ids)) % int(folds))[unit_indices])
    else:
        raise make_parameter_error(
            "folds", "an integer >= 2, or the name of a column that holds each row's fold", folds
        )
    for fold in product(*map(np.unique, fold_assignments)):
        is_in_fold = np.array(
            [
                assignment == fold_code
                for assignment, fold_code in zip(fold_assignments, fold, strict=True)
            ]
        )
        train_mask = is_in_fold.sum(axis=0) == 0
        test_mask = is_in_fold.sum(axis=0) == len(fold_assignments)
        if test_mask.any() and not train_mask.any():
            raise PartialOutError(
                f"With folds={folds!r}, one fold has no training rows. Use more folds.",
                code="too_few_folds",
            )
        if test_mask.any():
            yield train_mask, test_mask
