"""The standard errors of a block of pairs, by the estimators and the selection of a single fit.

Each x is one set of `LinearEstimates`, with a residual for each outcome. Only the screening sums
are computed here, as matrix products, so that most pairs need no pass over their own residuals.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple, cast

import numpy as np
lazy from scipy.sparse import csc_array
lazy from scipy.special import stdtr

from partialout.covariance import CovarianceEstimator, HatMatrix, LinearEstimates, selection
from partialout.covariance.classical import ClassicalEstimator
from partialout.covariance.clustered import CR1
from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.covariance.screening import GroupingScreen, invert_share_squares
from partialout.covariance.white import HC0, HC1
from partialout.estimation.candidate_comparison import Selection
from partialout.estimation.candidate_evaluation import Choice, bind_estimates
from partialout.estimation.cluster_candidates import Grouping
from partialout.estimation.control_basis import ControlBasis
from partialout.estimation.covariance_selection import CovarianceSelector
from partialout.estimation.estimator import select_estimator
from partialout.estimation.factored_controls import FactoredControls
from partialout.estimation.inference import bind_covariance_estimator
from partialout.estimation.pair_design import VALUES_PER_BLOCK, PairBlock
from partialout.estimation.settings import InferenceSettings
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, CodeArray, FloatArray, IntArray
from partialout.linalg.least_squares import OrthonormalBasis, Regression
from partialout.records import record
from partialout.sample import Sample


class PairErrors(NamedTuple):
    """The inference for some pairs. A field is one value for all of them, or one for each."""

    x_indices: IntArray
    y_indices: IntArray
    se: Any
    df: Any
    estimators: Any
    undefined_se_reasons: Any
    variance_ratios: Any = np.nan
    """The result of `compute_variance_ratios`, where the default's conventional error is iid."""
    tail_p: Any = np.nan
    """The result of `_PairSelection.compute_tail_p_values`."""


class _RegressionRank(NamedTuple):
    """The members of a `Regression` from which a `ModelSolution` derives its ranks."""

    basis: OrthonormalBasis
    residual_ss: float = 0.0


@record(eq=False)
class PairModel(ModelSolution):
    """The ranks and the hat matrix of the controls and one x. It has no outcome, and no slope."""

    settings: InferenceSettings
    evaluate_x: Callable[[Block], FloatArray] | None = None
    """Returns x's residual with unit norm on a block."""

    @classmethod
    def from_controls(cls, controls: FactoredControls, settings: InferenceSettings) -> PairModel:
        """Return the model that adds an x to `controls`."""
        sample, projections = controls.sample, controls.projections
        columns = [*controls.basis.independent_columns, len(sample.column_names)]
        regression = cast(
            "Regression", _RegressionRank(replace(controls.basis, independent_columns=columns))
        )
        estimator = select_estimator(sample.roles)
        return cls(
            sample, projections, projections.full_projection, regression, estimator, settings
        )

    def build_hat_matrix(
        self, basis: FloatArray | None = None, *, with_effects: bool = True
    ) -> HatMatrix:
        combinations, evaluate_x = self.regression.basis.combinations, self.evaluate_x
        assert evaluate_x is not None
        hat_matrix = super().build_hat_matrix(combinations, with_effects=with_effects)
        evaluate_controls = hat_matrix.evaluate_basis

        def evaluate_basis(block: Block) -> FloatArray:
            x = evaluate_x(block)[None]
            return np.vstack([evaluate_controls(block), x]) if len(combinations) else x

        return replace(
            hat_matrix, evaluate_basis=evaluate_basis, column_count=len(combinations) + 1
        )


@dataclass(frozen=True)
class _PairRows:
    """The `LinearEstimates.evaluate_rows` of one x and some outcomes of a block of pairs."""

    pairs: PairBlock
    x_index: int
    y_indices: IntArray

    def __call__(self, block: Block) -> FloatArray:
        rows = self.pairs.y.basis.locate_rows(block)
        residuals = self.pairs.compute_residuals(self.x_index, self.y_indices, rows)
        direction = self.pairs.directions[self.x_index, rows]
        return np.vstack([np.broadcast_to(direction, residuals.shape), residuals])

    def evaluate_x(self, block: Block) -> FloatArray:
        """Return x's residual with unit norm on `block`."""
        x = self.pairs.x
        norm = x.fit.residual_ss[self.x_index] ** 0.5
        return np.asarray(x.residuals[self.x_index, x.basis.locate_rows(block)] / norm)


