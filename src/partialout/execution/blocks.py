"""The block, a few thousand sample rows that a pass processes at once, and related types."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from partialout.records import record
from partialout.text_formatting import format_count

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]
type CodeArray = NDArray[np.uint32]
"""The group code of each row. A code need not occur in any row."""

# Freeing a large array raises glibc's mmap threshold. Otherwise glibc returns each block's memory
# to the system, and the next block faults it in again. This array is never written, so it is free.
np.empty(2_000_000)


@dataclass(slots=True)
class Block:
    """A batch of consecutive input rows, from which the rows dropped from the sample are omitted.

    A block is never empty. The last axis of `values`, and of every other array, has one item for
    each retained row.
    """

    values: FloatArray
    """The design's columns minus the sample's `shift`, shape (columns, rows); writable."""
    weights: FloatArray | None
    """The weight of each row, or None if the rows are unweighted."""
    fixed_effects: Mapping[int, tuple[CodeArray, FloatArray | None]]
    """Each absorbed term's group codes and, for a group-specific slope, its variable.

    A term has the same key in every submodel, so submodels can read the full model's blocks.
    """
    cluster_codes: tuple[CodeArray, ...]
    """The codes of each cluster variable and, if there are two, of their intersection."""
    extra_columns: Mapping[str, NDArray[Any]]
    """The columns outside the model that the pass requested, as numbers or codes, by name."""
    start_row: int
    """The input index of the block's first row, counted before any row is dropped."""
    retained_offsets: IntArray | None
    """The offset of each row from `start_row`, or None if no row was dropped."""
    frequency_weights: FloatArray | None = None
    """The number of observations that each row represents. `weights` includes this factor."""
    period_codes: CodeArray | None = None
    """Each row's index among the sorted distinct times, if the covariance estimator needs it."""
    unit_codes: CodeArray | None = None
    """Each row's panel unit code, if the covariance estimator needs it."""
    stratum_codes: CodeArray | None = None
    """Each row's stratum code, if the sample has a survey design."""
    source_chunk: Any = None
    """The `sources.base.Chunk` of the retained rows, from which `values` was computed."""

    def __len__(self) -> int:
        return int(self.values.shape[1])

    @property
    def row_indices(self) -> IntArray:
        """The index of each row in the input."""
        return self.start_row + (
            np.arange(len(self)) if self.retained_offsets is None else self.retained_offsets
        )

    @property
    def frequencies(self) -> FloatArray:
        """`frequency_weights`, or an array of ones if that is None."""
        return np.ones(len(self)) if self.frequency_weights is None else self.frequency_weights

    def get_column(self, column: int) -> FloatArray:
        """Return `values[column]`, shape (rows,), without expanding a `SparseBlock`."""
        return self.values[column]  # type: ignore[no-any-return]

    def combine_columns(self, matrix: FloatArray) -> FloatArray:
        """Return `matrix` times as many trailing rows of `values` as `matrix` has columns."""
        return matrix @ self.values[-matrix.shape[1] :]

    def apply_weights(self, values: FloatArray) -> FloatArray:
        """Return `values` times the weights, or `values` itself (not a copy) if unweighted."""
        return values if self.weights is None else values * self.weights

    def divide_by_frequency(self, values: FloatArray) -> FloatArray:
        """Return `values` per observation: divided by `frequency_weights`, if there are any."""
        return values if self.frequency_weights is None else values / self.frequency_weights


@record()
class FixedEffectCells:
    """The group codes, slope variables and weights of one absorbed effect, with one item per cell.

    A cell is a single row, or several merged rows that are in the same group of every effect.
    """

    term_indices: range
    """The effect's keys in `Block.fixed_effects`: the intercept term, then each slope."""
    group_codes: CodeArray
    """The group of each cell, shape (cells,)."""
    slope_variables: list[FloatArray]
    """The variable of each group-specific slope, each of shape (cells,)."""
    weights: FloatArray | None
    """The weight of each cell, shape (cells,), or None if each cell is one unweighted row."""
    group_row_counts: FloatArray
    """The number of rows in each group, shape (groups,)."""


@record()
class ClusterVariable:
    """The name of a cluster variable, and its number of clusters."""

    name: str
    cluster_count: int
    """The number of clusters in the sample."""

    def __str__(self) -> str:
        return f"{self.name} ({format_count(self.cluster_count, 'cluster')})"


@record(eq=False)
class SurveyDesign:
    """The strata and sampling units of a survey. A unit is a cluster, or else an observation."""

    strata_column: str
    unit_counts: FloatArray
    """The number of units with each stratum code in the whole data, before any row is filtered."""
    stratum_by_cluster: CodeArray | None
    """The stratum code of each cluster code, or None without clusters."""
    unit_count: int
    """The number of units in the sample's strata that are in the subpopulation.

    A cluster counts even if all its selected rows have a missing value, as in R's `survey::degf`.
    """
    stratum_count: int
    """The number of strata that have a row in the sample."""
    single_unit_stratum_count: int
    """The number of the sample's strata for which `unit_counts` is 1."""

    @property
    def df(self) -> int:
        """The design's degrees of freedom: units minus strata."""
        return self.unit_count - self.stratum_count


@record()
class SampleStructure:
    """The size of a sample, and its clusters, periods and panel units."""

    observation_count: int
    row_count: int
    """The number of rows, which is below `observation_count` with frequency weights."""
    cluster_variables: tuple[ClusterVariable, ...] = ()
    cluster_code_counts: tuple[int, ...] = ()
    """The number of codes in each array of `Block.cluster_codes`."""
    time_column: str | None = None
    """The time column's name. This field and those below are set once the periods are encoded."""
    period_count: int = 0
    """The number of codes in `Block.period_codes`."""
    panel_column: str | None = None
    unit_count: int = 1
    """The number of codes in `Block.unit_codes`."""
    survey_design: SurveyDesign | None = None

    @property
    def is_single_series(self) -> bool:
        """Whether each period has a single row."""
        return self.row_count == self.period_count


class BlockSource(Protocol):
    """Rows that support repeated passes, whether in memory, in files or in Dask partitions."""

    def reduce_blocks[Mergeable](
        self, summarize_block: Callable[[Block], Mergeable], title: str
    ) -> Mergeable:
        """Apply `summarize_block` to each block, and merge the results in row order.

        `reducers` defines the merging. `title` describes the pass in the progress display.
        """
        ...
