"""`FittedModel`, the immutable result of a fit, from which every diagnostic is computed."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from weakref import WeakKeyDictionary

from partialout.covariance import (
    CovarianceEstimator,
    CovarianceResult,
    LinearEstimates,
    UndefinedSEReason,
)
from partialout.estimation.candidate_evaluation import bind_estimates
from partialout.estimation.covariance_selection import CovarianceSelector
from partialout.estimation.covariates import Covariate
from partialout.estimation.inference import infer_slopes
from partialout.estimation.instrument_strength import InstrumentStrength
from partialout.estimation.raw_slope import RawSlopeInference
from partialout.estimation.settings import InferenceSettings
from partialout.estimation.slope import Slope
from partialout.estimation.slope_selection import infer_selected_slopes
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import FloatArray
from partialout.notes import Note
from partialout.records import record


@record(eq=False)
class FittedModel(ModelSolution):
    """A `ModelSolution` with its inference, its notes and the baseline model of the raw slope."""

    settings: InferenceSettings
    covariance_estimator: CovarianceEstimator
    """The requested estimator, or the one that was selected automatically for the slope."""
    adjusted_slope: Slope
    raw_inference: RawSlopeInference
    base_covariates: tuple[Covariate, ...]
    """The covariates that the raw slope controls for. Empty unless the user passed `base`."""
    baseline: ModelSolution
    """The submodel with only x, `base_covariates` and the other levels of a categorical x."""
    model_notes: tuple[Note, ...]
    """The `notes` other than that on the raw slope's standard error."""
    undefined_se_reason: UndefinedSEReason | None
    """The reason why the adjusted slope has no standard error, or None if it has one."""
    instrument_strength: InstrumentStrength | None
    """The first-stage and Anderson-Rubin statistics, or None without instruments."""
    selection_note: Note | None = None
    """The note on which covariance estimator replaced the conventional one and why, if any did."""
    warning_notes: tuple[Note, ...] = ()
    """The subset of `notes` that qualifies the result, and so is shown with the headline."""
    is_average_of_effects: bool = True
    """Whether the fit has no warning about negative weights on the treated rows."""
    covariance_selector: CovarianceSelector | None = None
    """The selector of each estimate's covariance estimator, or None if `vcov` was given."""

    @property
    def raw_slope(self) -> Slope:
        """The slope of `baseline`. For only its value, `baseline.slope` is cheaper."""
        return self.raw_inference.slope

    @property
    def notes(self) -> tuple[Note, ...]:
        reason = self.raw_inference.undefined_se_reason
        if reason in (None, self.undefined_se_reason):
            return self.model_notes
        return (*self.model_notes, Note("undefined_se", reason=reason, is_raw=True))

    @property
    def x_unit(self) -> str | None:
        return self.settings.x_unit

    @property
    def y_unit(self) -> str | None:
        return self.settings.y_unit

    @property
    def raw_x_residual_ss(self) -> float:
        """The weighted residual sum of squares of x in `baseline`."""
        return self.baseline.regression.x_residual_ss

    @property
    def has_adjustment(self) -> bool:
        """Whether the model controls for anything that `baseline` does not."""
        return self.full_rank > self.baseline.full_rank

    @property
    def x_residual_share(self) -> float:
        """The share of x's residual variance in `baseline` that remains after full adjustment.

        It is 1 if the model controls for nothing beyond `baseline`. With instruments, it refers to
        x itself and not to its fitted values.
        """
        adjusted_regression, raw_regression = self.regression, self.baseline.regression
        if not self.has_adjustment:
            return 1.0
        return min(
            adjusted_regression.uninstrumented_x_ss / raw_regression.uninstrumented_x_ss, 1.0
        )

    def build_estimates(
        self,
        directions: FloatArray | None = None,
        *,
        joint: bool = False,
        model: ModelSolution | None = None,
    ) -> LinearEstimates:
        """Return linear estimates of the submodel `model`, as input for `compute_covariances`.

        `model` is the full model by default. Each row of `directions`, shape (estimates, columns),
        defines one estimate by its weights on the design columns; see
        `compute_coefficient_directions`. By default, the only estimate is the slope. `joint`
        requests the full covariance matrix instead of only the variances.
        """
        estimator = None if self.covariance_selector else self.covariance_estimator
        return (model or self).build_linear_estimates(estimator, directions, joint=joint)

    def compute_covariances(self, *estimates: LinearEstimates) -> list[CovarianceResult]:
        """Return the covariance of each of `estimates`.

        Unless `vcov` was given, each estimate from `build_estimates` has its own estimator, and so
        has the Wald test of a joint set. Any other set takes `covariance_estimator`.
        """
        if self.covariance_selector and estimates and all(item.model for item in estimates):
            return self.covariance_selector.select_covariances(estimates)
        return self.apply_estimator(self.covariance_estimator, estimates)

    def apply_estimator(
        self, estimator: CovarianceEstimator, estimates: Sequence[LinearEstimates]
    ) -> list[CovarianceResult]:
        """Return the covariance of each of `estimates` under `estimator`, without any selection.

        `estimator` is that of the fit, or one that was selected for any of its estimates.
        """
        selector = self.covariance_selector
        sample = selector.get_sample(estimator) if selector else self.sample
        return estimator.compute_covariances(
            sample,
            [bind_estimates(item, sample, estimator) if item.model else item for item in estimates],
        )

    def compute_joint_covariance(self, estimates: LinearEstimates) -> CovarianceResult:
        """Return the covariance matrix of the joint `estimates`, for `compute_wald_test`.

        Unlike `compute_covariances`, it does not select an estimator for each single estimate.
        """
        if self.covariance_selector and estimates.model:
            return self.covariance_selector.select_joint_covariance(estimates)
        return self.compute_covariances(estimates)[0]

    def build_slopes(self, estimates: Iterable[float], covariance: CovarianceResult) -> list[Slope]:
        """Return `estimates` as `Slope` objects, with the se, df and estimator in `covariance`."""
        estimators = covariance.estimators or [self.covariance_estimator] * len(covariance.df)
        statistics = zip(estimates, covariance.se.tolist(), covariance.df, estimators, strict=True)
        return [
            Slope(float(estimate), se, df, self.settings.level, estimator=estimator)
            for estimate, se, df, estimator in statistics
        ]

    def infer_submodel_slopes(self, submodels: Sequence[ModelSolution]) -> list[Slope]:
        """Return the slope of each of `submodels`, under `vcov` or its own selected estimator."""
        if not submodels:
            return []
        if self.covariance_selector:
            inferences = infer_selected_slopes(self.covariance_selector, submodels)[0]
        else:
            inferences = infer_slopes(submodels, self.covariance_estimator, self.settings.level)
        return [
            inference.select_reported_slope(self.settings.is_weak_iv_robust)
            for inference in inferences
        ]


def cache_per_fit[Model: ModelSolution, Value](
    compute: Callable[[Model], Value],
) -> Callable[[Model], Value]:
    """Decorate `compute`, so that it runs once per fit. Its value must not refer to the fit."""
    value_by_fit = WeakKeyDictionary[Model, Value]()

    @wraps(compute)
    def get_value(fit: Model) -> Value:
        if fit not in value_by_fit:
            value_by_fit[fit] = compute(fit)
        return value_by_fit[fit]

    return get_value
