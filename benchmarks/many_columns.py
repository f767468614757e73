"""Benchmarks of jobs on many columns. The peers also include scanpy, nilearn and pingouin."""

from functools import partial

import numpy as np
import pandas as pd
from many_columns_peer import make_matrix_data, make_outcome_frame
from timing import PARTIALOUT, Peer, compare_timings

import partialout as po


def _residualize_with_numpy(matrix, controls):
    basis = np.linalg.qr(np.column_stack([np.ones(len(controls)), controls]))[0]
    return matrix - basis @ (basis.T @ matrix)


def benchmark_matrices(directory):
    for shape in [(500, 20_000), (30_000, 2_000)]:
        matrix, controls, batch = make_matrix_data(*shape)
        compare_timings(
            f"residualize {shape[0]:,} x {shape[1]:,}",
            {
                PARTIALOUT: lambda m=matrix, c=controls: po.residualize(m, controls=c).shape,
                "numpy": lambda m=matrix, c=controls: _residualize_with_numpy(m, c).shape,
            },
        )
    compare_timings(
        "residualize 30,000 x 2,000 on a categorical batch",
        {
            PARTIALOUT: lambda: po.residualize(matrix, controls=batch).shape,
            "scanpy": Peer("many_columns_peer:regress_out_batch", *shape),
        },
    )


def benchmark_correlations(directory):
    matrix, controls, _ = make_matrix_data(1_000, 40)
    frame = pd.DataFrame(matrix).add_prefix("item").join(pd.DataFrame(controls).add_prefix("z"))
    columns, controls = list(frame.columns[:40]), list(frame.columns[40:])
    compare_timings(
        "all pairs of 40 columns, 1,000 rows",
        {
            PARTIALOUT: lambda: float(
                po.compute_partial_correlations(frame, columns, controls).table["r"].sum()
            ),
            "pingouin": Peer("many_columns_peer:sum_correlations", frame, columns, controls),
        },
    )


def _find_max_t(*arguments, **options):
    table = po.fit_slopes(*arguments, **options).table
    return round(float((table["slope"] / table["se"]).abs().max()), 4)


def benchmark_slopes(directory):
    for shape in [(500, 20_000), (30_000, 2_000)]:
        matrix, columns, _ = make_matrix_data(*shape)
        frame = pd.DataFrame(columns).add_prefix("z")
        find_max_t = partial(_find_max_t, frame, matrix, "z0", list(frame.columns[1:]))
        title = f"slopes, {shape[0]:,} x {shape[1]:,}"
        for suffix, options, permutation_count in [
            ("classical", {"vcov": "iid"}, 0),
            ("default errors", {}, 0),
            ("999 permutations", {"correction": "permutation"}, 999),
        ]:
            compare_timings(
                f"{title}, {suffix}",
                {
                    PARTIALOUT: partial(find_max_t, **options),
                    "nilearn": Peer("many_columns_peer:find_max_t", *shape, permutation_count),
                },
            )


def benchmark_outcomes(directory):
    frame = make_outcome_frame()
    outcomes, controls = list(frame.filter(like="y")), ["z1", "z2", "z3", "z4"]
    formula = f"{' + '.join(outcomes)} ~ x + {' + '.join(controls)}"
    for absorb in ([], ["firm", "period"]):
        compare_timings(
            f"200 outcomes, 20,000 rows, HC1, {len(absorb)} effects",
            {
                PARTIALOUT: lambda absorb=absorb: float(
                    po.fit_slopes(frame, outcomes, "x", controls, absorb=absorb, vcov="HC1")
                    .table["se"]
                    .sum()
                ),
                "fereg": Peer(
                    "fereg_peer:sum_multiple_estimation_se",
                    formula + " | firm + period" * bool(absorb),
                    frame,
                    vcov="hetero",
                ),
            },
        )
