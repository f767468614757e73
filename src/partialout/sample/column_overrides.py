"""Constants that replace input columns, for evaluating a model at the values of `at`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isfinite

import numpy as np

from partialout.execution.blocks import CodeArray
from partialout.formula.moderation import FixedValue
from partialout.records import record
from partialout.sample.estimation_sample import Sample
from partialout.sample.fitted_transforms import find_level_code
from partialout.sources.base import Chunk, GroupKey
from partialout.sources.level_encoding import format_level
from partialout.validation import make_parameter_error


@record()
class ColumnOverrides:
    """Constants that replace the values of some input columns."""

    numbers: Mapping[str, float] = frozendict()
    level_codes: Mapping[str, int] = frozendict()

    def __call__(self, chunk: Chunk) -> Chunk:
        """Return a copy of `chunk` with the constants in every row, or `chunk` if there is none."""
        if not (self.numbers or self.level_codes):
            return chunk
        numbers = {name: np.full(chunk.row_count, value) for name, value in self.numbers.items()}
        codes: dict[GroupKey, CodeArray] = {
            (name,): np.full(chunk.row_count, code, np.uint32)
            for name, code in self.level_codes.items()
        }
        return replace(
            chunk,
            numeric_columns=chunk.numeric_columns | numbers,
            group_codes={**chunk.group_codes, **codes},
        )


def build_column_overrides(
    sample: Sample, fixed_values: Sequence[tuple[str, FixedValue]], parameter: str = "at"
) -> ColumnOverrides:
    """Return the overrides that set each stored column of `fixed_values` to its value.

    Raise `PartialOutError`, citing `parameter`, if a value is not valid for its column.
    """
    numbers, level_codes = {}, {}
    for name, value in fixed_values:
        is_numeric = name in sample.request.numeric_columns
        if is_numeric:
            numbers[name] = _parse_column_number(sample, name, value, parameter)
        if not is_numeric or is_dummy_coded(sample, name):
            used_codes = np.flatnonzero(sample.sample_counts.group_counts[name,])
            levels = sample.source.get_levels((name,))
            level_codes[name] = find_level_code(name, format_level(value), levels, used_codes)
    return ColumnOverrides(numbers, level_codes)


def is_dummy_coded(sample: Sample, name: str) -> bool:
    """Return whether a term of `sample` has dummies for the levels of the column `name`."""
    return any(
        encoding.level_codes is not None and encoding.level_codes[0] == (name,)
        for _, encodings in sample.block_builder.design.encoded_columns
        for encoding in encodings
    )


def _parse_column_number(sample: Sample, name: str, value: FixedValue, parameter: str) -> float:
    """Return `value` as a value of the numeric column `name`. A date is its days since 1970."""
    is_date = sample.source.get_column_kind(name) == "date"
    try:
        if is_date:
            return sample.source.get_column(name).parse_date(str(value))
        if isfinite(number := float({"true": 1, "false": 0}.get(str(value).lower(), value))):
            return number
    except ValueError, OverflowError:
        pass
    expected = "a date, such as '2020-12-31'" if is_date else "a finite number"
    raise make_parameter_error(f"In {parameter}, the value of {name}", expected, value)
