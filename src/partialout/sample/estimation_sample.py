"""The estimation sample: the set of rows on which every result is computed, read as blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from partialout import text_formatting
from partialout.column_names import resolve_stored_columns
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import (
    Block,
    BoolArray,
    ClusterVariable,
    CodeArray,
    FixedEffectCells,
    FloatArray,
    IntArray,
    SampleStructure,
)
from partialout.execution.sparse_block import get_sparse_values
from partialout.execution.threads import enter_job
from partialout.formula.model_spec import ModelSpec
from partialout.notes import Note
from partialout.records import record
from partialout.sample.block_builder import (
    AbsorbedEffect,
    BlockBuilder,
    is_effect_nested,
    iter_absorbed_effects,
)
from partialout.sample.computed_columns import define_grouping
from partialout.sample.counting import SampleCounts, count_filtered_rows
from partialout.sample.design_matrix import MIN_SPARSE_DUMMIES, DesignMatrix, DesignTerm, TermRoles
from partialout.sample.row_filter import DROP_REASONS
from partialout.sample.survey_design import read_survey_design
from partialout.sample.variables import append_cluster_intersection, get_category_column
from partialout.sources.base import Chunk, ColumnRequest, DataSource, GroupKey, make_frame
from partialout.sources.level_encoding import Levels
lazy from partialout.execution.quantiles import SampleValues
lazy from partialout.sample.periods import rank_periods
lazy from partialout.sample.row_labels import format_row_names


@record()
class Sample:
    """The estimation sample: the rows and design columns on which a model is fitted.

    It stores the source, the row filter and the counts, but no design values. Those are computed
    one block at a time by methods such as `reduce_blocks`, for in-memory and streamed sources
    alike.
    """

    source: DataSource
    spec: ModelSpec
    """The model specification, with high-cardinality categorical controls as fixed effects."""
    roles: TermRoles
    request: ColumnRequest
    block_builder: BlockBuilder
    sample_counts: SampleCounts
    structure: SampleStructure
    single_precision_mask: BoolArray
    """The mask of the design columns that the input stores in single precision."""
    absorbed_effects: tuple[AbsorbedEffect, ...]
    notes: tuple[Note, ...]

    @classmethod
    def from_counts(
        cls,
        source: DataSource,
        spec: ModelSpec,
        request: ColumnRequest,
        sample_counts: SampleCounts,
        design: DesignMatrix,
        roles: TermRoles,
        notes: tuple[Note, ...] = (),
    ) -> Sample:
        """Create the sample of the rows counted in `sample_counts`, with the columns of `design`.

        Each column's `shift` is its median value in the first few rows. The cluster counts and the
        nesting of the absorbed effects are derived from `sample_counts`.
        """
        cluster_keys = tuple(source.parse_group_key(name) for name in spec.cluster_columns)
        probe_values = design.compute_values(
            sample_counts.probe_chunk, np.zeros(len(design.column_names))
        )
        probe_values.sort()
        # Shift by a value of the column itself: it is central, and subtracts exactly from integers.
        shift = probe_values[:, probe_values.shape[1] // 2].copy()
        single_precision_mask = np.zeros(len(probe_values), np.bool_)
        for index, name in design.passthrough_columns:
            single_precision_mask[index] = source.get_column(name).is_float32
        block_builder = BlockBuilder(
            sample_counts.row_filter,
            design,
            shift,
            spec.fixed_effects,
            append_cluster_intersection(cluster_keys),
            sample_counts.kept_rows_by_chunk,
            stratum_key=None
            if spec.strata_column is None
            else source.parse_group_key(spec.strata_column),
        )
        structure = SampleStructure(
            sample_counts.observation_count,
            sample_counts.row_count,
            *_count_cluster_dimensions(spec.cluster_columns, cluster_keys, sample_counts),
            survey_design=read_survey_design(source, spec, request, sample_counts),
        )
        absorbed_effects = tuple(
            iter_absorbed_effects(spec.fixed_effects, sample_counts, cluster_keys)
        )
        return cls(
            source,
            spec,
            roles,
            request,
            block_builder,
            sample_counts,
            structure,
            single_precision_mask,
            absorbed_effects,
            notes,
        )

    @property
    def observation_count(self) -> int:
        """The number of observations: the sum of the frequency weights, or else the row count."""
        return self.sample_counts.observation_count

    @property
    def row_count(self) -> int:
        """The number of kept input rows, which ignores frequency weights."""
        return self.sample_counts.row_count

    @property
    def column_names(self) -> Sequence[str]:
        """The names of the design columns, in block order."""
        return self.block_builder.design.column_names

    @property
    def terms(self) -> Sequence[DesignTerm]:
        """The design terms, in column order."""
        return self.block_builder.design.terms

    @property
    def shift(self) -> FloatArray:
        """The value subtracted from each block column, to preserve precision at large offsets."""
        return self.block_builder.shift

    @property
    def dropped_by_reason(self) -> dict[str, int]:
        """The number of dropped observations, for each reason that occurred."""
        summary_row_count = self.source.summary_row_count
        return ({"summary": summary_row_count} if summary_row_count else {}) | {
            reason: count
            for reason in DROP_REASONS
            if (count := self.sample_counts.drop_counts[reason, None])
        }

    @property
    def effect_cells(self) -> list[FixedEffectCells]:
        """The input of the fixed-effects solver for each absorbed effect."""
        sample_counts = self.sample_counts
        return [
            FixedEffectCells(
                absorbed_effect.term_indices,
                sample_counts.cell_codes[absorbed_effect.effect.group_columns],
                [
                    sample_counts.cell_slopes[slope]
                    for slope in absorbed_effect.effect.varying_slopes
                ],
                sample_counts.cell_weights,
                sample_counts.group_counts[absorbed_effect.effect.group_columns],
            )
            for absorbed_effect in self.absorbed_effects
        ]

    def make_level_decoder(self, columns: Sequence[int]) -> Callable[[Block], CodeArray]:
        """Create a function that maps a block to level codes, shape (rows,).

        A row's code is the 1-based index of the dummy in `columns` that equals 1, or 0 if none
        does.
        """
        shift = self.shift[columns]
        level_codes = np.arange(1, len(columns) + 1, dtype=np.uint32)

        def decode_levels(block: Block) -> CodeArray:
            if (sparse_values := get_sparse_values(block)) and len(columns) >= MIN_SPARSE_DUMMIES:
                matrix = np.zeros((1, sparse_values.column_count))
                matrix[0, columns] = level_codes
                return np.asarray(block.combine_columns(matrix)[0] + level_codes @ shift, np.uint32)
            codes = np.zeros(len(block), np.uint32)
            for column, code, threshold in zip(columns, level_codes, 0.5 - shift, strict=True):
                codes += code * (block.get_column(column) > threshold)
            return codes

        return decode_levels

    @contextmanager
    def verify_and_open_job(self) -> Iterator[None]:
        """Enter an execution job for passes after the fit, and check that the data is unchanged.

        Raise on entry if `source.validate_unchanged` detects a change since the fit.
        """
        with enter_job(), self.source.explain_errors():
            self.source.validate_unchanged()
            yield

    def reduce_blocks[Mergeable](
        self, summarize_block: Callable[[Block], Mergeable], title: str
    ) -> Mergeable:
        """Apply `summarize_block` to each block in one pass and return the merged results.

        `execution.reducers` defines the merge, and `title` labels the progress display.
        `summarize_block` runs concurrently on threads or workers, so it must not modify shared
        state.
        """
        block_builder = self.block_builder

        def summarize_chunk(chunk: Chunk) -> Mergeable | None:
            block = block_builder(chunk)
            return None if block is None else summarize_block(block)

        return self.source.reduce_chunks(summarize_chunk, self.request, title)  # type: ignore[return-value]

    def collect_arrays(
        self, compute_arrays: Callable[[Block], Sequence[NDArray[Any]]], title: str
    ) -> list[NDArray[Any]]:
        """Concatenate each array that `compute_arrays` returns over all blocks, on the last axis.

        The results are in memory even if the source is streamed.
        """
        block_arrays = self.reduce_blocks(lambda block: [compute_arrays(block)], title)
        return [
            np.concatenate(array_segments, axis=-1)
            for array_segments in zip(*block_arrays, strict=True)
        ]

    def make_value_stream(self, compute_values: Callable[[Block], FloatArray]) -> SampleValues:
        """Return a `SampleValues` that evaluates `compute_values` on every block in each pass.

        `compute_values` returns one value per row. A value counts as many times as its row's
        frequency weight; regression weights are ignored.
        """

        def reduce_values(summarize_values: Callable[[FloatArray, FloatArray | None], Any]) -> Any:
            return self.reduce_blocks(
                lambda block: summarize_values(compute_values(block), block.frequency_weights),
                "quantiles",
            )

        return SampleValues(
            reduce_values, self.spec.count_column is not None, self.source.is_in_memory
        )

    def compute_quantiles(
        self, compute_values: Callable[[Block], FloatArray], probabilities: ArrayLike
    ) -> FloatArray:
        """Return the exact quantiles at `probabilities` of a variable over the sample.

        `compute_values` maps a block to the variable's value in each row. Frequency weights apply,
        but regression weights do not.
        """
        return self.make_value_stream(compute_values).compute_quantiles(
            self.observation_count, probabilities
        )

    def map_to_input_rows(
        self, compute_columns: Callable[[Block], FloatArray], column_names: Sequence[str]
    ) -> Any:
        """Return a frame of the results of `compute_columns`, aligned with the input's rows.

        `compute_columns` returns shape (len(column_names), rows). Dropped rows are null.
        """
        block_builder = self.block_builder

        def compute_chunk_columns(chunk: Chunk) -> FloatArray:
            block = block_builder(chunk)
            if block is not None and block.retained_offsets is None:
                return compute_columns(block)
            column_values = np.full((len(column_names), chunk.row_count), np.nan)
            if block is not None:
                column_values[:, block.retained_offsets] = compute_columns(block)
            return column_values

        return self.source.map_to_input_rows(compute_chunk_columns, self.request, column_names)

    def make_frame(self, columns: Mapping[str, Any]) -> Any:
        """Create a frame of `columns` in the input's data frame library."""
        return make_frame(self.source.frame_library, columns)

    def with_group_column(self, name: str) -> tuple[Sample, Levels]:
        """Return a copy with the codes of column `name` in `Block.extra_columns`, and its levels.

        The code `levels.level_count` marks a missing value.
        """
        key = self.source.parse_group_key(self.resolve_grouping(name))
        block_builder = replace(
            self.block_builder, extra_columns={**self.block_builder.extra_columns, name: key}
        )
        return replace(
            self, request=self.request.with_group_keys([key]), block_builder=block_builder
        ), self.source.get_levels(key)

    def with_numeric_column(self, name: str) -> Sample:
        """Return a copy with column `name` in `Block.extra_columns`, with NaN for missing."""
        request = replace(self.request, numeric_columns=(*self.request.numeric_columns, name))
        block_builder = replace(
            self.block_builder, extra_columns={**self.block_builder.extra_columns, name: None}
        )
        return replace(self, request=request, block_builder=block_builder)

    def get_row_labels(
        self, rows: IntArray, column: str | Sequence[str] | None = None
    ) -> Sequence[Any] | NDArray[Any]:
        """Return a label for each of the input row indices `rows`, for use in a table.

        If `column` names one or more columns, the label is the row's values in them, joined by
        spaces. Otherwise it is the row's pandas index label, or its position if the input has no
        index.
        """
        return (
            self.source.get_index_labels(rows)
            if column is None
            else self.format_row_names(rows, column)
        )

    def format_row_names(
        self, rows: IntArray, label: str | Sequence[str] | None = None
    ) -> list[str]:
        """Return a name for each of the input `rows` by which a reader can locate it.

        In order of preference: the row's values in the `label` columns; its panel unit and time
        ("Oman 1952"); its spreadsheet row number in a file ("row 189"); its index label or
        zero-based position in a frame.
        """
        columns = [label] if isinstance(label, str) else label or ()
        return format_row_names(self.source, self.spec, np.asarray(rows, np.intp), columns)

    def format_short_row_names(self, rows: IntArray, label: str | None = None) -> list[str]:
        """Return `format_row_names` with each row number bare: "189" instead of "row 189"."""
        names = self.format_row_names(rows, label)
        return [name.removeprefix("row ") for name in names] if label is None else names

    @property
    def time_column(self) -> str | None:
        """The name of the model's `time` column, or else of the only date column that it uses.

        None if there is neither. A date column used only in `where` is ignored.
        """
        source, spec = self.source, self.spec
        column_uses = source.column_uses
        if spec.time_column is not None:
            return spec.time_column
        # Ignore columns that only `where` uses: the fit must equal a fit of the selected rows.
        if spec.where_condition is not None:
            column_uses = resolve_stored_columns(
                replace(spec, where_condition=None).column_uses, source.column_names
            )
        date_columns = [name for name in column_uses if source.get_column_kind(name) == "date"]
        return date_columns[0] if len(date_columns) == 1 else None

    def with_periods(self) -> Sample:
        """Return a sample whose blocks have `period_codes` and, for a panel, `unit_codes`.

        Return `self` if its blocks already have them. `time_column` must not be None. Raise
        `PartialOutError` if a sample row has a missing time, or if the times cannot be ordered.
        """
        time_column, panel_column = self.time_column, self.spec.panel_column
        assert time_column is not None
        if self.structure.time_column is not None:
            return self
        sample = self._with_group_counts([(time_column,)], "the time")
        group_counts = sample.sample_counts.group_counts
        unit_key = None if panel_column is None else self.source.parse_group_key(panel_column)
        period_by_code = rank_periods(self.source, time_column, group_counts[time_column,])
        structure = replace(
            self.structure,
            time_column=time_column,
            period_count=int(period_by_code.max()) + 1,
            panel_column=panel_column,
            unit_count=0 if unit_key is None else len(group_counts[unit_key]),
        )
        block_builder = replace(
            sample.block_builder, period_lookup=((time_column,), period_by_code), unit_key=unit_key
        )
        return replace(sample, block_builder=block_builder, structure=structure)

    def with_clusters(self, names: Sequence[str]) -> Sample:
        """Return a sample clustered by `names` (zero, one or two); `self` if it already is.

        Each name is a column, a combination such as `firm^post`, or the label of a fixed effect or
        categorical term of the model. Raise if a sample row has a missing cluster value. Other
        clusters than a survey's sampling units give a sample without the survey design.
        """
        if (names := tuple(map(self.resolve_grouping, names))) == self.spec.cluster_columns:
            return self
        cluster_keys = tuple(self.source.parse_group_key(name) for name in names)
        sample = self._with_group_counts(append_cluster_intersection(cluster_keys), "a cluster")
        cluster_variables, code_counts = _count_cluster_dimensions(
            names, cluster_keys, sample.sample_counts
        )
        sample_counts = sample.sample_counts
        effects = [absorbed_effect.effect for absorbed_effect in self.absorbed_effects]
        if any(
            is_effect_nested(effect, key, sample_counts) is None
            for effect in effects
            for key in cluster_keys
        ):
            sample_counts = count_filtered_rows(
                self.source, sample.request, sample_counts.row_filter, effects, cluster_keys
            )
        return replace(
            sample,
            spec=replace(self.spec, cluster_columns=names, strata_column=None),
            block_builder=replace(
                sample.block_builder, cluster_keys=append_cluster_intersection(cluster_keys)
            ),
            absorbed_effects=tuple(
                replace(
                    absorbed_effect,
                    is_nested=any(
                        is_effect_nested(absorbed_effect.effect, key, sample_counts)
                        for key in cluster_keys
                    ),
                )
                for absorbed_effect in self.absorbed_effects
            ),
            structure=replace(
                self.structure,
                cluster_variables=cluster_variables,
                cluster_code_counts=code_counts,
                survey_design=None,
            ),
        )

    def resolve_grouping(self, name: str) -> str:
        """Return the grouping columns of the fixed effect or categorical term labeled `name`.

        Several column names are joined by "^". Any other `name` is a column, or an expression such
        as `age > 40`, which is added to the source.
        """
        for effect in self.spec.fixed_effects:
            if effect.label == name:
                return "^".join(effect.group_columns)
        for term in self.terms:
            if term.label == name and term.kind == "category":
                return get_category_column(self.source, term.term.factors[0]) or name
        rows = self.request, self.sample_counts.row_filter
        return define_grouping(self.source, self.spec, name, rows)

    def count_groups(self, key: GroupKey) -> FloatArray:
        """Return the number of observations with each code of the grouping `key`."""
        if key in self.sample_counts.group_counts:
            return self.sample_counts.group_counts[key]
        return self._with_group_counts([key], "a grouping").sample_counts.group_counts[key]

    def _with_group_counts(self, keys: Sequence[GroupKey], purpose: str) -> Sample:
        """Return a copy that also reads and counts the groupings `keys`.

        Raise if a sample row has a missing value in one of them. `purpose` completes that message.
        """
        source = self.source
        request = self.request.with_group_keys(keys)
        sample_counts = self.sample_counts
        if any(key not in sample_counts.group_counts for key in keys):
            source.prefetch_columns(request)
            if sample_counts.observation_count == sample_counts.row_count == source.row_count:
                group_counts = {key: source.get_levels(key).row_counts for key in keys}
            else:
                group_counts = dict(
                    count_filtered_rows(
                        source, request, sample_counts.row_filter, (), ()
                    ).group_counts
                )
            sample_counts = replace(
                sample_counts, group_counts={**group_counts, **sample_counts.group_counts}
            )
        for key in keys:
            if missing_count := sample_counts.observation_count - int(
                sample_counts.group_counts[key].sum()
            ):
                raise PartialOutError(
                    f"{'^'.join(key)} is missing in "
                    f"{text_formatting.format_count(missing_count, 'row')} of the fit, so it "
                    f"cannot be {purpose}. Fill those in, or fit without those rows.",
                    code="missing_group_values",
                )
        return replace(self, request=request, sample_counts=sample_counts)

    def with_absorbed_effects(self, effects: Sequence[AbsorbedEffect]) -> Sample:
        """Return a copy that absorbs only `effects`."""
        return replace(self, absorbed_effects=tuple(effects))

    def get_worker_state(self) -> dict[str, object]:
        """Return the state to pickle for a worker, without the source and the count arrays."""
        return vars(replace(self, sample_counts=self.sample_counts.without_arrays())) | {
            "source": None
        }


def _count_cluster_dimensions(
    names: Sequence[str], keys: tuple[GroupKey, ...], sample_counts: SampleCounts
) -> tuple[tuple[ClusterVariable, ...], tuple[int, ...]]:
    """Return the cluster variables and the code counts for the cluster groupings `keys`.

    The first tuple has a `ClusterVariable` for each of `names`, with its number of non-empty
    clusters. The second has the number of codes, unused ones included, of each key and, for two-way
    clustering, of the keys' intersection.
    """
    group_sizes_by_dimension = [
        sample_counts.group_counts[key] for key in append_cluster_intersection(keys)
    ]
    cluster_variables = map(
        ClusterVariable,
        names,
        (int(np.count_nonzero(group_sizes)) for group_sizes in group_sizes_by_dimension),
        strict=False,
    )
    return tuple(cluster_variables), tuple(map(len, group_sizes_by_dimension))
