"""Tests of the kernels in their compiled and uncompiled forms, and of the decision to compile."""

import os
import subprocess
import sys

import numpy as np
import pytest
from references import build_dummies, make_panel
from scipy.sparse import coo_array

import partialout as po
from partialout.execution import jit
from partialout.execution.blocks import Block, FixedEffectCells
from partialout.linalg.fixed_effects import sorting, sparse
from partialout.linalg.fixed_effects.solver import FixedEffectSolver
from partialout.sources.level_encoding import encode_integers


def run_python(code, *arguments, **environment):
    environment = {**os.environ, "PARTIALOUT_COMPILE": "", **environment}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def make_random_matrix(shape, entry_count, seed) -> tuple[sparse.CSRMatrix, np.ndarray]:
    """Return a sparse matrix with duplicate entries and empty rows, and its dense equivalent."""
    rng = np.random.default_rng(seed)
    rows, columns = (
        rng.integers(axis_length, size=entry_count, dtype=np.uint32) for axis_length in shape
    )
    values = rng.normal(size=entry_count)
    dense_matrix = coo_array((values, (rows, columns)), shape).toarray()
    return sparse.CSRMatrix.from_triplets(rows, columns, values, shape), dense_matrix


@pytest.mark.parametrize("entry_count", [0, 60, 3000])
def test_sparse_products_match_dense_products(entry_count, both_forms, monkeypatch):
    monkeypatch.setattr(sparse, "_PRODUCTS_PER_BATCH", 5000)
    (sparse_left, dense_left) = make_random_matrix((50, 40), entry_count, 0)
    (sparse_right, dense_right) = make_random_matrix((40, 70), entry_count, 1)
    product, actual_product = (sparse_left @ sparse_right).to_transpose(), np.zeros((70, 50))
    actual_product[product.row_indices, product.column_indices] = product.values
    np.testing.assert_allclose(actual_product, (dense_left @ dense_right).T, atol=1e-12)
    table = np.ascontiguousarray(dense_right[:, :4])
    np.testing.assert_allclose(
        sparse_left.accumulate_product(table, np.ones((50, 4))), dense_left @ table + 1, atol=1e-12
    )


def test_keys_too_large_to_pack_are_still_sorted_stably():
    keys, order = sorting.sort_keys_with_order(np.array([2**62, 5, 2**62, 0]))
    assert (keys.tolist(), order.tolist()) == ([0, 5, 2**62, 2**62], [3, 1, 0, 2])


@pytest.mark.parametrize("item_count", [0, 1, 250_000])
def test_sort_by_group_is_stable_and_adds_offsets(item_count, both_forms):
    groups, first_codes, second_codes = np.random.default_rng(0).integers(
        50, size=(3, item_count), dtype=np.uint32
    )
    group_offsets, sorted_codes, order = sorting.sort_by_group(
        groups, 52, [first_codes, second_codes], (0, 50), return_order=True
    )
    expected_order = groups.argsort(kind="stable")
    assert (sorted_codes.dtype, order.dtype) == (np.uint32, np.uint32)
    assert np.array_equal(order, expected_order)
    assert np.array_equal(
        sorted_codes, np.column_stack([first_codes, second_codes + 50])[expected_order]
    )
    assert np.array_equal(group_offsets, groups[expected_order].searchsorted(np.arange(53)))


def test_weighted_group_slopes_match_the_dense_hat_matrix(both_forms):
    frame = make_panel(3, n=600, group_counts=(90, 45))
    a_codes, b_codes = (frame[name].to_numpy(np.uint32) for name in "ab")
    weights = frame.w.to_numpy()
    slope_variable = frame.s.to_numpy()
    values = frame[["x", "y", "z"]].to_numpy().T
    terms = {0: (a_codes, None), 1: (b_codes, None), 2: (b_codes, slope_variable)}
    a_row_counts, b_row_counts = (
        np.bincount(groups).astype(float) for groups in (a_codes, b_codes)
    )
    effect_solver = FixedEffectSolver.from_cells(
        [
            FixedEffectCells(range(1), a_codes, [], weights, a_row_counts),
            FixedEffectCells(range(1, 3), b_codes, [slope_variable], weights, b_row_counts),
        ]
    )
    block = Block(values.copy(), weights, terms, (), {}, 0, None)
    effect_table = effect_solver.solve_effects(
        effect_solver.layout.compute_group_sums(block, values).table, np.sqrt(values**2 @ weights)
    )
    effect_solver.layout.subtract_effects(block, effect_table, block.values)

    slope_columns = build_dummies(frame.b) * (slope_variable - slope_variable.mean())[:, None]
    design = np.hstack([build_dummies(frame.a, frame.b), slope_columns]) * np.sqrt(weights)[:, None]
    hat_matrix, scaled_values = design @ np.linalg.pinv(design, 1e-10), values * np.sqrt(weights)
    np.testing.assert_allclose(
        block.values * np.sqrt(weights), scaled_values - scaled_values @ hat_matrix, atol=1e-9
    )
    np.testing.assert_allclose(
        weights * effect_solver.leverage(block), hat_matrix.diagonal(), atol=1e-9
    )


