"""The labels that name a summary, such as Total and Mean."""

from functools import cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

from partialout.execution.blocks import BoolArray, IntArray

_LABELS_BY_NAME = frozendict(
    count="n|count",
    min="min|minimum",
    max="max|maximum",
    sd="sd|s.d|std|stdev|std dev|std. dev|st. dev|std. deviation|standard deviation",
    variance="var|variance",
    median="median|mediana|médiane|中位数|中央値",
    mean="mean|means|average|averages|avg|ø|mittelwert|durchschnitt|moyenne|media|média|promedio"
    "|gemiddelde|średnia|průměr|keskiarvo|medel|gennemsnit|ortalama|среднее|平均|평균",
    total="total|totals|grand total|subtotal|sub-total|sum|overall|all|world|both sexes|totale"
    "|totaal|totalt|total général|total general|ensemble|somme|suma|soma|summa|summe|gesamt"
    "|insgesamt|gesamtergebnis|razem|ogółem|celkem|spolu|összesen|yhteensä|i alt|toplam|ukupno"
    "|jumlah|итого|всего|разом|σύνολο|المجموع|合计|合計|总计|総計|總計|小计|小計|합계|총계|รวม",
)
NAMES = ("", *_LABELS_BY_NAME)
TOTAL = NAMES.index("total")
_CODE_BY_LABEL = frozendict(
    (label, NAMES.index(name))
    for name, labels in _LABELS_BY_NAME.items()
    for label in labels.split("|")
)
_UNAMBIGUOUS_SPELLINGS = tuple(
    spell(label)
    for name in ("total", "mean", "median")
    for label in _LABELS_BY_NAME[name].split("|")
    for spell in (str.lower, str.upper, str.capitalize, str.title)
)
"""The labels sought in every row of a long table. N, SD and Max are more often data."""


@cache
def _build_hash_filter() -> BoolArray:
    """Return the mask of the low 16 bits of the hashes of `_UNAMBIGUOUS_SPELLINGS`."""
    hashes = pl.Series(_UNAMBIGUOUS_SPELLINGS).hash().to_numpy()
    return np.bincount(hashes.astype(np.uint16), minlength=1 << 16) > 0


def find_unambiguous_names(cells: pl.Series, hashes: NDArray[np.uint64]) -> set[int]:
    """Return the indices in `NAMES` of the unambiguous labels in `cells`, which have `hashes`."""
    candidates = cells[_build_hash_filter().take(hashes.view(np.int64) & 0xFFFF).nonzero()[0]]
    labels = set(candidates.unique().to_list()).intersection(_UNAMBIGUOUS_SPELLINGS)
    return set(encode_names(pl.Series(list(labels), dtype=pl.String)).tolist()) if labels else set()


def encode_names(cells: pl.Series) -> IntArray:
    """Return the index in `NAMES` of the summary that each whole cell names, or 0 for none."""
    codes = np.zeros(len(cells), np.int64)
    for label in set(cells.to_list() if len(cells) < 2000 else cells.unique().to_list()) - {None}:
        if code := _CODE_BY_LABEL.get(label.strip(" \xa0:.*").lower()):
            codes[cells.eq_missing(label).to_numpy()] = code
    return codes
