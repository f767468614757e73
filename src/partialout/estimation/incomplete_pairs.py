"""Pairs whose missing rows few others share, solved together instead of in a design for each.

This is `ControlBasis.select_rows` for a stack of row masks. It settles the pairs that are well
conditioned and whose covariance estimator needs no leverages. The others get a `PairDesign`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csc_array

from partialout.covariance import CovarianceEstimator, LinearEstimates, selection
from partialout.covariance.classical import ClassicalEstimator
from partialout.covariance.screening import GroupingScreen
from partialout.covariance.white import HC0, HC1
from partialout.estimation.control_basis import MAX_SUBSET_VIF, ControlBasis
from partialout.estimation.covariance_selection import CovarianceSelector
from partialout.estimation.pair_design import MIN_RESIDUAL_SHARE, PairDesign, build_pair_design
from partialout.estimation.pair_inference import PairModel, compute_variance_ratios
from partialout.estimation.settings import InferenceSettings
from partialout.execution.blocks import BoolArray, CodeArray, FloatArray, IntArray
from partialout.sample.pair_input import PairInput

_MAX_SHARED_PAIRS = 8  # More pairs with the same rows are worth a design of their own.
_MAX_BASIS_PRODUCTS = 20_000_000  # The limit on rows × basis vectors².
_VALUES_PER_STACK = 1 << 16


class SettledPairs(NamedTuple):
    """The statistics of some pairs, each of shape (pairs,)."""

    y_indices: IntArray
    x_indices: IntArray
    statistics: dict[str, Any]
    """The values of the fields of `PairSlopes` that do not derive from the others."""


@dataclass(frozen=True)
class _MaskedBasis:
    """A basis on all rows, with the products of its vectors, which give any subset's fit."""

    vectors: FloatArray
    """Shape (vectors, rows)."""
    products: FloatArray
    """Shape (vectors², rows)."""

    @classmethod
    def from_basis(cls, basis: ControlBasis) -> _MaskedBasis:
        vectors = basis.block.values
        return cls(vectors, (vectors[:, None] * vectors).reshape(-1, vectors.shape[1]))

    def residualize(self, weights: FloatArray, values: FloatArray) -> tuple[FloatArray, BoolArray]:
        """Return the residuals of `values`, and whether each pair's basis is well conditioned.

        `weights`, shape (pairs, rows), is 0 on a pair's missing rows, whose residuals are
        arbitrary. `values` has shape (variables, pairs, rows).
        """
        size = len(self.vectors)
        gram_matrices = (weights @ self.products.T).reshape(-1, size, size)
        ridge = 1e-14 * np.eye(size)  # It keeps a singular matrix invertible.
        inverses = np.linalg.inv(gram_matrices + ridge)
        coefficients = np.matvec(inverses, (weights * values) @ self.vectors.T)
        is_conditioned = np.abs(inverses).max(axis=(1, 2)) < MAX_SUBSET_VIF
        return values - coefficients @ self.vectors, is_conditioned


