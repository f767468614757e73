"""Selection of the cheapest method to solve S u = b and to compute the rank of S.

1. If the groups are well connected, the Schur complement S is almost diagonal, and conjugate
   gradients converge in about a dozen sweeps. If one small term delays them, as destinations do
   for aircraft, its block of S is inverted exactly.
2. Otherwise S is assembled. If assembly is expensive, iteration is first tried for the same cost.
3. A small S is factored. A large S is solved iteratively with a multigrid preconditioner, and
   factored only if the iteration costs more than the factorization would.

The method depends only on the data.
"""

from functools import cached_property

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import BoolArray, FloatArray
from partialout.linalg.fixed_effects.assembly import AssembledSchur
from partialout.linalg.fixed_effects.conjugate_gradients import (
    FAST_CONVERGENCE_ITERATIONS,
    LinearOperator,
    make_jacobi_preconditioner,
    solve_conjugate_gradients,
)
from partialout.linalg.fixed_effects.frontal_cholesky import (
    CHOLESKY_BLOCK_SIZE,
    FrontalCholeskyFactor,
    FrontalSystem,
)
from partialout.linalg.fixed_effects.graph import find_connected_components
from partialout.linalg.fixed_effects.schur_complement import (
    SchurComplement,
    compute_safe_reciprocal,
)
lazy from partialout.linalg.fixed_effects.preconditioner import BlockPreconditioner
lazy from partialout.linalg.fixed_effects.rank_probing import probe_rank

SOLVER_TOLERANCE = 1e-12
"""The permitted error in the fitted effects, relative to the norm of the fitted column."""

_MAX_ITERATIONS = 100_000
_MAX_MATRIX_ENTRIES = 100_000_000  # For the assembled S, and for its Cholesky factor.
_INITIAL_MULTIGRID_ITERATIONS = 100  # Run before the cost of factoring is estimated.
_MAX_DIRECT_SOLVE_COLUMNS = 600  # Up to this size, factoring is faster than multigrid.
# Up to this many entries of D2, factoring a single block is faster than iterating.
_MAX_DIRECT_SOLVE_ENTRIES = 20_000
_SAMPLED_CELL_COUNT = 20_000
_MIN_WELL_CONNECTED_DEGREE = 50
# With unit weights, a nonzero pivot is far above this value and rounding error is far below it.
_RANK_PIVOT_TOLERANCE = 1e-9
_MIN_RELATIVE_PIVOT = 1e-13
_RELATIVE_RIDGE = 1e-14  # Relative to a column's weight.
_MAX_RIDGE_BIAS = 1e-10  # The relative change in a sum of squares that the ridge may cause.