def test_sparse_integer_ids_are_encoded_in_sorted_order(both_forms):
    ids = np.random.default_rng(0).integers(-5000, 5000, 20_000) * 10**14
    codes, levels = encode_integers(ids)
    distinct_ids, expected_codes, expected_row_counts = np.unique(
        ids, return_inverse=True, return_counts=True
    )
    assert np.array_equal(codes, expected_codes)
    assert np.array_equal(levels.row_counts, expected_row_counts)
    assert levels.is_ordered
    assert levels.get_values(np.arange(3)) == distinct_ids[:3].tolist()


def test_compiled_and_uncompiled_fits_agree(monkeypatch):
    frame = make_panel(1, n=6000, group_counts=(1500, 700))
    frame["a"] = frame.a * 7919 % 1500 * 10**9

    def compute_results(compile_mode):
        monkeypatch.setenv("PARTIALOUT_COMPILE", compile_mode)
        fit = po.fit("y ~ x + z | a + b", frame, cluster="b", vcov="CR1")
        return (fit.slope, fit.se, fit.df), fit.notes

    (uncompiled_estimates, uncompiled_notes) = compute_results("never")
    (compiled_estimates, compiled_notes) = compute_results("always")
    assert compiled_estimates == pytest.approx(uncompiled_estimates, rel=1e-12)
    assert compiled_notes == uncompiled_notes


def test_only_large_or_repeated_work_is_compiled(monkeypatch):
    monkeypatch.delenv("PARTIALOUT_COMPILE")
    monkeypatch.setattr(jit, "_compile_kernel", lambda function: function)
    kernel = jit.JitKernel(len)
    for stay_below_limit, exceed_limit in (
        (lambda: jit.record_fitted_rows(1_000_000), lambda: jit.record_fitted_rows(10)),
        (lambda: jit.record_expected_steps(10**8), lambda: jit.record_expected_steps(10**9)),
        (lambda: kernel.select_compiled(10**9), lambda: kernel.select_compiled(10**9)),
    ):
        monkeypatch.setattr(jit, "_fitted_row_count", 0)
        monkeypatch.setattr(jit, "_steps_until_compile", jit._MAX_UNCOMPILED_STEPS)
        stay_below_limit()
        assert kernel.select_compiled(1) is None
        exceed_limit()
        assert kernel.select_compiled(1) is len


def test_a_first_fit_of_a_million_rows_imports_neither_numba_nor_scipy_sparse():
    process = run_python(
        "import sys, numpy as np, partialout as po\n"
        "rng, rows = np.random.default_rng(0), np.arange(1_000_000)\n"
        "y, x = rng.normal(size=(2, len(rows)))\n"
        "data = {'y': y, 'x': x, 'a': rows // 10, 'b': rows % 4347, 'c': rows % 10}\n"
        "po.fit('y ~ x | a + b + c', data, cluster='b')\n"
        "assert not {'numba', 'scipy.sparse'} & set(sys.modules)"
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_kernel_runs_when_the_numba_cache_disk_is_full(tmp_path):
    process = run_python(
        "import resource, numpy as np\n"
        "from partialout.execution.reducers import count_by_group\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
        "print(count_by_group(np.array([0, 1, 1], np.uint32), 2))",
        PARTIALOUT_COMPILE="always",
        NUMBA_CACHE_DIR=str(tmp_path),
        PYTHONDONTWRITEBYTECODE="1",
    )
    assert (process.stdout, process.stderr) == ("[1. 2.]\n", "")
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_work_after_a_fork():
    process = run_python(
        "import os, signal\n"
        "from partialout.execution import threads\n"
        "threads.map_parallel(abs, [1, 2, 3])\n"
        "threads._blas_lock.acquire()\n"  # Simulates a thread that holds it at the fork.
        "if os.fork():\n"
        "    os._exit(os.wait()[1] != 0)\n"
        "signal.alarm(20)\n"
        "assert threads.map_parallel(abs, [-1, -2, -3]) == [1, 2, 3]",
        PARTIALOUT_THREADS="3",
    )
    assert process.returncode == 0, process.stderr
