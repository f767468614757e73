"""The base classes of diagnostics' results, and a table builder that results share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Any, ClassVar

from partialout.diagnostics.verdicts import CheckStatus, Verdict
from partialout.estimation.fitted_model import FittedModel
from partialout.interpretation.labels import (
    ModelComponent,
    format_covariate_list,
    format_display_name,
    get_contrast_names,
)
from partialout.interpretation.subset import (
    add_subset_to_chart,
    add_subset_to_document,
    format_subset,
)
from partialout.interpretation.units import (
    UnitFormatter,
    build_unit_formatter,
    format_interval_name,
)
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Document, Element, Paragraph, Table, Text
from partialout.rendering.documents.serialization import to_json_value
from partialout.rendering.numbers import format_percent
from partialout.rendering.plottable import Plottable


@dataclass(frozen=True, repr=False, eq=False)
class DiagnosticResult(Plottable):
    """The result of one diagnostic of a fit. It prints as a title, its `sentence` and details.

    If the fit has a row filter, the document and the chart of every subclass name it.
    """

    _fit: FittedModel

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "build_chart" in vars(cls):
            cls.build_chart = _name_subset_in_chart(cls.build_chart)  # type: ignore[method-assign,assignment]

    @property
    @abstractmethod
    def _title(self) -> str: ...

    @property
    @abstractmethod
    def sentence(self) -> str:
        """The diagnostic's conclusion, in plain English."""

    @abstractmethod
    def _iter_details(self) -> Iterable[Element]: ...

    def build_document(self) -> Document:
        """Return the printable document: the title, the `sentence` and the detail elements."""
        document = Document(self._title, [Paragraph(self.sentence), *self._iter_details()])
        return add_subset_to_document(self._subset, document)

    @property
    def _subset(self) -> str:
        """The phrase for the rows that the fit's filter selects, or "" if it has none."""
        return format_subset(self._fit)

    def _format_name(self, component: ModelComponent) -> str:
        """Return the display name of `component`, which is part of the fitted model."""
        return format_display_name(self._fit, component)

    @cached_property
    def _x_name(self) -> str:
        return self._format_name(self._fit.x_term)

    @cached_property
    def _y_name(self) -> str:
        return self._format_name(self._fit.y_term)

    @cached_property
    def _covariates_phrase(self) -> str:
        """The fit's covariates as an English list, or "" if the fit has none."""
        return format_covariate_list(self._fit)

    @cached_property
    def _unit_formatter(self) -> UnitFormatter:
        return build_unit_formatter(self._fit)

    @property
    def _interval_name(self) -> str:
        """The name of the confidence interval, such as "95% interval"."""
        return format_interval_name(self._fit)

    @property
    def _alpha_text(self) -> str:
        """The significance level as a percentage, such as "5%"."""
        return format_percent(1 - self._fit.adjusted_slope.level)


@dataclass(frozen=True, repr=False, eq=False)
class CheckResult(DiagnosticResult):
    """The result of a diagnostic that checks the fit, and so has a `status` and a `reason`."""

    # False for a description of the whole model, which prints its verdict only if that warns.
    _is_slope_check: ClassVar[bool] = True

    @abstractmethod
    def _compute_verdict(self) -> Verdict: ...

    @cached_property
    def verdict(self) -> Verdict:
        """The outcome of the check, with its cause and the values that `reason` quotes."""
        has_contrast = self._is_slope_check and len(self._fit.x_term.levels) > 2
        contrast = get_contrast_names(self._fit) if has_contrast else None
        return replace(self._compute_verdict(), contrast=contrast, units=self._unit_formatter)

    @property
    def status(self) -> CheckStatus:
        """The outcome of the check: "pass", "warning" or "inconclusive"."""
        return self.verdict.status

    @property
    def reason(self) -> str:
        """One line that gives the cause of `status`."""
        return self.verdict.reason

    @property
    def worry(self) -> bool:
        """Whether `status` is "warning"."""
        return self.status == "warning"

    def to_dict(self) -> dict[str, Any]:
        """Return a dict of the verdict, the result's exported attributes and its table's rows."""
        evidence = {name: to_json_value(value) for name, value in self.verdict.values.items()}
        return {
            "status": self.status,
            "worry": self.worry,
            "reason": self.reason,
            "cause": self.verdict.cause,
            "evidence": evidence,
            **super().to_dict(),
        }

    def build_evidence(self) -> Document:
        """Return the printable document without the verdict."""
        return super().build_document()

    def build_document(self) -> Document:
        """Return the printable document: the title, the verdict, the `sentence` and the details."""
        document = self.build_evidence()
        if not (self._is_slope_check or self.worry):
            return document
        return replace(document, blocks=[Paragraph(str(self.verdict)), *document.blocks])


def _name_subset_in_chart(
    build_chart: Callable[[DiagnosticResult], Chart],
) -> Callable[[DiagnosticResult], Chart]:
    """Decorate a result's `build_chart`, so that its chart names the fit's row filter."""

    @wraps(build_chart)
    def build_named_chart(result: DiagnosticResult) -> Chart:
        return add_subset_to_chart(result._subset, build_chart(result))

    return build_named_chart


def build_table_from_columns(*columns: tuple[Text, Iterable[Text]], **options: Any) -> Table:
    """Return a `Table` of `columns`, each a (header, cells) pair. `options` go to `Table`."""
    header, cells = zip(*columns, strict=True)
    return Table(header, list(zip(*cells, strict=True)), **options)