class SchurSolver:
    """A solver for linear systems in the Schur complement S, which also computes the rank of S.

    It caches its preconditioners and factorizations. An iterative method that has failed is skipped
    in later solves.
    """

    def __init__(self, schur: SchurComplement, intercept_terms: list[int]) -> None:
        """Store `schur`, and choose the iterative methods to try from its size and connectivity.

        `intercept_terms` has the indices of the terms of `schur` that are not group-specific
        slopes.
        """
        self.schur = schur
        self.assembled_schur = AssembledSchur(schur)
        self._intercept_terms = intercept_terms
        self._is_small_system = schur.column_count <= _MAX_DIRECT_SOLVE_COLUMNS
        is_single_block = (
            self._is_small_system
            and schur.column_count <= CHOLESKY_BLOCK_SIZE
            and schur.cell_columns.size <= _MAX_DIRECT_SOLVE_ENTRIES
        )
        # The iterative methods that have not failed yet, in the order in which they are tried.
        is_well_connected = not is_single_block and _is_well_connected(schur)
        self._remaining_methods = ["jacobi", "block_jacobi"] * is_well_connected
        self._remaining_methods += ["diagonal"] * (not is_single_block)
        self._remaining_methods += ["multigrid"] * (not self._is_small_system)

    def solve_system(
        self, rhs: FloatArray, column_norms: FloatArray, tolerance: float = SOLVER_TOLERANCE
    ) -> FloatArray:
        """Return a solution u of S u = `rhs`, both of shape (columns, LANE_COUNT).

        The iterative methods bound each lane's error by `tolerance` times its entry of
        `column_norms`. A method that fails is not tried again, and the last resort is the Cholesky
        factor. Raise `PartialOutError` if no method converges.
        """
        for method in list(self._remaining_methods):
            if (u := self._solve_iteratively(method, rhs, column_norms, tolerance)) is not None:
                return u
            self._remaining_methods = self._remaining_methods[1:]
        if self._factorization_cost == _MAX_ITERATIONS:
            raise _make_convergence_error()
        cholesky_factor = self._cholesky_factor
        scales = np.sqrt(compute_safe_reciprocal(self.schur.gram_diagonal))
        if self.schur.cell_weights is None or np.all(
            cholesky_factor.inverse_pivots <= 1e4 * scales
        ):
            return cholesky_factor.solve_system(rhs)
        # Connections of near-zero weight give inaccurate pivots, which a few iterations correct.
        with np.errstate(all="ignore"):
            u = solve_conjugate_gradients(
                self.schur.multiply_vectors,
                cholesky_factor.solve_system,
                rhs,
                1e-8 * column_norms,
                10 * FAST_CONVERGENCE_ITERATIONS,
            )
        if u is None:
            raise _make_convergence_error()
        return u

    def _solve_iteratively(
        self, method: str, rhs: FloatArray, column_norms: FloatArray, tolerance: float
    ) -> FloatArray | None:
        """Solve S u = `rhs` by conjugate gradients, with the preconditioner that `method` names.

        Return None if the iteration does not converge, or if the next method is cheaper.
        """
        tolerances = tolerance * column_norms
        if method == "jacobi":
            return solve_conjugate_gradients(
                self.schur.multiply_vectors,
                make_jacobi_preconditioner(self.schur.gram_diagonal),
                rhs,
                tolerances,
                None,
            )
        if method == "block_jacobi":
            if not self.assembled_schur.inverse_blocks:
                return None
            return solve_conjugate_gradients(
                self.schur.multiply_vectors, self._apply_block_jacobi, rhs, tolerances, None
            )
        if method == "diagonal":
            max_iterations = min(
                self.assembled_schur.estimated_cost, 40 * FAST_CONVERGENCE_ITERATIONS
            )
            if max_iterations <= FAST_CONVERGENCE_ITERATIONS:
                return None
            # With slow convergence, the same residual implies a larger error.
            tolerances = 0.1 * tolerances
            return solve_conjugate_gradients(
                self.schur.multiply_vectors,
                self._diagonal_preconditioner,
                rhs,
                tolerances,
                max_iterations,
            )
        apply_system = self._get_system_operator(self.assembled_schur)
        apply_preconditioner = self._multigrid_preconditioner
        u = solve_conjugate_gradients(
            apply_system, apply_preconditioner, rhs, tolerances, _INITIAL_MULTIGRID_ITERATIONS
        )
        if (
            u is not None
            or (max_iterations := self._factorization_cost) <= _INITIAL_MULTIGRID_ITERATIONS
        ):
            return u
        if self.schur.cell_weights is not None or self.schur.cell_values is not None:
            gram_diagonal = self.schur.gram_diagonal
            u = solve_conjugate_gradients(
                _add_ridge(apply_system, gram_diagonal),
                apply_preconditioner,
                rhs,
                tolerances,
                max_iterations,
            )
            if u is None or np.all(
                _RELATIVE_RIDGE * gram_diagonal @ u**2 <= _MAX_RIDGE_BIAS * column_norms**2
            ):
                return u
        return solve_conjugate_gradients(
            apply_system, apply_preconditioner, rhs, tolerances, max_iterations
        )

    def _apply_block_jacobi(self, residual: FloatArray) -> FloatArray:
        """Apply the Jacobi preconditioner, with the inverse block of each term with few groups."""
        u = residual * compute_safe_reciprocal(self.schur.gram_diagonal)[:, None]
        for columns, inverse_block in self.assembled_schur.inverse_blocks:
            u[columns] = inverse_block @ residual[columns]
        return u

    def _get_system_operator(self, assembly: AssembledSchur) -> LinearOperator:
        """Return the function that multiplies vectors by the Schur complement of `assembly`.

        It uses the explicit matrix if that is small enough to assemble, and otherwise a sweep over
        the cells.
        """
        return assembly.multiply_vectors if self._can_assemble else assembly.schur.multiply_vectors

    @cached_property
    def _multigrid_preconditioner(self) -> BlockPreconditioner:
        return BlockPreconditioner.from_assembled_schur(
            self.assembled_schur, self._intercept_terms, can_assemble=self._can_assemble
        )

    @cached_property
    def _diagonal_preconditioner(self) -> LinearOperator:
        return make_jacobi_preconditioner(self.assembled_schur.compute_diagonal())

    @property
    def _can_assemble(self) -> bool:
        return (
            min(self.assembled_schur.multiplication_count, self.assembled_schur.border_start**2)
            <= _MAX_MATRIX_ENTRIES
        )

    @cached_property
    def _factorization_cost(self) -> int:
        """The cost of factoring S, in multigrid iterations.

        It is 0 for a small system, and `_MAX_ITERATIONS` if S is too large to factor.
        """
        if self._is_small_system:
            return 0
        if (
            not self._can_assemble
            or (front_sizes := self._frontal_system.front_sizes).sum() > _MAX_MATRIX_ENTRIES
        ):
            return _MAX_ITERATIONS
        iteration_cost = 10 * len(self._frontal_system.values) + 100 * self.schur.column_count
        return min(
            int(np.square(front_sizes + 2 * CHOLESKY_BLOCK_SIZE).sum() / 2 / iteration_cost),
            _MAX_ITERATIONS - 1,
        )

    @cached_property
    def _frontal_system(self) -> FrontalSystem:
        return FrontalSystem.from_assembled_schur(self.assembled_schur)

    @cached_property
    def _cholesky_factor(self) -> FrontalCholeskyFactor:
        """The Cholesky factor of the Schur complement, without its redundant columns.

        Those columns are identified without the weights, since a very low weight would make a
        column appear redundant.
        """
        if self.schur.cell_weights is None:
            return self._unweighted_cholesky_factor
        is_redundant = (
            self._redundant_column_mask
            if self._is_rank_from_components
            else self._unweighted_cholesky_factor.inverse_pivots == 0
        )
        min_pivots = np.where(is_redundant, np.inf, _MIN_RELATIVE_PIVOT * self.schur.gram_diagonal)
        # Tiny pivots can overflow, which `solve_system` detects.
        with np.errstate(all="ignore"):
            return self._frontal_system.compute_cholesky(min_pivots, drop_small_pivots=False)

    @cached_property
    def _unweighted_assembled_schur(self) -> AssembledSchur:
        return (
            self.assembled_schur
            if self.schur.cell_weights is None
            else AssembledSchur(self.schur.with_unit_weights())
        )

    @cached_property
    def _unweighted_cholesky_factor(self) -> FrontalCholeskyFactor:
        frontal_system = (
            self._frontal_system
            if self.schur.cell_weights is None
            else FrontalSystem.from_assembled_schur(self._unweighted_assembled_schur)
        )
        min_pivots = np.where(
            self._redundant_column_mask,
            np.inf,
            _RANK_PIVOT_TOLERANCE * self._unweighted_assembled_schur.schur.gram_diagonal,
        )
        return frontal_system.compute_cholesky(min_pivots, drop_small_pivots=True)

    @cached_property
    def rank(self) -> tuple[int, bool]:
        """The rank of S and True if it is exact; otherwise an upper bound on the rank and False."""
        if self._is_rank_from_components:
            return int(np.count_nonzero(~self._redundant_column_mask)), True
        if not self._is_small_system:
            rank, is_exact = self._probe_rank()
            if is_exact or self._factorization_cost == _MAX_ITERATIONS:
                return rank, is_exact
        return int(np.count_nonzero(self._unweighted_cholesky_factor.inverse_pivots)), True

    @cached_property
    def _is_rank_from_components(self) -> bool:
        """Whether connected components are guaranteed to account for every redundant column.

        This is false if there are group-specific slopes, and otherwise true for two effects. A
        further effect adds no redundancy if its groups are all connected by cells that differ in no
        other term, as years are by a worker who stays in one firm.
        """
        schur = self.schur
        if len(self._intercept_terms) < len(schur.term_offsets):
            return False
        smaller_terms = self._intercept_terms[1:]  # Omits the term with the most columns.
        labels = find_connected_components(schur, smaller_terms, require_other_terms_equal=True)
        return bool(np.count_nonzero(labels == np.arange(schur.column_count)) == len(smaller_terms))

    @cached_property
    def _redundant_column_mask(self) -> BoolArray:
        """The mask of the columns that are known to be redundant, shape (columns,).

        It marks the empty columns, and the column with the largest weight in each connected
        component.
        """
        gram_diagonal = self.schur.gram_diagonal
        labels = find_connected_components(self.schur, self._intercept_terms)
        order = np.lexsort((-gram_diagonal, labels))
        heaviest_columns = order[np.diff(labels[order], prepend=-1) > 0]
        is_redundant = np.asarray(gram_diagonal == 0)
        is_redundant[heaviest_columns] = True
        return is_redundant

    def _probe_rank(self) -> tuple[int, bool]:
        """Return the rank and whether it is exact, by calling `probe_rank` with unit weights.

        The probes use a Jacobi preconditioner if a method before "multigrid" has not been ruled
        out, and otherwise multigrid.
        """
        assembly, terms = self._unweighted_assembled_schur, self._intercept_terms
        schur = assembly.schur
        # Multigrid was not needed.
        if self._remaining_methods[:1] in (["jacobi"], ["block_jacobi"], ["diagonal"]):
            return probe_rank(
                schur,
                terms,
                schur.multiply_vectors,
                make_jacobi_preconditioner(schur.gram_diagonal),
            )
        apply_preconditioner = self._multigrid_preconditioner
        if assembly is not self.assembled_schur:
            apply_preconditioner = BlockPreconditioner.from_assembled_schur(
                assembly, terms, can_assemble=self._can_assemble
            )
        return probe_rank(schur, terms, self._get_system_operator(assembly), apply_preconditioner)


