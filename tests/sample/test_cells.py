"""Tests of `CellListReducer`, which collects the group combinations of the fixed effects."""

import pickle

import numpy as np

from partialout.sample.cells import CellListReducer


def test_pickled_reducer_holds_only_the_merged_cells():
    row_count = 10_000
    columns = [np.arange(row_count, dtype=np.uint32) % 2, np.ones(row_count)]
    content = pickle.dumps(CellListReducer([columns, columns], merges_duplicates=True))
    codes, weights = pickle.loads(content).to_columns()
    assert dict(zip(codes.tolist(), weights.tolist(), strict=True)) == {0: row_count, 1: row_count}
    assert len(content) < 1_000
