"""See what "controlling for z" did: adjusted slopes, computed exactly, drawn and explained."""

import partialout.execution.forkserver
import partialout.execution.thread_limit  # noqa: F401 (it must precede polars)
from partialout.exceptions import Mend, PartialOutError

# Lazy, so that `import partialout` and `--help` load no heavy library.
lazy from partialout.api import compare, example, fit
lazy from partialout.correlations import compute_partial_correlations
lazy from partialout.diagnostics.balance.result import BalanceResult
lazy from partialout.diagnostics.correlations.result import CorrelationsResult
lazy from partialout.diagnostics.decomposition.result import DecompositionResult
lazy from partialout.diagnostics.functional_form.result import (
    BasisExpansionResult,
    CrossFittedResult,
    FunctionalFormResult,
)
lazy from partialout.diagnostics.heterogeneity.result import HeterogeneityResult
lazy from partialout.diagnostics.influence.flip_search import InfluentialSet
lazy from partialout.diagnostics.influence.result import InfluenceResult
lazy from partialout.diagnostics.levels.result import LevelsResult
lazy from partialout.diagnostics.linearity.result import LinearityResult
lazy from partialout.diagnostics.sensitivity.result import SensitivityResult
lazy from partialout.diagnostics.simple_slopes.result import SimpleSlopesResult
lazy from partialout.diagnostics.slopes.result import SlopesResult
lazy from partialout.diagnostics.specifications.result import SpecificationsResult
lazy from partialout.diagnostics.summary.result import SummaryResult
lazy from partialout.diagnostics.uncertainty.result import UncertaintyResult
lazy from partialout.estimation.slope import Slope
lazy from partialout.file_preview import Preview, preview
lazy from partialout.interop import from_model
lazy from partialout.residual_file import residualize_file
lazy from partialout.residuals import residualize
lazy from partialout.results import Fit
lazy from partialout.slopes import fit_slopes
lazy from partialout.teaching.scenarios import Scenario, scenario
lazy from partialout.teaching.simulation import simulate, visualize
lazy from partialout.teaching.worked_example import WorkedExampleResult, Worksheet

__all__ = [
    "BalanceResult",
    "BasisExpansionResult",
    "CorrelationsResult",
    "CrossFittedResult",
    "DecompositionResult",
    "Fit",
    "FunctionalFormResult",
    "HeterogeneityResult",
    "InfluenceResult",
    "InfluentialSet",
    "LevelsResult",
    "LinearityResult",
    "Mend",
    "PartialOutError",
    "Preview",
    "Scenario",
    "SensitivityResult",
    "SimpleSlopesResult",
    "Slope",
    "SlopesResult",
    "SpecificationsResult",
    "SummaryResult",
    "UncertaintyResult",
    "WorkedExampleResult",
    "Worksheet",
    "compare",
    "compute_partial_correlations",
    "example",
    "fit",
    "fit_slopes",
    "from_model",
    "preview",
    "residualize",
    "residualize_file",
    "scenario",
    "simulate",
    "visualize",
]


def __dir__() -> list[str]:
    return __all__
