"""The inference for a fit's raw slope, which is deferred where the rows cannot change."""

from functools import cached_property

from partialout.covariance import UndefinedSEReason
from partialout.estimation.covariance_selection import CovarianceSelector
from partialout.estimation.inference import SlopeInference
from partialout.estimation.slope import Slope
from partialout.estimation.slope_selection import infer_selected_slopes
from partialout.estimation.solution import ModelSolution
from partialout.records import record


@record(eq=False)
class RawSlopeInference:
    """The slope of `baseline` with its standard error, which is computed at the first access."""

    baseline: ModelSolution
    selector: CovarianceSelector | None
    is_weak_iv_robust: bool
    precomputed_inference: SlopeInference | None = None
    """The inference if the fit has computed it, as it must if `selector` is None."""

    @cached_property
    def _inference(self) -> SlopeInference:
        if self.precomputed_inference is not None:
            return self.precomputed_inference
        assert self.selector is not None
        [inference], _ = infer_selected_slopes(self.selector, [self.baseline])
        return inference

    @cached_property
    def slope(self) -> Slope:
        return self._inference.select_reported_slope(self.is_weak_iv_robust)

    @property
    def undefined_se_reason(self) -> UndefinedSEReason | None:
        return self._inference.undefined_se_reason
