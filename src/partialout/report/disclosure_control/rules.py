"""The thresholds of the rules, their violations, and the reducer for the dominance rule."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from partialout.execution.blocks import BoolArray, FloatArray

MIN_CONTRIBUTORS = 10
DOMINANCE_RATIO = 0.1
MIN_EFFECTIVE_UNITS = 5
"""The minimum effective count of a statistic's units, in addition to `MIN_CONTRIBUTORS` units.

It is lower than `MIN_CONTRIBUTORS` because 12 similar firms often have an effective count below 10.
"""
MIN_EFFECTIVE_LEVELS = 3
"""The effective count of levels below which one or two levels of a grouping dominate."""
ZERO_TOLERANCE = 1e-8  # A sum of squares below this fraction of its scale is rounding error.
ROUNDING_FACTOR = 1 - 1e-9  # Lets a value that equals its threshold pass despite rounding error.


class Rule(Enum):
    """A rule that a cell or a statistic can violate."""

    THRESHOLD = auto()
    DOMINANCE = auto()
    HOMOGENEITY = auto()


@dataclass(frozen=True)
class Violation:
    """A failure of one disclosure `rule`.

    `grouping_name` names the grouping whose units were counted as the contributors, such as a
    cluster column. It is None if the contributors were rows.
    """

    rule: Rule
    grouping_name: str | None = None


@dataclass(frozen=True)
class Contributions:
    """A mergeable summary of nonnegative contributions to an array of totals.

    Attributes:
        total: The totals, of any shape.
        top_contributions: (2, *shape) The second largest and the largest contribution to each.
    """

    total: FloatArray
    top_contributions: FloatArray

    @classmethod
    def from_rows(cls, values: FloatArray, frequency_weights: FloatArray | None = None) -> Self:
        """Summarize `values`, shape (measures, contributors), into one total for each measure.

        If `frequency_weights` is given, each contributor is repeated that many times.
        """
        total = values.sum(axis=-1) if frequency_weights is None else values @ frequency_weights
        top_contributions = np.zeros((2, len(values)))
        for measure_index, max_index in enumerate(values.argmax(axis=-1).tolist()):
            measure_values = values[measure_index]
            is_repeated = frequency_weights is not None and bool(frequency_weights[max_index] > 1)
            top_contributions[:, measure_index] = (
                max(
                    measure_values[: max_index + is_repeated].max(initial=0),
                    measure_values[max_index + 1 :].max(initial=0),
                ),
                measure_values[max_index],
            )
        return cls(total, top_contributions)

    @classmethod
    def from_cells(
        cls,
        values: FloatArray,
        cell_codes: NDArray[Any],
        cell_count: int,
        frequency_weights: FloatArray | None = None,
    ) -> Self:
        """Summarize `values`, shape (measures, contributors), by cell.

        `cell_codes` gives each contributor's cell, and `frequency_weights` its number of copies, if
        any. The totals have shape (`cell_count`, measures).
        """
        total, top_contributions = (
            np.zeros((cell_count, len(values))),
            np.zeros((2, cell_count, len(values))),
        )
        for cell_code, contributor_indices in split_indices(cell_codes):
            cell_contributions = cls.from_rows(
                values.take(contributor_indices, axis=1),
                None if frequency_weights is None else frequency_weights[contributor_indices],
            )
            total[cell_code], top_contributions[:, cell_code] = (
                cell_contributions.total,
                cell_contributions.top_contributions,
            )
        return cls(total, top_contributions)

    def __add__(self, other: Self) -> Self:
        top_contributions = np.sort(
            np.concatenate([self.top_contributions, other.top_contributions]), axis=0
        )[-2:]
        return type(self)(self.total + other.total, top_contributions)

    @property
    def is_dominated(self) -> BoolArray:
        """A mask of the totals that violate the dominance (p%) rule.

        A total is dominated if, after its two largest contributions are subtracted, less than
        `DOMINANCE_RATIO` times the largest remains. A total of zero is not dominated.
        """
        remainder = self.total - self.top_contributions.sum(axis=0)
        return np.asarray(remainder < ROUNDING_FACTOR * DOMINANCE_RATIO * self.top_contributions[1])


def split_indices(codes: NDArray[Any]) -> Iterable[tuple[int, NDArray[np.intp]]]:
    """Return each distinct value of the nonempty `codes` with the indices at which it occurs."""
    codes = codes.astype(np.min_scalar_type(codes.max()))  # Up to 16 bits, NumPy uses radix sort.
    sort_order = np.argsort(codes, kind="stable")
    sorted_codes = codes[sort_order]
    run_starts = np.flatnonzero(np.append(True, sorted_codes[1:] != sorted_codes[:-1]))
    return zip(sorted_codes[run_starts].tolist(), np.split(sort_order, run_starts[1:]), strict=True)
