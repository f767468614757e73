"""`fit_slopes`, for many outcomes or many x."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

from partialout.diagnostics.slopes.compute import SlopeCorrection, compute_pair_slopes
from partialout.diagnostics.slopes.formatting import PairNames
from partialout.diagnostics.slopes.permutation import Resampling
from partialout.diagnostics.slopes.result import SlopesResult
from partialout.estimation.fitting import fit_model, project_source
from partialout.estimation.settings import InferenceSettings
from partialout.exceptions import PartialOutError
from partialout.execution.threads import enter_job
from partialout.formula.arguments import parse_labels
from partialout.formula.model_spec import ColumnNames
from partialout.io.file_options import NAArgument
from partialout.sample.data_input import resolve_file_options
from partialout.sample.pair_input import PairInput, open_pair_input
from partialout.validation import validate_choice
lazy from partialout.results import Fit

_MODEL_KEYWORDS = (
    "controls", "absorb", "log", "categorical", "weights", "cluster", "strata", "where", "counts",
    "time", "panel", "contrast", "lags", "labels",
)  # fmt: skip


def fit_slopes(
    data: Any,
    y: Any = None,
    x: Any = None,
    controls: ColumnNames = None,
    *,
    absorb: ColumnNames = None,
    log: ColumnNames = None,
    categorical: ColumnNames = None,
    weights: Hashable | None = None,
    cluster: ColumnNames = None,
    strata: Hashable | None = None,
    where: str | None = None,
    counts: Hashable | None = None,
    time: Hashable | None = None,
    panel: Hashable | None = None,
    contrast: tuple[object, object] | None = None,
    vcov: str | None = "auto",
    lags: int | None = None,
    level: float = 0.95,
    correction: str | None = "holm",
    permutations: int = 999,
    seed: int = 0,
    na: NAArgument = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    summary_rows: str = "auto",
    labels: Mapping[Any, str | Mapping[Any, str]] | None = None,
) -> SlopesResult:
    """Estimate the slope of each of `y` on each of `x`, one pair at a time, with the same controls.

    Each pair has the rows, the slope and the standard error of its own `fit`. A pair without a
    slope gets NaN and a reason. These keywords are those of `fit`: `absorb`, `log`, `categorical`,
    `weights`, `cluster`, `strata`, `where`, `counts`, `time`, `panel`, `contrast`, `vcov`, `lags`,
    `level`, `labels`, `na`, `sheet`, `encoding`, `decimal` and `summary_rows`.

    Args:
        data: The input, in any form that `fit` accepts. `y` and `x` are read into memory.
        y: The outcomes: a name, a list of names, a pattern such as `re.compile("^gene")`, or a
            matrix or frame with the same rows as `data`.
        x: The columns whose slopes are estimated, in the same forms.
        controls: The columns to control for. Text and categorical columns are dummy-coded.
        correction: The correction in `p_adjusted`: `"holm"`, `"fdr"` (Benjamini-Hochberg),
            `"permutation"` (max-t) or None.
        permutations: The number of resamples of the permutation correction.
        seed: The seed of those resamples.
    """
    if x is None and isinstance(data, str) and " ~ " in data:
        raise PartialOutError(
            f"fit_slopes takes column names, not a formula; got data={data!r}. Write "
            "fit_slopes(data, y=['a', 'b'], x='c', controls=['d']).",
            code="formula_as_data",
        )
    labels = parse_labels(labels)
    arguments = locals()
    options = resolve_file_options(data, arguments)
    keywords = {name: arguments[name] for name in _MODEL_KEYWORDS if arguments[name] is not None}
    keywords |= options.to_keywords()
    keywords |= {"vcov": vcov} if vcov not in (None, "auto") else {}
    keywords |= {"level": level} if level != 0.95 else {}
    valid_correction: Any = correction
    if correction is not None:
        validate_choice("correction", correction, ("holm", "fdr", "permutation"))
    with enter_job():
        pairs = open_pair_input(data, y, x, keywords, options)
        settings = InferenceSettings.from_arguments(
            pairs.sample.spec, vcov, lags, level, None, None
        )
        method: SlopeCorrection = (
            Resampling.from_arguments(pairs, permutations, seed)
            if correction == "permutation"
            else valid_correction
        )
        slopes = compute_pair_slopes(pairs, settings, method)
    return SlopesResult(
        PairNames(pairs, settings), slopes, method, partial(_fit_pair, pairs, settings)
    )


def _fit_pair(pairs: PairInput, settings: InferenceSettings, y_index: int, x_index: int) -> Fit:
    """Return the single fit of the outcome `y_index` on the x `x_index` of `pairs`."""
    with enter_job():
        return Fit(fit_model(project_source(*pairs.open_pair(y_index, x_index)), settings))
