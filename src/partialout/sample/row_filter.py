"""The filter that selects the sample's rows and counts dropped rows by reason."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field
from typing import Literal, get_args

import numpy as np

from partialout.execution.blocks import BoolArray, FloatArray, IntArray
from partialout.formula.expressions import (
    FittedTransforms,
    evaluate_expression,
    iter_domain_violations,
)
from partialout.formula.parser import FormulaNode
from partialout.records import record
from partialout.sources.base import Chunk, GroupKey

DropReason = Literal["missing", "infinite", "zero_weight", "excluded", "singleton"]
DROP_REASONS: tuple[DropReason, ...] = get_args(DropReason)
"""The drop reasons by priority: a row counts under the first. Only refits use "excluded"."""

type DropCounts = Counter[tuple[DropReason, str | None]]
"""The number of dropped observations by (reason, column); the column None is the total."""

type RowPredicate = Callable[[Chunk], BoolArray]


class InvalidRowError(Exception):
    """An invalid value found during a pass, where only the row's index is known, not its name.

    The arguments are the row index, the message text before the row's name, and the text after it.
    """


@record()
class RowFilter:
    """The conditions that an input row must meet to be in the sample.

    `find_kept_rows` applies them to a chunk. Columns known to have no missing or infinite value are
    omitted from `numeric_expressions` and `missing_codes`, so they are not checked again.
    """

    numeric_expressions: tuple[FormulaNode, ...]
    """The nodes that must be finite: columns first, then the expressions computed from them."""
    fitted_transforms: FittedTransforms
    missing_codes: Mapping[GroupKey, int]
    weight_column: str | None = None
    count_column: str | None = None
    selections: tuple[RowPredicate, ...] = ()
    """Predicates that select rows. An unselected row is not counted as dropped."""
    exclusions: tuple[RowPredicate, ...] = ()
    """Predicates that match the groups excluded from a refit."""
    singleton_masks: Mapping[GroupKey, BoolArray] = field(default_factory=dict)
    """For each absorbed effect, the mask of the groups dropped as singletons."""
    removed_rows: IntArray | None = None
    """Sorted row indices. A refit omits one copy of a row for each time that it is listed."""

    @property
    def keeps_all_rows(self) -> bool:
        """Whether there are no frequency weights and only a zero weight can drop a row."""
        conditions = (
            self.numeric_expressions,
            self.missing_codes,
            self.selections,
            self.exclusions,
            self.singleton_masks,
        )
        return self.count_column is None and self.removed_rows is None and not any(conditions)

    def compute_counts(self, chunk: Chunk) -> FloatArray | None:
        """Return each row's frequency weight, or None if the model has no `count_column`.

        The weight is reduced by one for each occurrence of the row in `removed_rows`, down to 0.
        """
        if self.count_column is None:
            return None
        frequency_weights = chunk.numeric_columns[self.count_column]
        return (
            frequency_weights
            if self.removed_rows is None
            else np.maximum(frequency_weights - self._count_removed_copies(chunk), 0)
        )

    def _count_removed_copies(self, chunk: Chunk) -> IntArray:
        """Return how often each row of `chunk` is listed in `removed_rows`."""
        assert self.removed_rows is not None
        span_length = (
            chunk.row_count if chunk.retained_offsets is None else chunk.retained_offsets[-1] + 1
        )
        start, stop = self.removed_rows.searchsorted(
            [chunk.start_row, chunk.start_row + span_length]
        )
        copy_counts = np.bincount(
            self.removed_rows[start:stop] - chunk.start_row, minlength=span_length
        )
        return (
            copy_counts
            if chunk.retained_offsets is None
            else copy_counts.take(chunk.retained_offsets)
        )

    def compute_weights(self, chunk: Chunk) -> FloatArray | None:
        """Return the product of each row's regression weight and frequency weight.

        If the model has only one of the two, return that one. If it has neither, return None.
        """
        frequency_weights = self.compute_counts(chunk)
        if self.weight_column is None:
            return frequency_weights
        return (
            chunk.numeric_columns[self.weight_column]
            if frequency_weights is None
            else chunk.numeric_columns[self.weight_column] * frequency_weights
        )

    def find_kept_rows(
        self, chunk: Chunk, drop_counts: DropCounts | None = None
    ) -> IntArray | None:
        """Return the offsets within `chunk` of the rows to keep, or None if all rows are kept.

        If `drop_counts` is given, add to it the number of selected observations that are dropped,
        by reason and cause. Raise `InvalidRowError` for an invalid weight, frequency weight or
        `where` value.
        """
        unselected_mask = self._find_unselected_rows(chunk)
        drop_masks = [
            drop_entry
            for drop_entry in self._iter_drop_masks(chunk, unselected_mask)
            if drop_entry[2].any()
        ]
        if not drop_masks:
            return None if unselected_mask is None else np.flatnonzero(~unselected_mask)
        dropped_mask = (
            np.zeros(chunk.row_count, np.bool_) if unselected_mask is None else unselected_mask
        )
        frequency_weights = self.compute_counts(chunk)

        def count_observations(mask: BoolArray) -> int:
            if frequency_weights is None:
                return int(np.count_nonzero(mask))
            return int(np.nan_to_num(frequency_weights[mask], nan=1, posinf=1, neginf=1).sum())

        for reason in DROP_REASONS:
            # Two terms can have one cause, as log(z) and I(log(z)**2) do.
            mask_by_cause: dict[str, BoolArray] = {}
            for cause, mask in (
                drop_entry[1:] for drop_entry in drop_masks if drop_entry[0] == reason
            ):
                mask_by_cause[cause] = (
                    mask_by_cause[cause] | mask if cause in mask_by_cause else mask
                )
            if mask_by_cause:
                remaining_mask = ~dropped_mask
                for cause, mask in mask_by_cause.items():
                    dropped_mask |= mask
                    if drop_counts is not None:
                        drop_counts[reason, cause] += count_observations(mask & remaining_mask)
                if drop_counts is not None:
                    drop_counts[reason, None] += count_observations(dropped_mask & remaining_mask)
        return np.flatnonzero(~dropped_mask)

    def _find_unselected_rows(self, chunk: Chunk) -> BoolArray | None:
        """Return the mask of rows that are unselected or have a zero count; None if there are none.

        Raise `InvalidRowError` if a selected row has a negative or fractional count.
        """
        if not self.selections and self.count_column is None:
            return None
        unselected_mask = np.zeros(chunk.row_count, np.bool_)
        for selection in self.selections:
            unselected_mask |= ~selection(chunk)
        if (frequency_weights := self.compute_counts(chunk)) is not None:
            if (
                is_invalid := ~unselected_mask
                & ((frequency_weights < 0) | (frequency_weights > np.floor(frequency_weights)))
            ).any():
                row_offset = int(is_invalid.argmax())
                raise InvalidRowError(
                    chunk.start_row + row_offset,
                    f"The counts {self.count_column!r} have {frequency_weights[row_offset]:g} in ",
                    ". A count must be an integer, zero or more. For other numbers, use weights.",
                )
            unselected_mask |= frequency_weights == 0
        return unselected_mask if unselected_mask.any() else None

    def _iter_drop_masks(
        self, chunk: Chunk, unselected_mask: BoolArray | None
    ) -> Iterator[tuple[DropReason, str, BoolArray]]:
        """Yield (reason, cause, row mask) for each condition that can drop rows of `chunk`.

        Raise `InvalidRowError` for a negative weight outside `unselected_mask`.
        """
        # Attribute a row to its invalid column, not to expressions of that column.
        has_invalid_column = None
        for key, code in self.missing_codes.items():
            is_invalid = chunk.group_codes[key] == code
            has_invalid_column = (
                is_invalid if has_invalid_column is None else has_invalid_column | is_invalid
            )
            yield "missing", key[0], is_invalid
        for node in self.numeric_expressions:
            values = evaluate_expression(node, chunk, self.fitted_transforms)
            if (is_finite := np.isfinite(values)).all():
                continue
            is_invalid, is_missing = ~is_finite, np.isnan(values)
            if node.kind == "name":
                has_invalid_column = (
                    is_invalid if has_invalid_column is None else has_invalid_column | is_invalid
                )
            elif has_invalid_column is not None:
                is_invalid &= ~has_invalid_column
            yield from self._split_mask_by_cause("missing", node, chunk, is_invalid & is_missing)
            yield from self._split_mask_by_cause("infinite", node, chunk, is_invalid & ~is_missing)
        if (
            self.weight_column is not None
            and not (weights := chunk.numeric_columns[self.weight_column]).min() > 0
        ):
            if (
                is_invalid := weights < 0
                if unselected_mask is None
                else (weights < 0) & ~unselected_mask
            ).any():
                row_offset = int(is_invalid.argmax())
                raise InvalidRowError(
                    chunk.start_row + row_offset,
                    f"The weights {self.weight_column!r} are negative in ",
                    f" ({weights[row_offset]:g}). A weight must be zero or more: correct or remove "
                    "such rows.",
                )
            yield "zero_weight", self.weight_column, weights == 0
        if self.removed_rows is not None and self.count_column is None:
            yield "excluded", "", self._count_removed_copies(chunk) > 0
        for exclusion in self.exclusions:
            yield "excluded", "", exclusion(chunk)
        for key, singleton_mask in self.singleton_masks.items():
            yield (
                "singleton",
                "^".join(key),
                singleton_mask.take(chunk.group_codes[key], mode="clip"),
            )

    def _split_mask_by_cause(
        self, reason: DropReason, node: FormulaNode, chunk: Chunk, mask: BoolArray
    ) -> Iterator[tuple[DropReason, str, BoolArray]]:
        """Split the rows in `mask` by why `node` is not finite, yielding (reason, cause, row mask).

        A row's cause is the first domain violation within `node` that applies to it, such as the
        logarithm of a negative number. The remaining rows have `node.label` as their cause.
        """
        if mask.any():
            for cause, cause_mask in iter_domain_violations(
                node, chunk, self.fitted_transforms, reason == "infinite"
            ):
                yield reason, cause, mask & cause_mask
                mask = mask & ~cause_mask
            yield reason, node.label, mask
