"""Time by() against fereg's split, and simulate the size of its equality test.

`python benchmarks/subgroups.py [DRAWS]` runs the simulation.
"""

import sys
from functools import partial
from math import isnan
from pathlib import Path

import numpy as np
import pandas as pd
from timing import PARTIALOUT, Peer, ProcessRun, compare_timings, get_peer_python
from workloads import make_dense_data, make_panel_data

import partialout as po


def benchmark_by(directory):
    """Time `by()` on an existing fit with 20 groups, against fereg's `split` estimation.

    `by()` also computes the raw slopes and a test of equal slopes, which fereg does not.
    """
    dense_frame = pd.DataFrame(make_dense_data(1_000_000, 5, 1))
    panel_frame = pd.DataFrame(make_panel_data(1_000_000, "local", 1))
    dense_frame["group"] = np.random.default_rng(1).integers(0, 20, len(dense_frame))
    panel_frame["group"] = panel_frame.worker % 20
    dense_formula = "y ~ x + z0 + z1 + z2 + z3 + z4"
    jobs = {
        "5 controls, HC1": (dense_formula, dense_frame, {"vcov": "HC1"}, "HC1"),
        "5 controls, default errors": (dense_formula, dense_frame, {}, "iid"),
        "firm and year effects, clusters across groups": (
            "y ~ x + z | firm + year", panel_frame, {"cluster": "firm"}, {"CRV1": "firm"},
        ),
        "worker and year effects, clusters within groups": (
            "y ~ x + z | worker + year", panel_frame, {"cluster": "worker"}, {"CRV1": "worker"},
        ),
    }  # fmt: skip
    for job_name, (formula, frame, options, vcov) in list(jobs.items()):
        if "cluster" in options:
            jobs[f"{job_name}, CR1"] = formula, frame, options | {"vcov": "CR1"}, vcov
    for job_name, (formula, frame, options, vcov) in jobs.items():
        fit = po.fit(formula, frame, **options)

        def sum_group_se(fit=fit):
            return float(fit.by("group").table.se.sum())

        split_peer = Peer(
            "fereg_peer:sum_multiple_estimation_se", formula, frame, vcov=vcov, split="group"
        )
        compare_timings(
            f"by(), 1M rows in 20 groups: {job_name}",
            {PARTIALOUT: sum_group_se, "fereg": split_peer},
        )


_SCRIPT_BY_LIBRARY = {
    PARTIALOUT: "import partialout as po; po.fit({0!r}, frame, cluster={1!r}).by('group').table",
    "fereg": "import fereg; fereg.feols({0!r}, frame, vcov={{'CRV1': {1!r}}}).se(); "
    "fereg.feols({0!r}, frame, vcov={{'CRV1': {1!r}}}, split='group')",
}


def benchmark_by_fresh(directory):
    """Time a new process that reads a panel, and fits it both pooled and in 20 groups."""
    frame = pd.DataFrame(make_panel_data(1_000_000, "local", 1))
    frame.assign(group=frame.worker % 20).to_parquet(path := directory / "panel.parquet")
    for cluster in ("firm", "worker"):
        formula = f"y ~ x + z | {cluster} + year"
        compare_timings(
            f"A script with by(), 1M rows in 20 groups: {cluster} and year effects",
            {
                library: partial(
                    ProcessRun,
                    "-c",
                    f"import pandas as pd; frame = pd.read_parquet({str(path)!r}); "
                    + script.format(formula, cluster),
                    python=sys.executable if library == PARTIALOUT else get_peer_python(),
                    PYTHONDONTWRITEBYTECODE="",
                    PYTHONPYCACHEPREFIX=str(directory / "bytecode"),
                )
                for library, script in _SCRIPT_BY_LIBRARY.items()
            },
        )


def simulate_rejections(draw_sample, group_count, is_cluster_level, draw_count):
    """Simulate the size of the equal-slopes test of `by()`, over `draw_count` random samples.

    Return the share of samples in which the test is defined, and its rejection rate at the 5% level
    among those. If `is_cluster_level`, whole clusters are assigned to the `group_count` groups, and
    the result is None for a design without clusters. Otherwise rows are assigned at random.
    """
    rng, p_values = np.random.default_rng(group_count), []
    for _ in range(draw_count):
        data, formula, options = draw_sample(rng)
        unit_ids = data.get("unit", data.get("site"))
        if is_cluster_level and unit_ids is None:
            return None
        group_ids = (
            unit_ids % group_count
            if is_cluster_level
            else rng.permutation(len(data["y"])) % group_count
        )
        try:
            p_values.append(po.fit(formula, {**data, "group": group_ids}, **options).by("group").p)
        except po.PartialOutError:
            p_values.append(float("nan"))
    defined_p_values = [p for p in p_values if not isnan(p)]
    return len(defined_p_values) / draw_count, sum(p < 0.05 for p in defined_p_values) / max(
        len(defined_p_values), 1
    )


def print_test_sizes(draw_count):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from calibration import CONVENTIONAL_DESIGNS, ROBUST_DESIGNS

    print("| Design | 2 groups | 5 groups | 3 groups of whole units |\n| --- | --- | --- | --- |")
    for name, draw_sample in {**CONVENTIONAL_DESIGNS, **ROBUST_DESIGNS}.items():
        table_cells = []
        for group_count, is_cluster_level in ((2, False), (5, False), (3, True)):
            tested_share, rejection_rate = simulate_rejections(
                draw_sample, group_count, is_cluster_level, draw_count
            ) or (None, None)
            text = (
                ""
                if tested_share is None
                else f"{rejection_rate:.1%}"
                if tested_share
                else "no test"
            )
            table_cells.append(
                f"{text} (tested in {tested_share:.0%})"
                if tested_share and tested_share < 0.9
                else text
            )
        print(f"| {name} | {' | '.join(table_cells)} |", flush=True)


if __name__ == "__main__":
    print_test_sizes(int(sys.argv[1]) if sys.argv[1:] else 1000)
