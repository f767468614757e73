"""Parsing and validation of the arguments of `fit` that affect only inference and display."""

from partialout.covariance import CovarianceEstimator, load_covariance_estimators
from partialout.covariance.registry import list_vcov_choices
from partialout.estimation.estimator import select_estimator
from partialout.exceptions import PartialOutError
from partialout.formula.model_spec import ModelSpec
from partialout.records import record
from partialout.text_formatting import format_list
from partialout.validation import make_parameter_error, validate_integer, validate_number
lazy from partialout.covariance.survey import SurveyEstimator


@record()
class InferenceSettings:
    """The arguments of `fit` that do not affect the point estimates."""

    covariance_type: type[CovarianceEstimator] | None = None
    """The estimator class that `vcov` or `strata` requires, or None for automatic selection."""
    lags: int | None = None
    level: float = 0.95
    x_unit: str | None = None
    y_unit: str | None = None
    is_weak_iv_robust: bool = True
    """Whether weak instruments get the Anderson-Rubin set. False with an explicit `vcov`."""
    group_conditions: tuple[str, ...] = ()
    """For one group of a `by` result, the conditions that select it, such as "site is North"."""
    is_filter_confidential: bool = False
    """Whether text must omit the columns and values of `where` and `group_conditions`."""

    @classmethod
    def from_arguments(
        cls,
        spec: ModelSpec,
        vcov: object,
        lags: object,
        level: object,
        x_unit: str | None,
        y_unit: str | None,
    ) -> InferenceSettings:
        """Validate `fit`'s inference arguments against `spec`, and return them as settings.

        Raises:
            PartialOutError: If `vcov` is unknown or incompatible with `spec`, if `lags` is invalid
                or not supported by `vcov`, or if `level` is outside (0, 1).
        """
        is_default = vcov is None or str(vcov).lower() == "auto"
        default_type = None if spec.strata_column is None else SurveyEstimator
        covariance_type = default_type if is_default else _parse_vcov(vcov)
        if covariance_type is not None:
            _validate_covariance_type(covariance_type, spec)
        if lags is not None:
            if covariance_type is None or not covariance_type.accepts_lags:
                lag_estimator_names = [
                    name
                    for name, candidate in load_covariance_estimators().items()
                    if candidate.accepts_lags
                ]
                raise PartialOutError(
                    "lags is supported only for vcov "
                    f"{format_list(lag_estimator_names, conjunction='or')}. Choose one of them, "
                    "or omit lags. For an earlier value of a column, write lag(x).",
                    code="lags_not_applicable",
                )
            lags = validate_integer("lags", lags)
        level = validate_number("level", level, 0, 1, inclusive=False, fix="For 95%, use 0.95.")
        return cls(covariance_type, lags, level, x_unit, y_unit, is_default)


def _parse_vcov(vcov: object) -> type[CovarianceEstimator]:
    """Return the covariance estimator class whose name or alias is `vcov`, ignoring case.

    Raises:
        PartialOutError: If no estimator matches. For a pyfixest-style dict such as
            `{"CRV1": "firm"}`, the message gives the equivalent arguments.
    """
    if isinstance(vcov, dict) and len(vcov) == 1:
        ((pyfixest_name, cluster_formula),) = vcov.items()
        columns = [name.strip() for name in str(cluster_formula).split("+")]
        cluster = columns[0] if len(columns) == 1 else columns
        vcov_name = "CR3" if str(pyfixest_name).upper() == "CRV3" else "CR1"
        raise PartialOutError(
            f"vcov must be a string; got {vcov!r}. Use vcov={vcov_name!r}, cluster={cluster!r}.",
            code="foreign_parameter_syntax",
        )
    for covariance_type in load_covariance_estimators().values():
        if str(vcov).lower() in map(str.lower, (covariance_type.name, *covariance_type.aliases)):
            return covariance_type
    choices_text = format_list(map(repr, list_vcov_choices()), max_items=20, conjunction="or")
    raise make_parameter_error("vcov", choices_text, vcov)


def _validate_covariance_type(covariance_type: type[CovarianceEstimator], spec: ModelSpec) -> None:
    """Raise unless `covariance_type` supports the strata, instruments and clusters of `spec`."""
    name, dimension_count = covariance_type.name, len(spec.cluster_columns)
    if covariance_type.needs_strata and spec.strata_column is None:
        raise PartialOutError(
            f"vcov {name} requires strata. Set it to the column of the survey's strata.",
            code="strata_required",
        )
    if spec.strata_column is not None and not covariance_type.needs_strata:
        raise PartialOutError(
            f"vcov {name} does not support strata. Omit vcov to use the survey design.",
            code="vcov_ignores_strata",
        )
    if not select_estimator(spec).supports_covariance(covariance_type):
        alternative_name = (
            "CR1" if dimension_count or 0 not in covariance_type.cluster_dimensions else "HC1"
        )
        raise PartialOutError(
            f"vcov {name} requires least-squares leverages, so it is not supported with "
            f"instruments. Use {alternative_name}, or omit vcov.",
            code="vcov_unsupported_with_instruments",
        )
    if dimension_count in covariance_type.cluster_dimensions:
        return
    if not dimension_count:
        raise PartialOutError(
            f"vcov {name} requires cluster. Set it to the column to cluster by.",
            code="cluster_required",
        )
    if 1 in covariance_type.cluster_dimensions:
        raise PartialOutError(
            f"vcov {name} supports one cluster variable; got {dimension_count}. Pass one, or use "
            "CR1.",
            code="too_many_cluster_dimensions",
        )
    raise PartialOutError(
        f"vcov {name} does not support cluster. Omit either vcov or cluster.",
        code="vcov_ignores_clusters",
    )