@record()
class _PairEstimates(LinearEstimates):
    """The slopes of several outcomes on one x, whose `evaluate_rows` is a `_PairRows`."""

    def take(self, indices: Sequence[int]) -> LinearEstimates:
        rows, indices = cast("_PairRows", self.evaluate_rows), list(indices)
        return replace(
            self,
            evaluate_rows=replace(rows, y_indices=rows.y_indices[indices]),
            bread=self.bread[indices],
            residual_squares=np.asarray(self.residual_squares)[indices],
        )


class _PairSelection(Selection):
    """The selection for pairs, in which no pair's choice depends on the others."""

    is_skewed: Callable[[int], bool]

    def compute_tail_p_values(self, slopes: FloatArray) -> FloatArray:
        """Return each slope's largest p value under its sandwiches, corrected for leverage.

        Call this after `run`. The default keeps CR1 or HC1 where they suffice for a 95% interval.
        Their downward bias and their df, which count units and not effective units, matter far
        more at the p values that survive a correction. NaN means that there is no such sandwich.
        """
        candidates = list(self._named_cluster_choices)
        for index, choices in enumerate(zip(self.conventional_choices, self._choices, strict=True)):
            for choice in choices[choices[0] is choices[1] :]:
                if type(choice.estimator) in (CR1, HC1) and not choice.is_approximate:
                    variables = choice.estimator.structure.cluster_variables
                    names: list[str | None] = [item.name for item in variables]
                    candidates += [
                        (index, self._limit_df(choice, self.get_screen(name), index))
                        for name in names or [None]
                    ]
        p_values = np.full(len(slopes), np.nan)
        indices = np.array([index for index, _ in candidates], np.intp)
        se, df = np.reshape([(c.se, c.result.df[0]) for _, c in candidates], (-1, 2)).T
        with np.errstate(divide="ignore", invalid="ignore"):
            np.fmax.at(p_values, indices, 2 * stdtr(df, -np.abs(slopes[indices] / se)))
        return p_values

    @cached_property
    def _named_cluster_choices(self) -> list[tuple[int, Choice]]:
        """The candidates by a variable of `cluster` that were computed, with their indices."""
        return []

    def _compute_robust_choices(
        self, grouping: Grouping | None, screen: GroupingScreen, indices: Sequence[int]
    ) -> list[Choice]:
        choices = super()._compute_robust_choices(grouping, screen, indices)
        if grouping and grouping.name in self._selector.solution.sample.spec.cluster_columns:
            self._named_cluster_choices.extend(zip(indices, choices, strict=True))
        return choices

    def _is_outcome_skewed(self, index: int) -> bool:
        return self.is_skewed(index)

    def _compute_choices(
        self,
        sample: Sample,
        covariance_type: type[CovarianceEstimator],
        indices: Sequence[int],
        meat: FloatArray | None = None,
    ) -> list[Choice]:
        try:
            return super()._compute_choices(sample, covariance_type, indices, meat)
        except ComputeLimitError:
            if len(indices) == 1:
                raise
        # The compute budget applies to each pair, as in its single fit.
        halves = indices[: len(indices) // 2], indices[len(indices) // 2 :]
        return [
            choice
            for half in halves
            for choice in self._compute_choices(sample, covariance_type, half, meat)
        ]


class PairInference:
    """The covariance estimator, or the candidates for it, of the pairs that share their rows."""

    def __init__(
        self, basis: ControlBasis, slope_basis: ControlBasis, settings: InferenceSettings
    ) -> None:
        """`basis` has the controls, and `slope_basis` is `basis` or that of the raw slope."""
        model = PairModel.from_controls(basis.controls, settings)
        self._model = PairModel.from_controls(slope_basis.controls, settings)
        self._selector, self._estimator = CovarianceSelector(model, settings.level), None
        self._sample = model.sample
        if settings.covariance_type is not None:
            solution, self._estimator = bind_covariance_estimator(
                model, settings.covariance_type, settings.lags
            )
            self._sample = solution.sample

    @property
    def needs_row_screen(self) -> bool:
        """Whether `compute_errors` needs each pair's sum of squared scores."""
        return self._estimator is None or type(self._estimator) in (HC0, HC1)

    def compute_errors(self, pairs: PairBlock) -> list[PairErrors]:
        """Return the inference for the defined `pairs`, in parts. A later part has priority."""
        estimator = self._estimator
        if estimator is not None and (estimator.is_classical or type(estimator) in (HC0, HC1, CR1)):
            return [self._compute_errors_from_sums(pairs, estimator)]
        x_indices = np.flatnonzero(pairs.is_defined.any(axis=1))
        cells, parts, screens = np.array(pairs.is_defined.nonzero()), [], []
        step = max(4 * VALUES_PER_BLOCK // (len(pairs.rows) * len(pairs.y.values)), 1)
        if estimator is None and len(x_indices):
            screens = [_compute_screen(pairs, x_indices, codes) for codes in self._group_codes]
        if screens and not self._selector.has_sandwich_default:
            n, rank = self._sample.observation_count, self._model.full_rank
            errors = self._compute_errors_from_sums(
                pairs, ClassicalEstimator(self._sample.structure)
            )
            ratios = compute_variance_ratios(screens[0], errors.se**2, n, rank)
            parts = [errors._replace(variance_ratios=ratios)]
            is_suspect = self._selector.find_suspects(screens, errors.se, rank)
            cells, screens = cells[:, is_suspect], _take_screens(screens, is_suspect)
        y_indices, cells[1] = np.unique(cells[1], return_inverse=True)
        if 0 < len(y_indices) < len(pairs.y.values):  # Only their residuals are computed.
            pairs = pairs.take_outcomes(y_indices)
        starts = np.flatnonzero(np.diff(cells[0], prepend=-1))[::step].tolist()
        for part in starmap(slice, pairwise([*starts, cells.shape[1]])):
            x_part, y_part = cells[:, part]
            errors = self._compute_errors_by_x(pairs, x_part, y_part, _take_screens(screens, part))
            parts.append(errors._replace(y_indices=y_indices[y_part]))
        return parts

    def _compute_errors_from_sums(
        self, pairs: PairBlock, estimator: CovarianceEstimator
    ) -> PairErrors:
        """Return the inference under `estimator`, which needs at most the scores' group sums."""
        x_indices, y_indices = pairs.is_defined.nonzero()
        estimates = LinearEstimates(
            lambda block: block.values,  # No pass calls it.
            1 / pairs.x.fit.residual_ss[x_indices],
            pairs.residual_ss[x_indices, y_indices],
            self._model.rank,
        )
        if estimator.is_classical:
            variances = estimator.compute_classical_variances(estimates)
        else:
            codes = pairs.rows.cluster_codes or (None,)
            meats = [
                _compute_screen(pairs, np.arange(len(pairs.slopes)), item).meat for item in codes
            ]
            variances = meats[0] if len(meats) == 1 else meats[0] + meats[1] - meats[2]
        result = estimator.build_result(estimates, variances)
        return PairErrors(
            x_indices, y_indices, result.se, result.df, estimator, result.undefined_se_reasons
        )

    def _compute_errors_by_x(
        self,
        pairs: PairBlock,
        x_indices: IntArray,
        y_indices: IntArray,
        screens: Sequence[GroupingScreen],
    ) -> PairErrors:
        """Return the inference for the pairs at the indices, which are sorted by x."""
        distinct_x, starts = np.unique(x_indices, return_index=True)
        sets = [
            _PairEstimates(
                rows,
                np.full(len(defined_y), 1 / pairs.x.fit.residual_ss[x_index]),
                pairs.residual_ss[x_index, defined_y],
                self._model.rank,
                model=replace(self._model, evaluate_x=rows.evaluate_x),
                is_slope=True,
                has_shared_direction=True,
            )
            for x_index, defined_y in zip(
                distinct_x.tolist(), np.split(y_indices, starts[1:]), strict=True
            )
            for rows in [_PairRows(pairs, x_index, defined_y)]
        ]
        if (estimator := self._estimator) is not None:
            sample = self._sample
            results = estimator.compute_covariances(
                sample, [bind_estimates(estimates, sample, estimator) for estimates in sets]
            )
            estimators = [estimator] * len(y_indices)
            tail_p = np.full(len(y_indices), np.nan)
        else:
            run = _PairSelection(self._selector, sets, screens)
            run.is_skewed = partial(_is_outcome_skewed, pairs, y_indices)
            choices = run.run()
            tail_p = run.compute_tail_p_values(pairs.slopes[x_indices, y_indices])
            results = [choice.result for choice in choices]
            estimators = [choice.estimator for choice in choices]
        return PairErrors(
            x_indices,
            y_indices,
            np.concatenate([result.se for result in results]),
            [df for result in results for df in result.df],
            estimators,
            [reason for result in results for reason in result.undefined_se_reasons],
            tail_p=tail_p,
        )

    @cached_property
    def _group_codes(self) -> list[CodeArray | None]:
        """None for the rows, and then each row's code in each of the selector's groupings."""
        sample, codes = self._selector.coded_sample
        getters = codes.getters
        if not getters:
            return [None]
        return [
            None,
            *sample.collect_arrays(
                lambda block: [get_codes(block) for get_codes in getters], "checking the errors"
            ),
        ]


def compute_variance_ratios(
    row_screen: GroupingScreen, classical_variances: FloatArray, n: IntArray | int, rank: int
) -> FloatArray:
    """Return each slope's robust variance over its classical one, about 1 if variances are equal.

    The robust variance is corrected for the leverage of x, and for the controls' mean leverage.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        unexplained_shares = (1 - 1 / row_screen.effective_counts) * (1 - (rank - 1) / n)
        ratios = row_screen.meat / (unexplained_shares * classical_variances)
    return np.where(np.isfinite(ratios), ratios, np.nan)


def _take_screens(screens: Sequence[GroupingScreen], key: Any) -> list[GroupingScreen]:
    """Return `screens` for the estimates that the mask or slice `key` selects."""
    return [GroupingScreen(*(values[key] for values in screen)) for screen in screens]


def _is_outcome_skewed(pairs: PairBlock, y_indices: IntArray, index: int) -> bool:
    """Return whether the outcome `y_indices[index]` of `pairs` is binary or heavily skewed."""
    y, y_index = pairs.y, y_indices[index]
    total_weight = y.basis.solver.total_weight
    scores = y.values[y_index, y.basis.get_input_rows(slice(None))] - y.fit.means[y_index]
    scores /= (y.fit.centered_ss[y_index] / total_weight) ** 0.5
    return selection.is_skewed(*selection.sum_higher_powers(pairs.rows, scores) / total_weight)


def _compute_screen(
    pairs: PairBlock, x_indices: IntArray, codes: CodeArray | None
) -> GroupingScreen:
    """Return the screen of the defined pairs of `x_indices`, by `codes` or else by observation.

    A pair's score is w·d·(y − slope·x), for the residuals y and x. Its sums and sums of squares
    therefore follow from sums over y, which are matrix products, and sums over x.
    """
    rows, slopes = pairs.rows, pairs.slopes[x_indices]
    x, directions = pairs.x.residuals[x_indices], rows.apply_weights(pairs.directions[x_indices])
    shares = directions * x
    needs_residuals = pairs.is_nearly_exact[x_indices]
    if codes is None:
        row_shares = rows.divide_by_frequency(shares)
        share_squares, max_shares = np.vecdot(shares, row_shares), row_shares.max(axis=1)
        if (meat := pairs.score_squares) is None:
            # The scales keep the fourth powers within the range of a float.
            x_norms = np.sqrt(np.maximum(pairs.x.fit.residual_ss[x_indices], 1e-300))[:, None]
            y, factors = pairs.y.residuals, directions * x_norms
            y_squares = (factors * rows.divide_by_frequency(factors)) @ (y * y).T / x_norms**2
            meat = y_squares + slopes * (
                slopes * share_squares[:, None] - 2 * ((directions * row_shares) @ y.T)
            )
            needs_residuals |= meat < 1e-4 * y_squares
    else:

        def sum_groups(factors: FloatArray, values: FloatArray) -> FloatArray:
            """Return the group sums of `factors` times each of `values`, shape (groups, values)."""
            return csc_array((factors, codes, np.arange(len(codes) + 1))) @ values.T  # type: ignore[no-any-return]

        group_shares = sum_groups(np.ones(len(codes)), shares)
        share_squares, max_shares = np.square(group_shares).sum(axis=0), group_shares.max(axis=0)
        y, meat = pairs.y.residuals, np.empty_like(slopes)
        if len(x) <= len(y):
            for i, direction in enumerate(directions):
                scores = sum_groups(direction, y) - group_shares[:, i, None] * slopes[i]
                meat[i] = np.einsum("gy,gy->y", scores, scores)
        else:
            for j, residual in enumerate(y):
                scores = sum_groups(residual, directions) - group_shares * slopes[:, j]
                meat[:, j] = np.einsum("gx,gx->x", scores, scores)
    for i, j in np.argwhere(needs_residuals):
        scores = directions[i] * pairs.compute_residuals(x_indices[i], j[None], slice(None))[0]
        sums = scores if codes is None else np.bincount(codes, scores)
        meat[i, j] = sums @ (rows.divide_by_frequency(sums) if codes is None else sums)
    offsets, y_indices = pairs.is_defined[x_indices].nonzero()
    return GroupingScreen(
        meat[offsets, y_indices], invert_share_squares(share_squares)[offsets], max_shares[offsets]
    )