class IncompletePairSolver:
    """The solver of the pairs of one sample of the controls, without effects or clusters."""

    def __init__(
        self,
        pairs: PairInput,
        design: PairDesign,
        settings: InferenceSettings,
        is_raw: bool,
        screen_plan: tuple[int, list[tuple[selection.CandidateRule, CodeArray]]],
    ) -> None:
        """`screen_plan` is the result of `CovarianceSelector.plan_subset_screens`."""
        self._pairs, self._basis = pairs, design.raw_basis if is_raw else design.basis
        self._masked_bases = [
            _MaskedBasis.from_basis(item) for item in (self._basis, design.raw_basis)
        ]
        self._covariance_type = settings.covariance_type
        self._min_row_count, self._groupings = (
            max(self._basis.rank + 2, screen_plan[0]),
            screen_plan[1],
        )

    @np.errstate(all="ignore")  # A pair with an invalid value is not settled.
    def solve(self, y_indices: IntArray, x_indices: IntArray) -> SettledPairs:
        """Return those of the pairs (`y_indices[i]`, `x_indices[i]`) that need no design."""
        basis, rank = self._basis, self._basis.rank + 1
        rows = basis.get_input_rows(slice(None))
        values = np.array(
            [self._pairs.x.gather(x_indices)[:, rows], self._pairs.y.gather(y_indices)[:, rows]],
            np.float64,
        )
        is_complete = np.isfinite(values).all(axis=0)
        n, weights = (
            is_complete.sum(axis=1),
            basis.block.apply_weights(is_complete.astype(np.float64)),
        )
        np.copyto(values, 0.0, where=~is_complete)
        total_weights = weights.sum(axis=1)
        means = np.vecdot(values, weights) / total_weights
        values -= means[..., None]
        norms = np.sqrt(np.vecdot(values * weights, values))
        is_valid = (norms > np.maximum(1e-5 * np.abs(means) * total_weights**0.5, 1e-100)).all(
            axis=0
        )
        is_valid &= (n >= self._min_row_count) & (norms < 1e100).all(axis=0)
        values /= norms[..., None]
        (x, y), is_conditioned = self._masked_bases[0].residualize(weights, values)
        [raw_x], _ = self._masked_bases[1].residualize(weights, values[:1])
        directions, raw_directions = x * weights, raw_x * weights
        x_ss, y_ss = np.vecdot(directions, x), np.vecdot(y * weights, y)
        directions /= x_ss[:, None]
        slopes = np.vecdot(directions, y)
        raw_slopes = np.vecdot(raw_directions, values[1]) / np.vecdot(raw_directions, raw_x)
        residuals = y - slopes[:, None] * x
        residual_ss = np.vecdot(residuals * weights, residuals)
        is_valid &= is_conditioned & (np.minimum(x_ss, residual_ss) > MIN_RESIDUAL_SHARE)
        shares, scores = directions * x, directions * residuals
        se, df, estimators = np.full(len(n), np.nan), np.zeros(len(n)), np.full(len(n), None)
        for row_count in np.unique(n[is_valid]).tolist():
            indices = np.flatnonzero(is_valid & (n == row_count))
            estimator = self._make_estimator(row_count)
            estimates = LinearEstimates(
                lambda block: block.values, 1 / x_ss[indices], residual_ss[indices], rank
            )
            result = estimator.build_result(
                estimates,
                estimator.compute_classical_variances(estimates)
                if estimator.is_classical
                else np.vecdot(scores[indices], scores[indices]),
            )
            se[indices], df[indices], estimators[indices] = result.se, result.df, estimator
        is_valid &= se > 0
        variance_ratios = np.full(len(n), np.nan)
        if self._covariance_type is None:
            screens = [
                GroupingScreen.from_group_sums(
                    _sum_groups(shares, codes), _sum_groups(scores, codes)
                )
                for codes in [None, *(codes for _, codes in self._groupings)]
            ]
            rules = [rule for rule, _ in self._groupings]
            is_valid &= ~selection.find_screened_suspects(rules, screens, se, n, rank)
            variance_ratios = compute_variance_ratios(screens[0], se**2, n, rank)
        scales = norms[1] / norms[0]
        statistics = {
            "n": n, "raw_slope": raw_slopes * scales, "slope": slopes * scales, "se": se * scales,
            "partial_correlation": slopes * np.sqrt(x_ss / y_ss), "df": df, "y_mean": means[1],
            "sd_ratio": 1 / scales, "estimator": estimators, "reason": np.full(len(n), None),
            "variance_ratio": variance_ratios,
        }  # fmt: skip
        return SettledPairs(
            y_indices[is_valid],
            x_indices[is_valid],
            {name: column[is_valid] for name, column in statistics.items()},
        )

    def _make_estimator(self, row_count: int) -> CovarianceEstimator:
        """Return the requested estimator, or else the conventional one, for `row_count` rows."""
        structure = self._basis.controls.sample.structure
        return (self._covariance_type or ClassicalEstimator)(
            replace(structure, observation_count=row_count, row_count=row_count)
        )


def iter_settled_pairs(
    pairs: PairInput, settings: InferenceSettings, is_raw: bool
) -> Iterator[SettledPairs]:
    """Yield the statistics of the pairs with rare missing rows that need no design of their own."""
    y_sizes, x_sizes = pairs.y.pattern_sizes, pairs.x.pattern_sizes
    for sample, x_indices in pairs.iter_x_samples():
        # Each categorical x has its own design, which no other x shares.
        sizes = x_sizes[x_indices] if sample is pairs.sample else np.ones(1, np.intp)
        y_indices, offsets = np.nonzero(y_sizes[:, None] * sizes <= _MAX_SHARED_PAIRS)
        spec, row_count, column_count = sample.spec, sample.row_count, len(sample.column_names) + 1
        if (
            len(offsets) <= _MAX_SHARED_PAIRS
            or row_count * column_count**2 > _MAX_BASIS_PRODUCTS
            # `IncompletePairSolver` computes only variances that are sums over single rows.
            or sample.absorbed_effects
            or spec.cluster_columns
            or spec.count_column
            or settings.covariance_type not in (None, ClassicalEstimator, HC0, HC1)
        ):
            continue
        design = build_pair_design(sample, y_indices, x_indices)
        model = PairModel.from_controls(design.basis.controls, settings)
        selector = CovarianceSelector(model, settings.level)
        screen_plan = (0, []) if settings.covariance_type else selector.plan_subset_screens()
        if screen_plan is None:
            continue
        solver = IncompletePairSolver(pairs, design, settings, is_raw, screen_plan)
        step = max(_VALUES_PER_STACK // max(row_count, column_count**2), 1)
        for start in range(0, len(offsets), step):
            yield solver.solve(
                y_indices[start : start + step], x_indices[offsets[start : start + step]]
            )


def _sum_groups(values: FloatArray, codes: CodeArray | None) -> FloatArray:
    """Return the sums of each row of `values` by `codes`, or `values` if that is None."""
    if codes is None:
        return values
    indicators = csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))
    return np.asarray(indicators @ values.T).T
