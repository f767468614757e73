"""The split of a design matrix into dense columns and the dummies of large categorical terms."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from partialout.execution.blocks import CodeArray, FloatArray, IntArray
from partialout.execution.sparse_block import SparseValues
from partialout.records import record
from partialout.sample.design_matrix import DesignMatrix
from partialout.sources.base import Chunk, GroupKey


@record()
class SparseDesign:
    """A design matrix that evaluates to `SparseValues`."""

    shift: FloatArray
    dense_design: DesignMatrix
    dense_columns: IntArray
    """The index in the full design of each column of `dense_design`."""
    dummy_lookups: Sequence[tuple[GroupKey, CodeArray]]
    """Each sparse term's group key, and the design index of each code's dummy.

    The index is the column count for a code without a sparse dummy, and in the last entry.
    """

    @classmethod
    def from_design(cls, design: DesignMatrix, shift: FloatArray) -> SparseDesign | None:
        """Split `design`, or return None if it has no large categorical term or is recentered."""
        sparse_ranges = design.find_large_categories()
        if not sparse_ranges or design.recentering is not None:
            return None
        dense_columns = [index for index, _ in design.passthrough_columns]
        encoded_columns, dummy_lookups = [], []
        for columns, encodings in design.encoded_columns:
            indices = np.array(columns)
            if columns in sparse_ranges:
                assert encodings[0].level_codes is not None
                key, level_codes = encodings[0].level_codes
                dummy_codes = level_codes[-len(columns) :]
                # The shift of a majority level's dummy is 1, which makes that column dense.
                is_dense = shift[indices] != 0
                lookup = np.full(level_codes.max() + 2, len(shift), np.uint32)
                lookup[dummy_codes[~is_dense]] = indices[~is_dense]
                dummy_lookups.append((key, lookup))
                indices, dense_codes = indices[is_dense], dummy_codes[is_dense, None]
                encodings = [
                    replace(
                        encodings[0],
                        compute_columns=lambda chunk, key=key, codes=dense_codes: (  # type: ignore[misc]
                            chunk.group_codes[key] == codes
                        ),
                    )
                ]
            if len(indices):
                start = len(dense_columns)
                dense_columns += indices.tolist()
                encoded_columns.append((range(start, len(dense_columns)), encodings))
        dense_design = DesignMatrix(
            [design.column_names[index] for index in dense_columns],
            (),
            list(enumerate(name for _, name in design.passthrough_columns)),
            encoded_columns,
        )
        return cls(shift, dense_design, np.array(dense_columns, np.intp), dummy_lookups)

    def compute_values(self, chunk: Chunk) -> SparseValues:
        """Return the design values of `chunk` minus `shift`."""
        return SparseValues(
            len(self.shift),
            self.dense_columns,
            self.dense_design.compute_values(chunk, self.shift[self.dense_columns]),
            [
                lookup.take(chunk.group_codes[key], mode="clip")
                for key, lookup in self.dummy_lookups
            ],
        )
