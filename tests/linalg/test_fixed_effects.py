"""Tests that every solver method for absorbed fixed effects matches a fit with explicit dummies."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from error_assertions import raises_error
from references import build_dummies, drop_singletons, fit_explicit_design, make_panel

import partialout as po
from partialout.execution.blocks import FixedEffectCells
from partialout.execution.serialization import serialize_object
from partialout.linalg.fixed_effects import (
    assembly,
    frontal_cholesky,
    multigrid,
    rank_probing,
    schur_solver,
    solver,
)


@pytest.fixture(params=["default", "jacobi", "multigrid", "unassembled", "frontal"])
def solver_method(request, monkeypatch):
    """Parametrize a test over the solver methods that large problems use.

    Each method is forced on a small problem by patching the solver's size limits. The parameter
    "default" patches nothing.
    """
    if request.param == "default":
        return
    monkeypatch.setattr(schur_solver, "_MAX_DIRECT_SOLVE_ENTRIES", 0)
    monkeypatch.setattr(schur_solver, "_is_well_connected", lambda _: request.param == "jacobi")
    monkeypatch.setattr(assembly, "_MAX_BORDER_WIDTH", 6)
    monkeypatch.setattr(assembly, "_CELLS_PER_BATCH", 150)
    monkeypatch.setattr(assembly, "_BATCH_CELLS_PER_COLUMN", 0)
    monkeypatch.setattr(frontal_cholesky, "CHOLESKY_BLOCK_SIZE", 4)
    monkeypatch.setattr(multigrid, "_MAX_COARSEST_NODES", 4)
    monkeypatch.setattr(
        schur_solver, "_MAX_DIRECT_SOLVE_COLUMNS", 10**6 if request.param == "frontal" else 0
    )
    if request.param == "multigrid":
        monkeypatch.setattr(
            schur_solver.SchurSolver, "_factorization_cost", schur_solver._MAX_ITERATIONS
        )
    if request.param == "unassembled":
        monkeypatch.setattr(schur_solver, "_MAX_MATRIX_ENTRIES", -1)


@pytest.mark.parametrize("seed", range(24))
def test_absorbed_effects_match_explicit_dummies(seed, solver_method):
    effect_names = list("abc")[: 1 + seed % 3]
    frame = make_panel(seed, component_count=1 + seed % 4)
    weights = "w" if seed % 2 else None
    vcov = ["iid", "HC1", "HC2", "HC3", "CR1"][seed % 5]
    cluster = ["k", "m"][: 1 + seed % 2] if vcov == "CR1" else []
    fit = po.fit(
        "y ~ x + z", frame, absorb=effect_names, weights=weights, vcov=vcov, cluster=cluster
    )
    retained_rows = drop_singletons(frame, effect_names)
    controls = [
        retained_rows.z,
        build_dummies(*(retained_rows[effect_name] for effect_name in effect_names)),
    ]
    slope, se, rank = fit_explicit_design(
        retained_rows.y,
        retained_rows.x,
        controls,
        retained_rows.get(weights),
        vcov,
        [retained_rows[cluster_name] for cluster_name in cluster],
    )
    assert (fit.slope, fit.se) == pytest.approx((slope, se), rel=1e-9)
    assert fit.n == len(retained_rows) == len(frame) - fit.dropped.get("singleton", 0)
    assert cluster or fit.df == len(retained_rows) - rank


@pytest.mark.parametrize("vcov", ["iid", "HC3"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_group_slopes_and_interacted_effects_match_dummies(vcov, weights, solver_method):
    frame = make_panel(3, n=500)
    frame.loc[frame.b == 2, "s"] = 2000.1  # The slope variable is constant in this group.
    frame["ac"] = frame.k * 10 + frame.c
    fit = po.fit("y ~ x + z | b[s] + k^c + a", frame, weights=weights, vcov=vcov)
    retained_rows = drop_singletons(frame, ["b", "ac", "a"])
    slope_columns = build_dummies(retained_rows.b) * (retained_rows.s.to_numpy()[:, None] - 2000)
    controls = [
        retained_rows.z,
        build_dummies(retained_rows.b, retained_rows.ac, retained_rows.a),
        slope_columns,
    ]
    slope, se, rank = fit_explicit_design(
        retained_rows.y, retained_rows.x, controls, retained_rows.get(weights), vcov
    )
    assert (fit.slope, fit.se, fit.df) == pytest.approx(
        (slope, se, len(retained_rows) - rank), rel=1e-9
    )
    colon_fit = po.fit("y ~ x + z | b[s] + k:c + a", frame, weights=weights)
    assert colon_fit.slope == pytest.approx(slope, rel=1e-9)


@pytest.mark.parametrize(
    # A cubic's rounding error prevents convergence, so it needs the Cholesky factor.
    ("degree", "solver_method"),
    [(2, "multigrid"), (2, "unassembled"), (2, "frontal"), (3, "default"), (3, "jacobi")],
    indirect=["solver_method"],
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_polynomial_trends_in_calendar_year_match_dummies(degree, weights, solver_method):
    # Many groups have too few years to fit the polynomial.
    frame = make_panel(degree, n=400, group_counts=(20, 60, 7))
    retained_rows = drop_singletons(frame, list("abc"))
    trends = [
        build_dummies(retained_rows.b) * (retained_rows.c.to_numpy()[:, None] - 3) ** (j + 1)
        for j in range(degree)
    ]
    controls = [build_dummies(retained_rows.a, retained_rows.b, retained_rows.c), *trends]
    slope, se, rank = fit_explicit_design(
        retained_rows.y, retained_rows.x, controls, retained_rows.get(weights), "HC2"
    )
    powers = ", ".join(f"I((c + 2000)**{j + 1})" for j in range(degree))
    fit = po.fit(f"y ~ x | a + b[{powers}] + c", frame, weights=weights, vcov="HC2")
    assert (fit.slope, fit.se, fit.df) == pytest.approx(
        (slope, se, len(retained_rows) - rank), rel=1e-7
    )


def test_rank_accounts_for_linearly_dependent_effects(solver_method):
    frame = make_panel(5, n=900, group_counts=(12, 10))
    frame["c"] = frame.a - frame.b
    retained_rows = drop_singletons(frame, list("abc"))
    rank = fit_explicit_design(
        retained_rows.y,
        retained_rows.x,
        [build_dummies(retained_rows.a, retained_rows.b, retained_rows.c)],
    )[2]
    assert po.fit("y ~ x | a + b + c", frame, vcov="iid").df == len(retained_rows) - rank


@pytest.mark.parametrize(
    "effects_formula", ["a + b + b^c", "a + b + industry^c + c", "a + b + industry"]
)
def test_rank_of_nested_effects_needs_few_probe_vectors(
    effects_formula, solver_method, monkeypatch
):
    monkeypatch.setattr(rank_probing, "_MAX_PROBE_VECTORS", 4)
    frame = make_panel(1, n=1500, group_counts=(150, 24, 4))
    frame["industry"] = frame.b // 2
    effect_names = effects_formula.split(" + ")
    for name in effect_names:
        frame[name] = frame.groupby(name.split("^")).ngroup()
    retained_rows = drop_singletons(frame, effect_names)
    slope, _, rank = fit_explicit_design(
        retained_rows.y,
        retained_rows.x,
        [build_dummies(*(retained_rows[name] for name in effect_names))],
    )
    fit = po.fit(f"y ~ x | {effects_formula}", frame, vcov="iid")
    assert (fit.slope, fit.df) == pytest.approx((slope, len(retained_rows) - rank), rel=1e-9)


def test_rank_over_the_limit_is_an_upper_bound_with_a_note(monkeypatch):
    frame = make_panel(5, n=900, group_counts=(12, 10))
    frame["c"] = frame.a - frame.b
    exact_fit = po.fit("y ~ x | a + b + c", frame, vcov="iid")
    for name in ("_MAX_DIRECT_SOLVE_COLUMNS", "_MAX_MATRIX_ENTRIES"):
        monkeypatch.setattr(schur_solver, name, -1)
    monkeypatch.setattr(rank_probing, "_MAX_PROBE_VECTORS", 0)
    bounded_fit = po.fit("y ~ x | a + b + c", frame, vcov="iid")
    assert bounded_fit.df == exact_fit.df - 1
    assert any("conservative" in note for note in bounded_fit.notes)


def make_chain_panel(firm_count, link_weight):
    """Return a worker-firm panel whose firms form a chain, with `firm_count` workers.

    Worker i has two rows at firm i and two at firm i + 1. For every seventh worker, the last two
    rows have the weight `link_weight`; all other rows have weight 1.
    """
    rng = np.random.default_rng(1)
    worker = np.repeat(np.arange(firm_count), 4)
    has_moved = np.tile([0, 0, 1, 1], firm_count)
    firm = worker + has_moved
    x = rng.normal(size=len(firm)) + 0.01 * firm**2
    y = x + 30 * np.sin(firm / 40) + rng.normal(size=len(firm))
    weights = np.where(has_moved & (worker % 7 == 0), link_weight, 1.0)
    return pd.DataFrame({"y": y, "x": x, "worker": worker, "firm": firm, "w": weights})


@pytest.mark.parametrize("link_weight", [1, 1e-6, 1e-10, 1e-13, 1e-18])
def test_weakly_connected_chain_matches_pair_demeaning(link_weight, solver_method):
    frame = make_chain_panel(300, link_weight)
    # The graph is a tree, so each worker-firm pair has an unconstrained mean.
    rows_by_pair = frame.groupby(["worker", "firm"])
    x, y = (
        frame[column_name] - rows_by_pair[column_name].transform("mean") for column_name in "xy"
    )
    fit = po.fit("y ~ x | worker + firm", frame, weights="w", vcov="iid")
    assert fit.slope == pytest.approx((frame.w * x) @ y / ((frame.w * x) @ x), rel=1e-9)
    assert fit.df == 1200 - 600 - 1


def test_low_weight_edges_are_solved_when_effects_explain_nearly_all_of_x(solver_method):
    rng, n = np.random.default_rng(0), 1200
    worker = rng.integers(0, 150, n)
    firm = worker + rng.integers(0, 2, n)
    effect_values = rng.normal(size=151)[firm] + rng.normal(size=150)[worker]
    x, y = effect_values + 1e-5 * rng.normal(size=n), 5 * effect_values + rng.normal(size=n)
    w = np.where(rng.random(n) < 0.5, 1e-13, 1.0)
    frame = pd.DataFrame({"y": y, "x": x, "worker": worker, "firm": firm, "w": w})
    # In a tree, each pair has an unconstrained mean.
    pair_codes = np.unique(worker + firm, return_inverse=True)[1]
    x, y = (
        values - (np.bincount(pair_codes, w * values) / np.bincount(pair_codes, w))[pair_codes]
        for values in (x, y)
    )
    fit = po.fit("y ~ x | worker + firm", frame, weights="w", vcov="HC1")
    assert fit.slope == pytest.approx((w * x) @ y / ((w * x) @ x), rel=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_very_unequal_weights_converge_without_cholesky_factorization(seed, monkeypatch):
    rng, n = np.random.default_rng(seed), 4000
    a_codes = rng.integers(0, 500, n)
    b_codes = (a_codes + rng.integers(0, 3, n)) % 250
    c_codes = a_codes // 7 * 2 + rng.integers(0, 2, n)
    frame = make_panel(0, n=n).assign(
        a=a_codes, b=b_codes, c=c_codes, w=10 ** rng.uniform(-6, 6, 250)[b_codes]
    )
    formula = "y ~ x | a + b + c + k + m"
    cholesky_fit = po.fit(formula, frame, weights="w", vcov="HC1")
    monkeypatch.setattr(schur_solver, "_MAX_DIRECT_SOLVE_COLUMNS", 0)
    monkeypatch.setattr(
        schur_solver.SchurSolver, "_factorization_cost", schur_solver._MAX_ITERATIONS
    )
    fit = po.fit(formula, frame, weights="w", vcov="HC1")
    assert (fit.slope, fit.se) == pytest.approx((cholesky_fit.slope, cholesky_fit.se), rel=1e-7)


def test_conjugate_gradients_return_none_on_nan():
    rhs = np.ones((3, 4))
    assert (
        schur_solver.solve_conjugate_gradients(
            lambda u: u, lambda residual: residual * np.nan, rhs, np.full(4, 1e-8), 9
        )
        is None
    )


def test_non_convergence_raises(monkeypatch):
    monkeypatch.setattr(schur_solver, "_MAX_MATRIX_ENTRIES", 0)
    monkeypatch.setattr(schur_solver, "_MAX_ITERATIONS", 1)
    monkeypatch.setattr(schur_solver, "_INITIAL_MULTIGRID_ITERATIONS", 1)
    monkeypatch.setattr(schur_solver, "_MAX_DIRECT_SOLVE_COLUMNS", 0)
    with raises_error("fixed_effects_not_converged"):
        po.fit("y ~ x | worker + firm", make_chain_panel(300, 1))


@pytest.mark.parametrize("thread_count", ["1", "3"])
@pytest.mark.parametrize("mobility_range", [3, 800])
def test_large_panel_residuals_are_exact_for_any_thread_count(
    mobility_range, thread_count, both_forms, monkeypatch
):
    monkeypatch.setenv("PARTIALOUT_THREADS", thread_count)
    rng = np.random.default_rng(mobility_range)
    n, firm_count = 320_000, 800
    worker = rng.integers(0, n // 8, n)
    firm = (worker + rng.integers(0, mobility_range, n)) % firm_count
    x = rng.normal(size=n) + np.sin(firm)
    frame = pd.DataFrame({"y": x + firm + rng.normal(size=n), "x": x, "a": worker, "b": firm})
    fit = po.fit("y ~ x | a + b", frame, cluster="b")
    residuals = fit.residuals().dropna()
    # The residuals are orthogonal to every dummy, and differ from x only by effects.
    for effect in ("a", "b"):
        assert residuals.groupby(frame[effect]).sum().abs().max().max() < 1e-7
    fitted_x_by_cell = (frame.x - residuals.x).groupby([frame.a, frame.b])
    assert (fitted_x_by_cell.max() - fitted_x_by_cell.min()).max() < 1e-9
    assert fit.slope == pytest.approx(
        residuals.x @ residuals.y / (residuals.x @ residuals.x), 1e-10
    )


@pytest.mark.parametrize("vcov", ["iid", "HC3", "CR1"])
@pytest.mark.parametrize("absorb", [[], ["b"]])
def test_absorbing_a_high_cardinality_control_matches_its_dummies(vcov, absorb, monkeypatch):
    frame = make_panel(2, n=700, group_counts=(200, 10)).astype({"a": str})
    options = {
        "absorb": absorb,
        "vcov": vcov,
        "cluster": (absorb or "a") if vcov == "CR1" else None,
    }
    absorbed_fit = po.fit("y ~ x + z + a", frame, **options)
    monkeypatch.setattr("partialout.sample.variables.MAX_DUMMY_LEVELS", 1000)
    dummy_fit = po.fit("y ~ x + z + a", frame, **options)
    assert any("absorbed rather than" in note for note in absorbed_fit.notes)
    for name in ("slope", "se", "n", "df"):
        assert getattr(absorbed_fit, name) == pytest.approx(getattr(dummy_fit, name), rel=1e-9)


@pytest.mark.parametrize(
    "recode_ids",
    [
        lambda ids: ids.astype(str),
        lambda ids: ids.astype("category"),
        lambda ids: ids * 10**15 - 7,
        lambda ids: ids.astype("uint64") + np.uint64(2**63),
        lambda ids: ids.map(lambda id_value: 10**30 + id_value),
        lambda ids: (ids * 6 - 120).astype("int8"),
        lambda ids: ids / 4,
        lambda ids: pd.Timestamp("2020-01-01") + pd.to_timedelta(ids, "D"),
    ],
)
def test_id_dtype_does_not_change_the_fit(recode_ids):
    frame = make_panel(0)
    expected_fit = po.fit("y ~ x | a + b", frame, cluster="a")
    fit = po.fit("y ~ x | a + b", frame.assign(a=recode_ids(frame.a)), cluster="a")
    assert (fit.slope, fit.se) == pytest.approx((expected_fit.slope, expected_fit.se), rel=1e-11)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32"])
def test_sparse_integer_ids_match_dense_ids(dtype, both_forms):
    frame = make_panel(0, n=60_000, group_counts=(9_000, 40))
    sparse_ids = np.random.default_rng(0).permutation(9_000) * 200_003 - (
        10**9 if dtype != "uint64" else 0
    )
    sparse_frame = frame.assign(a=sparse_ids[frame.a].astype(dtype))
    expected_fit, fit = (
        po.fit("y ~ x | a + b", data, cluster=["a", "k"]) for data in (frame, sparse_frame)
    )
    assert (fit.slope, fit.se, fit.n) == pytest.approx(
        (expected_fit.slope, expected_fit.se, expected_fit.n), rel=1e-10
    )
    labels = list(po.fit("y ~ x | a", sparse_frame).influence("a").table.label)
    assert labels == sorted(set(drop_singletons(sparse_frame, ["a"]).a))


def test_float_ids_beyond_integer_precision_raise():
    frame = make_panel(0)
    with raises_error("imprecise_ids", "'a'"):
        po.fit("y ~ x | a", frame.assign(a=frame.a + 2.0**53))


def test_column_collinear_with_effects_is_reported(solver_method):
    frame = make_panel(0)
    frame["q"] = np.sqrt(frame.a) * 1e6 - np.log1p(frame.b)
    with raises_error("collinear_x", "effect a"):
        po.fit("y ~ q + z | a + b", frame)
    fit, reduced_fit = (po.fit(f"y ~ x {extra_term} | a + b", frame) for extra_term in ("+ q", ""))
    assert (fit.slope, fit.df) == pytest.approx((reduced_fit.slope, reduced_fit.df), rel=1e-10)
    assert any("control q was dropped" in note for note in fit.notes)


def test_large_effects_do_not_reduce_precision(solver_method):
    frame = make_panel(0).round(0)
    shifted_frame = frame.assign(x=frame.x + 1e7 * frame.b, y=frame.y - 1e8 * frame.a)
    expected_fit, fit = (
        po.fit("y ~ x + z | a + b", data, vcov="HC1") for data in (frame, shifted_frame)
    )
    assert fit.slope == pytest.approx(expected_fit.slope, rel=1e-12)
    assert fit.se == pytest.approx(expected_fit.se, rel=1e-7)


def test_leverage_over_the_group_limit_raises(monkeypatch):
    monkeypatch.setattr(solver, "MAX_LEVERAGE_GROUPS", 3)
    with raises_error("leverage_limit", "HC1"):
        po.fit("y ~ x | a + b", make_panel(0), vcov="HC2")


def test_small_fit_does_not_import_numba():
    code = (
        "import sys, partialout as po\n"
        "assert not {'numpy', 'polars'} & set(sys.modules)\n"
        "formula = 'lifeExp ~ log(gdpPercap) | country + year'\n"
        "po.fit(formula, 'example:gapminder', cluster='country')\n"
        "assert not {'numba', 'matplotlib', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("effect_names", ["ab", "abc"])
def test_multigrid_converges_in_few_iterations_at_low_mobility(effect_names, monkeypatch):
    rng, n = np.random.default_rng(0), 60_000
    is_move = (rng.random(n) < 0.06) | (np.arange(n) % 6 == 0)
    frame = make_panel(0, n=n).assign(
        a=np.arange(n) // 6, b=rng.integers(0, 2500, n)[is_move.cumsum()], c=np.arange(n) % 6
    )
    monkeypatch.setattr(schur_solver, "_MAX_DIRECT_SOLVE_COLUMNS", 10**4)
    cholesky_fit = po.fit("y ~ x + z", frame, absorb=list(effect_names), weights="w", vcov="HC1")
    monkeypatch.setattr(schur_solver, "_MAX_DIRECT_SOLVE_COLUMNS", 0)
    monkeypatch.setattr(schur_solver.SchurSolver, "_factorization_cost", 50)
    for name in ("_INITIAL_MULTIGRID_ITERATIONS", "_MAX_ITERATIONS"):
        monkeypatch.setattr(schur_solver, name, 50)
    fit = po.fit("y ~ x + z", frame, absorb=list(effect_names), weights="w", vcov="HC1")
    assert (fit.slope, fit.se, fit.df) == pytest.approx(
        (cholesky_fit.slope, cholesky_fit.se, cholesky_fit.df), rel=1e-10
    )
    assert fit.notes == cholesky_fit.notes


def test_solver_copies_are_complete_and_worker_payloads_are_small(solver_method):
    rng = np.random.default_rng(0)
    codes = [rng.integers(0, group_count, 5000).astype(np.uint32) for group_count in (90, 20)]
    group_row_counts = tuple(np.bincount(groups).astype(float) for groups in codes)
    effect_solver = solver.FixedEffectSolver.from_cells(
        [FixedEffectCells(range(i, i + 1), codes[i], [], None, group_row_counts[i]) for i in (0, 1)]
    )
    values = rng.normal(size=5000)
    group_sums = np.concatenate([np.bincount(groups, values) for groups in codes])[:, None]
    effect_table = effect_solver.solve_effects(group_sums, np.ones(1))
    for solver_copy in (copy.deepcopy(effect_solver), pickle.loads(pickle.dumps(effect_solver))):
        assert solver_copy.solve_effects(group_sums, np.ones(1)) == pytest.approx(effect_table)
        assert solver_copy.rank == (109, True)
    payload = serialize_object(lambda: effect_solver.layout, for_workers=True)
    assert len(payload) < 2000
    assert pickle.loads(payload)() == effect_solver.layout


def test_rank_is_not_computed_when_effects_are_nested_in_clusters():
    fit = po.fit("y ~ x + z | a + b + c", make_panel(0), cluster="a", vcov="CR1")
    assert fit.se > 0 and "rank" not in vars(fit._fitted_model.fixed_effects)
