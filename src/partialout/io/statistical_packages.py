"""The reader for Stata, SPSS and SAS files, including their labels and date encodings."""

import codecs
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import polars as pl
import pyreadstat

from partialout.column_names import ColumnUse, quote_column_name
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.io.column_formats import (
    FormatHints,
    convert_text_column,
    format_na_arguments,
    infer_column_format,
    make_na_fix,
)
from partialout.io.file_content import FileContent, detect_encoding
from partialout.io.file_options import FileOptions, NAArgument
from partialout.io.table import TableFile, TypedColumns, replace_na_with_null
from partialout.io.text_column import TextColumn
from partialout.io.type_inference import collect_type_evidence
from partialout.notes import Note
from partialout.text_formatting import format_list

_PACKAGE_BY_VARIANT = frozendict(
    {"dta": "Stata", "sav": "SPSS", "por": "SPSS", "xport": "SAS", "sas7bdat": "SAS"}
)
_MAX_SENTINEL_CODES = 8
_SENTINEL_CODE_PATTERN = re.compile(r"-\d|-?(9*[5-9]|(\d)\2+)")
_NONRESPONSE_PATTERN = re.compile(
    r"refus|declined|do ?n.{0,2}t know|\bdk\b|missing|unknown|no (answer|response)|inapplicable"
    r"|not (appli|ascert|stated|asked|answered|in universe)|\b(n/?a|niu|iap)\b|keine angabe"
    r"|verweigert|wei(ß|ss) nicht|ne sait pas|no sabe|no contesta",
    re.IGNORECASE,
)

# The family of a display format determines the time unit of the stored number.
_TIME_UNIT_PATTERNS = frozendict(
    {
        "Stata": {
            r"%-?t[cC].*": "milliseconds",
            r"%-?t?d.*": "days",
            r"%-?tm.*": "month",
            r"%-?tq.*": "quarter",
            r"%-?th.*": "half-year",
        },
        "SPSS": {
            r"([AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR)[\d.]*": "seconds",
            r"[DM]?TIME[\d.]*": "duration",
        },
        "SAS": {
            r"(DATETIME|DATEAMPM|MDYAMPM|EURDFDT|DT(DATE|MONYY|WKDATX|YEAR|YYQC)"
            r"|NLDATM(AP|DT|MN|TM|TZ|W[NZ]?|Y[RW]|Z|(MD|YM|YQ)?[LMS]?)"
            r"|(B|E|IS)8601(D[NTXZ]|LX))[\d.]*": "seconds",
            r"(TIME(AMPM)?|TOD|HHMM|HOUR|MMSS|NLTIM(E|AP)"
            r"|(B|E|IS)8601(T[MXZ]|LZ))[\d.]*": "duration",
            r"(DATE|DAY|(DDMMYY|MMDDYY|YYMMDD)[BCDNPS]?|(MMYY|YYMM|YYQR?)[CDNPS]?|YYMON|YYWEEK[UVW]"
            r"|DOWNAME|JUL(DAY|IAN)|MON(NAME|TH|YY)|QTRR?|WEEK(DAT[EX]|DAY|[UVW])|WORDDAT[EX]|YEAR"
            r"|MINGUO|NENGO|H(EB)?DATE|(B|E|IS)8601DA|NLDATE(MN|WN?|Y[RW]|(MD|YM|YQ)?[LMS]?)"
            r"|EURDF(D[DEN]|DWN|M[NY]|W[DK]X))[\d.]*": "days",
        },
    }
)
_MICROSECONDS_PER_UNIT = frozendict(
    {"milliseconds": 1e3, "seconds": 1e6, "duration": 1e6, "days": 86_400e6}
)
_MONTHS_PER_PERIOD = frozendict({"month": 1, "quarter": 3, "half-year": 6})


