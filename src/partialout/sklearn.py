"""A scikit-learn transformer that removes what the controls explain. It needs scikit-learn."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import (
    _check_feature_names_in,
    check_array,
    check_is_fitted,
    validate_data,
)

from partialout.column_names import find_column_index
from partialout.estimation.control_basis import ColumnBatch
from partialout.estimation.residualization import build_control_basis
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.execution.threads import enter_job
from partialout.formula.model_spec import build_residualization_spec
from partialout.io.file_options import FileOptions
from partialout.sample.data_input import open_source
from partialout.sample.label_validation import make_non_numeric_error
from partialout.sources.memory import MemorySource
from partialout.text_formatting import format_list
from partialout.validation import make_parameter_error

_WEIGHT_COLUMN = "sample_weight"


class Residualizer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Replace each feature by its residual on the controls, with coefficients learned in `fit`.

    `transform` returns the columns of X other than the controls. A missing feature value stays
    NaN, and a missing control makes the row NaN. float32 stays float32.

    Args:
        controls: The names or indices of the control columns in X. Text and categorical columns are
            dummy-coded, and `transform` rejects a level that `fit` did not see.
        add_mean: Whether to add each feature's training mean to its residuals.

    Attributes:
        coef_: The coefficients, shape (features, encoded controls). A redundant control has 0.
        mean_: The features' training means.
    """

    def __init__(self, controls: Sequence[str | int] | str | int = (), *, add_mean: bool = False):
        self.controls = controls
        self.add_mean = add_mean

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Regress each feature on the controls, on the rows of `X` where both are complete.

        `y` is ignored, and `sample_weight` holds the rows' analytic weights.
        """
        controls, features = self._split_columns(X, reset=True)
        self._levels = {}
        source = _open_controls(controls, len(features))
        for name in controls:
            if source.is_categorical(name):
                labels = _read_labels(source, name)
                self._levels[name] = sorted(set(labels.tolist()) - {None})
        design = self._encode_controls(source, controls)
        columns = {f"control {index}": values for index, values in enumerate(design)}
        spec = build_residualization_spec(
            (),
            controls=list(columns),
            absorb=None,
            weights=None if sample_weight is None else _WEIGHT_COLUMN,
        )
        if sample_weight is not None:
            columns[_WEIGHT_COLUMN] = np.asarray(sample_weight, np.float64)
        self.coef_ = np.zeros((features.shape[1], len(design)))
        self.mean_ = np.full(features.shape[1], np.nan)
        self._intercepts = self.mean_.copy()

        def store_coefficients(batch: ColumnBatch) -> None:
            basis = batch.basis
            coefficients = (batch.fit.loadings @ basis.solver.combinations)[:, : len(design)]
            # A regression passes through the means of the rows that it was fitted on.
            design_sums = basis.block.apply_weights(design[:, basis.block.row_indices]).sum(axis=1)
            design_means = design_sums / basis.solver.total_weight
            self.coef_[batch.columns], self.mean_[batch.columns] = coefficients, batch.fit.means
            self._intercepts[batch.columns] = batch.fit.means - coefficients @ design_means

        with enter_job():
            basis = build_control_basis(_open_controls(columns, len(features)), spec)
            basis.map_batches(features.T, store_coefficients, "fitting the columns")
        return self

    def transform(self, X: Any) -> NDArray[Any]:
        """Return the features of `X` minus their predictions, shape (rows, features)."""
        check_is_fitted(self)
        controls, features = self._split_columns(X, reset=False)
        design = self._encode_controls(_open_controls(controls, len(features)), controls)
        residuals: NDArray[Any] = design.T @ self.coef_.T
        residuals += self._intercepts - self.add_mean * self.mean_
        np.subtract(features, residuals, out=residuals)
        return residuals.astype(features.dtype, copy=False)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[Any]:
        """Return the names of the columns that `transform` returns.

        `input_features` are the names of all columns of X, by default those that `fit` saw.
        """
        check_is_fitted(self)
        return np.delete(_check_feature_names_in(self, input_features), self._control_indices)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _split_columns(self, X: Any, *, reset: bool) -> tuple[dict[str, Any], NDArray[Any]]:
        """Validate X; return its control columns by name, and the features as a dense matrix."""
        is_pandas, is_polars = hasattr(X, "iloc"), hasattr(type(X), "to_series")
        if is_pandas or is_polars:
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = validate_data(
                self, X, reset=reset, dtype=None, accept_sparse="csc", ensure_all_finite=False
            )
            X = X.toarray() if hasattr(X, "toarray") else X
        if reset:
            self._control_indices = self._find_control_indices()
        columns = X.iloc if is_pandas else X
        names = getattr(self, "feature_names_in_", range(self.n_features_in_))
        controls = {str(names[index]): columns[:, index] for index in self._control_indices}
        feature_indices = np.delete(np.arange(self.n_features_in_), self._control_indices)
        features = check_array(
            columns[:, feature_indices],
            dtype=[np.float64, np.float32],
            ensure_all_finite="allow-nan",
            estimator=self,
            input_name="X",
        )
        return controls, features

    def _find_control_indices(self) -> list[int]:
        """Return the distinct column indices of `controls`, or raise if one is not a column."""
        column_count, names = self.n_features_in_, list(getattr(self, "feature_names_in_", ()))
        controls: Any = self.controls
        indices = []
        for control in [controls] if isinstance(controls, str | Integral) else controls:
            if isinstance(control, str) and names:
                indices.append(find_column_index(control, names))
            elif isinstance(control, Integral) and -column_count <= int(control) < column_count:
                indices.append(int(control) % column_count)
            else:
                constraint = (
                    f"names of a frame's columns, or indices below n_features={column_count}"
                )
                raise make_parameter_error("controls", constraint, control)
        if len(set(indices)) == column_count:
            constraint = f"fewer columns than X has (n_features={column_count})"
            raise make_parameter_error("controls", constraint, controls)
        return list(dict.fromkeys(indices))

    def _encode_controls(self, source: MemorySource, names: Iterable[str]) -> FloatArray:
        """Return the controls with the training levels' dummies, shape (encoded controls, rows)."""
        columns = [np.empty((0, source.row_count))]
        for name in names:
            if name not in self._levels:
                if source.is_categorical(name):
                    raise make_non_numeric_error(source, name)
                columns.append(source.get_float_values(name)[None])
                continue
            labels, levels = _read_labels(source, name), self._levels[name]
            if unseen_levels := set(labels.tolist()) - {None, *levels}:
                raise PartialOutError(
                    f"The control {name!r} has {format_list(map(repr, sorted(unseen_levels)))}, "
                    "which the training rows lack, so there is no coefficient to apply. Stratify "
                    "the split by that column.",
                    column=name,
                    code="unknown_level",
                )
            dummies = labels == np.array(levels[1:] or levels, object)[:, None]
            columns.append(np.where(np.equal(labels, None), np.nan, dummies))  # type: ignore[call-overload]
        return np.concatenate(columns)


def _open_controls(columns: dict[str, Any], row_count: int) -> MemorySource:
    """Return a source of `columns`, which may be empty but otherwise must have `row_count` rows."""
    data = {"the rows of X": np.zeros(row_count, np.bool_), **columns}
    source = open_source(data, dict.fromkeys(data, "auto"), FileOptions())
    assert isinstance(source, MemorySource)
    return source


def _read_labels(source: MemorySource, name: str) -> NDArray[np.object_]:
    """Return each row's level of the column `name` as text, or None if it is missing."""
    codes, levels = source.get_encoding((name,))
    used_codes = np.flatnonzero(levels.row_counts)
    label_by_code = np.full(levels.level_count + 1, None)
    label_by_code[used_codes] = levels.format_labels(used_codes)
    return label_by_code[codes]
