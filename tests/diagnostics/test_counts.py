"""Diagnostics give equal results for rows with frequency weights and for repeated rows."""

import numpy as np
import pandas as pd
import pytest
from references import make_panel

import partialout as po


@pytest.fixture(params=[{"vcov": "iid"}, {"vcov": "HC3"}, {"vcov": "CR2", "cluster": "k"}])
def equivalent_fits(request):
    """A fit with `counts`, and the equivalent fit on repeated rows."""
    frame = make_panel(6, n=150, group_counts=(8, 5, 3))
    frame = frame.assign(y=frame.y - 1.9 * frame.x, copies=1 + np.arange(150) % 4)
    repeated_rows = frame.loc[frame.index.repeat(frame.copies)]
    options = {"weights": "w", **request.param}
    formula = "y ~ x + z + s | a + b"
    return po.fit(formula, frame, counts="copies", **options), po.fit(
        formula, repeated_rows, **options
    )


def test_diagnostic_tables_match_repeated_rows(equivalent_fits):
    for run_diagnostic in (
        po.Fit.decompose,
        po.Fit.sensitivity,
        po.Fit.shape,
        lambda fit: fit.influence("m"),
    ):
        counts_result, repeated_rows_result = map(run_diagnostic, equivalent_fits)
        pd.testing.assert_frame_equal(counts_result.table, repeated_rows_result.table, rtol=1e-7)
        assert counts_result.sentence == repeated_rows_result.sentence


def test_row_influence_and_significance_flip_match_repeated_rows(equivalent_fits):
    counts_result, repeated_rows_result = (fit.influence() for fit in equivalent_fits)
    pd.testing.assert_frame_equal(
        counts_result.table.drop(columns="count"),
        repeated_rows_result.table.drop_duplicates("label", ignore_index=True),
    )
    assert counts_result.effective == pytest.approx(repeated_rows_result.effective)
    assert len(counts_result.significance_flip.rows) == len(
        repeated_rows_result.significance_flip.rows
    )
    assert counts_result.significance_flip.refit.ci == pytest.approx(
        repeated_rows_result.significance_flip.refit.ci
    )