class StatisticalFile(TableFile):
    """A Stata, SPSS or SAS file, whose native missing codes are read as null.

    `variant` is the suffix of the pyreadstat function that reads it, such as "dta" or "sav".
    """

    def __init__(self, content: FileContent, variant: str, options: FileOptions) -> None:
        self.content = content
        self.variant = variant
        self._package_name = _PACKAGE_BY_VARIANT[variant]
        _, metadata = self.read_with_metadata(metadataonly=True)
        super().__init__(content, metadata.column_names, options)
        variable_labels = {
            name: label for name, label in metadata.column_names_to_labels.items() if label
        }
        self.variable_labels = dict(
            zip(
                variable_labels,
                self._decode_xport_texts(list(variable_labels.values())),
                strict=True,
            )
        )
        self.value_labels = {
            name: {float(code): text for code, text in labels.items() if not isinstance(code, str)}
            for name, labels in metadata.variable_value_labels.items()
        }
        self._display_formats: dict[str, str | None] = metadata.original_variable_types

    def read_with_metadata(self, **options: Any) -> tuple[pl.DataFrame, Any]:
        """Return the stored values and the metadata that pyreadstat reads with `options`."""
        read_file = getattr(pyreadstat, f"read_{self.variant}")
        path_or_bytes = self.content.path_or_bytes
        file = io.BytesIO(path_or_bytes) if isinstance(path_or_bytes, bytes) else path_or_bytes
        # XPORT declares no encoding, and latin1 preserves the bytes.
        if self.variant == "xport":
            options["encoding"] = "latin1"
        elif self.content.encoding and self.variant != "por":
            options["encoding"] = codecs.lookup(self.content.encoding).name
        with self.content.translate_library_errors(
            f"{'an' if self._package_name == 'SPSS' else 'a'} {self._package_name} file"
        ):
            frame, metadata = read_file(
                file, output_format="polars", disable_datetime_conversion=True, **options
            )
        return frame, metadata

    def read_columns(self, column_uses: Mapping[str, ColumnUse]) -> TypedColumns:
        """Return the columns in `column_uses`, each typed for its use, together with notes.

        A value is missing if `na` contains it or its value label. Raise if a numeric column has
        labeled values that appear to be nonresponse codes, unless its use is "label" or `na`
        contains "".
        """
        column_indices = self._find_column_indices(column_uses)
        stored_names = {name: self.column_names[i] for name, i in column_indices.items()}
        stored_frame, _ = self.read_with_metadata(usecols=list(set(stored_names.values())))
        series_by_name = {}
        notes = []
        for name, use in column_uses.items():
            markers = self.get_na_markers(column_indices[name])
            na = list(markers or ())
            column = stored_frame[stored_names[name]]
            value_labels = self.value_labels.get(stored_names[name], {})
            if column.dtype == pl.String:
                cells = TextColumn(self._decode_column(column), markers)
                column_format = infer_column_format(
                    name, use, collect_type_evidence(cells, use), FormatHints(options=self.options)
                )
                series_by_name[name] = convert_text_column(cells, column_format)
                notes += [column_format.note] if column_format.note else []
                continue
            missing_codes = [str(code) for code, text in value_labels.items() if text in na]
            column = replace_na_with_null(column, na + missing_codes).alias(stored_names[name])
            series_by_name[name] = self._decode_column(column)
            if value_labels and use != "label" and "" not in na:
                _reject_sentinel_codes(name, use, column, value_labels, self.options.na)
            period = self._find_time_unit(column.name)
            if period in _MONTHS_PER_PERIOD and use != "label":
                notes.append(Note("period_as_first_day", column=name, period=period))
        return TypedColumns(pl.DataFrame(series_by_name), tuple(notes))

    def iter_original_batches(self) -> Iterator[pl.DataFrame]:
        yield pl.DataFrame(
            {column.name: self._decode_column(column) for column in self.read_with_metadata()[0]}
        )

    def read_stata_columns(self) -> tuple[pl.DataFrame, Any] | None:
        return self.read_with_metadata(user_missing=True) if self.variant == "dta" else None

    def _find_time_unit(self, name: str) -> str | None:
        """Return the time unit implied by the display format of column `name`, or None."""
        display_format = self._display_formats.get(name) or ""
        units_by_pattern = _TIME_UNIT_PATTERNS[self._package_name]
        display_format = display_format if self._package_name == "Stata" else display_format.upper()
        return next(
            (
                unit
                for pattern, unit in units_by_pattern.items()
                if re.fullmatch(pattern, display_format)
            ),
            None,
        )

    def _decode_column(self, column: pl.Series) -> pl.Series:
        """Convert the stored `column` to dates or durations if its display format is temporal.

        A month, quarter or half-year becomes its first day. Other numbers are unchanged, and so are
        strings, except that SAS XPORT strings are decoded in their detected encoding.
        """
        if column.dtype == pl.String:
            return (
                pl.Series(self._decode_xport_texts(column.to_list()))
                if self.variant == "xport"
                else column
            )
        column = column.cast(pl.Float64) if column.dtype == pl.Null else column
        if (unit := self._find_time_unit(column.name)) is None:
            return column
        values = column.cast(pl.Float64).fill_nan(None)
        if unit in _MONTHS_PER_PERIOD:
            months = (values.floor() * _MONTHS_PER_PERIOD[unit]).cast(pl.Int32, strict=False)
            months = months.set((months.abs() > 100_000).fill_null(False), None)
            month_offset = pl.lit(months)
            return pl.select(
                pl.date(1960 + month_offset // 12, month_offset % 12 + 1, 1)
            ).to_series()
        epoch = datetime(1582, 10, 14) if self._package_name == "SPSS" else datetime(1960, 1, 1)
        microseconds = (values * _MICROSECONDS_PER_UNIT[unit]).round().cast(pl.Int64, strict=False)
        if unit == "duration":
            return microseconds.cast(pl.Duration("us"))
        microseconds += (epoch - datetime(1970, 1, 1)) // timedelta(microseconds=1)
        datetimes = microseconds.cast(pl.Datetime("us"))
        return datetimes if (microseconds % 86_400_000_000 != 0).any() else datetimes.cast(pl.Date)

    def _decode_xport_texts(self, texts: list[str]) -> list[str]:
        """Decode SAS XPORT `texts`, which were read as latin1, in their detected encoding.

        ASCII text and the text of other formats are returned unchanged.
        """
        if self.variant != "xport" or all(map(str.isascii, texts)):
            return texts
        encoded_texts = [text.encode("latin1") for text in texts]
        encoding = self.content.encoding or detect_encoding(b"\n".join(encoded_texts)) or "latin1"
        return [text.decode(encoding, "backslashreplace") for text in encoded_texts]


def _reject_sentinel_codes(
    name: str,
    use: ColumnUse,
    column: pl.Series,
    labels: Mapping[float, str],
    na: NAArgument,
) -> None:
    """Raise if the numeric `column` has labeled values that appear to be nonresponse codes.

    A value is such a code if `_find_outlying_codes` returns it, or if its entry in `labels` has a
    phrase such as "refused". Do not raise if fewer than two distinct values remain without the
    codes.
    """
    distinct_values = column.cast(pl.Float64).drop_nulls().unique().sort().to_numpy()
    sentinel_codes = {*_find_outlying_codes(distinct_values, labels)}
    sentinel_codes |= {
        value
        for value in labels.keys() & set(distinct_values)
        if _NONRESPONSE_PATTERN.search(labels[value])
    }
    if not sentinel_codes or len(distinct_values) - len(sentinel_codes) < 2:
        return
    sentinel_labels = list(dict.fromkeys(labels[value] for value in sorted(sentinel_codes)))
    code_list = format_list(
        (f"{value:.15g} ({labels[value]!r})" for value in sorted(sentinel_codes)),
        _MAX_SENTINEL_CODES,
    )
    categorical_advice = (
        f" If the column names groups, write C({quote_column_name(name)})." if use == "auto" else ""
    )
    raise PartialOutError(
        f"Column {name!r} has {code_list} among its numbers, which may be codes and not amounts.",
        advice="To exclude those rows, list the labels as missing "
        f"({format_na_arguments(name, sentinel_labels, na)}). "
        f'To use them as numbers, give na=[""] (--na "").{categorical_advice}',
        column=name,
        mends=[
            make_na_fix(name, sentinel_labels, na),
            replace(make_na_fix(name, [""], na), label="Use them as numbers"),
        ],
        groups=bool(categorical_advice),
        code="labelled_codes_in_numbers",
    )


def _find_outlying_codes(values: FloatArray, labels: Mapping[float, str]) -> list[float]:
    """Return the likely nonresponse codes among the sorted, distinct `values`.

    Only a nonzero value with an entry in `labels` can be a code, and only if that label states no
    amount (as "90 or older" does). Among these, the codes are the few negative values of otherwise
    nonnegative data, except on a symmetric scale such as -2 to 2, and the largest or smallest
    values if a wide gap separates them from the rest.
    """

    def is_code(value: float) -> bool:
        # A label with an amount in it, such as "90 or older", is a top code or a bracket.
        text = re.sub(r"^\W*\d+\s*[.:)\]=]\s", "", labels.get(value, "0"))
        return value != 0 and not re.search(r"\d|or (more|over|above|less)|top.?cod", text.lower())

    negative_count = next(
        (
            i
            for i, value in enumerate(values[:_MAX_SENTINEL_CODES])
            if not is_code(value) or value > 0
        ),
        0,
    )
    # Negative values are codes if the rest are nonnegative, except on a scale such as -2 to 2.
    has_negative_codes = (
        negative_count > 0
        and values[negative_count] >= 0
        and not (-values[0] == values[-1] == negative_count)
    )
    outlying_codes, remaining_values = (
        (list(values[:negative_count]), values[negative_count:])
        if has_negative_codes
        else ([], values)
    )
    for ordered_values in (remaining_values[::-1], remaining_values):
        for code_count in range(min(_MAX_SENTINEL_CODES, len(ordered_values) - 2), 0, -1):
            if not all(map(is_code, ordered_values[:code_count])):
                continue
            outlier_distance = abs(ordered_values[code_count - 1] - ordered_values[code_count])
            inner_values = ordered_values[code_count:]
            inner_steps = np.abs(np.diff(inner_values))
            if all(
                _SENTINEL_CODE_PATTERN.fullmatch(f"{value:.15g}")
                for value in ordered_values[:code_count]
            ):
                is_outlying = outlier_distance >= 2 * np.median(inner_steps)
            else:
                is_outlying = outlier_distance > max(np.ptp(inner_values), 1.9 * inner_steps.max())
            if is_outlying:
                outlying_codes += list(ordered_values[:code_count])
                break
    return outlying_codes
