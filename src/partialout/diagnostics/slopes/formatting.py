"""The names and phrases that the tables, plots and sentences of many slopes share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from partialout.covariance import CovarianceEstimator
from partialout.estimation.factored_controls import FactoredControls
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.pair_inference import PairModel
from partialout.estimation.settings import InferenceSettings
from partialout.execution.blocks import IntArray
from partialout.interpretation.labels import format_display_name, format_vcov_name
from partialout.interpretation.notes.covariance import UNDEFINED_SE_TEXT
from partialout.interpretation.user_labels import (
    apply_column_labels,
    apply_level_labels,
    get_user_labels,
)
from partialout.notes import Note
from partialout.sample.pair_input import ColumnSet, PairInput, get_contrast
from partialout.text_formatting import format_list

NO_SLOPE_TEXT: Mapping[str, str] = frozendict(
    too_few_rows="too few rows are complete",
    same_column="y and x are the same column",
    constant_y="y is constant",
    constant_x="x is constant",
    collinear_y="y is collinear with the controls",
    collinear_x="x is collinear with the controls",
)
REASON_TEXT: Mapping[str, str] = frozendict([*NO_SLOPE_TEXT.items(), *UNDEFINED_SE_TEXT.items()])
_MAX_LOOKED_UP_NAMES = 200  # Looking up a stored label takes time linear in the column count.


@dataclass(frozen=True)
class PairNames:
    """The display names of the columns of `pairs`."""

    pairs: PairInput
    settings: InferenceSettings

    @cached_property
    def model(self) -> FittedModel:
        """The model of the controls, with as much of a fit as names and phrases need."""
        model = PairModel.from_controls(self._controls, self.settings)
        return cast(
            "FittedModel", replace(model, sample=replace(model.sample, source=self.pairs.source))
        )

    @cached_property
    def _controls(self) -> FactoredControls:
        return FactoredControls.from_sample(self.pairs.sample)

    def iter_data_notes(self) -> Iterator[Note]:
        """Yield the notes on the rows and the coding, except the one on `where`."""
        notes = dict.fromkeys([*self._controls.iter_notes(), *self.pairs.notes])
        return (note for note in notes if note.code != "rows_filtered")

    def format_y(self, index: int) -> str:
        """Return the display name of the outcome `index`."""
        return self._format_column(self.pairs.y, index)

    def format_x(self, index: int) -> str:
        """Return the display name of the x `index`, with its contrast if it is categorical."""
        name, sample = self._format_column(self.pairs.x, index), self.pairs.sample_by_x.get(index)
        if not (sample and (levels := get_contrast(sample)[:2])):
            return name
        level_names = apply_level_labels(sample, self.pairs.x.names[index], levels)
        return f"{name} ({' vs '.join(level_names)})"

    def format_pairs(self, indices: IntArray) -> list[str]:
        """Return a name for each pair at the flat `indices`, which omits a side with one column."""
        y_count, x_count = len(self.pairs.y.names), len(self.pairs.x.names)
        cells = [divmod(index, x_count) for index in indices.tolist()]
        if x_count == 1:
            return [self.format_y(y) for y, _ in cells]
        prefixes = [f"{self.format_y(y)} on " * (y_count > 1) for y, _ in cells]
        return [prefix + self.format_x(x) for prefix, (_, x) in zip(prefixes, cells, strict=True)]

    def format_estimator(self, estimator: CovarianceEstimator | None) -> str:
        """Return a short name of `estimator`, such as "CR2 by school"; "" for None."""
        if estimator is None:
            return ""
        variables = estimator.structure.cluster_variables
        names = format_list(apply_column_labels(self.pairs.sample, item.name) for item in variables)
        return format_vcov_name(estimator.name) + (names and f" by {names}")

    def count_estimators(self, estimators: Iterable[CovarianceEstimator | None]) -> Counter[str]:
        """Return how many of `estimators` have each name."""
        estimators = list(filter(None, estimators))
        estimator_by_id, counts = {id(item): item for item in estimators}, Counter[str]()
        for key, count in Counter(map(id, estimators)).items():
            counts[self.format_estimator(estimator_by_id[key])] += count
        return counts

    def _format_column(self, columns: ColumnSet, index: int) -> str:
        name = columns.names[index]
        prefix = "log " * (name in columns.logged_names)
        if columns.is_in_data and len(columns.names) <= _MAX_LOOKED_UP_NAMES:
            return prefix + format_display_name(self.model, name)
        return prefix + get_user_labels(self.pairs.sample).get(name, name)
