"""The validated options of a report."""

from collections.abc import Iterable

from partialout.estimation.fitted_model import FittedModel
from partialout.exceptions import PartialOutError


class ReportOptions:
    """The validated options of a report, stored under the names of the keywords of `Fit.report`."""

    def __init__(
        self,
        fit: FittedModel,
        label: object,
        aggregates_only: bool,
        benchmark: str | Iterable[str] | None,
        by: object,
        title: object,
    ) -> None:
        """Validate and store the options, before any diagnostic runs.

        Raise `PartialOutError` if `label`, `by` or `benchmark` is unknown to `fit`, or if `label`
        is combined with `aggregates_only`.
        """
        label, by, title = (None if text is None else str(text) for text in (label, by, title))
        if aggregates_only and label is not None:
            raise PartialOutError(
                "label is not supported with aggregates_only=True, which shows no individual rows. "
                "Omit label.",
                code="conflicting_parameters",
            )
        for column in (label, by):
            if column is not None:
                fit.sample.with_group_column(column)
        benchmark_names: str | list[str] | None = None
        if benchmark is not None:
            is_iterable = isinstance(benchmark, Iterable) and not isinstance(benchmark, str)
            benchmark_names = [str(name) for name in benchmark] if is_iterable else str(benchmark)
            fit.find_covariates(benchmark_names, "benchmark")
        self.label = label
        self.aggregates_only = bool(aggregates_only)
        self.benchmark = benchmark_names or None
        self.by = by
        self.title = title
