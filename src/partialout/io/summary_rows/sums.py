"""The rule for totals: a row that equals the sum of a run or a group of other rows."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import combinations

import numpy as np

from partialout.execution.blocks import BoolArray, FloatArray, IntArray
from partialout.io.summary_rows.batch import RowBatch
from partialout.io.summary_rows.digits import combine_digits
from partialout.io.summary_rows.labels import TOTAL

PROOF_DIGITS = 5
_LABELED_DIGITS = 3
"""The digits that suffice for rows with a label such as "Total"."""
_MAX_UNPROBED_CELLS = 3000
"""In a larger table, a kind of set is tried on all rows only if it fits one of the largest."""

type _Candidates = tuple[IntArray, FloatArray, FloatArray | float]
"""Row indices; the sum of `addends` over a set of other rows for each; the sets tried for each."""


class TotalSearch:
    """One search of `batch` for totals. A total of totals may need another, without these."""

    def __init__(self, batch: RowBatch) -> None:
        self.batch, self.values = batch, np.where(np.isnan(batch.numbers), 0, batch.numbers)
        self.addends = np.vstack([self.values.T, self.values.T != 0, batch.sizes]).T
        """Shape (n, 2k + 1), so that a sum also counts the nonzero cells and the rows."""
        self.prefix_sums = np.zeros((len(batch) + 1, self.addends.shape[1]), order="F")
        self.addends.cumsum(axis=0, out=self.prefix_sums[1:])
        self.sample = self.values[:: len(batch) // 300 + 1]
        self.scales = np.abs(self.sample).mean(axis=0) + 1e-300

    def find_totals(self) -> BoolArray:
        """Return the mask of the rows that are proved to be totals."""
        is_total = np.zeros(len(self.batch), np.bool_)
        all_rows = np.flatnonzero(self.batch.row_numbers)
        is_probed = self.values.size > _MAX_UNPROBED_CELLS and len(self.batch) > 20
        for list_candidates in self._iter_set_kinds():
            if is_probed and self._score(*list_candidates(self._probe_rows))[1].max(initial=0) < 2:
                continue
            rows, sums, trial_counts = list_candidates(all_rows)
            is_match, digits = self._score(rows, sums, trial_counts)
            if digits.max(initial=0) <= 0.5:
                continue
            # Each row that is as large had the same chance to match.
            larger_row_counts = np.sort(-self._row_sizes).searchsorted(
                -0.7 * self._row_sizes[rows], "right"
            )
            is_proved = digits >= PROOF_DIGITS + np.log10(larger_row_counts)
            # One short sum in a long table, as a 10-pack under a 4-pack and a 6-pack, is data.
            if 10 * sums[is_proved, -1].sum() < self.batch.sizes.sum():
                is_proved &= (sums[:, -1] >= 10) | (self.batch.names[rows] == TOTAL)
            is_total[rows[is_proved | self._pool_by_label(rows, is_match, digits)]] = True
        is_total[self._find_middle_levels(np.flatnonzero(is_total)[:1000])] = True
        return is_total & (self.batch.row_numbers > 0)

    @cached_property
    def _spacings(self) -> FloatArray:
        """The gap between the values that each column can take, shape (k,).

        Values that repeat or are evenly spaced, such as thirds, have fewer digits than shown.
        """
        ordered = np.sort(np.where(self.sample == 0, np.nan, self.sample), axis=0)
        gaps = np.diff(ordered, axis=0, append=np.nan)
        distinct_counts = np.maximum((gaps > 0).sum(axis=0), 1)
        sorted_gaps = np.sort(np.where(gaps > 0, gaps, np.inf), axis=0)
        median_gaps = sorted_gaps[(distinct_counts - 1) // 2, np.arange(gaps.shape[1])]
        repeat_counts = (gaps == 0).sum(axis=0) + 1e-300
        spacings = median_gaps * repeat_counts / (repeat_counts + distinct_counts)
        is_grid = (sorted_gaps[0] > 0.99 * median_gaps) & (distinct_counts > 4)
        spacings = np.where(is_grid, median_gaps, spacings)
        return np.asarray(np.maximum(spacings, self.batch.resolutions))

    @cached_property
    def _directions(self) -> FloatArray:
        """The sampled rows in units of `scales`, with unit length."""
        sample = self.sample / self.scales
        return np.asarray(sample / (np.linalg.norm(sample, axis=1, keepdims=True) + 1e-300))

    @cached_property
    def _sorted_columns(self) -> FloatArray:
        return np.sort(self.values.T)

    @cached_property
    def _row_sizes(self) -> FloatArray:
        return np.abs(self.values) @ (1 / self.scales)

    @cached_property
    def _probe_rows(self) -> IntArray:
        largest_rows = np.append(
            np.abs(self.values).argmax(0), self._row_sizes.argpartition(-10)[-10:]
        )
        return np.union1d(largest_rows, np.flatnonzero(self.batch.names == TOTAL)[:20])

    def _iter_set_kinds(self) -> Iterator[Callable[[IntArray], _Candidates]]:
        """Yield a function for each kind of set: a run above, a run below, and each grouping."""
        yield partial(self._list_runs, -1)
        yield partial(self._list_runs, 1)
        keys = self.batch.keys
        for key in (np.zeros(len(self.batch), np.int64), *keys):
            yield partial(self._list_groups, key)
        for key_set in (*combinations(keys[:5], 2), *combinations(keys[:4], 3)):
            codes = np.ravel_multi_index(key_set, [key.max() + 1 for key in key_set])
            distinct_codes, key = np.unique(codes, return_inverse=True)
            if 3 * len(distinct_codes) <= len(key):
                yield partial(self._list_groups, key)

    def _list_groups(self, key: IntArray, rows: IntArray) -> _Candidates:
        """Pair each of `rows` that is near half its group's sum with the rest of that group."""
        values = self.values[rows]
        sums = np.array([np.bincount(key, column) for column in self.values.T]).T[key[rows]]
        rows = rows[(np.abs(sums - 2 * values) < 0.1 * np.abs(values)).any(axis=1)]
        if not len(rows):
            return rows, self.addends[rows], 1
        sums = np.array([np.bincount(key, column) for column in self.addends.T]).T
        # One total of all rows is far likelier than any other sum, above all under its label.
        grand_trials = np.where(self.batch.names[rows] == TOTAL, 0.01, 0.3)
        trial_counts = len(self.batch.keys) if key.any() else grand_trials
        return rows, sums[key[rows]] - self.addends[rows], trial_counts

    def _list_runs(self, direction: int, rows: IntArray, multiple: int = 1) -> _Candidates:
        """Pair `rows` with the adjacent runs that sum to `multiple` times a cell of theirs."""
        row_count, starts, values = len(self.batch), rows + (direction > 0), self.values[rows].T
        targets = self.prefix_sums[starts, : len(values)].T + direction * multiple * values
        orders, prefixes, midpoints = self._sorted_prefixes
        nearest = np.array(list(map(np.ndarray.searchsorted, midpoints, targets, strict=True)))
        columns = np.arange(len(values))[:, None]
        stops, errors = orders[columns, nearest], np.abs(prefixes[columns, nearest] - targets)
        lengths, sizes = direction * (stops - starts), np.abs(values)
        tolerances = self.batch.resolutions[:, None] * np.sqrt(np.abs(lengths) + 1) + 1e-9 * sizes
        is_candidate = (errors <= tolerances) & (lengths > 0)
        if self.batch.row_numbers.all() and not (is_candidate & (lengths > 1)).any():
            return rows[:0], self.addends[:0], 1
        is_candidate &= (sizes >= 10 * self._spacings[:, None]) | (self.batch.names[rows] == TOTAL)
        # The subtotal of a single row has no digits of its own, but may share a label with others.
        adjacent_stops = (starts + direction).clip(0, row_count)
        pair_codes = np.append(
            (rows * (row_count + 1) + stops)[is_candidate], rows * (row_count + 1) + adjacent_stops
        )
        rows, stops = np.divmod(np.unique(pair_codes), row_count + 1)
        sums = direction * (self.prefix_sums[stops] - self.prefix_sums[rows + (direction > 0)])
        return rows, sums, np.maximum(2 * np.abs(stops - rows), 1.0)

    @cached_property
    def _sorted_prefixes(self) -> tuple[IntArray, FloatArray, FloatArray]:
        """For each column, the order of its prefix sums, their sorted values and the midpoints."""
        columns = self.prefix_sums.T[: self.values.shape[1]]
        orders = columns.argsort(axis=1, kind="stable")
        prefixes = np.take_along_axis(columns, orders, axis=1)
        return orders, prefixes, (prefixes[:, 1:] + prefixes[:, :-1]) / 2

    def _score(
        self, rows: IntArray, sums: FloatArray, trial_counts: FloatArray | float
    ) -> tuple[BoolArray, FloatArray]:
        """Return each candidate's mask of matching columns, shape (m, k), and its digits, (m,)."""
        values, column_count = self.values[rows], self.values.shape[1]
        row_digits = np.full(len(rows), -1.0)
        if not len(rows):
            return values == 0, row_digits
        errors, sizes = np.abs(sums[:, :column_count] - values), np.abs(values)
        term_counts = sums[:, column_count:-1]
        is_match = errors <= self.batch.resolutions * np.sqrt(sums[:, -1:] + 1) + 1e-9 * sizes
        ratios = np.where(is_match & (term_counts > 1), sizes / (2 * errors + self._spacings), 0)
        if len(indices := np.flatnonzero((ratios > 2).any(axis=1))):
            factors = (ratios[indices] > 2).astype(float)
            patterns = (factors > 0) @ 2 ** np.arange(column_count) * (factors.sum(axis=1) > 1)
            for pattern in set(patterns.tolist()) - {0}:
                has_pattern = patterns == pattern
                factors[has_pattern] = self._compute_independence(factors[has_pattern.argmax()] > 0)
            digits = np.log10(np.maximum(ratios[indices] * factors, 1))
            # A value that other rows have too is no rarer than its share of the rows.
            for column, ordered in enumerate(self._sorted_columns):
                cells = values[indices, column]
                copies = ordered.searchsorted(cells, "right") - ordered.searchsorted(cells) - 1
                is_common = (copies > 0) & (self.batch.names[rows[indices]] != TOTAL)
                limits = np.log10(len(ordered) / copies[is_common])
                digits[is_common, column] = np.minimum(digits[is_common, column], limits)
            # A sum of few terms, such as 1/3 + 2/3, can be exact by design.
            digits = np.minimum(digits, 1.5 * term_counts[indices])
            # A few of many columns match by chance. The thresholds allow for ten such choices.
            row_digits[indices] = np.minimum(digits.sum(axis=1), combine_digits(digits) + 1)
        return is_match, row_digits - np.log10(trial_counts)

    def _compute_independence(self, is_selected: BoolArray) -> FloatArray:
        """Return the part of each selected column that the earlier selected ones do not predict."""
        factors, columns = np.zeros(len(is_selected)), self._directions[:, is_selected]
        columns = columns / (np.linalg.norm(columns, axis=0) + 1e-300)
        diagonal = np.abs(np.linalg.qr(columns, mode="r").diagonal())
        factors[np.flatnonzero(is_selected)[: len(diagonal)]] = diagonal
        return factors

    def _pool_by_label(self, rows: IntArray, is_match: BoolArray, digits: FloatArray) -> BoolArray:
        """Return the mask of the candidates that are proved together, by a label that they share.

        Most rows with the label, or with a gap in the same column, must match. Their digits add up.
        """
        is_proved = np.zeros(len(rows), np.bool_)
        likely = np.flatnonzero(digits > 0.5)
        if not len(likely):
            return is_proved
        likely = likely[np.argsort(-digits[likely])]
        likely = likely[np.unique(rows[likely], return_index=True)[1]]
        is_labeled, gaps = self.batch.names == TOTAL, np.isnan(self.batch.numbers).T
        for key in (is_labeled, *self.batch.keys, *gaps[gaps.any(axis=1)]):
            label_counts, codes = np.bincount(key), key[rows[likely]]
            likely_counts = np.bincount(codes, minlength=len(label_counts))
            label_digits = np.bincount(codes, digits[likely].clip(max=3), len(label_counts))
            is_label_proved = label_digits >= PROOF_DIGITS + np.log10(len(key))
            if key is is_labeled:
                is_label_proved[1:] = label_digits[1:] >= _LABELED_DIGITS
            for code in np.flatnonzero(is_label_proved & (2 * likely_counts > label_counts)):
                is_additive = is_match[likely[codes == code]].mean(axis=0) > 0.5
                if is_additive.any():
                    is_proved |= (key[rows] == code) & is_match[:, is_additive].all(axis=1)
        return is_proved

    def _find_middle_levels(self, total_rows: IntArray) -> list[int]:
        """Return the rows between a total and a much longer run, if each run sums to that total.

        These are the regions between a nation and its towns, whichever towns each contains.
        """
        middle_rows: list[int] = []
        for direction in (-1, 1) if len(total_rows) else ():
            lengths = []
            for multiple in (1, 2):
                rows, sums, trial_counts = self._list_runs(direction, total_rows, multiple)
                sums[:, : self.values.shape[1]] -= (multiple - 1) * self.values[rows]
                is_proved = self._score(rows, sums, trial_counts)[1] > PROOF_DIGITS
                lengths.append(dict(zip(rows[is_proved], sums[is_proved, -1], strict=True)))
            for row, length in lengths[0].items():
                if lengths[1].get(row, 0) >= 4 * length:
                    middle_rows += (row + direction * np.arange(1, int(length) + 1)).tolist()
        return middle_rows