def _add_ridge(apply_system: LinearOperator, gram_diagonal: FloatArray) -> LinearOperator:
    """Return `apply_system` plus a diagonal ridge that slightly exceeds its rounding error.

    With very unequal weights or nearly collinear slopes, S consists only of rounding error in some
    directions, and the iteration breaks down there. The caller must check that the solution is
    small enough for the ridge's bias to be negligible.
    """
    ridge = _RELATIVE_RIDGE * gram_diagonal[:, None]
    return lambda u: apply_system(u) + ridge * u


def _is_well_connected(schur: SchurComplement) -> bool:
    """Estimate from a sample of cells whether the first term's groups are well connected.

    Most pairs of successive cells must be in different groups of that term. Above
    `_MAX_DIRECT_SOLVE_COLUMNS` columns, the estimated number of distinct edges per group must also
    exceed `_MIN_WELL_CONNECTED_DEGREE`.
    """
    columns = schur.cell_columns[:, 0]
    stride = 1 + len(columns) // _SAMPLED_CELL_COUNT
    target_columns, source_columns = columns[1::stride], columns[:-1:stride]
    is_mostly_moves = 2 * np.count_nonzero(
        is_move := target_columns != source_columns
    ) * stride > len(columns)
    if not is_mostly_moves or schur.column_count <= _MAX_DIRECT_SOLVE_COLUMNS:
        return bool(is_mostly_moves)
    # Estimate the number of distinct edges from how often the sample repeats one.
    edge_keys = np.sort(
        (target_columns.astype(np.int64) * schur.column_count + source_columns)[is_move]
    )
    repeat_count = int(np.count_nonzero(edge_keys[1:] == edge_keys[:-1]))
    edge_count = (len(edge_keys) - repeat_count) * len(edge_keys) / (repeat_count + 1)
    return bool(edge_count > _MIN_WELL_CONNECTED_DEGREE * schur.get_term_slice(0).stop)


def _make_convergence_error() -> PartialOutError:
    return PartialOutError(
        "The solver for the absorbed effects did not converge: their groups are too numerous and "
        "too weakly connected. Absorb fewer or coarser effects, or restrict the data to its "
        "well-connected part.",
        code="fixed_effects_not_converged",
    )
